//! Runs one confined Linux process per call, and says exactly how it ended.
//!
//! A [`Spec`] says what a program may see and use, a [`Call`] names the program, and an
//! [`Outcome`] comes back. This crate knows processes, not skills or JSON.
//!
//! ```text
//! supervisor   your program: Runner, Pool
//! └ spawner    small and single-threaded, so that no child inherits your threads or memory
//!   └ keeper   one per slot: user, network, UTS and cgroup namespaces, and the read-only mounts
//!     └ init   one per call: PID, mount and IPC namespaces, scratch space and the watchdog
//!       └ the program: no capabilities, Landlock, seccomp, rlimits
//! ```
//!
//! A command that makes one call can skip the spawner: see [`Runner::fork`]. On a host that refuses
//! namespaces, the same processes do without: see [`Level`].
//!
//! Every helper exits when the supervisor's end of its socket closes, and no program outlives its
//! init. So nothing outlives the supervisor, however it dies.

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("the runner supports Linux on x86-64 and aarch64");

mod affinity;
mod attributes;
mod call_sandbox;
mod calling_thread;
mod capture;
mod cgroup;
mod descriptors;
mod device;
mod egress;
mod error;
mod host;
mod identity;
mod idle;
mod init;
mod keeper;
mod landlock;
mod launch;
mod level;
mod limits;
mod live_stderr;
mod namespaces;
mod no_namespaces;
mod outcome;
mod pipes;
mod pool;
mod probe;
mod process_tree;
mod procfs;
mod program;
mod rlimits;
mod runner;
mod scratch;
mod seccomp;
mod slot;
mod slot_config;
mod sockets;
mod spawner;
mod spec;
mod stalls;
#[allow(unsafe_code)]
mod sys;
mod view;
mod watchdog;
mod wire;
mod writers;

pub use capture::{Capture, Captured, Stdout};
pub use cgroup::Cgroup;
pub use device::{MAX_DEVICES, can_interface, device_exists};
pub use egress::{Destination, Dial, EgressPorts, Flow, Request, egress_address};
pub use error::{Error, Fault, StartError};
pub use host::{AllowedHost, Host, NAME_SERVER, Protocol, RefusedHost};
pub use identity::PROGRAM_UID;
pub use landlock::landlock_abi;
pub use level::{Gap, Isolation, Level};
pub use limits::Limits;
pub use live_stderr::LiveStderr;
pub use no_namespaces::slot_folder::{SCRATCH_PREFIX, remove as remove_folder, scratch_bases};
pub use outcome::{Ending, Opened, Outcome, Resource, Usage};
pub use pipes::Pipes;
pub use pool::{CallOptions, Pool, StandIn};
pub use process_tree::ProcessTree;
pub use program::foreign_architecture;
pub use runner::Runner;
pub use scratch::{Entry, Scratch};
pub use seccomp::needs_namespaces;
pub use seccomp::policy::{Action, Syscalls};
pub use slot::{Finished, Running, Slot, StartKind};
pub use spec::{Call, Input, Prestart, Spec, Stream};
pub use sys::{
    HugePageAllocator, catch_signals, has_default_action, release_idle_memory,
    release_large_buffers_when_freed,
};
pub use view::{Access, Node, Owner, View};
pub use writers::is_open_for_writing;
