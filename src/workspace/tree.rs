//! A folder that is reached by descriptor. No symlink in it is followed, as others may be changing it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

use rustix::fs::{
    self, AtFlags, FileType, Mode, OFlags, RenameFlags, ResolveFlags, Stat, Timespec, Timestamps,
};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

const SECOND: i64 = 1_000_000_000;
/// The most that is waited for a file system's clock.
const MAX_TICK: Duration = Duration::from_millis(2100);
const MAX_WAIT_FOR_WRITERS: Duration = Duration::from_secs(1);

pub struct Tree {
    pub path: PathBuf,
    handle: OwnedFd,
}

/// What `stat` says of a path. No program can set `changed`, so an equal stamp means an untouched file.
// Stored, so its fields and their order must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Stamp {
    pub mode: u32,
    pub owner: (u32, u32),
    pub size: u64,
    pub inode: u64,
    /// In nanoseconds since 1970, as is `changed`.
    pub modified: i64,
    pub changed: i64,
}

impl Stamp {
    #[allow(
        clippy::unnecessary_cast,
        reason = "the fields' types differ between architectures"
    )]
    pub fn new(status: &Stat) -> Self {
        Self {
            mode: status.st_mode,
            owner: (status.st_uid, status.st_gid),
            size: status.st_size as u64,
            inode: status.st_ino as u64,
            modified: nanoseconds(status.st_mtime as i64, status.st_mtime_nsec as i64),
            changed: nanoseconds(status.st_ctime as i64, status.st_ctime_nsec as i64),
        }
    }

    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(Self::new(&fs::fstat(file)?))
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_folder(&self) -> bool {
        self.kind().is_dir()
    }

    pub fn is_file(&self) -> bool {
        self.kind().is_file()
    }

    pub fn permissions(&self) -> u32 {
        self.mode & 0o777
    }

    /// The time from which another change would get another stamp. A round time may be from a coarse file system.
    pub fn settles(&self) -> i64 {
        let grain = match self.changed {
            time if time % SECOND == 0 => 2 * SECOND,
            time if time % (SECOND / 100) == 0 => SECOND / 100,
            _ => 1,
        };
        self.changed.saturating_add(grain)
    }
}

fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds.saturating_mul(SECOND).saturating_add(fraction)
}

/// The time that the kernel would give a file now.
pub fn now() -> i64 {
    let time = clock_gettime(ClockId::RealtimeCoarse);
    nanoseconds(time.tv_sec, time.tv_nsec)
}

/// Waits until a change to any of these files would show in its stamp. A second change within one tick of the clock
/// would not. A time far ahead is from another clock, and is not waited for.
pub fn wait_until_settled<'a>(stamps: impl Iterator<Item = &'a Stamp>) {
    let horizon = now() + MAX_TICK.as_nanos() as i64;
    let latest = stamps
        .map(Stamp::settles)
        .filter(|time| *time <= horizon)
        .max();
    let began = Instant::now();
    while latest.is_some_and(|time| now() < time) && began.elapsed() < MAX_TICK {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Timestamps that set only the time of modification.
pub fn modified_at(time: i64) -> Timestamps {
    Timestamps {
        last_access: Timespec {
            tv_sec: 0,
            tv_nsec: fs::UTIME_OMIT,
        },
        last_modification: Timespec {
            tv_sec: time.div_euclid(SECOND),
            tv_nsec: time.rem_euclid(SECOND),
        },
    }
}

/// The folder that a relative path is in. It is empty at the top.
pub fn parent_of(path: &OsStr) -> &OsStr {
    Path::new(path).parent().unwrap_or("".as_ref()).as_os_str()
}

/// The folders that a relative path is in, nearest first, without the top.
pub fn folders_above(path: &OsStr) -> impl Iterator<Item = &OsStr> {
    let above = Path::new(path).ancestors().skip(1).map(Path::as_os_str);
    above.filter(|folder| !folder.is_empty())
}

/// Whether `error` says that a path is not there, or leads through a file or a symlink.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
    )
}

/// Adds the path that `error` is about to its message.
pub fn at(path: &OsStr) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{path:?}: {error}"))
}

