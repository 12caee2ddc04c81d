//! Keeps a shell's system calls from failing because one of its children has ended.
//!
//! Until init has received a system call, a signal can interrupt it. The kernel then restarts it only
//! if the handler has `SA_RESTART`. The small shells catch `SIGCHLD` without that flag, and take a
//! folder that they could not open for an empty one. None of them needs the interruption, which other
//! programs may.

use crate::calling_thread::CallingThread;
use crate::sys::Reply;

const SHELLS: [&str; 7] = ["ash", "busybox", "dash", "ksh", "mksh", "sh", "zsh"];
/// Where the flags are in the kernel's `struct sigaction`, which libc has made for this call alone.
const FLAGS: u64 = 8;

/// Answers an `rt_sigaction` that sets the action for `SIGCHLD`.
pub fn restart_after_sigchld(thread: CallingThread) -> Reply {
    let action = thread.args[1];
    let restart = i64::from(libc::SA_RESTART);
    let is_shell = || {
        let program = thread.executable().unwrap_or_default();
        SHELLS.iter().any(|shell| program.ends_with(shell))
    };
    if let Ok([handler, flags]) = thread.words(action)
        && ![libc::SIG_DFL, libc::SIG_IGN].contains(&(handler as usize))
        && flags & restart == 0
        && is_shell()
    {
        let _ = thread.write(&[(action + FLAGS, &(flags | restart).to_ne_bytes())]);
    }
    Reply::Continue
}
