//! The files that a program sees.
//!
//! A call's root is its scratch space: one fresh tmpfs. The keeper mounts everything else once, in
//! a staging namespace (`stage`), and each init moves its own copy of those mounts in (`root`).

pub(crate) mod copier;
pub(crate) mod cover;
pub(crate) mod idmap;
pub(crate) mod input_copies;
pub(crate) mod inputs;
pub(crate) mod mounts;
mod protect;
pub(crate) mod root;
pub(crate) mod stage;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use serde::{Deserialize, Serialize};

/// Each of the host's devices has a folder under this.
pub const SYS_DEVICES: &str = "/sys/devices";

/// The files of `/proc` that describe the machine and not a process. A program gets these when it
/// cannot have a `/proc` of its own.
pub(crate) const MACHINE_INFO_FILES: [&str; 7] = [
    "/proc/cpuinfo",
    "/proc/filesystems",
    "/proc/loadavg",
    "/proc/meminfo",
    "/proc/stat",
    "/proc/uptime",
    "/proc/version",
];

/// How the name of each slot's folder on the host begins.
pub const SCRATCH_PREFIX: &str = "sandbox-scratch_";

/// What is at each absolute path inside the sandbox. `/proc` is always there; nothing else is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(OsString, Node)>", into = "Vec<(OsString, Node)>")]
pub struct View(BTreeMap<PathBuf, Node>);

/// The device and inode of each host path that a slot depends on, and its change time where that
/// matters.
pub(crate) type SourceInodes = Vec<Option<(u64, u64, i128)>>;

/// One thing in a [`View`]. Inside a `Bind`, only another `Bind`, a `ReadOnlyFolder`, `Hidden` or
/// `Frozen` has any effect, and only over something that exists: nothing is ever created in a host
/// folder. With namespaces, the program cannot move or remove such a node, or a folder that leads to
/// it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    /// A host file or folder.
    Bind {
        /// The canonical host path. If a symlink later appears in this path, the bind is refused.
        source: OsString,
        /// What the program may do with the path.
        access: Access,
        /// Who the path belongs to.
        owner: Owner,
    },
    /// A read-only folder that the supervisor has filled with copies of host files, and with what
    /// the nodes below it need: their content, or a place to be mounted. Without namespaces, the
    /// program reads the originals.
    Copy {
        /// The folder's canonical host path.
        source: OsString,
        /// The host files and folders that it has in full.
        originals: Vec<OsString>,
        /// The host folders that it has a part of. Without namespaces, these can be listed.
        listable: Vec<OsString>,
    },
    /// A read-only folder that holds only the nodes below it. With none, it hides what it covers.
    ReadOnlyFolder,
    /// Inside a `Bind`: a host file or folder that the program cannot open, except for the nodes
    /// below it. It has no effect at [`Level::Weak`](crate::Level::Weak).
    Hidden,
    /// Inside a `Bind`: a host file, folder or symlink that the program cannot change. It has an
    /// effect only at [`Level::Full`](crate::Level::Full).
    Frozen,
    /// A private, empty, writable folder.
    Scratch,
    /// A private, writable folder that starts with some of each call's
    /// [`inputs`](crate::pool::CallOptions::inputs).
    Seeded,
    /// A private, writable folder that holds the call's other inputs, and a copy of each `Bind` in
    /// it that is no larger than the limits on disk and memory. Only what the program adds counts
    /// against its limits. With namespaces, it is read-only if a bound folder is not copied.
    /// A view has at most one such folder.
    Inputs {
        /// Files in those binds, by their paths in the view, each with its modification time. If
        /// one has another time once it is copied, the call fails before its program starts.
        unchanged: Vec<(OsString, SystemTime)>,
    },
    /// A private set of pseudo-terminals, for `/dev/pts`.
    Terminals,
    /// A symlink to this target.
    Link(OsString),
    /// A file with this content.
    Text(String),
}

