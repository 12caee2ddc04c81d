//! Reads `/proc`, and finds a call's processes in it. Init adopts every orphan, so in the host's
//! `/proc` they are exactly init's descendants.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, readlinkat, statat};
use rustix::mount::MountAttrFlags;
use rustix::process::{Pid, getpid, test_kill_process};

use crate::error::{Fault, Step};
use crate::view::mounts::new_mount;

/// How many times to walk up a process's ancestors, when one of them exits during the walk.
const TRIES: usize = 8;

pub struct Procfs {
    folder: OwnedFd,
    scope: Scope,
}

#[derive(Clone, Copy)]
enum Scope {
    /// Init's own mount, which lists only the call's processes. Init cannot use the program's
    /// mount: under its `hidepid`, a process can hide even from init, by executing a file that it
    /// may not read.
    Call,
    /// The host's `/proc`. In it init has the pid `init`, and is `depth` PID namespaces down.
    Host { init: i32, depth: usize },
}

/// The host's `/proc` if the sandbox has it, and otherwise init's own, mounted when first needed.
pub enum LazyProcfs<'a> {
    Host(&'a Procfs),
    Own(MountAttrFlags, OnceCell<Procfs>),
}

impl LazyProcfs<'_> {
    pub fn get(&self) -> io::Result<&Procfs> {
        match self {
            Self::Host(procfs) => Ok(procfs),
            Self::Own(attributes, own) => match own.get() {
                Some(procfs) => Ok(procfs),
                None => Procfs::mount(*attributes).map(|mounted| own.get_or_init(|| mounted)),
            },
        }
    }

    pub fn if_open(&self) -> Option<&Procfs> {
        match self {
            Self::Host(procfs) => Some(procfs),
            Self::Own(_, own) => own.get(),
        }
    }
}

impl AsFd for Procfs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

impl Procfs {
    /// Mounts a new `/proc` for this PID namespace, attached nowhere.
    pub fn mount(attributes: MountAttrFlags) -> io::Result<Self> {
        Ok(Self {
            folder: new_mount(c"proc", &[], attributes)?,
            scope: Scope::Call,
        })
    }

    /// Opens the `/proc` that this process inherited.
    pub fn host() -> io::Result<Self> {
        let folder = rustix::fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let pids = pids(&fs::read("/proc/self/status")?);
        // On a kernel without this file, a call would seem to have no processes.
        fs::metadata("/proc/thread-self/children")?;
        let scope = Scope::Host {
            init: pids.first().copied().unwrap_or(getpid().as_raw_pid()),
            depth: pids.len().saturating_sub(1),
        };
        Ok(Self { folder, scope })
    }

    /// Checks that `/proc` belongs to this process's PID namespace. A call without a PID namespace
    /// of its own uses the pids in `/proc` to send signals.
    pub fn check_host() -> Result<(), Fault> {
        let step = "list a process's children in /proc";
        match Self::host().step(step)?.scope {
            Scope::Host { depth: 0, .. } => Ok(()),
            _ => Err(io::Error::other("it is another PID namespace's")).step(step),
        }
    }

    /// The pid of every process of the call except init, parents first. `known` are the pids of the
    /// previous sample.
    pub fn call_pids(&self, known: &[i32]) -> io::Result<Vec<i32>> {
        Ok(match self.scope {
            Scope::Call => self
                .numeric_entries(".")?
                .into_iter()
                .filter(|pid| *pid != 1)
                .collect(),
            Scope::Host { init, .. } => self.descendants(init, known)?,
        })
    }

    /// The descendants of `init`, parents before their children. The kernel's lists of children can
    /// skip a process while others exit, so each pid that is `known` from an earlier sample is also
    /// checked directly.
    pub fn descendants(&self, init: i32, known: &[i32]) -> io::Result<Vec<i32>> {
        let mut found = vec![init];
        let mut seen = HashSet::new();
        let mut next = 0;
        let mut known = known.iter().copied();
        while let Some(&parent) = found.get(next) {
            let children = self.children(parent)?.into_iter();
            found.extend(children.filter(|child| seen.insert(*child)));
            next += 1;
            if next == found.len() {
                found.extend(known.find(|pid| seen.insert(*pid) && self.is_descendant(*pid, init)));
            }
        }
        Ok(found.split_off(1))
    }

