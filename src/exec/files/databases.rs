//! SQLite databases among a call's host files. A copy of one is only right if it has the database's side files, and if
//! no writer changes them meanwhile. So this process takes the locks of a SQLite reader until the copies are made.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, O_NOFOLLOW, O_NONBLOCK};
use sandbox_runner::{Access, Input, Node, Owner, View};
use walkdir::WalkDir;

use super::paths::{IN, resolve};
use crate::base::sync::wait_until;
use crate::exec::host::Host;
use crate::policy::protected::Protected;
use crate::result::{Code, Failure};

const HEADER: &[u8; 16] = b"SQLite format 3\0";
/// The write-ahead log, which has the newest rows.
const WAL: &str = "-wal";
/// What undoes a write that was cut short.
const JOURNAL: &str = "-journal";
/// The log's index, which SQLite rebuilds from the log.
const INDEX: &str = "-shm";

/// The start and length of a range that SQLite locks. These are from its `os.h` and `wal.c`.
type Range = (i64, i64);
/// A writer that waits for the readers to leave has this, which keeps new readers out.
const PENDING: Range = (0x4000_0000, 1);
/// A writer has this for as long as its journal is in use.
const RESERVED: Range = (0x4000_0001, 1);
/// While a reader has this, nobody commits without a log, and nobody removes the log.
const SHARED: Range = (0x4000_0002, 510);
/// In the index. The first byte holds checkpoints off, and the second keeps the log from starting over.
const LOG_READERS: Range = (123, 2);

const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
/// A folder with more entries than this is far too large to be copied.
const MAX_SEARCHED: usize = 5000;

/// What a database may not bring along.
pub struct Databases {
    protected: Protected,
    /// The supervisor's own folders and the files of its secrets.
    own: Vec<PathBuf>,
}

/// Holds writers off until it is dropped.
#[derive(Default)]
pub struct ReadLocks {
    files: Vec<File>,
    /// Each database's host path, and its modification time when it was locked.
    modified: Vec<(PathBuf, SystemTime)>,
}

impl Databases {
    pub fn new(protected: &Protected, host: &Host) -> Self {
        let mut own = host.private_folders();
        if let Ok(config) = host.config() {
            own.extend(config.secret_files().map(PathBuf::from));
        }
        Self {
            protected: protected.clone(),
            own,
        }
    }

    /// Locks each database among the host files of `view`, and adds the side files that it has at that moment.
    pub fn lock(&self, view: &mut View, inline: &[Input]) -> Result<ReadLocks, Failure> {
        let own = Vec::from_iter(self.own.iter().map(|path| resolve(path)));
        let is_withheld = |top: &Path, path: &Path| {
            self.protected.hides(top, path) || own.iter().any(|own| path.starts_with(own))
        };
        let binds = view
            .binds()
            .filter(|(at, ..)| at.parent() == Some(IN.as_ref()));
        let inputs =
            Vec::from_iter(binds.map(|(at, source, ..)| (at.to_owned(), source.to_owned())));
        let mut locks = ReadLocks::default();
        let mut unchanged = Vec::new();
        for (top_at, top) in &inputs {
            let walk = WalkDir::new(top).into_iter();
            let shown =
                walk.filter_entry(|entry| entry.depth() == 0 || !is_withheld(top, entry.path()));
            let files = shown.take(MAX_SEARCHED).flatten();
            for entry in files.filter(|entry| entry.file_type().is_file()) {
                let path = entry.path();
                let Some(database) = open_database(path) else {
                    continue;
                };
                let within = path.strip_prefix(top).unwrap_or(path);
                let at = PathBuf::from_iter(top_at.iter().chain(within));
                let cannot_read = |error| {
                    let failure = Code::START_FAILED
                        .because(format!("cannot copy the database {path:?}: {error}"));
                    failure.suggest("Try again, or pass a backup of it.")
                };
                let sides = locks.add(database, path).map_err(cannot_read)?;
                let modified = path.metadata().and_then(|status| status.modified());
                let modified = modified.map_err(cannot_read)?;
                locks.modified.push((path.into(), modified));
                unchanged.push((at.clone().into(), modified));

                for suffix in sides {
                    let side = beside(path, suffix);
                    let side_at = beside(&at, suffix);
                    let refuse = |reason| {
                        Err(Code::INVALID_INPUT
                            .because(format!("the database {path:?} needs {side:?}, {reason}")))
                    };
                    if inputs.contains(&(side_at.clone(), side.clone())) {
                        continue;
                    } else if is_withheld(path.parent().unwrap_or(path), &side) {
                        return refuse("which is denied or hidden");
                    } else if entry.depth() > 0 {
                        continue;
                    } else if view.get(&side_at).is_some()
                        || inline.iter().any(|input| input.path == side_at)
                    {
                        return refuse("and another input has that name");
                    }
                    let bind = Node::Bind {
                        source: side.into(),
                        access: Access::Read,
                        owner: Owner::Operator,
                    };
                    view.insert(side_at, bind);
                }
            }
        }
        if !unchanged.is_empty() {
            view.insert(IN, Node::Inputs { unchanged });
        }
        Ok(locks)
    }
}

