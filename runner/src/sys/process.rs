//! Creates processes and replaces their programs.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, io, iter, ptr};

use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{ForkResult, Pid, dup2_stdin};

use super::errno::check;

/// Runs `child` in a copy of this process, with `stdin` as descriptor 0 and none above 2.
///
/// Fails with `Unsupported` if this process has more than one thread. The bounds keep `child` from
/// owning or borrowing a descriptor.
pub fn fork(stdin: BorrowedFd, child: impl FnOnce() + Copy + 'static) -> io::Result<Pid> {
    fork_sharing(|| match dup2_stdin(stdin) {
        Ok(()) => exit_with(child),
        Err(_) => 1,
    })
}

/// Runs `child` in a copy of this process that keeps its descriptors, and exits with what it returns.
///
/// Fails with `Unsupported` if this process has more than one thread.
pub fn fork_sharing(child: impl FnOnce() -> c_int) -> io::Result<Pid> {
    // A folder has two links, plus one for each subfolder. Here there is a subfolder for each
    // thread.
    if fs::metadata("/proc/self/task")?.nlink() != 3 {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // SAFETY: this is the only thread, so the child inherits no lock that another one held, and
    // may allocate and run any code.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => exit(catch_unwind(AssertUnwindSafe(child)).unwrap_or(1)),
    }
}

/// Closes every descriptor above stderr. Only for the very start of a helper process: see the
/// safety note.
fn close_inherited() -> io::Result<()> {
    // SAFETY: the owners of these descriptors sit in frames that `exit_with` never returns to, so
    // none of them is used or closed again.
    check(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) }).map(drop)
}

/// Runs `body` as the rest of this process's life, with no descriptors but 0, 1 and 2.
pub(super) fn exit_with(body: impl FnOnce()) -> ! {
    exit(close_inherited().map_or(1, |()| exit_code(body)))
}

fn exit(code: c_int) -> ! {
    // SAFETY: `_exit` has no preconditions. It is used because `exit` would run the handlers, and
    // flush the buffers, of the program that this process is a copy of.
    unsafe { libc::_exit(code) }
}

/// A panic must not unwind into frames that belong to the parent.
fn exit_code(body: impl FnOnce()) -> c_int {
    c_int::from(catch_unwind(AssertUnwindSafe(body)).is_err())
}

/// A stack for [`vfork`] children, with a guard below it. Only the pages in use cost memory.
pub struct Stack {
    base: *mut c_void,
}

impl Stack {
    const SIZE: usize = 1 << 20;
    /// The largest page size of the supported machines.
    const GUARD: usize = 64 << 10;

    pub fn new() -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no existing mapping is touched.
        let base = unsafe { libc::mmap(ptr::null_mut(), Self::SIZE, access, flags, -1, 0) };
        check(base as i64)?;
        let stack = Self { base };
        // SAFETY: the range is the low end of the mapping above, which nothing refers to yet.
        check(unsafe { libc::mprotect(base, Self::GUARD, libc::PROT_NONE) })?;
        Ok(stack)
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: `vfork` borrows the stack for as long as a child runs on it, so none does now.
        unsafe { libc::munmap(self.base, Self::SIZE) };
    }
}

/// Runs `child` in a new process that shares this one's memory, and returns once it has exited or
/// called `execve`. It copies no page tables, which makes it far cheaper than a fork.
///
/// Without `CLONE_FILES` the two have separate descriptor tables, so `child` must not hand a
/// descriptor back. If it was killed, what it was writing may be half-written: check how it ended
/// before relying on that.
///
/// The wait is on a futex, which the kernel clears at the moment when `CLONE_VFORK` would return. A
/// process in that flag's own wait is in state D, and so counts towards the host's load average.
pub fn vfork(stack: &mut Stack, flags: CloneFlags, mut child: impl FnMut()) -> io::Result<Pid> {
    extern "C" fn start(child: *mut c_void) -> c_int {
        // SAFETY: `vfork` passes the address of such a reference, and its frame stays in place,
        // with its thread waiting, for as long as this process shares its memory.
        let child = unsafe { &mut *child.cast::<&mut dyn FnMut()>() };
        exit_code(child)
    }

    let mut child: &mut dyn FnMut() = &mut child;
    // musl's `clone` refuses the flag for the futex.
    let uses_futex = cfg!(not(target_env = "musl"));
    let wait = if uses_futex {
        libc::CLONE_CHILD_CLEARTID
    } else {
        libc::CLONE_VFORK
    };
    let flags = flags.bits() | libc::CLONE_VM | wait | libc::SIGCHLD;
    let top = stack.base.wrapping_byte_add(Stack::SIZE);
    let argument = (&raw mut child).cast();
    let shares_memory = AtomicU32::new(uses_futex.into());
    let futex = shares_memory.as_ptr();
    let none = ptr::null_mut::<c_void>();
    // SAFETY: until the child exits or calls `execve`, this thread runs only the loop below, which
    // uses neither the heap nor a thread-local, and no helper has a signal handler. The child
    // therefore runs in this thread's place, with its thread-locals and allocator, like an ordinary
    // function call. Its stack is borrowed exclusively, and a page boundary is aligned enough. The
    // futex outlives the kernel's write to it, which is what ends the loop.
    let pid = check(unsafe { libc::clone(start, top, flags, argument, none, none, futex) })?;
    while shares_memory.load(Ordering::Acquire) != 0 {
        // SAFETY: the kernel only reads the futex. With no timeout and no signal handler, the call
        // fails, and so writes the shared `errno`, only if the child has already let go.
        unsafe { libc::syscall(libc::SYS_futex, futex, libc::FUTEX_WAIT, 1, none) };
    }
    Ok(Pid::from_raw(pid as i32))
}

/// A null-terminated array of C strings, as `execve` takes.
pub struct Argv {
    _strings: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Argv {
    pub fn new(strings: Vec<CString>) -> Self {
        let pointers = strings.iter().map(|string| string.as_ptr());
        Self {
            pointers: pointers.chain(iter::once(ptr::null())).collect(),
            _strings: strings,
        }
    }
}

/// Replaces this process's program, and returns only why that failed. `token` goes in the fourth
/// argument, which the kernel ignores and a seccomp filter can read.
pub fn execve(path: &CStr, argv: &Argv, env: &Argv, token: u64) -> io::Error {
    let argv = argv.pointers.as_ptr();
    let env = env.pointers.as_ptr();
    // SAFETY: `Argv::new` ends each array with a null, and owns the strings that it points to.
    unsafe { libc::syscall(libc::SYS_execve, path.as_ptr(), argv, env, token) };
    io::Error::last_os_error()
}

/// Gives every signal its default action. An ignored signal would stay ignored across `execve`.
pub fn reset_signals() {
    // All zeros is the default action with no flags, in the kernel's own `struct sigaction`.
    let default = [0u64; 4];
    for number in 1..=64 {
        // SAFETY: the kernel reads at most those 32 bytes, and the default action runs no code of
        // ours. The raw call also reaches the two signals that libc keeps for itself. It fails
        // only for SIGKILL and SIGSTOP, whose action is always the default.
        unsafe {
            libc::syscall(
                libc::SYS_rt_sigaction,
                number,
                default.as_ptr(),
                0usize,
                8usize,
            )
        };
    }
}

/// Makes the kernel reap this process's children.
pub fn ignore_children() -> io::Result<()> {
    // SAFETY: ignoring installs no handler, so no code of ours can run in a signal's context.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) }?;
    Ok(())
}
