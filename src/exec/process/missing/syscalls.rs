//! For a system call that was denied: the flag that would allow it, or else why none would.

use sandbox_runner::{Action, Level, Syscalls, needs_namespaces};

use crate::exec::process::hints::{NO_NAMESPACES, REFUSED};
use crate::manifest::grant::GrantKind;
use crate::policy::granted::Granted;

pub fn flag(name: &str, granted: &Granted, level: Level) -> Option<String> {
    let is_unlisted =
        |name| Syscalls::is_known(name) && granted.syscalls.get(name) != Action::Allow;
    if level != Level::Full && needs_namespaces(name) {
        None
    } else if is_unlisted(name) {
        Some(GrantKind::Syscall.flag(name))
    } else {
        // libc forks through `clone`.
        (name == "clone" && is_unlisted("fork")).then(|| GrantKind::Syscall.flag("fork"))
    }
}

/// `None` if a flag would allow it.
pub fn reason(name: &str, granted: &Granted, level: Level) -> Option<String> {
    if flag(name, granted, level).is_some() {
        return None;
    }
    let is_full = level == Level::Full;
    let why = match name {
        "chmod" | "fchmod" | "fchmodat" | "fchmodat2" | "creat" | "mknod" | "mknodat" | "open" | "openat" => {
            "no program may make a file set-uid or set-gid.".into()
        }
        "connect" => "no program may connect to a socket file of the host's. Grant a TCP port of that service instead.".into(),
        "socket" | "socketpair" if is_full => {
            "a program gets only TCP, UDP and Unix sockets. Beside a granted folder, a Unix datagram socket takes \
             Landlock ABI 9."
                .into()
        }
        _ if is_full || !Syscalls::is_known(name) => "no flag allows it as it was made.".into(),
        "socket" | "socketpair" => format!(
            "a program cannot list network interfaces, or have a raw or a Unix datagram socket, {NO_NAMESPACES}"
        ),
        "bind" | "listen" => format!("a program cannot listen on a TCP port, only on a Unix socket, {NO_NAMESPACES}"),
        "inotify_add_watch" => format!("a program cannot watch files for changes {NO_NAMESPACES}"),
        _ => format!("it would reach outside the sandbox {NO_NAMESPACES}"),
    };
    Some(format!(
        "{REFUSED} the system call {name}, which may be why: {why}"
    ))
}
