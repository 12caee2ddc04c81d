//! Stamps everything in a folder. Each call walks twice, so this is most of what a workspace costs.

use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread;

use rustix::fs::{AtFlags, RawDir, statat};
use rustix::io::Errno;

use super::tree::{Stamp, Tree, at, is_gone};

/// The most files and folders in a workspace.
pub const MAX_ENTRIES: u64 = 300_000;
/// The longest path within a workspace. It leaves room for the path of the copy.
pub const MAX_PATH: usize = 3000;
/// Bounds the memory for the paths.
const MAX_PATH_BYTES: u64 = 64 << 20;
const LISTING_BYTES: usize = 32 << 10;
const MAX_THREADS: usize = 4;
/// Fewer folders than this are not worth another thread.
const FOLDERS_PER_THREAD: usize = 8;

pub struct Entry {
    /// Relative to the top.
    pub path: OsString,
    pub stamp: Stamp,
    /// Whether it was not looked into.
    pub is_withheld: bool,
}

pub enum WalkError {
    TooMany,
    TooDeep,
    Io(io::Error),
}

impl From<io::Error> for WalkError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Says whether an entry is withheld. It is asked before a folder is opened.
type Withholds<'a> = &'a (dyn Fn(&OsStr, &Stamp) -> bool + Sync);

struct Walk<'a> {
    tree: &'a Tree,
    withholds: Withholds<'a>,
    entries: AtomicU64,
    path_bytes: AtomicU64,
}

/// What one thread found on one level.
#[derive(Default)]
struct Found {
    entries: Vec<Entry>,
    /// The positions of the level's folders that could not be listed.
    closed: Vec<usize>,
}

/// Every entry of `tree`, each after the folder that it is in. A folder that cannot be listed is withheld.
pub fn walk(tree: &Tree, withholds: Withholds) -> Result<Vec<Entry>, WalkError> {
    let walk = Walk {
        tree,
        withholds,
        entries: 0.into(),
        path_bytes: 0.into(),
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let mut entries = Vec::new();
    walk.list("".as_ref(), &mut entries)?;
    let mut level = 0..entries.len();
    while !level.is_empty() {
        let is_open = |position: &usize| {
            entries[*position].stamp.is_folder() && !entries[*position].is_withheld
        };
        let folders = Vec::from_iter(level.clone().filter(is_open));
        let next = AtomicUsize::new(0);
        let work = || {
            let mut found = Found::default();
            while let Some(&position) = folders.get(next.fetch_add(1, Relaxed)) {
                let path = &entries[position].path;
                match walk.list(path, &mut found.entries) {
                    Err(WalkError::Io(error))
                        if is_gone(&error) || error.kind() == io::ErrorKind::PermissionDenied =>
                    {
                        found.closed.push(position)
                    }
                    Err(WalkError::Io(error)) => return Err(at(path)(error).into()),
                    listed => listed?,
                }
            }
            Ok(found)
        };
        let threads = (folders.len() / FOLDERS_PER_THREAD)
            .min(cores)
            .min(MAX_THREADS);
        let all: Vec<Result<Found, WalkError>> = thread::scope(|scope| {
            // A thread that cannot be started leaves its work to the others.
            let helpers = Vec::from_iter(
                (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)),
            );
            let own = work();
            let joined = helpers.into_iter().map(|helper| {
                helper
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            joined.chain([own]).collect()
        });
        for found in all {
            let mut found = found?;
            entries.append(&mut found.entries);
            for position in found.closed {
                entries[position].is_withheld = true;
            }
        }
        level = level.end..entries.len();
    }
    Ok(entries)
}

impl Walk<'_> {
    fn list(&self, folder: &OsStr, entries: &mut Vec<Entry>) -> Result<(), WalkError> {
        let handle = self.tree.folder(folder)?;
        let mut buffer = [MaybeUninit::uninit(); LISTING_BYTES];
        let mut listing = RawDir::new(&handle, &mut buffer);
        while let Some(listed) = listing.next() {
            let listed = listed.map_err(io::Error::from)?;
            let name = listed.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            let stamp = match statat(&handle, name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(status) => Stamp::new(&status),
                Err(Errno::NOENT) => continue,
                Err(errno) => return Err(WalkError::Io(errno.into())),
            };
            let mut path = OsString::with_capacity(folder.len() + 1 + name.count_bytes());
            if !folder.is_empty() {
                path.push(folder);
                path.push("/");
            }
            path.push(OsStr::from_bytes(name.to_bytes()));
            if path.len() > MAX_PATH {
                return Err(WalkError::TooDeep);
            }
            if self.entries.fetch_add(1, Relaxed) >= MAX_ENTRIES
                || self.path_bytes.fetch_add(path.len() as u64, Relaxed) > MAX_PATH_BYTES
            {
                return Err(WalkError::TooMany);
            }
            let is_withheld = (self.withholds)(&path, &stamp);
            entries.push(Entry {
                path,
                stamp,
                is_withheld,
            });
        }
        Ok(())
    }
}
