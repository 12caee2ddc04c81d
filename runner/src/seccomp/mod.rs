//! The system call filter: a policy's lists become one decision tree, and the tree becomes BPF.
//!
//! The kernel runs the BPF. For the answers that need init, init walks the same tree over the
//! notification, so the two cannot disagree.

mod arguments;
mod bpf;
mod common;
mod context;
mod host_sockets;
mod ioctl;
mod no_namespaces;
pub mod policy;
mod sockets;
mod table;
#[cfg(test)]
mod tests;
mod tree;

use std::io;
use std::os::fd::OwnedFd;

use nix::sched::CloneFlags;
use serde::{Deserialize, Serialize};

use crate::device::Device;
use crate::host::Protocol;
use crate::landlock;
use crate::level::Level;
use crate::spec::{Spec, Stream};
use crate::sys::{self, Instruction};
use crate::view::View;
use context::RuleContext;
use policy::Syscalls;
use table::Arch;
pub use tree::{Answer, Event, MessageForm, Question, SocketCall};
use tree::{Tree, Word};

/// A policy, compiled for one slot.
#[derive(Serialize, Deserialize)]
pub struct Filter {
    tree: Tree,
    program: Vec<Instruction>,
    pub has_listener: bool,
    /// Whether init must bind and connect the program's Unix sockets.
    pub init_names_sockets: bool,
    /// The random number that lets the runner's own `execve` and `openat` through.
    pub exec_token: u64,
}

impl Filter {
    pub fn new(spec: &Spec, view: &View, level: Level, devices: &[Device]) -> io::Result<Self> {
        if let Some(name) = spec.syscalls.missing_essential() {
            return Err(io::Error::other(format!(
                "no program can start without {name}"
            )));
        }
        let mut token = [0; 8];
        rustix::rand::getrandom(&mut token, rustix::rand::GetRandomFlags::empty())?;
        let abi = landlock::landlock_abi();
        let landlock = if level == Level::Weak { None } else { abi };
        let context = RuleContext {
            exec_token: u64::from_ne_bytes(token),
            large_mapping: spec.limits.large_mapping(),
            host_sockets_exposed: landlock < Some(landlock::GUARDS_SOCKETS)
                && (level != Level::Full || host_sockets::may_be_in(view)),
            no_namespaces: (level != Level::Full).then_some(landlock.unwrap_or(0)),
            has_egress_ports: spec.egress_ports > 0,
            has_hosts: !spec.hosts.is_empty(),
            has_udp_hosts: spec.hosts.iter().any(|host| host.protocol == Protocol::Udp),
            devices: devices.iter().map(Device::kind).collect(),
            // The supervisor cannot read what a program tells a terminal of a path that it lacks.
            init_sees_opens: level != Level::Full
                || spec.stdio[1..] == [Stream::Terminal, Stream::Stdout]
                || spec.stdio[2] == Stream::Terminal
                || (!devices.is_empty() && nix::unistd::geteuid().is_root()),
            allows_capture: spec.allows_capture,
            has_terminal: spec.stdio.contains(&Stream::Terminal),
        };
        Ok(Self::for_arch(Arch::NATIVE, &spec.syscalls, &context))
    }

    fn for_arch(arch: Arch, syscalls: &Syscalls, context: &RuleContext) -> Self {
        let calls = arch.calls();
        let calls = calls.map(|(number, name)| (number, arguments::rule(name, syscalls, context)));
        // A system call that is newer than the table gets what libc expects of a kernel that lacks
        // it.
        let unknown = Answer::Deny(libc::ENOSYS);
        let mut by_number = Tree::one_of(Word::Number, calls, unknown);
        if let Some(first) = arch.foreign_numbers() {
            by_number = Tree::at_least(Word::Number, first, Answer::Kill, by_number);
        }
        let tree = Tree::one_of(Word::Arch, [(arch.audit_id(), by_number)], Answer::Kill);
        Self {
            program: bpf::compile(&tree),
            tree,
            has_listener: true,
            init_names_sockets: context.init_names_sockets(),
            exec_token: context.exec_token,
        }
    }

    /// Whether a new filter can have a listener. Only one of a thread's filters can, and some
    /// container runtimes have already loaded such a filter. This process must have `no_new_privs`.
    pub fn can_have_listener() -> io::Result<bool> {
        if !sys::is_filtered() {
            return Ok(true);
        }
        let harmless = bpf::compile(&Answer::Allow.into());
        let mut loaded = false;
        let child = sys::vfork(&mut sys::Stack::new()?, CloneFlags::empty(), || {
            loaded = sys::load_listening_filter(&harmless).is_ok();
        })?;
        nix::sys::wait::waitpid(child, None)?;
        Ok(loaded)
    }

    /// The closest filter that needs no listener. The system calls that init would have decided are
    /// refused.
    pub fn without_listener(self) -> Self {
        let tree = self.tree.map(&|answer| match answer {
            Answer::Deny(errno) => Answer::Fail(errno),
            Answer::Ask(_) => Answer::Fail(libc::EPERM),
            Answer::Kill => Answer::KillProcess,
            Answer::Note(_) => Answer::Allow,
            Answer::Allow | Answer::Fail(_) | Answer::KillProcess => answer,
        });
        Self {
            program: bpf::compile(&tree),
            tree,
            has_listener: false,
            ..self
        }
    }

    /// Loads the filter into this thread, and returns its listener if it has one.
    pub fn load(&self) -> io::Result<Option<OwnedFd>> {
        if self.has_listener {
            sys::load_listening_filter(&self.program).map(Some)
        } else {
            sys::load_filter(&self.program).map(|()| None)
        }
    }

    pub fn answer(&self, call: &libc::seccomp_data) -> Answer {
        self.tree.answer(call)
    }
}

/// Whether a sandbox without namespaces refuses the system call `name`, whatever its arguments are and
/// its policy says.
pub fn needs_namespaces(name: &str) -> bool {
    let landlock = landlock::landlock_abi().unwrap_or(0);
    no_namespaces::rule(name, Answer::Allow.into(), landlock) == common::DENY.into()
}

/// The name under which a system call is reported.
pub fn name(call: &libc::seccomp_data) -> String {
    let arch = Arch::NATIVE;
    let number = call.nr as u32;
    if call.arch != arch.audit_id() || arch.foreign_numbers().is_some_and(|first| number >= first) {
        return format!("foreign ABI call {number}");
    }
    let name = arch.calls().find(|&(known, _)| known == number);
    name.map_or_else(|| format!("call {number}"), |(_, name)| name.to_owned())
}
