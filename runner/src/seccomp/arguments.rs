//! Rules on the arguments of allowed system calls. No policy or grant lifts them.

use libc::{EAFNOSUPPORT, ENOSYS};

use super::common::{DENY, SOCKET_TYPE_MASK, by_size, deny_set_id, with_token};
use super::context::RuleContext;
use super::policy::{Action, Syscalls};
use super::tree::Word::Low;
use super::tree::{Answer, Event, Tree};
use super::{ioctl, no_namespaces};

/// The smallest `fallocate` that init is notified of.
const LARGE_ALLOCATION: u32 = 1 << 20;
const NAMESPACES: u32 = (libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWUTS) as u32;

/// The complete rule for the system call `name`: the policy's action, and the checks of its
/// arguments.
pub fn rule(name: &str, syscalls: &Syscalls, context: &RuleContext) -> Tree {
    match (name, syscalls.get(name)) {
        // The program itself has to be started under the filter, whatever the policy says.
        ("execve", action) => with_token(3, context.exec_token, answer(action).into()),
        (_, Action::Allow) => {
            let usual = allowed(name, syscalls, context);
            let rule = match context.no_namespaces {
                Some(landlock) => match no_namespaces::egress_rule(name) {
                    Some(rule) if context.has_egress_ports => rule,
                    _ => no_namespaces::rule(name, usual, landlock),
                },
                None => usual,
            };
            if name == "openat" && context.init_opens_devices {
                // The runner's own `openat` comes before init can answer a notification.
                return with_token(4, context.exec_token, rule);
            }
            rule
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

fn allowed(name: &str, syscalls: &Syscalls, context: &RuleContext) -> Tree {
    match name {
        "clone" => clone(answer(syscalls.get("fork"))),
        "unshare" => {
            let namespaces = NAMESPACES | libc::CLONE_NEWTIME as u32;
            Tree::any_bit(Low(0), namespaces, Answer::Kill, Answer::Allow)
        }
        // Their flags and modes are in a struct, where a filter cannot see them.
        "clone3" | "openat2" => Answer::Fail(ENOSYS).into(),
        "socket" => socket(context),
        "socketpair" => socket_pair(context),
        "ioctl" => ioctl::rule(context),
        "fcntl" if context.shares_terminal() => no_async(),
        "mmap" => mmap(context.large_mapping),
        // These wait for a socket with a pipe's lock held, and init would wait for that lock when it
        // serves the pipe. With this error, programs go on with `read` and `write`.
        "splice" | "sendfile" if context.allows_capture => Answer::Fail(libc::EINVAL).into(),
        "fallocate" => no_space_past_the_end(),
        "chmod" | "fchmod" | "creat" | "mknod" => deny_set_id(1, Answer::Allow),
        "fchmodat" | "fchmodat2" | "mknodat" => deny_set_id(2, Answer::Allow),
        "open" => opening(1, context),
        "openat" => opening(2, context),
        // Protect init's limits (pid 1). Init has the program's uid, which is all that the kernel
        // checks here.
        "prlimit64" => Tree::one_of(Low(0), [(1, DENY)], Answer::Allow),
        _ => Answer::Allow.into(),
    }
}

/// libc forks through `clone`, so a `clone` that makes a process gets the answer for `fork`.
fn clone(fork: Answer) -> Tree {
    let plain = Tree::any_bit(Low(0), libc::CLONE_THREAD as u32, Answer::Allow, fork);
    Tree::any_bit(Low(0), NAMESPACES, Answer::Kill, plain)
}

/// Allows only Unix, IP and routing sockets. Other families reach past a network namespace (vsock),
/// or make the kernel load a module.
fn socket(context: &RuleContext) -> Tree {
    let network = Answer::Note(Event::Network);
    let refused = Answer::Deny(EAFNOSUPPORT);
    let protocols = [libc::IPPROTO_IP, libc::IPPROTO_TCP, libc::IPPROTO_UDP];
    let protocols = protocols.map(|protocol| (protocol as u32, network));
    let ip = Tree::one_of(Low(2), protocols, Answer::Deny(libc::EPROTONOSUPPORT));
    let kinds = [libc::SOCK_STREAM, libc::SOCK_DGRAM].map(|kind| (kind as u32, ip.clone()));
    let ip = Tree::masked(Low(1), SOCKET_TYPE_MASK, kinds, DENY);
    // The routing protocol is how libc lists interfaces.
    let netlink = Tree::one_of(Low(2), [(libc::NETLINK_ROUTE as u32, network)], refused);
    let unix = if context.host_sockets_exposed {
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

/// One end of a datagram pair can still send to any named socket. A connected pair cannot.
fn socket_pair(context: &RuleContext) -> Tree {
    let connected = [libc::SOCK_STREAM, libc::SOCK_SEQPACKET];
    let connected = connected.map(|kind| (kind as u32, Answer::Allow));
    let others = if context.host_sockets_exposed {
        DENY
    } else {
        Answer::Allow
    };
    let unix = Tree::masked(Low(1), SOCKET_TYPE_MASK, connected, others);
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
    let if_large = by_size(1, large, note.into(), Answer::Allow.into());
    let shared_anonymous = (libc::MAP_SHARED | libc::MAP_ANONYMOUS) as u32;
    Tree::masked(
        Low(3),
        shared_anonymous,
        [(shared_anonymous, note)],
        if_large,
    )
}

/// The watchdog does not count blocks that are allocated beyond the end of a file.
fn no_space_past_the_end() -> Tree {
    let keep_size = libc::FALLOC_FL_KEEP_SIZE as u32;
    let punch = libc::FALLOC_FL_PUNCH_HOLE as u32;
    let refused = (keep_size, Answer::Fail(libc::EOPNOTSUPP));
    let note = Answer::Note(Event::Allocation).into();
    let if_large = by_size(3, LARGE_ALLOCATION, note, Answer::Allow.into());
    Tree::masked(Low(1), keep_size | punch, [refused], if_large)
}

fn opening(flags: usize, context: &RuleContext) -> Tree {
    let then = if context.init_opens_devices {
        let note = Answer::Note(Event::Open(flags));
        let no_device = (libc::O_DIRECTORY | libc::O_PATH) as u32;
        Tree::any_bit(Low(flags), no_device, Answer::Allow, note)
    } else {
        Answer::Allow.into()
    };
    // The mode is the argument after the flags, and holds garbage unless the flags ask for a new
    // file.
    let new_file = libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY);
    let creating = deny_set_id(flags + 1, then.clone());
    Tree::any_bit(Low(flags), new_file as u32, creating, then)
}
