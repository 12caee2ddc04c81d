//! The rules that block, without namespaces, what Landlock does not. No policy or grant lifts them.

use libc::{EACCES, ENOSYS, EOPNOTSUPP};

use super::common::{DENY, changing_mode};
use super::tree::Word::{High, Low};
use super::tree::{Answer, Event, Question, Tree};
use crate::landlock::{GUARDS_SIGNALS, GUARDS_TRUNCATION};

const F_SETOWN_EX: u32 = 15;

/// The rule for the allowed system call `name`. `usual` is its rule with namespaces. `landlock` is
/// the Landlock ABI version, or zero.
pub fn rule(name: &str, usual: Tree, landlock: u32) -> Tree {
    let attributes = Answer::Ask(Question::Attributes);
    let unscoped = landlock < GUARDS_SIGNALS;
    match name {
        // Files. Landlock checks none of these, and the program's user may own the file.
        "chmod" | "fchmod" => changing_mode(1, attributes),
        "fchmodat" | "fchmodat2" => changing_mode(2, attributes),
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
        // libc makes and removes a semaphore with these.
        "link" => if_on_a_stack(0, Event::Link(0, 1)),
        "linkat" => if_on_a_stack(1, Event::Link(1, 3)),
        "unlink" => if_on_a_stack(0, Event::Unlink(0)),
        "unlinkat" => if_on_a_stack(1, Event::Unlink(1)),

        // The host's queues, semaphores and shared memory.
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

/// Tells init of a system call whose `path` argument could be on a stack, where libc builds a
/// semaphore's path. Others are spared the wait for init, which a signal can interrupt. A program's
/// data and heap lie at the bottom of the address space, or at two thirds of it. Stacks lie above
/// that, but those of threads lie between the two if the stack's size is unlimited.
fn if_on_a_stack(path: usize, event: Event) -> Tree {
    let top = (std::ptr::from_ref(&event).addr() >> 32) as u32;
    let note = Answer::Note(event);
    let upper = Tree::at_least(High(path), top / 4 * 3, note, Answer::Allow);
    let above_bottom = Tree::at_least(High(path), top / 8 * 5, upper, note);
    let rule = Tree::at_least(High(path), top / 32, above_bottom, Answer::Allow);
    match path {
        0 => rule,
        _ => Tree::one_of(Low(0), [(libc::AT_FDCWD as u32, rule)], Answer::Allow),
    }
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
