//! Copies an untrusted file or folder tree. It works by descriptor and follows no symlink, so that
//! nothing outside the tree is read.

use std::collections::HashSet;
use std::ffi::CStr;
use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, mkdirat, openat, readlinkat, statat, symlinkat,
};

use super::SCRATCH_PREFIX;

/// The limits on a copy's size, entries and depth, because the folder is untrusted.
const COPY_BYTES: u64 = 256 << 20;
const COPY_ENTRIES: u64 = 65536;
const COPY_DEPTH: usize = 64;

/// A folder, and a name in it.
type Place<'a> = (BorrowedFd<'a>, &'a CStr);

/// How much may still be copied.
#[derive(Clone, Copy)]
pub struct Room {
    pub bytes: u64,
    pub entries: u64,
}

impl Room {
    /// Takes the room for one entry.
    pub fn take(&mut self, bytes: u64) -> io::Result<()> {
        self.entries = self.entries.checked_sub(1).ok_or_else(too_large)?;
        self.bytes = self.bytes.checked_sub(bytes).ok_or_else(too_large)?;
        Ok(())
    }
}

pub struct Copier {
    /// The device and inode of each folder that is left empty, and of each file that is left empty
    /// and closed.
    hidden: Vec<(u64, u64)>,
    room: Room,
    /// Whether the copy keeps modes, and fails on what it cannot hold. Otherwise that is left out.
    is_faithful: bool,
    /// The device and inode of each file so far that has several names.
    linked: HashSet<(u64, u64)>,
}

impl Copier {
    /// For a program that does not own the copy. Everything in it is world-readable, which is safe
    /// because no other user can reach it.
    pub fn for_all(hidden: &[PathBuf]) -> Self {
        let room = Room {
            bytes: COPY_BYTES,
            entries: COPY_ENTRIES,
        };
        Self {
            is_faithful: false,
            ..Self::for_owner(hidden, room)
        }
    }

    /// For a program that owns the copy, and takes it for the original.
    pub fn for_owner(hidden: &[PathBuf], room: Room) -> Self {
        let hidden = hidden.iter().filter_map(|path| rustix::fs::stat(path).ok());
        Self {
            hidden: hidden
                .map(|status| (status.st_dev, status.st_ino))
                .collect(),
            room,
            is_faithful: true,
            linked: HashSet::new(),
        }
    }

    /// Copies what is in the folder `from` into the folder `to`.
    pub fn copy(mut self, from: BorrowedFd, to: BorrowedFd) -> io::Result<()> {
        self.folder(open_folder(from, c".")?.as_fd(), to, COPY_DEPTH)
    }

    pub fn copy_entry(mut self, from: Place, to: Place) -> io::Result<()> {
        self.entry(from, to, COPY_DEPTH)
    }

    fn folder(&mut self, from: BorrowedFd, to: BorrowedFd, depth: usize) -> io::Result<()> {
        let depth = depth.checked_sub(1).ok_or_else(too_large)?;
        for entry in Dir::read_from(from)? {
            let entry = entry?;
            let name = entry.file_name();
            let is_scratch = name.to_bytes().starts_with(SCRATCH_PREFIX.as_bytes());
            if name != c"." && name != c".." && !is_scratch {
                self.entry((from, name), (to, name), depth)?;
            }
        }
        Ok(())
    }

    fn entry(&mut self, (from, name): Place, (to, new): Place, depth: usize) -> io::Result<()> {
        let status = statat(from, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = FileType::from_raw_mode(status.st_mode);
        let inode = (status.st_dev, status.st_ino);
        // This process may be able to read what even the owner cannot.
        let needed = if kind.is_dir() && self.is_faithful {
            0o500
        } else {
            0o400
        };
        let is_closed = status.st_mode & needed != needed;
        let is_hidden = self.hidden.contains(&inode);
        if self.is_faithful && !is_hidden {
            let is_special = !(kind.is_file() || kind.is_dir() || kind.is_symlink());
            let is_second_name =
                kind.is_file() && status.st_nlink > 1 && !self.linked.insert(inode);
            if is_closed || is_special || is_second_name {
                return Err(io::ErrorKind::Unsupported.into());
            }
        }
        let is_hidden = is_hidden || is_closed;
        let size = if kind.is_file() && !is_hidden {
            status.st_size as u64
        } else {
            0
        };
        self.room.take(size)?;
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let create = || {
            openat(
                to,
                new,
                flags | OFlags::WRONLY | OFlags::CREATE,
                Mode::empty(),
            )
        };
        let (original, copy) = match kind {
            FileType::Directory if is_hidden => return Ok(mkdirat(to, new, Mode::from(0o755))?),
            FileType::RegularFile if is_hidden => return Ok(create().map(drop)?),
            FileType::Directory => {
                mkdirat(to, new, Mode::RWXU)?;
                let original = open_folder(from, name)?;
                let copy = open_folder(to, new)?;
                self.folder(original.as_fd(), copy.as_fd(), depth)?;
                (File::from(original), File::from(copy))
            }
            FileType::RegularFile => {
                let original = File::from(openat(from, name, flags, Mode::empty())?);
                let mut copy = File::from(create()?);
                io::copy(&mut (&original).take(size), &mut copy)?;
                (original, copy)
            }
            FileType::Symlink => {
                return Ok(symlinkat(readlinkat(from, name, Vec::new())?, to, new)?);
            }
            _ => return Ok(()),
        };
        let mode = match status.st_mode {
            mode if self.is_faithful && kind.is_dir() => mode & 0o3777,
            mode if self.is_faithful => mode & 0o777,
            mode if mode & 0o100 == 0 => 0o644,
            _ => 0o755,
        };
        copy.set_permissions(Permissions::from_mode(mode))?;
        copy.set_modified(original.metadata()?.modified()?)
    }
}

fn too_large() -> io::Error {
    io::Error::other("it is too large or too deep to be copied")
}

fn open_folder(parent: BorrowedFd, name: &CStr) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_copy_is_readable_keeps_execute_bits_and_follows_no_link() {
        let [from, to, outside] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        fs::write(outside.path().join("secret"), "secret").unwrap();
        symlink(outside.path(), from.path().join("link")).unwrap();
        fs::create_dir(from.path().join("bin")).unwrap();
        let script = from.path().join("bin/run");
        fs::write(&script, "echo").unwrap();
        fs::set_permissions(&script, fs::Permissions::from_mode(0o4700)).unwrap();

        let open = |folder: &tempfile::TempDir| OwnedFd::from(File::open(folder).unwrap());
        Copier::for_all(&[])
            .folder(open(&from).as_fd(), open(&to).as_fd(), 2)
            .unwrap();

        let copied = to.path().join("bin/run");
        assert_eq!(fs::read(&copied).unwrap(), b"echo");
        assert_eq!(
            copied.metadata().unwrap().permissions().mode() & 0o7700,
            0o700
        );
        assert_eq!(
            fs::read_link(to.path().join("link")).unwrap(),
            outside.path()
        );
        let shallow = tempfile::tempdir().unwrap();
        assert!(
            Copier::for_all(&[])
                .folder(open(&from).as_fd(), open(&shallow).as_fd(), 1)
                .is_err()
        );
    }
}
