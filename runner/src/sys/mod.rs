//! All of the project's `unsafe`: the few kernel calls that no crate wraps safely.

mod alarm;
mod allocator;
// Not re-exported: the hook calls the spawner, which itself uses the wrappers below.
pub mod entry;
mod errno;
mod kernel;
mod memory;
mod process;
mod seccomp;
mod signals;
mod socket;

pub use alarm::Alarm;
pub use allocator::HugePageAllocator;
pub use kernel::{
    MountAttributes, create_file, keep_capabilities, landlock_version, same_memory,
    set_mount_attributes, try_read_lease,
};
pub use memory::{release_idle_memory, release_large_buffers_when_freed};
pub use process::{Argv, Stack, execve, fork, fork_sharing, ignore_children, reset_signals, vfork};
pub use seccomp::{
    Instruction, Notification, Reply, check_waiting, is_filtered, load_filter,
    load_listening_filter, receive_notification, reply, wake_on_same_core,
};
pub use signals::{catch_signals, has_default_action};
pub use socket::{
    add_loopback_ipv4, add_loopback_ipv6, bind, bring_up_loopback, connect, set_min_ttl, set_option,
};
