//! Rules on the arguments of allowed calls. No policy or grant lifts them.

use libc::{EAFNOSUPPORT, ENOSYS, EPERM};

use super::tree::Word::{High, Low};
use super::tree::{Answer, Event, Tree};
use super::{Action, Syscalls, bare, ioctl};

/// What the rules need to know about one slot.
pub struct Setting {
    /// A random number that the program never sees.
    pub exec_token: u64,
    /// The size from which init hears of a mapping. Not zero.
    pub large_mapping: u32,
    /// Whether only seccomp stands between the program and a socket file in a host folder.
    pub host_sockets_exposed: bool,
    /// Whether the program holds the operator's terminal.
    pub has_terminal: bool,
    /// Without namespaces, the version of Landlock, or zero.
    pub bare: Option<u32>,
    pub has_doors: bool,
    pub has_serial_port: bool,
    pub has_gpio_chip: bool,
    /// Whether init opens the devices for it, as root's may be closed to its user.
    pub lends_devices: bool,
}

impl Setting {
    /// Whether a process of the host's may be on a terminal that the program holds.
    pub fn shares_terminal(&self) -> bool {
        self.has_terminal || self.has_serial_port
    }
}

pub const DENY: Answer = Answer::Deny(EPERM);

const NAMESPACES: u32 = (libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWUTS) as u32;

/// Everything that decides the fate of the call `name`.
pub fn rule(name: &str, syscalls: &Syscalls, setting: &Setting) -> Tree {
    match (name, syscalls.get(name)) {
        ("execve", action) => first_exec(setting.exec_token, answer(action)),
        (_, Action::Allow) => {
            let usual = allowed(name, syscalls, setting);
            match setting.bare {
                Some(landlock) => bare::doors(name)
                    .filter(|_| setting.has_doors)
                    .unwrap_or_else(|| bare::rule(name, usual, landlock)),
                None => usual,
            }
        }
        (_, action) => answer(action).into(),
    }
}

fn answer(action: Action) -> Answer {
    match action {
        Action::Allow => Answer::Allow,
        Action::Absent => Answer::Fail(ENOSYS),
        Action::Deny => DENY,
        Action::Kill => Answer::Kill,
    }
}

fn allowed(name: &str, syscalls: &Syscalls, setting: &Setting) -> Tree {
    match name {
        "clone" => clone(answer(syscalls.get("fork"))),
        "unshare" => {
            let namespaces = NAMESPACES | libc::CLONE_NEWTIME as u32;
            Tree::any_bit(Low(0), namespaces, Answer::Kill, Answer::Allow)
        }
        // Their flags and modes are in a struct, where a filter cannot see them.
        "clone3" | "openat2" => Answer::Fail(ENOSYS).into(),
        "socket" => socket(setting),
        "socketpair" => socket_pair(setting),
        "ioctl" => ioctl::rule(setting),
        "fcntl" if setting.shares_terminal() => no_async(),
        "mmap" => mmap(setting.large_mapping),
        "fallocate" => no_space_past_the_end(),
        "chmod" | "fchmod" | "creat" | "mknod" => plain_mode(1, Answer::Allow),
        "fchmodat" | "fchmodat2" | "mknodat" => plain_mode(2, Answer::Allow),
        "open" => opening(1, setting),
        "openat" => opening(2, setting),
        // Init has the same uid, which is all that the kernel asks here.
        "prlimit64" => Tree::one_of(Low(0), [(1, DENY)], Answer::Allow),
        "kill" | "tkill" | "rt_sigqueueinfo" | "pidfd_send_signal" => signal(1),
        "tgkill" | "rt_tgsigqueueinfo" => signal(2),
        _ => Answer::Allow.into(),
    }
}

/// The program itself has to be started under the filter, whatever the policy says of `execve`.
fn first_exec(token: u64, otherwise: Answer) -> Tree {
    let high = Tree::one_of(High(3), [((token >> 32) as u32, Answer::Allow)], otherwise);
    Tree::one_of(Low(3), [(token as u32, high)], otherwise)
}

/// libc forks through `clone`, so a `clone` that makes a process gets the answer for `fork`.
fn clone(fork: Answer) -> Tree {
    let plain = Tree::any_bit(Low(0), libc::CLONE_THREAD as u32, Answer::Allow, fork);
    Tree::any_bit(Low(0), NAMESPACES, Answer::Kill, plain)
}

