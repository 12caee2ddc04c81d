//! Makes, clones and attaches mounts.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags,
};

use super::open_path;
use crate::sys::{MountAttributes, set_mount_attributes};

/// A new file system, not yet attached anywhere.
pub(crate) fn new_mount(
    kind: &CStr,
    options: &[(&str, &str)],
    attributes: MountAttrFlags,
) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        mount::fsconfig_set_string(&context, *key, *value)?;
    }
    mount::fsconfig_create(&context)?;
    let attributes = attributes | MountAttrFlags::MOUNT_ATTR_NOSUID;
    Ok(mount::fsmount(
        &context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        attributes,
    )?)
}

pub(super) fn new_tmpfs(options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let options = [options, &[("mode", "755")]].concat();
    new_mount(c"tmpfs", &options, MountAttrFlags::MOUNT_ATTR_NODEV)
}

/// The bytes and the files that a tmpfs holds.
pub(crate) fn used_space(tmpfs: impl AsFd) -> io::Result<(u64, u64)> {
    let status = rustix::fs::fstatvfs(tmpfs)?;
    let bytes = (status.f_blocks - status.f_bfree) * status.f_frsize;
    Ok((bytes, status.f_files - status.f_ffree))
}

/// A detached copy of `source` and the mounts below it.
pub(super) fn clone_tree(source: impl AsFd, set: MountAttrFlags) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let flags = flags | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = mount::open_tree(source, "", flags)?;
    set_mount_attributes(
        tree.as_fd(),
        MountAttributes {
            set,
            id_map: None,
            recursive: true,
        },
    )?;
    Ok(tree)
}

/// Makes `mount` read-only, but not the mounts below it.
pub(super) fn make_read_only(mount: impl AsFd) -> io::Result<()> {
    let read_only = MountAttributes {
        set: MountAttrFlags::MOUNT_ATTR_RDONLY,
        id_map: None,
        recursive: false,
    };
    set_mount_attributes(mount.as_fd(), read_only)
}

/// Attaches `mount` at `path`.
pub(super) fn attach(mount: impl AsFd, path: &Path) -> io::Result<()> {
    mount_on(mount, &open_path(path)?)
}

pub(super) fn mount_on(mount: impl AsFd, target: &OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(mount, "", target, "", flags)?)
}
