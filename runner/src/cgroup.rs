//! cgroup v2: each call gets its own cgroup, under a cgroup that was delegated to the supervisor.
//! No cgroup outside the delegated one is ever written to.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::descriptors::next_fd;
use crate::error::{Fault, Step};
use crate::limits::Limits;
use crate::procfs::Procfs;

const MOUNT: &str = "/sys/fs/cgroup";
/// A cgroup that contains processes cannot enable controllers for its children, so the supervisor
/// and its helpers move into a child with this name.
const SUPERVISOR_GROUP: &str = "supervisor";
const CALL_PREFIX: &str = "call-";
/// The extended attributes with which systemd marks the cgroup of a unit that has `Delegate=yes`.
const DELEGATE_XATTRS: [&str; 2] = ["user.delegate", "trusted.delegate"];
/// How many times to try to empty a cgroup. When removing one, the tries are a millisecond apart.
const EMPTY_TRIES: u32 = 200;
/// The most cgroup descriptors that are sent with a call.
pub(crate) const MAX_HANDLES: usize = 4;

/// A delegated cgroup, under which each call's cgroup is created.
#[derive(Debug)]
pub struct Cgroup {
    path: PathBuf,
    pub(crate) controllers: Controllers,
    /// Holds a shared lock, which tells other supervisors that the calls' cgroups here are not
    /// stale.
    _folder: File,
}

/// The controllers that are enabled. Counting CPU time and killing need no controller.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Controllers {
    pub memory: bool,
    pub pids: bool,
}

impl Cgroup {
    /// The cgroup that systemd has delegated to this process's unit, if there is one.
    pub fn delegated() -> Option<PathBuf> {
        let own = own_path()?;
        let unit = if own.ends_with(SUPERVISOR_GROUP) {
            own.parent()?
        } else {
            &own
        };
        let is_marked = |mark| {
            let mut value = [0];
            rustix::fs::getxattr(unit, mark, &mut value).is_ok() && value == *b"1"
        };
        DELEGATE_XATTRS
            .into_iter()
            .any(is_marked)
            .then(|| unit.into())
    }

    /// Prepares the cgroup at `path` for use. If this process is in it, the process moves to a
    /// child cgroup.
    pub fn at(path: &Path) -> Result<Self, Fault> {
        Self::open(path).step(format_args!("use the cgroup {}", path.display()))
    }

    /// The cgroup's canonical path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn open(path: &Path) -> io::Result<Self> {
        let canonical = path.canonicalize()?;
        let folder = File::open(path)?;
        let path = canonical;
        if nix::sys::statfs::fstatfs(&folder)?.filesystem_type()
            != nix::sys::statfs::CGROUP2_SUPER_MAGIC
        {
            return Err(io::Error::other("it is not in a cgroup v2 file system"));
        } else if !path.join("cgroup.kill").exists() {
            return Err(io::Error::other(
                "it is the root, or Linux is older than 5.14",
            ));
        }
        rustix::fs::access(&path, rustix::fs::Access::WRITE_OK)?;
        move_own_processes_out(&path)?;
        let offered = fs::read_to_string(path.join("cgroup.controllers"))?;
        let enable = |name| -> io::Result<_> {
            let is_offered = offered.split_whitespace().any(|offered| offered == name);
            if is_offered {
                set(&path, "cgroup.subtree_control", format!("+{name}"))?;
            }
            Ok(is_offered)
        };
        let controllers = Controllers {
            memory: enable("memory")?,
            pids: enable("pids")?,
        };

        // A supervisor that was killed leaves behind the empty cgroups of its calls.
        if folder.try_lock().is_ok() {
            let entries = fs::read_dir(&path)?.flatten();
            for stale in
                entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(CALL_PREFIX))
            {
                let _ = fs::remove_dir(stale.path());
            }
        }
        folder.lock_shared()?;
        Ok(Self {
            path,
            controllers,
            _folder: folder,
        })
    }

    /// Creates a cgroup for one call, and opens the descriptors for [`CgroupHandles::join`]. The
    /// kernel checks the rights of the process that opened them, so the program needs no rights of
    /// its own.
    pub(crate) fn create_for_call(
        &self,
        limits: &Limits,
    ) -> io::Result<(CallCgroup, Vec<OwnedFd>)> {
        let group = CallCgroup(
            tempfile::Builder::new()
                .prefix(CALL_PREFIX)
                .tempdir_in(&self.path)?
                .keep(),
        );
        let path = &group.0;
        let writable = |name| File::options().write(true).open(path.join(name));
        let mut handles = vec![
            writable("cgroup.procs")?,
            writable("cgroup.kill")?,
            File::open(path.join("cpu.stat"))?,
        ];
        if self.controllers.pids {
            set(path, "pids.max", limits.processes)?;
        }
        if self.controllers.memory {
            set(path, "memory.max", limits.memory)?;
            set(path, "memory.oom.group", 1)?;
            // A kernel without swap lacks the file.
            if path.join("memory.swap.max").exists() {
                set(path, "memory.swap.max", 0)?;
            }
            handles.push(File::open(path.join("memory.events"))?);
        }
        Ok((group, handles.into_iter().map(Into::into).collect()))
    }
}

