//! A slot's folder on the host. Its subfolder `call` mirrors the private parts of the view, and is
//! created anew for each call. Its subfolder `copy` is a copy of the program's own folder, if one
//! was needed.
//!
//! Another call may have been granted the parent folder, so nothing here follows a symlink.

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

use crate::error::{Error, Step};
pub use crate::view::SCRATCH_PREFIX;
use crate::view::copier::Copier;
use crate::view::{Node, Owner, View, join_under, make_folder, open_parent, open_path};

/// The canonical folders where slots have their folders, best first, for a supervisor whose
/// temporary folder is `temp_dir`. A view that has one of them must hide [`SCRATCH_PREFIX`] in it.
///
/// `/tmp` is one only on a host with no `/var/tmp`, because it is often granted, and Landlock cannot
/// hide a part of a writable folder.
pub fn scratch_bases(temp_dir: &Path) -> Vec<PathBuf> {
    let is_open_to_all = |folder: &Path| {
        folder
            .metadata()
            .is_ok_and(|status| status.permissions().mode() & 0o3 == 0o3)
            && access(folder, AccessFlags::W_OK).is_ok()
    };
    let [tmp, var_tmp, shm] = ["/tmp", "/var/tmp", "/dev/shm"].map(Path::new);
    let own = temp_dir.canonicalize().ok().filter(|own| own != tmp);
    let shared = if is_open_to_all(var_tmp) {
        var_tmp
    } else {
        tmp
    };
    let others = [shared, shm].into_iter().flat_map(Path::canonicalize);
    own.into_iter().chain(others).collect()
}

pub(super) const FOLDER_FLAGS: OFlags = OFlags::DIRECTORY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);

pub struct SlotFolder {
    folder: PathBuf,
    /// The path of the subfolder `call`.
    pub root: String,
    pub copy: Option<PathBuf>,
}

impl SlotFolder {
    pub fn new(view: &View, temp_dir: &Path, needs_copy: bool) -> Result<Self, Error> {
        let bases = scratch_bases(temp_dir).into_iter();
        let mut bases = bases.filter(|base| is_usable_base(base, view));
        let none = || {
            io::Error::other(
                "each temporary folder is closed or granted; set TMPDIR to another than /tmp",
            )
        };
        let made = bases.next().ok_or_else(none).and_then(|base| {
            let mut builder = tempfile::Builder::new();
            builder
                .prefix(SCRATCH_PREFIX)
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(base)
        });
        let folder = made
            .step("make a folder for scratch space")
            .map_err(Error::view)?
            .keep();
        let mut slot_folder = Self {
            root: folder.join("call").to_string_lossy().into(),
            copy: None,
            folder,
        };
        if let Some((_, source, ..)) = view
            .binds()
            .find(|(.., owner)| needs_copy && *owner == Owner::Program)
        {
            let copy = slot_folder.copy.insert(slot_folder.folder.join("copy"));
            let copied = make_folder(copy).and_then(|()| {
                Copier::for_all(&view.hidden_host_paths())
                    .copy(open_path(source)?.as_fd(), open_path(copy)?.as_fd())
            });
            copied
                .step(format_args!("copy {}", source.display()))
                .map_err(Error::view)?;
        }
        Ok(slot_folder)
    }

    /// Creates the subfolder `call`. The returned descriptor holds a shared lock, which delays
    /// [`Self::remove_call_folder`] until every copy of the descriptor is closed.
    pub fn create_call_folder(&self, view: &View) -> io::Result<OwnedFd> {
        make_folder(self.root.as_ref())?;
        let handle = self.open()?;
        handle.lock_shared()?;
        let own = view.binds().find(|(.., owner)| *owner == Owner::Program);
        let is_own = |path: &Path| own.is_some_and(|(at, ..)| path.starts_with(at));
        let is_input = |path: &Path| path.parent() == view.inputs();
        for (path, node, _) in view.nested().filter(|(.., enclosing)| enclosing.is_none()) {
            let place = join_under(&self.root, path);
            let link = |target: PathBuf| {
                open_parent(&place).and_then(|(folder, name)| Ok(symlinkat(target, folder, name)?))
            };
            match node {
                Node::Scratch | Node::Seeded | Node::Inputs { .. } => make_folder(&place),
                Node::Bind { source, .. } if is_own(path) => {
                    link(self.copy.clone().unwrap_or(source.into()))
                }
                Node::Bind { source, .. } if is_input(path) => link(source.into()),
                Node::Link(target) if is_own(target.as_ref()) => {
                    link(join_under(&self.root, target.as_ref()))
                }
                // The program finds every other node at its own path on the host.
                _ => Ok(()),
            }?;
        }
        Ok(handle.into())
    }

    /// Removes the subfolder `call`, after waiting for the supervisor to finish reading it.
    pub fn remove_call_folder(&self) -> io::Result<()> {
        match self.open() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened?.lock()?,
        }
        remove(self.root.as_ref())
    }

    fn open(&self) -> io::Result<File> {
        let (parent, name) = open_parent(self.root.as_ref())?;
        Ok(openat(parent, name, FOLDER_FLAGS, Mode::empty())?.into())
    }
}

impl Drop for SlotFolder {
    fn drop(&mut self) {
        let _ = remove(&self.folder);
    }
}

/// Removes `top` and everything in it. A program can nest folders beyond the limits on path length,
/// stack and descriptors, and can take away their permissions. So this keeps one folder open at a
/// time, climbs back through `..`, and checks that it arrives where it came from.
pub fn remove(top: &Path) -> io::Result<()> {
    let identity = |folder: &OwnedFd| fstat(folder).map(|status| (status.st_dev, status.st_ino));
    let (mut here, name) = open_parent(top)?;
    // `pending` has the subfolders of `here` that are still to be removed. `above` has the same
    // list for each ancestor.
    let mut pending = vec![CString::new(name.as_bytes())?];
    let mut above = Vec::new();
    loop {
        if let Some(name) = pending.pop() {
            let inner = chmod_and_open(here.as_fd(), &name)?;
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
            here = openat(&here, "..", FOLDER_FLAGS | OFlags::PATH, Mode::empty())?;
            pending = rest;
            if identity(&here)? != parent {
                return Err(io::Error::other("a folder was moved meanwhile"));
            }
            unlinkat(&here, name, AtFlags::REMOVEDIR)?;
        } else {
            return Ok(());
        }
    }
}

/// Opens a folder, after giving its owner back the read, write and search permissions.
pub(super) fn chmod_and_open(parent: BorrowedFd, name: &CStr) -> Result<OwnedFd, Errno> {
    let handle = openat(parent, name, FOLDER_FLAGS | OFlags::PATH, Mode::empty())?;
    let mode = fstat(&handle)?.st_mode;
    if mode & 0o700 != 0o700 {
        chmod(
            format!("/proc/self/fd/{}", handle.as_raw_fd()),
            Mode::from(mode & 0o777 | 0o700),
        )?;
    }
    openat(handle, ".", FOLDER_FLAGS, Mode::empty())
}

/// Whether a slot's folder can go in `base`. Other slots' folders are there too, so the view must
/// not include `base`. Its path goes into JSON and option lists, so it must have no special
/// characters.
fn is_usable_base(base: &Path, view: &View) -> bool {
    let is_plain = |character: char| character.is_alphanumeric() || "/._-".contains(character);
    base.to_str().is_some_and(|path| path.chars().all(is_plain))
        && access(base, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
        && !view.binds().any(|(_, source, ..)| base.starts_with(source))
}
