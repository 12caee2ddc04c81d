//! What the operator allows: policies, grants, and callers' permissions.
//!
//! [`Grants`] holds what the operator set. `decide.rs` weighs that and the policy against a manifest, and gives the
//! [`granted::Granted`] that is enforced. The kinds of grant are defined in `manifest/grant.rs`.

pub mod access;
mod decide;
mod digest;
pub mod file;
pub mod git_settings;
pub mod granted;
mod grants;
pub mod hosts;
pub mod packages;
pub mod path;
pub mod protected;
mod runtime;
pub mod settings;
pub mod share;

pub use grants::Grants;
pub use settings::Terms;
