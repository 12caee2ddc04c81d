//! All of the project's `unsafe`: the few kernel calls that no crate wraps safely.

mod entry;
mod kernel;
mod process;
mod seccomp;

use std::io;

pub use entry::{SPAWNER_VARIABLE, entry_address};
pub use kernel::{
    MountAttributes, keep_capabilities, landlock_version, raise_loopback, same_memory,
    set_mount_attributes,
};
pub use process::{Argv, Stack, execve, fork, fork_sharing, ignore_children, reset_signals, vfork};
pub use seccomp::{
    Instruction, Notification, Reply, is_filtered, load_filter, load_listening_filter,
    receive_notification, reply,
};

/// Turns the C convention, -1 and `errno`, into a `Result`.
fn check(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}
