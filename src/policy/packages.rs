//! An added skill's packages, as a program is given them.

use std::path::PathBuf;

/// An environment that has been built.
#[derive(Clone, Debug, PartialEq)]
pub struct Packages {
    pub folder: PathBuf,
}