impl ReadLocks {
    /// Whether a database has changed all the same, as it can if it had no index to lock. It has one now, which stays
    /// for as long as these locks do.
    pub fn missed_a_write(&self) -> bool {
        self.modified.iter().any(|(path, then)| {
            let now = path.metadata().and_then(|status| status.modified());
            now.is_ok_and(|now| now != *then)
        })
    }

    /// Returns the suffixes of the side files that the database needs, which now cannot go away.
    fn add(&mut self, database: File, path: &Path) -> io::Result<Vec<&'static str>> {
        lock(&database, PENDING)?;
        lock(&database, SHARED)?;
        let _ = fcntl(
            &database,
            FcntlArg::F_OFD_SETLK(&request(libc::F_UNLCK, PENDING)),
        );
        // With no index, no connection is open. One that opens later can still make a checkpoint, which init notices.
        if let Ok(index) = open(&beside(path, INDEX)) {
            lock(&index, LOG_READERS)?;
            self.files.push(index);
        }
        let mut sides = Vec::from_iter(side_stamp(path, WAL).map(|_| WAL));
        // A live writer has not changed the database yet, and may remove its journal at any time.
        let journal = side_stamp(path, JOURNAL);
        if journal.is_some() && !has_writer(&database) && side_stamp(path, JOURNAL) == journal {
            sides.push(JOURNAL);
        }
        self.files.push(database);
        Ok(sides)
    }
}

/// The suffix and the path of each side file that the canonical `path` has now.
pub fn side_files(path: &Path) -> Vec<(&'static str, PathBuf)> {
    if open_database(path).is_none() {
        return Vec::new();
    }
    let suffixes = [WAL, JOURNAL].into_iter();
    let found = suffixes.filter(|suffix| side_stamp(path, suffix).is_some());
    found.map(|suffix| (suffix, beside(path, suffix))).collect()
}

/// `None` if there is no such side file. A symlink is not one, as it could lead to any file.
fn side_stamp(path: &Path, suffix: &str) -> Option<(i64, i64)> {
    let status = beside(path, suffix).symlink_metadata().ok()?;
    (status.is_file() && status.len() > 0).then(|| (status.ctime(), status.ctime_nsec()))
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn open(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(O_NOFOLLOW | O_NONBLOCK)
        .open(path)
}

fn open_database(path: &Path) -> Option<File> {
    let mut file = open(path).ok()?;
    let mut header = [0; HEADER.len()];
    file.read_exact(&mut header).ok()?;
    (header == *HEADER).then_some(file)
}

/// The lock belongs to `file`, so another descriptor of this process that closes does not drop it. Where the file
/// system has no locks, writers have none either, and only init's check is left.
fn lock(file: &File, range: Range) -> io::Result<()> {
    let is_free = || {
        let locked = fcntl(file, FcntlArg::F_OFD_SETLK(&request(libc::F_RDLCK, range)));
        !matches!(locked, Err(Errno::EAGAIN | Errno::EACCES))
    };
    if wait_until(LOCK_TIMEOUT, is_free) {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "a writer kept it locked for {LOCK_TIMEOUT:?}"
    )))
}

fn has_writer(database: &File) -> bool {
    let mut found = request(libc::F_RDLCK, RESERVED);
    let asked = fcntl(database, FcntlArg::F_OFD_GETLK(&mut found));
    asked.is_ok() && i32::from(found.l_type) != libc::F_UNLCK
}

fn request(kind: i32, (start, length): Range) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start,
        l_len: length,
        l_pid: 0,
    }
}
