//! Single system calls on files, mounts, Landlock and other processes.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::mount::MountAttrFlags;

use super::errno::check;

/// What [`set_mount_attributes`] changes.
pub struct MountAttributes<'a> {
    pub set: MountAttrFlags,
    /// A user namespace whose id maps translate the files' owners.
    pub id_map: Option<BorrowedFd<'a>>,
    /// Whether the mounts below change too.
    pub recursive: bool,
}

/// Sets a mount's attributes and makes it private, so that nothing mounted on it later shows up in
/// the namespace that it was cloned from, nor the other way round.
pub fn set_mount_attributes(mount: BorrowedFd, attributes: MountAttributes) -> io::Result<()> {
    let MountAttributes {
        set,
        id_map,
        recursive,
    } = attributes;
    let request = libc::mount_attr {
        attr_set: u64::from(set.bits()) | id_map.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: id_map.map_or(0, |fd| fd.as_raw_fd() as u64),
    };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let fd = mount.as_raw_fd();
    let size = size_of_val(&request);
    // SAFETY: the kernel reads the empty path and `size` bytes of `request`, and writes nothing.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            flags,
            &request,
            size,
        )
    })
    .map(drop)
}

/// Makes a read-only file, and opens it for writing. `token` goes in the fifth argument of `openat`,
/// which the kernel ignores and a seccomp filter can read.
pub fn create_file(path: &CStr, token: u64) -> io::Result<OwnedFd> {
    let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL | libc::O_CLOEXEC;
    let here = libc::AT_FDCWD;
    // SAFETY: the kernel only reads the path, which ends in a null.
    let fd = unsafe { libc::syscall(libc::SYS_openat, here, path.as_ptr(), flags, 0o444, token) };
    let fd = check(fd)?;
    // SAFETY: `openat` returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// The kernel's Landlock ABI version. The `landlock` crate keeps its own query private.
pub fn landlock_version() -> io::Result<u32> {
    const LANDLOCK_CREATE_RULESET_VERSION: u32 = 1;
    let call = libc::SYS_landlock_create_ruleset;
    // SAFETY: with this flag the kernel takes no memory and makes no descriptor.
    let version = unsafe { libc::syscall(call, 0usize, 0usize, LANDLOCK_CREATE_RULESET_VERSION) };
    Ok(check(version)? as u32)
}

/// Whether two processes share one address space, as after `vfork`. Docker's default filter denies
/// `kcmp`, so this can fail.
pub fn same_memory(one: i32, other: i32) -> io::Result<bool> {
    const KCMP_VM: i32 = 1;
    // SAFETY: with KCMP_VM the call compares two kernel objects, and touches none of our memory.
    let order = unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0usize, 0usize) };
    Ok(check(order)? == 0)
}

/// Keeps the kernel from dropping the capabilities of a user that is not root, which it otherwise
/// does during `access(2)`.
pub fn keep_capabilities() -> io::Result<()> {
    let bits = libc::SECBIT_NO_SETUID_FIXUP as libc::c_ulong;
    // SAFETY: the call sets a flag of this process, and takes no memory.
    check(unsafe { libc::prctl(libc::PR_SET_SECUREBITS, bits) }).map(drop)
}

/// Takes a read lease on `file` and gives it up. Fails with `EAGAIN` if any process has the file open for writing.
pub fn try_read_lease(file: BorrowedFd) -> io::Result<()> {
    // The libc crate lacks it for glibc. It is the same on every architecture that we support.
    const F_SETSIG: libc::c_int = 10;
    // A writer that opens the file meanwhile sends us a signal. The usual one, `SIGIO`, would end this process.
    for (command, argument) in [
        (F_SETSIG, libc::SIGURG),
        (libc::F_SETLEASE, libc::F_RDLCK),
        (libc::F_SETLEASE, libc::F_UNLCK),
    ] {
        // SAFETY: each of these commands takes an integer, and touches none of our memory.
        check(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) })?;
    }
    Ok(())
}
