//! A decision tree over one system call's architecture, number and arguments.

use serde::{Deserialize, Serialize};

/// What happens to a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Allow,
    /// The kernel returns this errno, and init is not notified.
    Fail(i32),
    /// Init returns this errno, and names the system call in the outcome.
    Deny(i32),
    /// Init ends the whole call.
    Kill,
    /// The kernel kills the calling process, as if by `SIGSYS`.
    KillProcess,
    /// Init records the event, and lets the system call run.
    Note(Event),
    /// Init decides, because a filter cannot.
    Ask(Question),
}

/// What init must decide about a system call. Without a listener, the system call is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    /// Whether the pid in this argument is one of the call's processes.
    Process(usize),
    /// Whether the process or group in the first argument belongs to the call.
    Signal,
    /// Whether the process group to be joined is not init's.
    Group,
    /// Whether the call is still running. Init does not answer while it is killing processes, so
    /// that none can leave its process group.
    Session,
    /// Whether the file whose mode, owner or times are to change is writable. Init makes the change.
    Attributes,
    /// Whether the program may have this socket, or give it this address. Init does the work.
    Socket(SocketCall),
}

/// An allowed system call that init needs to know about, and may carry out itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// An `mmap` that is shared and anonymous, or large.
    Mapping,
    /// A large `fallocate`.
    Allocation,
    /// A socket in the slot's network namespace.
    Network,
    /// An `open` of a file that only init may be able to provide. This argument has the flags, and
    /// the argument before it has the path.
    Open(usize),
    /// An `rt_sigaction` that sets the action for `SIGCHLD`.
    ChildHandler,
    /// An `unlink` that may be in `/dev/shm`. This argument has the path.
    Unlink(usize),
    /// A `link` that may be in `/dev/shm`. These arguments have the old path and the new.
    Link(usize, usize),
    /// A system call on a socket that may lead to the supervisor.
    Socket(SocketCall),
}

/// A system call on a socket that init takes part in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketCall {
    Create,
    CreateCan,
    SetCanOption,
    /// An `ioctl` that asks about a network interface.
    Interface,
    Bind,
    Listen,
    Connect,
    LocalAddress,
    PeerAddress,
    Option,
    Send(MessageForm),
    Receive(MessageForm),
}

/// How a system call that sends or receives takes its buffer and address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MessageForm {
    /// `sendto` and `recvfrom`.
    Plain,
    /// `sendmsg` and `recvmsg`.
    Header,
    /// `sendmmsg` and `recvmmsg`.
    Batch,
}

/// A 32-bit word of `struct seccomp_data`, which is all that BPF can load at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Word {
    Number,
    Arch,
    /// The low half of an argument. For an `int` argument, the kernel ignores the high half.
    Low(usize),
    High(usize),
}

impl Word {
    /// Both supported machines are little-endian.
    pub fn offset(self) -> u32 {
        match self {
            Self::Number => 0,
            Self::Arch => 4,
            Self::Low(index) => 16 + 8 * index as u32,
            Self::High(index) => 20 + 8 * index as u32,
        }
    }

    fn of(self, call: &libc::seccomp_data) -> u32 {
        match self {
            Self::Number => call.nr as u32,
            Self::Arch => call.arch,
            Self::Low(index) => call.args[index] as u32,
            Self::High(index) => (call.args[index] >> 32) as u32,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tree {
    Leaf(Answer),
    /// Chooses by `word & mask`. Each range runs from its value up to the next one's. The first
    /// starts at zero, there are at least two, and neighbours differ.
    Switch {
        word: Word,
        mask: u32,
        ranges: Vec<(u32, Tree)>,
    },
}

impl From<Answer> for Tree {
    fn from(answer: Answer) -> Self {
        Self::Leaf(answer)
    }
}

impl Tree {
    /// Chooses the case whose value `word` equals.
    pub fn one_of<T: Into<Self>>(
        word: Word,
        cases: impl IntoIterator<Item = (u32, T)>,
        otherwise: impl Into<Self>,
    ) -> Self {
        Self::masked(word, u32::MAX, cases, otherwise)
    }

    /// Chooses the case whose value `word & mask` equals.
    pub fn masked<T: Into<Self>>(
        word: Word,
        mask: u32,
        cases: impl IntoIterator<Item = (u32, T)>,
        otherwise: impl Into<Self>,
    ) -> Self {
        let otherwise = otherwise.into();
        let mut cases: Vec<_> = cases.into_iter().collect();
        cases.sort_by_key(|(value, _)| *value);
        let mut ranges = vec![(0, otherwise.clone())];
        for (value, then) in cases {
            ranges.pop_if(|(start, _)| *start == value);
            ranges.push((value, then.into()));
            ranges.extend(value.checked_add(1).map(|next| (next, otherwise.clone())));
        }
        Self::switch(word, mask, ranges)
    }

    /// Chooses `then` if `word` has any of `bits` set.
    pub fn any_bit(
        word: Word,
        bits: u32,
        then: impl Into<Self>,
        otherwise: impl Into<Self>,
    ) -> Self {
        Self::switch(word, bits, vec![(0, otherwise.into()), (1, then.into())])
    }

    /// Chooses `then` if `word` is `least` or more. `least` is not zero.
    pub fn at_least(
        word: Word,
        least: u32,
        then: impl Into<Self>,
        otherwise: impl Into<Self>,
    ) -> Self {
        Self::switch(
            word,
            u32::MAX,
            vec![(0, otherwise.into()), (least, then.into())],
        )
    }

    fn switch(word: Word, mask: u32, mut ranges: Vec<(u32, Self)>) -> Self {
        ranges.dedup_by(|(_, later), (_, earlier)| later == earlier);
        match ranges.len() {
            1 => ranges.remove(0).1,
            _ => Self::Switch { word, mask, ranges },
        }
    }

    /// The same decisions, with each answer changed.
    pub fn map(&self, change: &impl Fn(Answer) -> Answer) -> Self {
        match self {
            Self::Leaf(answer) => Self::Leaf(change(*answer)),
            Self::Switch { word, mask, ranges } => {
                let ranges = ranges
                    .iter()
                    .map(|(start, tree)| (*start, tree.map(change)));
                Self::switch(*word, *mask, ranges.collect())
            }
        }
    }

    pub fn answer(&self, call: &libc::seccomp_data) -> Answer {
        match self {
            Self::Leaf(answer) => *answer,
            Self::Switch { word, mask, ranges } => {
                let value = word.of(call) & mask;
                let after = ranges.partition_point(|(start, _)| *start <= value);
                ranges[after - 1].1.answer(call)
            }
        }
    }
}
