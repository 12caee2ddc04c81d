//! When the supervisor is root, lets the unprivileged program use a folder that only its owner can.
//!
//! An idmapped mount shows the owner's files as the program's. If the file system does not support
//! idmapped mounts, the program's own folder is copied instead.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::mount::MountAttrFlags;

use super::copier::Copier;
use super::mounts::{clone_tree, new_tmpfs};
use super::{Owner, open_path};
use crate::identity::IdMaps;
use crate::sys::{MountAttributes, set_mount_attributes};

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
    Copier::for_all(&[]).copy(source, copy.as_fd())?;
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
