//! Measuring scratch space that is a host folder, while the program changes it.

use std::collections::HashSet;
use std::ffi::CStr;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, Stat};
use rustix::io::Errno;

use super::site::{FOLDER, open_up};

/// Each level takes a descriptor. A deeper tree counts as too many files.
const MAX_DEPTH: usize = 256;
const BLOCK: u64 = 512;

/// What a call holds in files. Counting stops once there are too many.
pub struct Tally {
    pub bytes: u64,
    pub files: u64,
    most_files: u64,
    seen: HashSet<(u64, u64)>,
}

impl Tally {
    /// Counts all that is in `root` but its folder `inputs`, and the deleted files that `pids` hold.
    pub fn new(
        root: BorrowedFd,
        inputs: Option<&Path>,
        pids: &[i32],
        most_files: u64,
    ) -> io::Result<Self> {
        let mut tally = Self {
            bytes: 0,
            files: 0,
            most_files,
            seen: HashSet::new(),
        };
        if let Some(inputs) = inputs.and_then(Path::file_name) {
            tally.is_new(&fs::statat(root, inputs, AtFlags::SYMLINK_NOFOLLOW)?);
        }
        tally.walk(Dir::read_from(root)?, MAX_DEPTH)?;
        let device = fs::fstat(root)?.st_dev;
        for pid in pids {
            // A process that has gone, or has made itself undumpable, shows none.
            for entry in std::fs::read_dir(format!("/proc/{pid}/fd"))
                .into_iter()
                .flatten()
                .flatten()
            {
                let status = fs::stat(entry.path()).ok();
                let deleted =
                    status.filter(|status| status.st_nlink == 0 && status.st_dev == device);
                deleted.inspect(|status| _ = tally.count(status));
            }
        }
        Ok(tally)
    }

    pub fn is_out_of_files(&self) -> bool {
        self.files >= self.most_files
    }

    fn walk(&mut self, mut folder: Dir, depth: usize) -> io::Result<()> {
        if depth == 0 {
            self.files = self.most_files;
        }
        while let Some(entry) = folder.read().filter(|_| !self.is_out_of_files()) {
            let entry = entry?;
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            match self.visit(folder.fd()?, name) {
                Ok(Some(inner)) => self.walk(Dir::new(inner)?, depth - 1)?,
                // The program has just removed, replaced or closed it.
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
        // A folder that is closed to its owner would hide what it holds.
        if status.st_mode & 0o500 != 0o500 {
            return open_up(parent, name).map(Some);
        }
        fs::openat(parent, name, FOLDER, Mode::empty()).map(Some)
    }

    /// Whether it had not been counted under another name.
    fn count(&mut self, status: &Stat) -> bool {
        self.files += 1;
        let is_new = self.is_new(status);
        if is_new && FileType::from_raw_mode(status.st_mode).is_file() {
            // A disk's own records of a file are not the program's.
            let pages = (status.st_size as u64).next_multiple_of(8 * BLOCK);
            self.bytes += pages.min(status.st_blocks as u64 * BLOCK);
        }
        is_new
    }

    fn is_new(&mut self, status: &Stat) -> bool {
        self.seen.insert((status.st_dev, status.st_ino))
    }
}
