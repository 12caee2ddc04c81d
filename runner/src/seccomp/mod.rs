//! The system call filter: a policy's lists become one decision tree, and the tree becomes BPF.
//!
//! The kernel runs the BPF. For the answers that need init, init walks the same tree over the
//! notification, so the two cannot disagree.

mod arguments;
mod bare;
mod bpf;
mod ioctl;
mod table;
#[cfg(test)]
mod tests;
mod tree;

use std::io;
use std::os::fd::OwnedFd;

use nix::sched::CloneFlags;
use serde::{Deserialize, Serialize};

use crate::device::{Device, Kind};
use crate::sys::{self, Instruction};
use crate::{Level, Spec, Stream, View, landlock, watch};
use arguments::Setting;
use table::Arch;
pub use tree::{Answer, Event, Question};
use tree::{Tree, Word};

/// What a policy says of one system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// It runs, unless its arguments are dangerous.
    Allow,
    /// It gets `ENOSYS`, as on a kernel without it. For calls that runtimes probe.
    Absent,
    /// It gets `EPERM`, and is named in the outcome. This is what an unlisted call gets.
    Deny,
    /// It ends the call.
    Kill,
}

/// An action for each system call, by name, for all supported architectures at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Syscalls([Action; table::PLACES]);

impl Default for Syscalls {
    fn default() -> Self {
        Self([Action::Deny; table::PLACES])
    }
}

impl Syscalls {
    /// The calls that the runner makes between loading the filter and starting the program.
    /// Whatever the lists say, a policy without these starts nothing.
    pub const ESSENTIAL: &[&str] = &[
        "brk",
        "chdir",
        "close",
        "exit",
        "exit_group",
        "fcntl",
        "madvise",
        "mmap",
        "mprotect",
        "mremap",
        "munmap",
        "openat",
        "prlimit64",
        "recvmsg",
        "rt_sigprocmask",
        "write",
    ];

    /// Whether any supported architecture has a call of this name.
    pub fn is_known(name: &str) -> bool {
        table::place(name).is_some()
    }

    /// Every known name, some more than once.
    pub fn known() -> impl Iterator<Item = &'static str> {
        Arch::ALL
            .into_iter()
            .flat_map(|arch| arch.calls().map(|(_, name)| name))
    }

    /// Sets the action for a call. A name that this architecture lacks has no effect on it.
    pub fn set(&mut self, name: &str, action: Action) {
        if let Some(place) = table::place(name) {
            self.0[place] = action;
        }
    }

    /// The action for a call.
    pub fn get(&self, name: &str) -> Action {
        table::place(name).map_or(Action::Deny, |place| self.0[place])
    }

    /// The first essential call that is not allowed, if any.
    pub fn missing_essential(&self) -> Option<&'static str> {
        let mut essential = Self::ESSENTIAL.iter().copied();
        essential.find(|name| self.get(name) != Action::Allow)
    }
}

/// A policy, compiled for one slot.
#[derive(Serialize, Deserialize)]
pub struct Filter {
    tree: Tree,
    program: Vec<Instruction>,
    pub has_listener: bool,
    /// What lets the first `execve` through when the policy allows no other.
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
        let has = |kind| devices.iter().any(|device| device.kind == kind);
        let landlock = landlock::landlock_abi().filter(|_| level != Level::Weak);
        let setting = Setting {
            exec_token: u64::from_ne_bytes(token),
            large_mapping: watch::large_mapping(&spec.limits),
            host_sockets_exposed: level != Level::Full
                || (view.has_grants() && landlock < Some(landlock::GUARDS_SOCKETS)),
            bare: (level != Level::Full).then_some(landlock.unwrap_or(0)),
            has_doors: spec.doors > 0,
            has_serial_port: has(Kind::Serial),
            has_gpio_chip: has(Kind::Gpio),
            lends_devices: !devices.is_empty() && nix::unistd::geteuid().is_root(),
            has_terminal: spec.stdio.contains(&Stream::Terminal),
        };
        Ok(Self::for_arch(Arch::NATIVE, &spec.syscalls, &setting))
    }

    fn for_arch(arch: Arch, syscalls: &Syscalls, setting: &Setting) -> Self {
        let calls = arch.calls();
        let calls = calls.map(|(number, name)| (number, arguments::rule(name, syscalls, setting)));
        // A call newer than our table gets what libc expects of a kernel that lacks it.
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
            exec_token: setting.exec_token,
        }
    }

    /// A thread's filters can have one listener between them, and some containers have taken it.
    /// This process must have `no_new_privs`.
    pub fn can_have_listener() -> io::Result<bool> {
        if !sys::is_filtered() {
            return Ok(true);
        }
        let (harmless, mut loaded) = (bpf::compile(&Answer::Allow.into()), false);
        let child = sys::vfork(&mut sys::Stack::new()?, CloneFlags::empty(), || {
            loaded = sys::load_listening_filter(&harmless).is_ok();
        })?;
        nix::sys::wait::waitpid(child, None)?;
        Ok(loaded)
    }

    /// The nearest filter that the kernel can answer alone. What init would have decided is refused.
    pub fn without_listener(self) -> Self {
        let tree = self.tree.map(|answer| match answer {
            Answer::Deny(errno) => Answer::Fail(errno),
            Answer::Ask(_) => Answer::Fail(libc::EPERM),
            Answer::Kill => Answer::Die,
            Answer::Note(_) => Answer::Allow,
            Answer::Allow | Answer::Fail(_) | Answer::Die => answer,
        });
        Self {
            program: bpf::compile(&tree),
            tree,
            has_listener: false,
            ..self
        }
    }

    /// Loads it into this thread, and returns its listener.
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

/// The name under which a call is reported.
pub fn name(call: &libc::seccomp_data) -> String {
    let (arch, number) = (Arch::NATIVE, call.nr as u32);
    if call.arch != arch.audit_id() || arch.foreign_numbers().is_some_and(|first| number >= first) {
        return format!("foreign ABI call {number}");
    }
    let name = arch.calls().find(|&(known, _)| known == number);
    name.map_or_else(|| format!("call {number}"), |(_, name)| name.to_owned())
}