/// The supervisor's handle on one call's cgroup. Dropping it kills the processes and removes the
/// cgroup.
pub(crate) struct CallCgroup(PathBuf);

impl Drop for CallCgroup {
    fn drop(&mut self) {
        for _ in 0..EMPTY_TRIES {
            match fs::remove_dir(&self.0) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    let _ = set(&self.0, "cgroup.kill", 1);
                    std::thread::sleep(Duration::from_millis(1));
                }
                _ => return,
            }
        }
    }
}

/// Init's descriptors for one call's cgroup. Init itself stays outside the cgroup.
pub(crate) struct CgroupHandles {
    pub controllers: Controllers,
    kill: File,
    cpu: File,
    memory_events: Option<File>,
}

impl CgroupHandles {
    /// Moves this process into the cgroup whose descriptors come next in `fds`.
    pub fn join(
        controllers: Controllers,
        fds: &mut impl Iterator<Item = OwnedFd>,
    ) -> io::Result<Self> {
        let mut next = || next_fd(fds).map(File::from);
        next()?.write_all(b"0")?;
        Ok(Self {
            controllers,
            kill: next()?,
            cpu: next()?,
            memory_events: controllers.memory.then(next).transpose()?,
        })
    }

    pub fn kill(&self) -> io::Result<()> {
        (&self.kill).write_all(b"1")
    }

    pub fn cpu(&self) -> io::Result<Duration> {
        read_counter(&self.cpu, "usage_usec").map(Duration::from_micros)
    }

    /// `None` if the cgroup does not limit memory.
    pub fn ran_out_of_memory(&self) -> io::Result<Option<bool>> {
        let events = self.memory_events.as_ref();
        events
            .map(|events| Ok(read_counter(events, "oom")? > 0))
            .transpose()
    }
}

fn own_path() -> Option<PathBuf> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    Some(Path::new(MOUNT).join(path))
}

/// Moves this process and its helpers from `group` to its child `supervisor`. Fails if `group`
/// contains another program's process, which is not ours to move.
fn move_own_processes_out(group: &Path) -> io::Result<()> {
    let procfs = Procfs::host()?;
    let own = std::process::id() as i32;
    // Repeat, because a helper may fork meanwhile.
    for _ in 0..EMPTY_TRIES {
        let listed = fs::read_to_string(group.join("cgroup.procs"))?;
        let pids: Vec<i32> = listed.lines().flat_map(str::parse).collect();
        let is_foreign = |pid: &&i32| {
            **pid != own
                && !procfs.is_descendant(**pid, own)
                && (**pid == 0 || Path::new(&format!("/proc/{pid}")).exists())
        };
        if pids.is_empty() {
            return Ok(());
        } else if let Some(other) = pids.iter().find(is_foreign) {
            return Err(io::Error::other(format!(
                "it holds another program's process, {other}"
            )));
        }
        let supervisor = group.join(SUPERVISOR_GROUP);
        fs::create_dir_all(&supervisor)?;
        for pid in pids {
            match set(&supervisor, "cgroup.procs", pid) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                moved => moved?,
            }
        }
    }
    Err(io::ErrorKind::ResourceBusy.into())
}

fn set(group: &Path, name: &str, value: impl ToString) -> io::Result<()> {
    let mut file = File::options().write(true).open(group.join(name))?;
    file.write_all(value.to_string().as_bytes())
}

/// Reads the number after `key` in a file of `key value` lines.
fn read_counter(file: &File, key: &str) -> io::Result<u64> {
    let mut bytes = [0; 512];
    let length = file.read_at(&mut bytes, 0)?;
    let text = String::from_utf8_lossy(&bytes[..length]);
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok());
    value.ok_or(io::ErrorKind::InvalidData.into())
}
