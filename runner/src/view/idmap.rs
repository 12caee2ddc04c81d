//! When the supervisor is root, lets the unprivileged program use a folder that only its owner can.
//!
//! An idmapped mount shows the owner's files as the program's. If the file system does not support
//! idmapped mounts, the program's own folder is copied instead.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, mkdirat, openat, readlinkat, statat, symlinkat,
};
use rustix::mount::MountAttrFlags;

use super::{Owner, clone_tree, new_tmpfs, open_path};
use crate::identity::IdMaps;
use crate::sys::{MountAttributes, set_mount_attributes};

/// The limits on a copy's size, entries and depth, because the folder is untrusted.
const COPY_BYTES: u64 = 256 << 20;
pub const COPY_ENTRIES: u64 = 65536;
pub const COPY_DEPTH: usize = 64;

/// A detached mount of `source`, idmapped so that the program can use it as its owner could. If
/// idmapping fails, this is a copy of the program's own folder, or a plain clone of any other.
/// `None` if this process may not clone mounts.
pub fn clone_idmapped(
    source: &Path,
    set: MountAttrFlags,
    owner: Owner,
    maps: &IdMaps,
) -> io::Result<Option<OwnedFd>> {
    let handle = open_path(source)?;
    // Root in a container may have no right to mount outside a user namespace of its own.
    let Ok(tree) = clone_tree(&handle, set) else {
        return Ok(None);
    };
    let status = rustix::fs::fstat(&handle)?;
    let mapped = maps.get(status.st_uid, status.st_gid).and_then(|map| {
        let id_map = Some(map.as_fd());
        set_mount_attributes(
            tree.as_fd(),
            MountAttributes {
                set,
                id_map,
                recursive: true,
            },
        )
    });
    match mapped {
        Err(_) if owner == Owner::Program => copy(handle.as_fd(), set).map(Some),
        _ => Ok(Some(tree)),
    }
}

fn copy(source: BorrowedFd, set: MountAttrFlags) -> io::Result<OwnedFd> {
    let copy = new_tmpfs(&[])?;
    Copier::new(&[]).copy(source, copy.as_fd())?;
    set_mount_attributes(
        copy.as_fd(),
        MountAttributes {
            set,
            id_map: None,
            recursive: false,
        },
    )?;
    Ok(copy)
}

/// Copies a folder tree. It works by descriptor and follows no symlink, so that root reads nothing
/// outside the folder. Everything in the copy is world-readable, which is safe because no other
/// user can reach the copy.
pub struct Copier {
    /// The device and inode of each file and folder that is left empty.
    hidden: Vec<(u64, u64)>,
    bytes_left: u64,
    entries_left: u64,
}

impl Copier {
    pub fn new(hidden: &[PathBuf]) -> Self {
        let hidden = hidden.iter().filter_map(|path| rustix::fs::stat(path).ok());
        Self {
            hidden: hidden
                .map(|status| (status.st_dev, status.st_ino))
                .collect(),
            bytes_left: COPY_BYTES,
            entries_left: COPY_ENTRIES,
        }
    }

    pub fn copy(mut self, from: BorrowedFd, to: BorrowedFd) -> io::Result<()> {
        self.folder(open_folder(from, c".")?, to, COPY_DEPTH)
    }

    fn folder(&mut self, from: OwnedFd, to: BorrowedFd, depth: usize) -> io::Result<()> {
        let too_large = || io::Error::other("it is too large or too deep to be copied");
        let depth = depth.checked_sub(1).ok_or_else(too_large)?;
        for entry in Dir::read_from(&from)? {
            let entry = entry?;
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            self.entries_left = self.entries_left.checked_sub(1).ok_or_else(too_large)?;
            let status = statat(&from, name, AtFlags::SYMLINK_NOFOLLOW)?;
            let is_hidden = self.hidden.contains(&(status.st_dev, status.st_ino));
            match FileType::from_raw_mode(status.st_mode) {
                FileType::Directory => {
                    mkdirat(to, name, Mode::from(0o755))?;
                    if !is_hidden {
                        let inner = open_folder(to, name)?;
                        self.folder(open_folder(from.as_fd(), name)?, inner.as_fd(), depth)?;
                    }
                }
                FileType::RegularFile => {
                    let size = if is_hidden { 0 } else { status.st_size as u64 };
                    self.bytes_left = self.bytes_left.checked_sub(size).ok_or_else(too_large)?;
                    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
                    let original = File::from(openat(&from, name, flags, Mode::empty())?);
                    let mode = Mode::from(if status.st_mode & 0o100 == 0 {
                        0o644
                    } else {
                        0o755
                    });
                    let new = openat(to, name, flags | OFlags::WRONLY | OFlags::CREATE, mode)?;
                    io::copy(&mut original.take(size), &mut File::from(new))?;
                }
                FileType::Symlink => symlinkat(readlinkat(&from, name, Vec::new())?, to, name)?,
                _ => {}
            }
        }
        Ok(())
    }
}

fn open_folder(parent: BorrowedFd, name: &std::ffi::CStr) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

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
        Copier::new(&[])
            .folder(open(&from), open(&to).as_fd(), 2)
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
            Copier::new(&[])
                .folder(open(&from), open(&shallow).as_fd(), 1)
                .is_err()
        );
    }
}
