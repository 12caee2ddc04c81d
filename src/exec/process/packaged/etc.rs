//! One view's `/etc` as a folder that is made ahead, so that a call mounts it in one step.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, statat};
use sandbox_runner::{Access, Node, Owner, View};
use serde::Serialize;
use tempfile::NamedTempFile;

use super::survey::{Entry, Kind, Stamp};
use crate::base::digest::sha256;

pub const ETC: &str = "/etc";
/// A larger file of the policy's `system` list keeps its mount.
const MAX_LISTED_BYTES: u64 = 1 << 20;

pub struct Etc<'a> {
    root: &'a Path,
    pub contents: Contents,
    /// The stamps of the copied files that only the policy lists.
    listed: Vec<(PathBuf, Stamp)>,
    withheld: Vec<&'a Path>,
    /// The view's binds that the copy makes needless.
    replaced: Vec<PathBuf>,
}

pub struct Contents {
    /// The host's files that it has copies of.
    copied: Vec<Entry>,
    /// What the view has there besides, by paths that begin with `/etc`.
    own: Vec<(PathBuf, Own)>,
}

impl Contents {
    /// Whether the copy at `top` has each entry. A cleaner of `/dev/shm` may have removed some.
    pub fn are_in(&self, top: &Path) -> bool {
        File::open(top).is_ok_and(|top| {
            let mut own = self.own.iter();
            has_all(&self.copied, &top, &mut PathBuf::new())
                && own.all(|(path, _)| has(&top, &in_copy("".as_ref(), path)))
        })
    }
}

#[derive(Serialize)]
enum Own {
    File(String),
    Link(OsString),
    Folder,
}

impl<'a> Etc<'a> {
    /// `None` if the view has another `/etc` than the usual, as it has under a grant of that whole folder.
    pub fn new(
        view: &View,
        root: &'a Path,
        surveyed: Vec<Entry>,
        withheld: &'a [PathBuf],
    ) -> Option<Self> {
        if view.get(ETC.as_ref()) != Some(&Node::ReadOnlyFolder) {
            return None;
        }
        let withheld = withheld.iter().map(PathBuf::as_path);
        let mut etc = Self {
            root,
            contents: Contents {
                copied: surveyed,
                own: Vec::new(),
            },
            listed: Vec::new(),
            withheld: withheld
                .filter(|path| path.starts_with(ETC) || path.parent().is_none())
                .collect(),
            replaced: Vec::new(),
        };
        let in_etc = view.iter().filter(|(path, _)| path.starts_with(ETC));
        let mut nodes = in_etc.skip(1).peekable();
        while let Some((path, node)) = nodes.next() {
            let mut has_inner = false;
            while nodes.next_if(|(next, _)| next.starts_with(path)).is_some() {
                has_inner = true;
            }
            let own = match node {
                Node::Bind {
                    source,
                    access: Access::Read,
                    owner: Owner::System,
                } if source == path && !has_inner && etc.takes_over(path) => continue,
                Node::Bind { source, .. } if etc.on_host(source.as_ref()).is_dir() => Own::Folder,
                Node::Bind { .. } => Own::File(String::new()),
                Node::Text(text) if !has_inner => Own::File(text.clone()),
                Node::Link(target) if !has_inner => Own::Link(target.clone()),
                _ => return None,
            };
            etc.contents.own.push((path.into(), own));
        }
        let own = etc.contents.own.iter().map(|(path, _)| path.as_path());
        let taken = Vec::from_iter(own.chain(etc.withheld.iter().copied()));
        leave_out(&mut etc.contents.copied, ETC.as_ref(), &taken);
        Some(etc)
    }

