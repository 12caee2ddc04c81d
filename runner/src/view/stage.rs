//! The keeper's mount namespace: every mount of a view, ready to be copied, and little else.
//! Copying a namespace costs time for each mount in it, so the host's own are dropped.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{FileType, StatVfsMountFlags};
use rustix::mount::{self, MountAttrFlags, MountPropagationFlags, OpenTreeFlags, UnmountFlags};

use super::mounts::{attach, clone_tree, make_read_only, new_mount, new_tmpfs};
use super::{Access, Node, Owner, View, create, idmap, join_under, open_path, protect};
use crate::error::{Error, Fault, Step};
use crate::identity::IdMaps;

/// The folder where the view's mounts are staged, each under its path in the view.
pub(super) const STAGING_FOLDER: &str = "/view";
/// A read-only empty file, which is mounted over files to hide them.
pub(super) const EMPTY_FILE: &str = "/empty";
/// Bounds what one slot takes from the host's pool of pseudo-terminals.
const MAX_TERMINALS: &str = "64";

/// Detached clones of a view's host paths, by their path in the view.
#[derive(Default)]
pub struct DetachedMounts(BTreeMap<OsString, OwnedFd>);

impl DetachedMounts {
    /// Clones and idmaps the host paths that are not the system's. This needs root's privileges on
    /// the host, so it comes before entering the user namespace.
    pub fn clone_idmapped(&mut self, view: &View, maps: &IdMaps) -> Result<(), Error> {
        for (path, node) in view.iter() {
            if let Node::Bind {
                source,
                access,
                owner,
            } = node
                && *owner != Owner::System
            {
                let source = Path::new(source);
                let cloned = idmap::clone_idmapped(source, attributes(*access), *owner, maps);
                let cloned = cloned.step(format_args!("open {}", source.display()));
                self.0
                    .extend(cloned.map_err(Error::view)?.map(|tree| (path.into(), tree)));
            }
        }
        Ok(())
    }

    /// Clones the host paths that have not been cloned yet. This process must be in its own mount
    /// namespace.
    pub fn clone_remaining(&mut self, view: &View) -> Result<(), Error> {
        for (path, node) in view.iter() {
            let (source, access) = match node {
                Node::Bind { source, access, .. } => (Path::new(source), access),
                Node::Copy { source, .. } => (Path::new(source), &Access::Read),
                _ => continue,
            };
            if !self.0.contains_key(path.as_os_str()) {
                let handle = open_path(source).step(format_args!("open {}", source.display()));
                let tree = clone_tree(handle.map_err(Error::view)?, attributes(*access));
                let tree = tree.step(format_args!("bind {}", source.display()));
                self.0.insert(path.into(), tree.map_err(Error::isolation)?);
            }
        }
        Ok(())
    }

    fn take(&mut self, path: &Path) -> io::Result<OwnedFd> {
        Ok(self
            .0
            .remove(path.as_os_str())
            .ok_or(io::ErrorKind::NotFound)?)
    }
}

/// Stops mounts from propagating between this new namespace and the host's.
pub fn make_private() -> Result<(), Fault> {
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount::mount_change("/", private).step("make the mount namespace private")
}

/// A staged view.
pub struct Stage {
    /// The nodes that lie directly in scratch space, and whether each is a folder.
    pub(super) outermost: Vec<(PathBuf, Node, bool)>,
    /// What a new `/proc` must be mounted with.
    pub proc_attributes: MountAttrFlags,
}

impl Stage {
    /// Replaces this mount namespace's content with `view`'s mounts.
    pub fn build(view: &View, mut mounts: DetachedMounts) -> Result<Self, Error> {
        let proc_attributes = proc_attributes()
            .step("inspect /proc")
            .map_err(Error::isolation)?;
        let root = leave_host().map_err(Error::isolation)?;
        fs::write(EMPTY_FILE, "")
            .step("fill the new root")
            .map_err(Error::isolation)?;
        let mut outermost = Vec::new();
        // These are made read-only once the nodes inside them are placed.
        let mut read_only = Vec::new();
        for (path, node, enclosing) in view.nested() {
            let placed = place(view, path, node, enclosing, &mut mounts);
            let placed = placed.step(format_args!("place {} in the sandbox", path.display()));
            let is_folder = placed.map_err(Error::view)?;
            if is_folder && matches!(node, Node::ReadOnlyFolder | Node::Hidden) {
                read_only.push(join_under(STAGING_FOLDER, path));
            }
            if enclosing.is_none() {
                outermost.push((path.to_owned(), node.clone(), is_folder));
            }
        }
        let mut mounts = read_only
            .iter()
            .map(|path| open_path(path))
            .chain([Ok(root)]);
        mounts
            .try_for_each(|mount| make_read_only(mount?))
            .step("make a folder read-only")
            .map_err(Error::isolation)?;
        Ok(Self {
            outermost,
            proc_attributes,
        })
    }
}

