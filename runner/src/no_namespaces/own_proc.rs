//! Opens for a program the files in the host's `/proc` that are about the call's own processes. A
//! Landlock rule can only name a process that exists when the program starts.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, Mode, OFlags, ResolveFlags, openat2};
use rustix::process::getpid;

use crate::calling_thread::CallingThread;

/// The files in `/proc/PID` that runtimes read about themselves, and that every kernel has.
pub const USUAL_FILES: [&str; 9] = [
    "auxv", "cmdline", "comm", "fd", "limits", "maps", "stat", "statm", "status",
];
/// The other files that are about the process alone. The rest, such as `net`, reveal the host.
const OTHER_FILES: [&str; 8] = [
    "children",
    "environ",
    "io",
    "oom_score_adj",
    "schedstat",
    "smaps",
    "smaps_rollup",
    "task",
];

/// The folder at the top of scratch space that stands in for `/proc` itself.
pub const LISTING: &str = ".proc";

/// Opens a folder that lists only the call's own processes, each as a symlink into `/proc`.
pub fn open_listing(thread: CallingThread, scratch: &OwnedFd) -> io::Result<OwnedFd> {
    let _ = fs::mkdirat(scratch, LISTING, Mode::from(0o755));
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = fs::openat(scratch, LISTING, flags, Mode::empty())?;
    let pids = thread.procfs()?.call_pids(&[])?;
    let mut missing = BTreeSet::from_iter(pids.iter().map(i32::to_string));
    missing.insert("self".into());
    for entry in Dir::read_from(&folder)? {
        let entry = entry?;
        if !missing.remove(&*entry.file_name().to_string_lossy()) {
            let _ = fs::unlinkat(&folder, entry.file_name(), AtFlags::empty());
        }
    }
    for name in missing {
        fs::symlinkat(format!("/proc/{name}"), &folder, &name)?;
    }
    Ok(folder)
}

/// Opens `/proc/WITHIN` for reading, if it is one of the call's own files.
pub fn open(thread: CallingThread, within: &Path, flags: OFlags) -> Option<OwnedFd> {
    let parts: Vec<_> = within
        .iter()
        .map(|part| part.to_str())
        .collect::<Option<_>>()?;
    let (process, rest) = parts.split_first()?;
    let is_own = |name: &&str| USUAL_FILES.contains(name) || OTHER_FILES.contains(name);
    let is_number = |text: &&str| text.parse::<u32>().is_ok();
    match rest {
        [] => {}
        [name] if is_own(name) => {}
        ["task", id] if is_number(id) => {}
        ["task", id, name] if is_number(id) && is_own(name) => {}
        _ => return None,
    }
    let (pid, folder) = match *process {
        "self" => (thread.id, thread.process().ok()?.to_string()),
        "thread-self" => (thread.id, format!("{0}/task/{0}", thread.id)),
        pid => (pid.parse().ok()?, pid.into()),
    };
    // An open folder stays with its process. So if the pid passes to another process before the
    // check, nothing can be opened in the folder afterwards.
    let procfs = thread.procfs().ok()?;
    let folder = procfs.follow(&folder).ok()?;
    if pid == thread.id {
        thread.check_waiting().ok()?;
    } else if !procfs.is_descendant(pid, getpid().as_raw_pid()) {
        return None;
    }
    let path = [&["."], rest].concat().join("/");
    let flags = (flags & (OFlags::DIRECTORY | OFlags::NONBLOCK)) | OFlags::CLOEXEC;
    openat2(
        folder,
        path,
        flags,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )
    .ok()
}