    fn on_host(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Serves a path of the policy's `system` list from the copy, if that can hold exactly what the host has.
    fn takes_over(&mut self, path: &Path) -> bool {
        let name = path.strip_prefix(ETC).ok().and_then(Path::to_str);
        let Some(name) = name.filter(|name| !name.contains('/')) else {
            return false;
        };
        if self.withheld.iter().any(|other| other.starts_with(path)) {
            return false;
        }
        let is_whole = |entry: &Entry| entry.name == name && entry.is_whole();
        if !self.contents.copied.iter().any(is_whole) {
            let Ok(status) = self.on_host(path).symlink_metadata() else {
                return false;
            };
            // Other users can read the copy.
            if !status.is_file() || status.mode() & 0o4 == 0 || status.len() > MAX_LISTED_BYTES {
                return false;
            }
            let stamp = Stamp::of(&status);
            self.listed.push((path.into(), stamp));
            self.contents.copied.push(Entry {
                name: name.into(),
                kind: Kind::File(stamp),
            });
        }
        self.replaced.push(path.into());
        true
    }

    /// A name that differs whenever the content does.
    pub fn key(&self, survey_id: &str) -> io::Result<String> {
        let parts = (survey_id, &self.contents.own, &self.listed, &self.withheld);
        Ok(sha256(
            postcard::to_stdvec(&parts).map_err(io::Error::other)?,
        ))
    }

    /// Makes the copy at `source` the `/etc` of `view`.
    pub fn put_in(&self, view: &mut View, source: &Path) {
        for path in &self.replaced {
            view.remove(path);
        }
        view.insert(ETC, self.node(source));
    }

    fn node(&self, source: &Path) -> Node {
        let mut originals = Vec::new();
        let mut listable = Vec::new();
        let mut pending = vec![(PathBuf::from(ETC), &self.contents.copied)];
        while let Some((folder, entries)) = pending.pop() {
            for entry in entries {
                let path = folder.join(&entry.name);
                match &entry.kind {
                    Kind::Link(_) => {}
                    Kind::Folder {
                        entries,
                        is_whole,
                        has_service,
                    } if !is_whole => {
                        // The right to list a folder reaches all that is below it.
                        if !has_service {
                            listable.push(path.clone().into());
                        }
                        pending.push((path, entries));
                    }
                    Kind::Folder { .. } | Kind::File(_) => originals.push(path.into()),
                }
            }
        }
        Node::Copy {
            source: source.into(),
            originals,
            listable,
        }
    }

    /// Writes what the copy at `top` lacks.
    pub fn write(&self, top: &Path) -> io::Result<()> {
        write_copies(&self.contents.copied, &self.on_host(ETC.as_ref()), top)?;
        for (path, own) in &self.contents.own {
            let path = in_copy(top, path);
            make_folder(path.parent().unwrap_or(top))?;
            match own {
                _ if exists(&path) => Ok(()),
                Own::File(text) => write_file(&path, text.as_bytes(), 0o644).map(drop),
                Own::Link(target) => symlink(target, path),
                Own::Folder => make_folder(&path),
            }?;
        }
        Ok(())
    }
}

/// Removes the entries that are at one of `paths`, or in its way.
fn leave_out(entries: &mut Vec<Entry>, folder: &Path, paths: &[&Path]) {
    if paths.iter().any(|path| folder.starts_with(path)) {
        return entries.clear();
    }
    for path in paths {
        let mut within = path.strip_prefix(folder).into_iter().flatten();
        let first = within.next().unwrap_or_default();
        let Some(index) = entries.iter().position(|entry| *entry.name == *first) else {
            continue;
        };
        match &mut entries[index].kind {
            Kind::Folder {
                entries, is_whole, ..
            } if within.next().is_some() => {
                *is_whole = false;
                leave_out(entries, &folder.join(first), &[path]);
            }
            _ => drop(entries.remove(index)),
        }
    }
}

fn in_copy(top: &Path, path: &Path) -> PathBuf {
    top.join(path.strip_prefix(ETC).unwrap_or(path))
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn has(top: &File, path: &Path) -> bool {
    statat(top, path, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}

/// `folder` is relative to `top`.
fn has_all(entries: &[Entry], top: &File, folder: &mut PathBuf) -> bool {
    entries.iter().all(|Entry { name, kind }| {
        folder.push(name);
        let is_there = match kind {
            Kind::Folder { entries, .. } if !entries.is_empty() => has_all(entries, top, folder),
            _ => has(top, folder),
        };
        folder.pop();
        is_there
    })
}

fn write_copies(entries: &[Entry], from: &Path, to: &Path) -> io::Result<()> {
    make_folder(to)?;
    for Entry { name, kind } in entries {
        let original = from.join(name);
        let copy = to.join(name);
        match kind {
            Kind::File(_) | Kind::Link(_) if exists(&copy) => Ok(()),
            Kind::File(stamp) => {
                let (content, status) = stamp.read(&original)?;
                write_file(&copy, &content, status.mode() & 0o755)?.set_modified(status.modified()?)
            }
            Kind::Link(target) => symlink(target, copy),
            Kind::Folder { entries, .. } => write_copies(entries, &original, &copy),
        }?;
    }
    Ok(())
}

/// The file gets its name only once it is whole.
fn write_file(path: &Path, content: &[u8], mode: u32) -> io::Result<File> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(content)?;
    file.as_file()
        .set_permissions(Permissions::from_mode(mode))?;
    Ok(file.persist(path)?)
}

/// Creates a folder and its missing ancestors, for all to read whatever the umask is.
fn make_folder(path: &Path) -> io::Result<()> {
    let missing = Vec::from_iter(path.ancestors().take_while(|path| !path.exists()));
    for folder in missing.into_iter().rev() {
        fs::create_dir(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    Ok(())
}