/// Other families reach past a network namespace (vsock), or have the kernel load a module.
fn socket(setting: &Setting) -> Tree {
    let (network, refused) = (Answer::Note(Event::Network), Answer::Deny(EAFNOSUPPORT));
    let protocols = [libc::IPPROTO_IP, libc::IPPROTO_TCP, libc::IPPROTO_UDP];
    let protocols = protocols.map(|protocol| (protocol as u32, network));
    let ip = Tree::one_of(Low(2), protocols, Answer::Deny(libc::EPROTONOSUPPORT));
    let kinds = [libc::SOCK_STREAM, libc::SOCK_DGRAM].map(|kind| (kind as u32, ip.clone()));
    let ip = Tree::masked(Low(1), SOCKET_KIND, kinds, DENY);
    // The routing protocol is how libc lists interfaces.
    let netlink = Tree::one_of(Low(2), [(libc::NETLINK_ROUTE as u32, network)], refused);
    let unix = if setting.host_sockets_exposed {
        DENY
    } else {
        Answer::Allow
    };
    let families = [
        (libc::AF_UNIX as u32, unix.into()),
        (libc::AF_INET as u32, ip.clone()),
        (libc::AF_INET6 as u32, ip),
        (libc::AF_NETLINK as u32, netlink),
    ];
    Tree::one_of(Low(0), families, refused)
}

/// The bits of a socket's type that are not flags.
pub const SOCKET_KIND: u32 = 0xf;

/// One end of a datagram pair can still send to any named socket. A connected pair cannot.
fn socket_pair(setting: &Setting) -> Tree {
    let connected = [libc::SOCK_STREAM, libc::SOCK_SEQPACKET];
    let connected = connected.map(|kind| (kind as u32, Answer::Allow));
    let others = if setting.host_sockets_exposed {
        DENY
    } else {
        Answer::Allow
    };
    let unix = Tree::masked(Low(1), SOCKET_KIND, connected, others);
    Tree::one_of(
        Low(0),
        [(libc::AF_UNIX as u32, unix)],
        Answer::Deny(EAFNOSUPPORT),
    )
}

/// A terminal in `O_ASYNC` mode signals its foreground processes, which are the operator's.
fn no_async() -> Tree {
    let set_flags = Tree::any_bit(Low(2), libc::O_ASYNC as u32, DENY, Answer::Allow);
    Tree::one_of(Low(1), [(libc::F_SETFL as u32, set_flags)], Answer::Allow)
}

fn mmap(large: u32) -> Tree {
    let note = Answer::Note(Event::Mapping);
    let by_size = Tree::at_least(Low(1), large, note, Answer::Allow);
    let by_size = Tree::at_least(High(1), 1, note, by_size);
    let shared_anonymous = (libc::MAP_SHARED | libc::MAP_ANONYMOUS) as u32;
    Tree::masked(
        Low(3),
        shared_anonymous,
        [(shared_anonymous, note)],
        by_size,
    )
}

/// The limit on a file's size does not hold for blocks that are set aside beyond it.
fn no_space_past_the_end() -> Tree {
    let (keep_size, punch) = (
        libc::FALLOC_FL_KEEP_SIZE as u32,
        libc::FALLOC_FL_PUNCH_HOLE as u32,
    );
    let refused = (keep_size, Answer::Fail(libc::EOPNOTSUPP));
    Tree::masked(Low(1), keep_size | punch, [refused], Answer::Allow)
}

/// A set-uid file left in a granted folder would lend the operator's identity to other users.
pub fn plain_mode(mode: usize, then: impl Into<Tree>) -> Tree {
    Tree::any_bit(Low(mode), libc::S_ISUID | libc::S_ISGID, DENY, then)
}

fn opening(flags: usize, setting: &Setting) -> Tree {
    let then = if setting.lends_devices {
        // The runner's own `open`, which nobody could answer, insists on a new file.
        let fresh = (libc::O_CREAT | libc::O_EXCL) as u32;
        let note = Answer::Note(Event::Open(flags));
        let note = Tree::masked(Low(flags), fresh, [(fresh, Answer::Allow)], note);
        let no_device = (libc::O_DIRECTORY | libc::O_PATH) as u32;
        Tree::any_bit(Low(flags), no_device, Answer::Allow, note)
    } else {
        Answer::Allow.into()
    };
    // The mode follows the flags, and holds garbage unless they ask for a new file.
    let new_file = libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY);
    let creating = plain_mode(flags + 1, then.clone());
    Tree::any_bit(Low(flags), new_file as u32, creating, then)
}

fn signal(number: usize) -> Tree {
    let file_size = (libc::SIGXFSZ as u32, Answer::Note(Event::FileSizeSignal));
    Tree::one_of(Low(number), [file_size], Answer::Allow)
}
