//! A slot's folder on the host. `call` in it mirrors the private parts of the view, and is made
//! anew for each call. `copy` is the program's own folder, if that had to be copied.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::reach::{binds, hidden};
use crate::error::{Error, Step};
use crate::view::lend::Copier;
use crate::view::{create, locate, under};
use crate::{Node, Owner, View};

/// Where the folder goes if the supervisor's own choice will not do.
const BASES: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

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
            let copied = fs::create_dir(&copy).and_then(|()| {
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
        fs::create_dir(&self.root)?;
        let handle = File::open(&self.root)?;
        handle.lock_shared()?;
        let own = binds(view).find(|(.., owner)| *owner == Owner::Program);
        let is_own = |path: &Path| own.is_some_and(|(at, ..)| path.starts_with(at));
        let is_input = |path: &Path| path.parent() == view.inputs();
        for (path, node) in view
            .iter()
            .filter(|(path, _)| view.enclosing(path).is_none())
        {
            let link = |target: PathBuf| Node::Link(target.into());
            let node = match node {
                Node::Scratch | Node::Seeded | Node::Inputs => Node::Scratch,
                Node::Bind { source, .. } if is_own(path) => {
                    link(self.copy.clone().unwrap_or(source.into()))
                }
                Node::Bind { source, .. } if is_input(path) => link(source.into()),
                Node::Link(target) if is_own(target.as_ref()) => {
                    link(under(&self.root, target.as_ref()))
                }
                // The rest is the host's, and at its own path.
                _ => continue,
            };
            create(&under(&self.root, path), &node, true)?;
        }
        Ok(handle.into())
    }

    /// Removes `call`, once the supervisor has read what it wants of it.
    pub fn clear(&self) -> io::Result<()> {
        match File::open(&self.root) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened.and_then(|handle| handle.lock())?,
        }
        self.remove(self.root.as_ref())
    }

    /// A program can nest folders deeper than any path or stack, and close them. So each is opened
    /// up and moved to the top before it is emptied. No process of the call is left to interfere.
    fn remove(&self, top: &Path) -> io::Result<()> {
        let (mut pending, mut moved) = (vec![top.to_owned()], 0u64);
        while let Some(folder) = pending.pop() {
            for entry in fs::read_dir(&folder)? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    moved += 1;
                    let place = self.folder.join(moved.to_string());
                    fs::set_permissions(entry.path(), Permissions::from_mode(0o700))?;
                    fs::rename(entry.path(), &place)?;
                    pending.push(place);
                } else {
                    fs::remove_file(entry.path())?;
                }
            }
            fs::remove_dir(folder)?;
        }
        Ok(())
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Other slots' folders are in the same base, so the program must not be shown it. Its path goes
/// into JSON and into lists of options, and so has to be plain.
fn suits(base: &Path, view: &View) -> bool {
    let is_plain = |character: char| character.is_alphanumeric() || "/._-".contains(character);
    base.to_str().is_some_and(|path| path.chars().all(is_plain))
        && access(base, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
        && !binds(view).any(|(_, source, ..)| base.starts_with(source))
}
