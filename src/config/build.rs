//! The gateway's build, which `deploy/small.toml` selects. It leaves out what only an agent needs.
//!
//! Each such part is refused at its entrance, by a test of [`IS_GATEWAY`]. The linker then drops the code behind that.

use crate::result::{Code, Failure};

pub const IS_GATEWAY: bool = cfg!(gateway);

pub fn left_out(what: &str) -> Failure {
    Code::INVALID_CONFIG
        .because(format!(
            "this is the gateway's build, which leaves out {what}"
        ))
        .suggest("Build it without --config deploy/small.toml.")
}
