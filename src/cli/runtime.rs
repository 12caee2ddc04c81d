//! The async runtime of a command that makes calls.

use tokio::runtime::{Builder, Runtime};

use super::output::internal;
use crate::result::Failure;

/// A single-threaded runtime. It is leaked, because dropping it would wait for any DNS lookup that was abandoned.
pub fn runtime() -> Result<&'static Runtime, Failure> {
    let runtime = Builder::new_current_thread().enable_all().build();
    Ok(Box::leak(Box::new(runtime.map_err(internal)?)))
}
