//! Plumbing that every other module may use. Nothing here knows about calls or skills' files.

pub mod caller_limiter;
pub mod clock;
pub mod digest;
pub mod document;
pub mod folders;
pub mod http;
pub mod id;
pub mod json;
pub mod limits;
pub mod links;
pub mod mask;
pub mod memory;
pub mod names;
pub mod progress;
pub mod rate_limiter;
pub mod share;
pub mod signals;
pub mod stats;
pub mod sync;
pub mod text;
pub mod tls;
pub mod units;