/// What a program may do with a host path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// Read and execute.
    Read,
    /// Also create, change and remove.
    Write,
    /// Open this device for reading.
    ReadDevice,
    /// Open this device for reading and writing.
    Device,
}

/// Who a host path belongs to. When root runs the supervisor, the program is not root, and this
/// decides what the program can open there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Owner {
    /// A system path. The program has only the permissions that any other user has.
    System,
    /// The program's own folder. The program reads it as its owner would, from a copy if necessary.
    Program,
    /// A path that the operator granted. The program has the owner's permissions where the file
    /// system supports idmapped mounts, and those of any other user elsewhere.
    Operator,
}

impl View {
    /// Puts `node` at `path`, in place of what was there.
    ///
    /// # Panics
    /// If `path` is not absolute, is the root, or holds `..`.
    pub fn insert(&mut self, path: impl Into<PathBuf>, node: Node) {
        let path = path.into();
        let plain = path.components().all(|part| part != Component::ParentDir);
        assert!(
            path.is_absolute() && path.parent().is_some() && plain,
            "{path:?}"
        );
        self.0.insert(path, node);
    }

    /// Adds a link to `target`, unless `path` holds `..`, or the view has something at it or below it,
    /// or a link above it.
    pub fn link_if_free(&mut self, path: &Path, target: &Path) {
        let clashes = |(other, node): (&Path, &Node)| {
            other.starts_with(path) || (path.starts_with(other) && matches!(node, Node::Link(_)))
        };
        let plain = path.components().all(|part| part != Component::ParentDir);
        if plain && !self.iter().any(clashes) {
            self.insert(path, Node::Link(target.into()));
        }
    }

    /// Like [`Self::insert`], and also removes the nodes below `path`.
    pub fn replace(&mut self, path: &Path, node: Node) {
        self.0.retain(|other, _| !other.starts_with(path));
        self.insert(path, node);
    }

    /// Identifies the files that are now at the bound host paths. A slot keeps the files that were
    /// there when it was built, so a different result means that the slot is out of date.
    pub(crate) fn source_inodes(&self) -> SourceInodes {
        let identify = |path: &Path, is_timed: bool| {
            let status = path.symlink_metadata().ok()?;
            let changed = i128::from(status.ctime()) << 32 | i128::from(status.ctime_nsec());
            Some((
                status.dev(),
                status.ino(),
                if is_timed { changed } else { 0 },
            ))
        };
        let mut inodes = SourceInodes::new();
        for (_, source, _, owner) in self.binds() {
            if owner != Owner::System || is_device_folder(source) {
                inodes.push(identify(source, false));
            }
        }
        // A file that is removed loses the mounts on it, and its inode's number can be used again.
        for path in self.covered(|node| matches!(node, Node::Hidden | Node::Frozen)) {
            inodes.push(identify(&path, true));
        }
        // Without namespaces, each entry of a folder that leads to something hidden has a rule of
        // its own, so a new entry needs new rules.
        if self.has_grants() {
            let hidden = self.hidden_host_paths();
            let mut leading = BTreeSet::new();
            for (_, source, ..) in self.binds().filter(|bind| bind.2 == Access::Read) {
                let above = hidden.iter().flat_map(|path| path.ancestors().skip(1));
                leading.extend(above.filter(|folder| folder.starts_with(source)));
            }
            inodes.extend(leading.into_iter().map(|folder| identify(folder, true)));
        }
        inodes
    }

    /// What was put at exactly `path`.
    pub fn get(&self, path: &Path) -> Option<&Node> {
        self.0.get(path)
    }

    /// Each path with its node, folders before what is in them.
    pub fn iter(&self) -> impl Iterator<Item = (&Path, &Node)> {
        self.0.iter().map(|(path, node)| (path.as_path(), node))
    }

