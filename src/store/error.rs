//! The failures of the state folder.

use std::fmt::Display;
use std::path::Path;

use crate::result::{Code, Failure};

pub fn folder_error(folder: &Path, error: impl Display) -> Failure {
    unavailable(format!(
        "cannot use the state folder {}: {error}",
        folder.display()
    ))
}

pub fn no_state_folder() -> Failure {
    unavailable("there is no state folder, as this user has no home")
}

fn unavailable(message: impl Into<String>) -> Failure {
    Code::STORE_UNAVAILABLE.because(message).suggest(
        "Mend that, or set SANDBOX_HOME to a folder that you can write. `exec --no-state` runs a skill by its path with no health and no record.",
    )
}
