//! Measures scratch space that is a host folder, while the program is changing it.

use std::collections::HashSet;
use std::ffi::CStr;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, Stat};
use rustix::io::Errno;

use super::slot_folder::{FOLDER_FLAGS, chmod_and_open};

/// The walk holds one descriptor for each level. A deeper tree counts as too many files.
const MAX_DEPTH: usize = 256;
const BLOCK: u64 = 512;

/// The bytes and the number of a call's files. Counting stops at `max_files`.
pub struct DiskUsage {
    pub bytes: u64,
    pub files: u64,
    max_files: u64,
    seen: HashSet<(u64, u64)>,
}

/// The bytes that a regular file takes on its disk. The file system's own metadata blocks are not
/// charged to the program.
pub fn stored_bytes(length: u64, blocks: u64) -> u64 {
    let pages = length.next_multiple_of(8 * BLOCK);
    pages.min(blocks * BLOCK)
}

impl DiskUsage {
    /// Counts everything in `root`, and also the deleted files that
    /// `pids` still have open.
    pub fn new(root: BorrowedFd, pids: &[i32], max_files: u64) -> io::Result<Self> {
        let mut usage = Self {
            bytes: 0,
            files: 0,
            max_files,
            seen: HashSet::new(),
        };
        usage.walk(Dir::read_from(root)?, MAX_DEPTH)?;
        let device = fs::fstat(root)?.st_dev;
        for pid in pids {
            // A process that has exited, or has made itself undumpable, lists no descriptors.
            for entry in std::fs::read_dir(format!("/proc/{pid}/fd"))
                .into_iter()
                .flatten()
                .flatten()
            {
                if let Ok(status) = fs::stat(entry.path())
                    && status.st_nlink == 0
                    && status.st_dev == device
                {
                    usage.count(&status);
                }
            }
        }
        Ok(usage)
    }

    fn is_out_of_files(&self) -> bool {
        self.files >= self.max_files
    }

    fn walk(&mut self, mut folder: Dir, depth: usize) -> io::Result<()> {
        if depth == 0 {
            self.files = self.max_files;
        }
        while let Some(entry) = folder.read() {
            if self.is_out_of_files() {
                break;
            }
            let entry = entry?;
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            match self.visit(folder.fd()?, name) {
                Ok(Some(inner)) => self.walk(Dir::new(inner)?, depth - 1)?,
                // The program may have just removed or replaced the entry, or taken away its
                // permissions.
                Ok(None) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Counts one entry, and opens it if it is a folder.
    fn visit(&mut self, parent: BorrowedFd, name: &CStr) -> Result<Option<OwnedFd>, Errno> {
        let status = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if !self.count(&status) || !FileType::from_raw_mode(status.st_mode).is_dir() {
            return Ok(None);
        }
        // A folder that its owner cannot read or enter would hide its files from the count.
        if status.st_mode & 0o500 != 0o500 {
            return chmod_and_open(parent, name).map(Some);
        }
        fs::openat(parent, name, FOLDER_FLAGS, Mode::empty()).map(Some)
    }

    /// Counts one file. Returns `false` if it was already counted under another name.
    fn count(&mut self, status: &Stat) -> bool {
        self.files += 1;
        let is_new = self.seen.insert((status.st_dev, status.st_ino));
        if is_new && FileType::from_raw_mode(status.st_mode).is_file() {
            self.bytes += stored_bytes(status.st_size as u64, status.st_blocks as u64);
        }
        is_new
    }
}