    /// Like [`Self::iter`], with the nearest mount that each node lies strictly inside. A node with
    /// no such mount lies in scratch space.
    pub(crate) fn nested(&self) -> impl Iterator<Item = (&Path, &Node, Option<&Node>)> {
        let mut mounts: Vec<(&Path, &Node)> = Vec::new();
        self.iter().map(move |(path, node)| {
            while mounts.pop_if(|(at, _)| !path.starts_with(at)).is_some() {}
            let enclosing = mounts.last().map(|(_, mount)| *mount);
            if node.is_mount() {
                mounts.push((path, node));
            }
            (path, node, enclosing)
        })
    }

    /// Removes what was put at exactly `path`.
    pub fn remove(&mut self, path: &Path) {
        self.0.remove(path);
    }

    /// Whether the program can read the canonical `host_path`, or a copy of it.
    pub fn shows(&self, host_path: &Path) -> bool {
        let hidden = self.hidden_host_paths();
        let sources = self.binds().map(|(_, source, ..)| source);
        let mut tops = sources.chain(self.originals());
        tops.any(|top| reaches(top, host_path, &hidden))
    }

    /// The host paths that a [`Node::Copy`] has in full.
    pub(crate) fn originals(&self) -> impl Iterator<Item = &Path> {
        let lists = self.0.values().filter_map(|node| match node {
            Node::Copy { originals, .. } => Some(originals),
            _ => None,
        });
        lists.flatten().map(Path::new)
    }

    pub(crate) fn takes_inputs(&self) -> bool {
        let takes = |node: &Node| matches!(node, Node::Inputs { .. } | Node::Seeded);
        self.0.values().any(takes)
    }

    /// The path of the view's [`Node::Inputs`].
    pub(crate) fn inputs(&self) -> Option<&Path> {
        let found = self
            .iter()
            .find(|(_, node)| matches!(node, Node::Inputs { .. }));
        found.map(|(path, _)| path)
    }

    /// Each bind's path in the view, its source, its access and its owner.
    pub fn binds(&self) -> impl Iterator<Item = (&Path, &Path, Access, Owner)> {
        self.iter().filter_map(|(path, node)| match node {
            Node::Bind {
                source,
                access,
                owner,
            } => Some((path, Path::new(source), *access, *owner)),
            _ => None,
        })
    }

    /// Each writable bind's path in the view, and its source.
    pub(crate) fn writable_binds(&self) -> impl Iterator<Item = (&Path, &Path)> {
        let writable = self.binds().filter(|bind| bind.2 == Access::Write);
        writable.map(|(at, source, ..)| (at, source))
    }

    /// The host paths that a [`Node::ReadOnlyFolder`] or a [`Node::Hidden`] hides, and those that
    /// a writable bind of another folder lies over.
    pub(crate) fn hidden_host_paths(&self) -> Vec<PathBuf> {
        let mut hidden = self.covered(|node| matches!(node, Node::ReadOnlyFolder | Node::Hidden));
        let overlaid = self.covered(|node| {
            matches!(
                node,
                Node::Bind {
                    access: Access::Write,
                    ..
                }
            )
        });
        let is_bound = |path: &PathBuf| self.binds().any(|(_, source, ..)| source == path);
        hidden.extend(overlaid.into_iter().filter(|path| !is_bound(path)));
        hidden
    }

    /// The host paths that the `wanted` nodes cover.
    fn covered(&self, wanted: impl Fn(&Node) -> bool) -> Vec<PathBuf> {
        let covers = self.iter().filter(|(_, node)| wanted(node));
        let covered = covers.filter_map(|(cover, _)| {
            cover
                .ancestors()
                .skip(1)
                .find_map(|at| match self.get(at)? {
                    Node::Bind { source, .. } => {
                        Some(Path::new(source).join(cover.strip_prefix(at).ok()?))
                    }
                    _ => None,
                })
        });
        covered.collect()
    }

    /// Whether the operator granted any host path.
    pub(crate) fn has_grants(&self) -> bool {
        let granted = |node: &Node| {
            matches!(
                node,
                Node::Bind {
                    owner: Owner::Operator,
                    ..
                }
            )
        };
        self.0.values().any(granted)
    }
}

