//! cgroup v2: each call gets a group of its own, under one that was delegated to us. No other is
//! ever written to.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Limits;
use crate::error::{Fault, Step};
use crate::watch::procfs::Procfs;

const MOUNT: &str = "/sys/fs/cgroup";
/// A group that holds processes can give its children no controller, so ours move into this one.
const SUPERVISOR: &str = "supervisor";
const CALL: &str = "call-";
/// How systemd marks the group of a unit with `Delegate=yes`.
const MARKS: [&str; 2] = ["user.delegate", "trusted.delegate"];
/// How many milliseconds a group is given to empty.
const EMPTY_WAIT: u32 = 200;
/// The most descriptors that go with a call.
pub(crate) const MAX_HANDLES: usize = 4;

/// A group that is ours to divide.
#[derive(Debug)]
pub struct Cgroup {
    path: PathBuf,
    pub(crate) controllers: Controllers,
    /// Locked, to tell other supervisors that the calls' groups in it are not stale.
    _folder: File,
}

/// What a group can limit. Any group counts CPU time, and can be killed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Controllers {
    pub memory: bool,
    pub pids: bool,
}

impl Cgroup {
    /// The group that systemd has delegated to this process's unit, if it has.
    pub fn delegated() -> Option<PathBuf> {
        let own = own_path()?;
        let unit = if own.ends_with(SUPERVISOR) {
            own.parent()?
        } else {
            &own
        };
        let is_marked = |mark| {
            let mut value = [0];
            rustix::fs::getxattr(unit, mark, &mut value).is_ok() && value == *b"1"
        };
        MARKS.into_iter().any(is_marked).then(|| unit.into())
    }

    /// Takes the group at `path` into use. If this process is in it, it moves one level down.
    pub fn at(path: &Path) -> Result<Self, Fault> {
        Self::open(path).step(format_args!("use the cgroup {}", path.display()))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn open(path: &Path) -> io::Result<Self> {
        let (path, folder) = (path.canonicalize()?, File::open(path)?);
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
        vacate(&path)?;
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

        // A supervisor that was killed leaves the empty groups of its calls.
        if folder.try_lock().is_ok() {
            let entries = fs::read_dir(&path)?.flatten();
            for stale in
                entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(CALL))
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

    /// A new group for one call, and the handles for [`Member::join`]. The kernel checks the rights of
    /// whoever opened them, so the program needs none.
    pub(crate) fn leaf(&self, limits: &Limits) -> io::Result<(Leaf, Vec<OwnedFd>)> {
        let leaf = Leaf(
            tempfile::Builder::new()
                .prefix(CALL)
                .tempdir_in(&self.path)?
                .keep(),
        );
        let path = &leaf.0;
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
        Ok((leaf, handles.into_iter().map(Into::into).collect()))
    }
}

/// One call's group, as the supervisor holds it. Dropping it kills and removes it.
pub(crate) struct Leaf(PathBuf);

impl Drop for Leaf {
    fn drop(&mut self) {
        for _ in 0..EMPTY_WAIT {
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

/// One call's group, as its init holds it. Init itself stays outside.
pub(crate) struct Member {
    pub has: Controllers,
    kill: File,
    cpu: File,
    memory_events: Option<File>,
}

impl Member {
    /// Moves this process into the group whose handles come next in `fds`.
    pub fn join(has: Controllers, fds: &mut impl Iterator<Item = OwnedFd>) -> io::Result<Self> {
        let mut next = || {
            fds.next()
                .map(File::from)
                .ok_or(io::Error::from_raw_os_error(libc::EMFILE))
        };
        next()?.write_all(b"0")?;
        Ok(Self {
            has,
            kill: next()?,
            cpu: next()?,
            memory_events: has.memory.then(next).transpose()?,
        })
    }

    pub fn kill(&self) -> io::Result<()> {
        (&self.kill).write_all(b"1")
    }

    pub fn cpu(&self) -> io::Result<Duration> {
        figure(&self.cpu, "usage_usec").map(Duration::from_micros)
    }

    /// `None` if the group does not limit memory.
    pub fn ran_out_of_memory(&self) -> io::Result<Option<bool>> {
        let events = self.memory_events.as_ref();
        events
            .map(|events| Ok(figure(events, "oom")? > 0))
            .transpose()
    }
}

fn own_path() -> Option<PathBuf> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    Some(Path::new(MOUNT).join(path))
}

/// Moves this process and its helpers out of `group`. Anyone else's process is not ours to move.
fn vacate(group: &Path) -> io::Result<()> {
    let (procfs, own) = (Procfs::host()?, std::process::id() as i32);
    // A helper may fork meanwhile.
    for _ in 0..EMPTY_WAIT {
        let listed = fs::read_to_string(group.join("cgroup.procs"))?;
        let pids: Vec<i32> = listed.lines().flat_map(str::parse).collect();
        let is_foreign = |pid: &&i32| {
            **pid != own
                && !procfs.descends(**pid, own)
                && (**pid == 0 || Path::new(&format!("/proc/{pid}")).exists())
        };
        if pids.is_empty() {
            return Ok(());
        } else if let Some(other) = pids.iter().find(is_foreign) {
            return Err(io::Error::other(format!(
                "it holds another program's process, {other}"
            )));
        }
        let supervisor = group.join(SUPERVISOR);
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

/// The number after `key` in a file of such lines.
fn figure(file: &File, key: &str) -> io::Result<u64> {
    let mut bytes = [0; 512];
    let length = file.read_at(&mut bytes, 0)?;
    let text = String::from_utf8_lossy(&bytes[..length]);
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok());
    value.ok_or(io::ErrorKind::InvalidData.into())
}
