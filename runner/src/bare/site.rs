//! A slot's folder on the host. `call` in it mirrors the private parts of the view, and is made
//! anew for each call. `copy` is the program's own folder, if that had to be copied.
//!
//! Another call may have been granted the folder above, so nothing here follows a symlink.

use std::ffi::{CStr, CString};
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use rustix::fs::{AtFlags, Dir, Mode, OFlags, chmod, fstat, openat, symlinkat, unlinkat};
use rustix::io::Errno;

use super::reach::{binds, hidden};
use crate::error::{Error, Step};
use crate::view::lend::Copier;
use crate::view::{locate, locate_parent, make_folder, under};
use crate::{Node, Owner, View};

/// Where the folder goes if the supervisor's own choice will not do.
const BASES: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

pub(super) const FOLDER: OFlags = OFlags::DIRECTORY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);

pub struct Site {
    folder: PathBuf,
    /// The path of `call`.
    pub root: String,
    pub copy: Option<PathBuf>,
}

impl Site {
    pub fn new(view: &View, temporary: &Path, needs_copy: bool) -> Result<Self, Error> {
        let bases = [temporary].into_iter().chain(BASES.map(Path::new));
        let mut bases = bases
            .filter_map(|base| base.canonicalize().ok())
            .filter(|base| suits(base, view));
        let none = || {
            io::Error::other(
                "each of $TMPDIR, /tmp, /var/tmp and /dev/shm is closed or granted; set TMPDIR to another",
            )
        };
        let made = bases.next().ok_or_else(none).and_then(|base| {
            let mut builder = tempfile::Builder::new();
            builder
                .prefix("sandbox-")
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(base)
        });
        let folder = made
            .step("make a folder for scratch space")
            .map_err(Error::view)?
            .keep();
        let mut site = Self {
            root: folder.join("call").to_string_lossy().into(),
            copy: None,
            folder,
        };
        if let Some((_, source, ..)) =
            binds(view).find(|(.., owner)| needs_copy && *owner == Owner::Program)
        {
            let copy = site.copy.insert(site.folder.join("copy"));
            let copied = make_folder(copy).and_then(|()| {
                Copier::new(&hidden(view)).copy(locate(source)?.as_fd(), locate(copy)?.as_fd())
            });
            copied
                .step(format_args!("copy {}", source.display()))
                .map_err(Error::view)?;
        }
        Ok(site)
    }

    /// Makes `call`, and returns a handle that keeps it from being cleared.
    pub fn lay_out(&self, view: &View) -> io::Result<OwnedFd> {
        make_folder(self.root.as_ref())?;
        let handle = self.open()?;
        handle.lock_shared()?;
        let own = binds(view).find(|(.., owner)| *owner == Owner::Program);
        let is_own = |path: &Path| own.is_some_and(|(at, ..)| path.starts_with(at));
        let is_input = |path: &Path| path.parent() == view.inputs();
        for (path, node, _) in view.nested().filter(|(.., enclosing)| enclosing.is_none()) {
            let place = under(&self.root, path);
            let link = |target: PathBuf| {
                locate_parent(&place)
                    .and_then(|(folder, name)| Ok(symlinkat(target, folder, name)?))
            };
            match node {
                Node::Scratch | Node::Seeded | Node::Inputs => make_folder(&place),
                Node::Bind { source, .. } if is_own(path) => {
                    link(self.copy.clone().unwrap_or(source.into()))
                }
                Node::Bind { source, .. } if is_input(path) => link(source.into()),
                Node::Link(target) if is_own(target.as_ref()) => {
                    link(under(&self.root, target.as_ref()))
                }
                // The rest is the host's, and at its own path.
                _ => Ok(()),
            }?;
        }
        Ok(handle.into())
    }

    /// Removes `call`, once the supervisor has read what it wants of it.
    pub fn clear(&self) -> io::Result<()> {
        match self.open() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened?.lock()?,
        }
        remove(self.root.as_ref())
    }

    fn open(&self) -> io::Result<File> {
        let (parent, name) = locate_parent(self.root.as_ref())?;
        Ok(openat(parent, name, FOLDER, Mode::empty())?.into())
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = remove(&self.folder);
    }
}

/// A program can nest folders deeper than any path, stack or table of descriptors, and close them.
/// So this holds one at a time, and climbs back by `..`, which must be where it came from.
fn remove(top: &Path) -> io::Result<()> {
    let identity = |folder: &OwnedFd| fstat(folder).map(|status| (status.st_dev, status.st_ino));
    let (mut here, name) = locate_parent(top)?;
    // The folders still to be removed from here, and the same for each folder above.
    let (mut pending, mut above) = (vec![CString::new(name.as_bytes())?], Vec::new());
    loop {
        if let Some(name) = pending.pop() {
            let inner = open_up(here.as_fd(), &name)?;
            above.push((identity(&here)?, name, std::mem::take(&mut pending)));
            here = inner;
            for entry in Dir::read_from(&here)? {
                let name = entry?.file_name().to_owned();
                match unlinkat(&here, &name, AtFlags::empty()) {
                    Err(Errno::ISDIR) if *name != *c"." && *name != *c".." => pending.push(name),
                    Ok(()) | Err(Errno::ISDIR) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
        } else if let Some((parent, name, rest)) = above.pop() {
            (here, pending) = (
                openat(&here, "..", FOLDER | OFlags::PATH, Mode::empty())?,
                rest,
            );
            if identity(&here)? != parent {
                return Err(io::Error::other("a folder was moved meanwhile"));
            }
            unlinkat(&here, name, AtFlags::REMOVEDIR)?;
        } else {
            return Ok(());
        }
    }
}

/// Opens a folder, after giving its owner back the right to.
pub(super) fn open_up(parent: BorrowedFd, name: &CStr) -> Result<OwnedFd, Errno> {
    let handle = openat(parent, name, FOLDER | OFlags::PATH, Mode::empty())?;
    let mode = fstat(&handle)?.st_mode;
    if mode & 0o700 != 0o700 {
        chmod(
            format!("/proc/self/fd/{}", handle.as_raw_fd()),
            Mode::from(mode & 0o777 | 0o700),
        )?;
    }
    openat(handle, ".", FOLDER, Mode::empty())
}

/// Other slots' folders are in the same base, so the program must not be shown it. Its path goes
/// into JSON and into lists of options, and so has to be plain.
fn suits(base: &Path, view: &View) -> bool {
    let is_plain = |character: char| character.is_alphanumeric() || "/._-".contains(character);
    base.to_str().is_some_and(|path| path.chars().all(is_plain))
        && access(base, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
        && !binds(view).any(|(_, source, ..)| base.starts_with(source))
}