impl Node {
    fn is_mount(&self) -> bool {
        matches!(
            self,
            Self::Bind { .. }
                | Self::Copy { .. }
                | Self::ReadOnlyFolder
                | Self::Hidden
                | Self::Frozen
                | Self::Terminals
        )
    }
}

// Serde writes a path as UTF-8, which not every path is. It writes an `OsString` as bytes.
impl From<View> for Vec<(OsString, Node)> {
    fn from(view: View) -> Self {
        view.0
            .into_iter()
            .map(|(path, node)| (path.into(), node))
            .collect()
    }
}

impl From<Vec<(OsString, Node)>> for View {
    fn from(nodes: Vec<(OsString, Node)>) -> Self {
        Self(
            nodes
                .into_iter()
                .map(|(path, node)| (path.into(), node))
                .collect(),
        )
    }
}

/// Whether `path` is in `top`, with nothing `hidden` in between.
pub(crate) fn reaches(top: &Path, path: &Path, hidden: &[PathBuf]) -> bool {
    let is_between = |hidden: &PathBuf| hidden.starts_with(top) && path.starts_with(hidden);
    path.starts_with(top) && !hidden.iter().any(is_between)
}

/// Opens `path` with `O_PATH`, following no symlink. Host folders can change at any time, and a
/// program's own folder is untrusted.
pub(crate) fn open_path(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let resolve = ResolveFlags::NO_SYMLINKS;
    Ok(rustix::fs::openat2(
        rustix::fs::CWD,
        path,
        flags,
        Mode::empty(),
        resolve,
    )?)
}

/// Opens the parent of `path` as [`open_path`] does, and returns it with the last component of
/// `path`.
pub(crate) fn open_parent(path: &Path) -> io::Result<(OwnedFd, &OsStr)> {
    let (parent, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(io::ErrorKind::InvalidInput)?;
    Ok((open_path(parent)?, name))
}

/// Creates a folder and its missing ancestors, following no symlink.
pub(crate) fn make_folder(path: &Path) -> io::Result<()> {
    let (parent, name) = match (open_parent(path), path.parent()) {
        (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
            make_folder(parent).and_then(|()| open_parent(path))?
        }
        (found, _) => found?,
    };
    Ok(rustix::fs::mkdirat(parent, name, Mode::from(0o755))?)
}

/// Makes `node` at `path`, or for a mount, the empty file or folder that it will cover.
fn create(path: &Path, node: &Node, is_folder: bool) -> io::Result<()> {
    let attempt = || match node {
        Node::Link(target) => std::os::unix::fs::symlink(target, path),
        Node::Text(text) => std::fs::write(path, text),
        _ if is_folder => std::fs::create_dir(path),
        _ => std::fs::write(path, ""),
    };
    match (attempt(), path.parent()) {
        (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
            std::fs::create_dir_all(parent)?;
            attempt()
        }
        (result, _) => result,
    }
}

/// Appends the absolute `path` to `base`. `Path::join` would discard `base`.
pub(crate) fn join_under(base: &str, path: &Path) -> PathBuf {
    let mut joined = OsString::from(base);
    joined.push(path);
    joined.into()
}

/// Whether `path` is the folder of a device that can be unplugged.
fn is_device_folder(path: &Path) -> bool {
    let within = path.strip_prefix(SYS_DEVICES);
    within.is_ok_and(|within| !within.starts_with("system"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_node_is_enclosed_by_the_nearest_mount_above_it(
            nodes in prop::collection::vec(("(/a[-.b]?){1,4}", any::<bool>()), 0..30),
        ) {
            let mut view = View::default();
            for (path, is_mount) in nodes {
                view.insert(path, if is_mount { Node::ReadOnlyFolder } else { Node::Scratch });
            }
            for (path, _, enclosing) in view.nested() {
                let mut above = path.ancestors().skip(1).filter_map(|path| view.get(path));
                let nearest = above.find(|node| node.is_mount());
                prop_assert_eq!(enclosing.map(std::ptr::from_ref), nearest.map(std::ptr::from_ref));
            }
        }
    }
}