    /// Whether the process or thread `pid` is a descendant of `ancestor`.
    pub fn is_descendant(&self, pid: i32, ancestor: i32) -> bool {
        let parent =
            |pid: i32| Some(stat_field(&self.read(&format!("{pid}/stat")).ok()?, 4)? as i32);
        let follow = |_| {
            let mut above = parent(pid)?;
            while above != ancestor && above != 0 {
                above = parent(above)?;
            }
            Some(above == ancestor)
        };
        (0..TRIES).find_map(follow).unwrap_or(false)
    }

    /// Translates `pid` from this `/proc` to init's PID namespace.
    pub fn local_pid(&self, pid: i32) -> io::Result<i32> {
        let Scope::Host {
            depth: depth @ 1.., ..
        } = self.scope
        else {
            return Ok(pid);
        };
        let pids = pids(&self.read(&format!("{pid}/status"))?);
        pids.get(depth)
            .copied()
            .ok_or(io::ErrorKind::NotFound.into())
    }

    /// The folder of the thread that has the id `thread` in init's PID namespace.
    pub fn thread_folder(&self, thread: i32) -> io::Result<String> {
        let Scope::Host { init, depth: 1.. } = self.scope else {
            return Ok(thread.to_string());
        };
        let threads = |pid| self.numeric_entries(&format!("{pid}/task"));
        let processes = self.descendants(init, &[])?.into_iter();
        let mut threads = processes.flat_map(threads).flatten();
        let found = threads.find(|id| self.local_pid(*id).is_ok_and(|local| local == thread));
        Ok(found.ok_or(io::ErrorKind::NotFound)?.to_string())
    }

    /// The links to the files that `pid` has open for writing.
    pub fn files_open_for_writing(&self, pid: i32) -> impl Iterator<Item = String> {
        let fds = self
            .numeric_entries(&format!("{pid}/fd"))
            .unwrap_or_default();
        let links = fds.into_iter().map(move |fd| format!("{pid}/fd/{fd}"));
        links.filter(|link| {
            let status = statat(&self.folder, link, AtFlags::SYMLINK_NOFOLLOW);
            status.is_ok_and(|status| status.st_mode & libc::S_IWUSR != 0)
        })
    }

    /// Whether init shares its PID namespace with processes outside the call.
    pub fn has_hosts_pids(&self) -> bool {
        matches!(self.scope, Scope::Host { depth: 0, .. })
    }

    /// The inode of the socket that `link` leads to. `None` if it leads to anything else.
    pub fn socket_inode(&self, link: &str) -> Option<u64> {
        let status = statat(&self.folder, link, AtFlags::empty()).ok()?;
        let is_socket = FileType::from_raw_mode(status.st_mode) == FileType::Socket;
        is_socket.then_some(status.st_ino)
    }

    /// The inodes of the sockets that the call's processes have open.
    pub fn open_sockets(&self) -> io::Result<HashSet<u64>> {
        let mut inodes = HashSet::new();
        for pid in self.call_pids(&[])? {
            let mut folder = format!("{pid}/fd");
            let mut fds = self.numeric_entries(&folder).unwrap_or_default();
            // A first thread that has exited shows no descriptors.
            if fds.is_empty()
                && let Ok([.., last]) = self.numeric_entries(&format!("{pid}/task")).as_deref()
            {
                folder = format!("{pid}/task/{last}/fd");
                fds = self.numeric_entries(&folder).unwrap_or_default();
            }
            inodes.extend(
                fds.iter()
                    .filter_map(|fd| self.socket_inode(&format!("{folder}/{fd}"))),
            );
        }
        Ok(inodes)
    }

