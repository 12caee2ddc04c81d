//! Rules on the arguments of allowed system calls. No policy or grant lifts them.

use libc::ENOSYS;

use super::common::{DENY, by_size, changing_mode, deny_set_id, with_token};
use super::context::RuleContext;
use super::policy::{Action, Syscalls};
use super::tree::Word::Low;
use super::tree::{Answer, Event, Tree};
use super::{ioctl, no_namespaces, sockets};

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
                Some(landlock) => no_namespaces::rule(name, usual, landlock),
                None => usual,
            };
            if name == "openat" && context.init_sees_opens {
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
    if let Some(rule) = sockets::rule(name, context) {
        return rule;
    }
    match name {
        "clone" => clone(answer(syscalls.get("fork"))),
        "unshare" => {
            let namespaces = NAMESPACES | libc::CLONE_NEWTIME as u32;
            Tree::any_bit(Low(0), namespaces, Answer::Kill, Answer::Allow)
        }
        // Their flags and modes are in a struct, where a filter cannot see them.
        "clone3" | "openat2" => Answer::Fail(ENOSYS).into(),
        "ioctl" => ioctl::rule(context),
        "fcntl" if context.shares_terminal() => no_async(),
        "mmap" => mmap(context.large_mapping),
        // These wait for a socket with a pipe's lock held, and init would wait for that lock when it
        // serves the pipe. With this error, programs go on with `read` and `write`.
        "splice" | "sendfile" if context.allows_capture => Answer::Fail(libc::EINVAL).into(),
        "rt_sigaction" if context.init_sees_opens => {
            let note = Answer::Note(Event::ChildHandler).into();
            let if_set = by_size(1, 1, note, Answer::Allow.into());
            Tree::one_of(Low(0), [(libc::SIGCHLD as u32, if_set)], Answer::Allow)
        }
        "fallocate" => no_space_past_the_end(),
        "creat" | "mknod" => deny_set_id(1, Answer::Allow),
        "mknodat" => deny_set_id(2, Answer::Allow),
        "chmod" | "fchmod" => changing_mode(1, Answer::Allow),
        "fchmodat" | "fchmodat2" => changing_mode(2, Answer::Allow),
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
    let then = if context.init_sees_opens {
        let note = Answer::Note(Event::Open(flags));
        // Init has a folder to provide only in the host's `/proc`.
        let skipped = match context.no_namespaces {
            Some(_) => libc::O_PATH,
            None => libc::O_PATH | libc::O_DIRECTORY,
        };
        Tree::any_bit(Low(flags), skipped as u32, Answer::Allow, note)
    } else {
        Answer::Allow.into()
    };
    // The mode is the argument after the flags, and holds garbage unless the flags ask for a new
    // file.
    let new_file = libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY);
    let creating = deny_set_id(flags + 1, then.clone());
    Tree::any_bit(Low(flags), new_file as u32, creating, then)
}