impl Tree {
    /// `path` is canonical.
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self {
            handle: fs::openat2(
                fs::CWD,
                path,
                flags,
                Mode::empty(),
                ResolveFlags::NO_SYMLINKS,
            )?,
            path: path.into(),
        })
    }

    fn open_within(&self, path: &OsStr, flags: OFlags) -> io::Result<File> {
        let path = if path.is_empty() { ".".as_ref() } else { path };
        let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH;
        Ok(fs::openat2(
            &self.handle,
            path,
            flags | OFlags::CLOEXEC,
            Mode::empty(),
            resolve,
        )?
        .into())
    }

    pub fn folder(&self, path: &OsStr) -> io::Result<File> {
        self.open_within(path, OFlags::DIRECTORY)
    }

    /// Opens a regular file for reading. Anything else counts as not there.
    pub fn file(&self, path: &OsStr) -> io::Result<File> {
        let file = self.open_within(path, OFlags::NONBLOCK | OFlags::NOCTTY)?;
        if !file.metadata()?.is_file() {
            return Err(Errno::NOENT.into());
        }
        Ok(file)
    }

    /// A handle on the folder that `path` is in, and its name there.
    pub fn parent<'a>(&self, path: &'a OsStr) -> io::Result<(File, &'a OsStr)> {
        let name = Path::new(path)
            .file_name()
            .ok_or(io::ErrorKind::InvalidInput)?;
        Ok((
            self.open_within(parent_of(path), OFlags::PATH | OFlags::DIRECTORY)?,
            name,
        ))
    }

    /// `None` if nothing is there.
    pub fn stamp(&self, path: &OsStr) -> io::Result<Option<Stamp>> {
        match self.open_within(path, OFlags::PATH | OFlags::NOFOLLOW) {
            Ok(handle) => Stamp::of(handle).map(Some),
            Err(error) if is_gone(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// When the entry was created, as a time of [`Stamp`]. Not every file system keeps that.
    pub fn born(&self, path: &OsStr) -> Option<i64> {
        let handle = self
            .open_within(path, OFlags::PATH | OFlags::NOFOLLOW)
            .ok()?;
        let born = handle.metadata().ok()?.created().ok()?;
        born.duration_since(UNIX_EPOCH)
            .ok()?
            .as_nanos()
            .try_into()
            .ok()
    }

    pub fn is_open_for_writing(&self, path: &OsStr) -> bool {
        self.file(path)
            .is_ok_and(sandbox_runner::is_open_for_writing)
    }

    /// Gives the programs that have any of these files open for writing a moment to finish.
    pub fn wait_for_writers<'a>(&self, paths: impl Iterator<Item = &'a OsStr>) {
        let began = Instant::now();
        for path in paths {
            while began.elapsed() < MAX_WAIT_FOR_WRITERS && self.is_open_for_writing(path) {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }

    /// Fails if something is at `to`.
    pub fn rename_to_new(&self, from: &OsStr, to: &OsStr) -> io::Result<()> {
        let (old_folder, old_name) = self.parent(from)?;
        let (folder, name) = self.parent(to)?;
        match fs::renameat_with(&old_folder, old_name, &folder, name, RenameFlags::NOREPLACE) {
            // NFS has no such flag.
            Err(Errno::INVAL) if self.stamp(to)?.is_none() => {
                Ok(fs::renameat(old_folder, old_name, folder, name)?)
            }
            renamed => Ok(renamed?),
        }
    }

    pub fn read_link(&self, path: &OsStr) -> io::Result<OsString> {
        let (folder, name) = self.parent(path)?;
        Ok(OsString::from_vec(
            fs::readlinkat(folder, name, Vec::new())?.into_bytes(),
        ))
    }

    /// The names in a folder.
    pub fn list(&self, path: &OsStr) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        for entry in fs::Dir::new(self.folder(path)?)? {
            let name = OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
            if name != "." && name != ".." {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// Removes whatever is at `path`, with all that is in it. This is only for a private copy.
    pub fn remove_all(&self, path: &OsStr) -> io::Result<()> {
        let removed = self.parent(path).and_then(|(folder, name)| {
            match fs::unlinkat(folder, name, AtFlags::empty()) {
                Err(Errno::ISDIR) => sandbox_runner::remove_folder(&self.path.join(path)),
                removed => Ok(removed?),
            }
        });
        removed.or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) })
    }
}
