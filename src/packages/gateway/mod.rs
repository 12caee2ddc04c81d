//! The index that an installer sees. It is served on the sandbox's one egress port, and is all that the installer can
//! reach.
//!
//! It lists what the operator's index has, less what we do not install, and serves only the files that it listed. So the
//! rules hold whatever the installer does, and the installer needs no credential, certificate or proxy.

mod listing;
mod npm;
mod python;
mod server;
mod upstream;

pub use npm::NodeIndex;
pub use python::PythonIndex;
pub use server::{Index, base_url, serve};
