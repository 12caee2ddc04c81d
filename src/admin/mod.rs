//! Administering the registry, the tokens and the audit log. Each change is recorded in the transaction that makes it.

mod add;
pub mod catalog;
mod compatibility;
mod grant;
mod inspect;
mod offer;
mod publish;
mod run;
mod session;
#[cfg(feature = "snapshots")]
mod snapshots;
mod tokens;
mod trial;
pub mod verify;
mod versions;

pub use add::NewVersion;
pub use grant::GrantChange;
pub use publish::Publication;
pub use session::AdminSession;