/// Replaces the root with an empty tmpfs. The host's `/proc` stays mounted, out of any program's
/// reach, because the kernel mounts a new `/proc` only in a namespace where one is already fully
/// visible.
fn leave_host() -> Result<OwnedFd, Fault> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let proc = mount::open_tree(
        rustix::fs::CWD,
        "/proc",
        flags | OpenTreeFlags::AT_RECURSIVE,
    );
    let proc = proc.step("bind /proc")?;
    let root = new_tmpfs(&[]).step("mount a tmpfs")?;
    attach(&root, Path::new("/proc")).step("attach a tmpfs")?;
    rustix::process::fchdir(&root).step("enter the new root")?;
    fs::create_dir("proc").step("fill the new root")?;
    attach(&proc, Path::new("proc")).step("attach /proc")?;
    rustix::process::pivot_root(".", ".").step("pivot to the new root")?;
    mount::unmount(".", UnmountFlags::DETACH).step("drop the host's mounts")?;
    Ok(root)
}

/// Stages one node. Returns whether it is a folder.
fn place(
    view: &View,
    path: &Path,
    node: &Node,
    enclosing: Option<&Node>,
    mounts: &mut DetachedMounts,
) -> io::Result<bool> {
    let staged = join_under(STAGING_FOLDER, path);
    let mount = match node {
        Node::Hidden => return protect::hide(&staged),
        Node::Frozen => return protect::freeze(&staged).map(|()| false),
        Node::Bind { .. } | Node::Copy { .. } => Some(mounts.take(path)?),
        Node::ReadOnlyFolder => Some(new_tmpfs(&[])?),
        Node::Terminals => {
            let options = [("ptmxmode", "666"), ("max", MAX_TERMINALS)];
            Some(new_mount(
                c"devpts",
                &options,
                MountAttrFlags::MOUNT_ATTR_NOEXEC,
            )?)
        }
        Node::Scratch | Node::Seeded | Node::Inputs { .. } | Node::Link(_) | Node::Text(_) => None,
    };
    let is_folder = match &mount {
        Some(mount) => FileType::from_raw_mode(rustix::fs::fstat(mount)?.st_mode).is_dir(),
        None => matches!(node, Node::Scratch | Node::Seeded | Node::Inputs { .. }),
    };
    match enclosing {
        Some(Node::ReadOnlyFolder | Node::Hidden) => create(&staged, node, is_folder)?,
        None if mount.is_some() => create(&staged, node, is_folder)?,
        _ => {}
    }
    if let Some(mount) = &mount {
        attach(mount, &staged)?;
        if let Node::Bind {
            access: Access::Write,
            ..
        } = node
        {
            protect::pin(view, path, mount)?;
        }
    }
    Ok(is_folder)
}

/// The mount flags for `access`. A device on a read-only mount can still be written, but its mode
/// and times cannot be changed.
fn attributes(access: Access) -> MountAttrFlags {
    use MountAttrFlags as Flag;
    Flag::MOUNT_ATTR_NOSUID
        | match access {
            Access::Read => Flag::MOUNT_ATTR_RDONLY | Flag::MOUNT_ATTR_NODEV,
            Access::Write => Flag::MOUNT_ATTR_NODEV,
            Access::ReadDevice | Access::Device => {
                Flag::MOUNT_ATTR_RDONLY | Flag::MOUNT_ATTR_NOEXEC
            }
        }
}

/// The mount flags for a new `/proc`. It is read-only, or a program could lower its `oom_score_adj`
/// again. In a user namespace, the kernel also requires the access-time flags of the host's
/// `/proc`.
fn proc_attributes() -> io::Result<MountAttrFlags> {
    use MountAttrFlags as Flag;
    let host = rustix::fs::statvfs("/proc")?.f_flag;
    let mut flags = Flag::MOUNT_ATTR_RDONLY | Flag::MOUNT_ATTR_NODEV | Flag::MOUNT_ATTR_NOEXEC;
    if host.contains(StatVfsMountFlags::NOATIME) {
        flags |= Flag::MOUNT_ATTR_NOATIME;
    } else if host.bits() & libc::ST_RELATIME == 0 {
        flags |= Flag::MOUNT_ATTR_STRICTATIME;
    }
    flags.set(
        Flag::MOUNT_ATTR_NODIRATIME,
        host.contains(StatVfsMountFlags::NODIRATIME),
    );
    Ok(flags)
}
