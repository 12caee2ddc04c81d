//! The operator's settings for pip, uv and npm: where packages come from, and how to get there. They are read from
//! variables, and from the user's and the system's files. The current folder has no say.

mod credentials;
mod npm;
mod python;
mod sources;

pub use npm::NodeSettings;
pub use python::PythonSettings;
pub use sources::{Connection, Sources};