    /// Opens what `link` leads to, with `O_PATH`.
    pub fn follow(&self, link: &str) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(openat(&self.folder, link, flags, Mode::empty())?)
    }

    /// The path of a file that this process has open.
    pub fn path_of(&self, file: BorrowedFd) -> io::Result<PathBuf> {
        let link = format!("self/fd/{}", file.as_raw_fd());
        let path = readlinkat(&self.folder, link, Vec::new())?;
        Ok(OsString::from_vec(path.into_bytes()).into())
    }

    fn children(&self, pid: i32) -> io::Result<Vec<i32>> {
        let Some(threads) = unless_gone(self.numeric_entries(&format!("{pid}/task")))? else {
            return self.check_gone(pid).map(|()| Vec::new());
        };
        let mut children = Vec::new();
        for thread in threads {
            let listed = unless_gone(self.read(&format!("{pid}/task/{thread}/children")))?;
            children.extend(numbers(&listed.unwrap_or_default()));
        }
        Ok(children)
    }

    /// Fails if `pid` is alive although `/proc` does not list it. `hidepid` hides an undumpable
    /// process in that way.
    fn check_gone(&self, pid: i32) -> io::Result<()> {
        let is_alive = || Pid::from_raw(pid).is_some_and(|pid| test_kill_process(pid).is_ok());
        if self.has_hosts_pids() && is_alive() && self.read(&format!("{pid}/stat")).is_err() {
            // A process that is being reaped is briefly in that state too.
            std::thread::sleep(std::time::Duration::from_millis(5));
            if is_alive() {
                return Err(io::Error::other("one of them is hidden in /proc"));
            }
        }
        Ok(())
    }

    /// The entries of `folder` whose names are numbers: pids or thread ids.
    pub fn numeric_entries(&self, folder: &str) -> io::Result<Vec<i32>> {
        let folder = openat(
            &self.folder,
            folder,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let mut numbers = Vec::new();
        for entry in Dir::new(folder)? {
            numbers.extend(
                entry?
                    .file_name()
                    .to_str()
                    .ok()
                    .and_then(|name| name.parse::<i32>().ok()),
            );
        }
        Ok(numbers)
    }

    pub fn open(&self, path: &str) -> io::Result<File> {
        Ok(openat(&self.folder, path, OFlags::CLOEXEC, Mode::empty())?.into())
    }

    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        self.read_up_to(path, u64::MAX)
    }

    pub fn read_up_to(&self, path: &str, limit: u64) -> io::Result<Vec<u8>> {
        let file = self.open(path)?;
        let mut content = Vec::with_capacity(4096);
        file.take(limit).read_to_end(&mut content)?;
        Ok(content)
    }
}

pub fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
        result => result.map(Some),
    }
}

/// The rest of the line that starts with `key`. The kernel escapes a newline in a process's name,
/// so a name cannot forge such a line.
pub fn line_after<'a>(file: &'a [u8], key: &str) -> Option<&'a [u8]> {
    file.split(|byte| *byte == b'\n')
        .find_map(|line| line.strip_prefix(key.as_bytes()))
}

/// A field of `/proc/PID/stat`, numbered as in proc_pid_stat(5). The second field is a name that the
/// process chose, which may hold anything, so the count starts after its last parenthesis.
pub fn stat_text(stat: &[u8], number: usize) -> Option<&str> {
    let rest = stat.rsplit(|byte| *byte == b')').next()?;
    let mut fields = str::from_utf8(rest).ok()?.split_ascii_whitespace();
    fields.nth(number - 3)
}

/// Like [`stat_text`], for a number.
pub fn stat_field(stat: &[u8], number: usize) -> Option<u64> {
    stat_text(stat, number)?.parse().ok()
}

/// A process's pid in each PID namespace, from the namespace of this `/proc` inwards.
fn pids(status: &[u8]) -> Vec<i32> {
    numbers(line_after(status, "NSpid:").unwrap_or_default())
}

pub fn numbers(text: &[u8]) -> Vec<i32> {
    String::from_utf8_lossy(text)
        .split_whitespace()
        .flat_map(str::parse)
        .collect()
}
