//! The rules that block, without namespaces, what Landlock does not. No policy or grant lifts them.

use libc::{EACCES, ENOSYS, EOPNOTSUPP};

use super::common::{DENY, SOCKET_TYPE_MASK, deny_set_id};
use super::tree::Word::Low;
use super::tree::{Answer, Question, Tree};
use crate::landlock::{GUARDS_SIGNALS, GUARDS_TRUNCATION};

const F_SETOWN_EX: u32 = 15;

/// The rule for the allowed system call `name`. `usual` is its rule with namespaces. `landlock` is
/// the Landlock ABI version, or zero.
pub fn rule(name: &str, usual: Tree, landlock: u32) -> Tree {
    let attributes = Answer::Ask(Question::Attributes);
    let unscoped = landlock < GUARDS_SIGNALS;
    match name {
        // Files. Landlock checks none of these, and the program's user may own the file.
        "chmod" | "fchmod" => deny_set_id(1, attributes),
        "fchmodat" | "fchmodat2" => deny_set_id(2, attributes),
        "chown" | "fchown" | "fchownat" | "lchown" | "utimensat" => attributes.into(),
        "futimesat" | "utime" | "utimes" | "file_setattr" => DENY.into(),
        // Fail as on a file system without extended attributes, which programs that copy files
        // expect.
        _ if name.contains("xattr") => Answer::Fail(EOPNOTSUPP).into(),
        // A watch would reveal the names of the files created in any folder.
        "inotify_add_watch" | "fanotify_mark" => DENY.into(),
        "truncate" if landlock < GUARDS_TRUNCATION => DENY.into(),
        "open" => opening(1, usual, landlock),
        "openat" => opening(2, usual, landlock),

        // The network. libc tries a Unix socket for each lookup of a user, so that refusal is not
        // reported in the outcome.
        "socket" => {
            let unix = (libc::AF_UNIX as u32, Answer::Fail(EACCES));
            Tree::one_of(Low(0), [unix], Answer::Deny(EACCES))
        }
        // One end of a socket pair could take an abstract name that a service of the host uses.
        "bind" | "connect" | "listen" => Answer::Deny(EACCES).into(),
        "msgctl" | "msgget" | "msgrcv" | "msgsnd" | "semctl" | "semget" | "semop"
        | "semtimedop" | "shmat" | "shmctl" | "shmget" | "mq_open" | "mq_unlink" => {
            Answer::Fail(ENOSYS).into()
        }

        // Other processes of the same user.
        "kill" | "tkill" | "tgkill" | "rt_sigqueueinfo" | "rt_tgsigqueueinfo" if unscoped => {
            Answer::Ask(Question::Signal).into()
        }
        "pidfd_open" | "pidfd_send_signal" if unscoped => Answer::Fail(ENOSYS).into(),
        // A descriptor sends signals to its owner, which could be set to another process.
        "fcntl" if unscoped => {
            let commands = [libc::F_SETOWN as u32, F_SETOWN_EX];
            Tree::one_of(Low(1), commands.map(|command| (command, DENY)), usual)
        }
        "prlimit64" | "sched_setaffinity" | "sched_setattr" | "sched_setparam"
        | "sched_setscheduler" => own_process(0),
        "setpriority" => Tree::one_of(Low(0), [(libc::PRIO_PROCESS, own_process(1))], DENY),
        "ioprio_set" => DENY.into(),
        "setpgid" => Answer::Ask(Question::Group).into(),
        "setsid" => Answer::Ask(Question::Session).into(),
        _ => usual,
    }
}

/// The rule for `name` if the program has egress ports, where that differs from [`rule`]. The
/// program's sockets are in the host's network namespace, so asking init must be its only way to
/// give one an address.
pub fn egress_rule(name: &str) -> Option<Tree> {
    use libc::*;
    let among = |argument, values: &[i32], then: Answer, otherwise: Answer| {
        Tree::one_of(
            Low(argument),
            values.iter().map(|value| (*value as u32, then)),
            otherwise,
        )
    };
    let refused = Answer::Deny(EACCES);
    let unknown = Answer::Fail(ENOPROTOOPT);
    let no_fast_open =
        |flags| Tree::any_bit(Low(flags), MSG_FASTOPEN as u32, refused, Answer::Allow);
    Some(match name {
        "socket" => {
            let tcp = among(
                2,
                &[IPPROTO_IP, IPPROTO_TCP],
                Answer::Ask(Question::Socket),
                refused,
            );
            let ip = Tree::masked(
                Low(1),
                SOCKET_TYPE_MASK,
                [(SOCK_STREAM as u32, tcp)],
                refused,
            );
            // With this error runtimes keep to IPv4, as on a host without the other families.
            Tree::one_of(Low(0), [(AF_INET as u32, ip)], Answer::Fail(EAFNOSUPPORT))
        }
        "connect" => Answer::Ask(Question::Connect).into(),
        "sendmsg" => no_fast_open(2),
        "sendto" | "sendmmsg" => no_fast_open(3),
        // Only the listed options are allowed, because others can route a socket's packets
        // elsewhere.
        "setsockopt" => {
            let common = [
                SO_REUSEADDR,
                SO_SNDBUF,
                SO_RCVBUF,
                SO_KEEPALIVE,
                SO_OOBINLINE,
                SO_LINGER,
                SO_PASSCRED,
                SO_RCVTIMEO,
                SO_SNDTIMEO,
            ];
            let tcp = [
                TCP_NODELAY,
                TCP_CORK,
                TCP_KEEPIDLE,
                TCP_KEEPINTVL,
                TCP_KEEPCNT,
                TCP_QUICKACK,
                TCP_USER_TIMEOUT,
            ];
            let levels = [
                (SOL_SOCKET, &common[..]),
                (SOL_TCP, &tcp),
                (SOL_IP, &[IP_TOS]),
            ];
            Tree::one_of(
                Low(1),
                levels.map(|(level, options)| {
                    (level as u32, among(2, options, Answer::Allow, unknown))
                }),
                unknown,
            )
        }
        _ => return None,
    })
}

fn own_process(pid: usize) -> Tree {
    let ask = Answer::Ask(Question::Process(pid));
    Tree::one_of(Low(pid), [(0, Answer::Allow)], ask)
}

/// Landlock does not check a file that is opened for neither reading nor writing. Before ABI 3, it
/// also lets `O_TRUNC` empty a file that is opened for reading.
fn opening(flags: usize, usual: Tree, landlock: u32) -> Tree {
    let neither = (libc::O_WRONLY | libc::O_RDWR) as u32;
    let truncate = libc::O_TRUNC as u32;
    let mut refused = vec![neither, neither | truncate];
    if landlock < GUARDS_TRUNCATION {
        refused.push(truncate);
    }
    let refused = refused
        .into_iter()
        .map(|value| (value, Answer::Fail(EACCES)));
    Tree::masked(Low(flags), neither | truncate, refused, usual)
}
