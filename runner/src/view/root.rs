//! One call's root: a fresh tmpfs, with the staged mounts moved into it.
//!
//! All private folders are on that one file system, so one bound holds for all of them and a rename
//! works between any two.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::{fs, io};

use rustix::fs::CWD;
use rustix::mount::{self, MoveMountFlags, OpenTreeFlags};

use super::mounts::{attach, make_read_only, new_mount, new_tmpfs, used_space};
use super::stage::{EMPTY_FILE, STAGING_FOLDER, Stage};
use super::{MACHINE_INFO_FILES, Node, create, join_under};
use crate::error::{Error, Fault, Step};
use crate::limits::Limits;
use crate::procfs::Procfs;

/// These show the host's boot arguments, and the names of the operator's keys.
const HIDDEN_IN_PROC: [&str; 2] = ["proc/cmdline", "proc/keys"];

/// Builds the root in this new mount namespace, and enters it. If the call can have no `/proc` of
/// its own, this also returns the host's, for init.
pub fn enter(stage: &Stage, limits: &Limits) -> Result<(OwnedFd, Option<Procfs>), Error> {
    let entered = begin(stage, limits).map_err(Error::isolation)?;
    // The program's folder decides what is placed here. So a failure must never be reported as the
    // host refusing isolation, or a program could force a lower level.
    for (path, node, is_folder) in &stage.outermost {
        let placed = place(path, node, *is_folder);
        placed
            .step(format_args!("place {} in the sandbox", path.display()))
            .map_err(Error::view)?;
    }
    check_room(&entered.0, limits)
        .step("place the program's files in the sandbox")
        .map_err(Error::view)?;
    rustix::process::chroot(".")
        .step("change the root")
        .map_err(Error::isolation)?;
    Ok(entered)
}

fn begin(stage: &Stage, limits: &Limits) -> Result<(OwnedFd, Option<Procfs>), Fault> {
    let (size, inodes) = limits.scratch_capacity();
    let [size, inodes] = [size, inodes].map(|number| number.to_string());
    let root = new_tmpfs(&[("size", &size), ("nr_inodes", &inodes)]).step("mount scratch space")?;
    // Mount the new root on top of the stage, so that no `..` leads to the stage. Until the
    // `chroot`, absolute paths still start in the stage, and relative paths in the new root.
    attach(&root, Path::new("/")).step("attach scratch space")?;
    rustix::process::fchdir(&root).step("enter scratch space")?;
    Ok((root, mount_proc(stage).step("mount /proc")?))
}

/// Fails if what was placed is over the disk limit already. The tmpfs has room beyond that limit.
fn check_room(root: &OwnedFd, limits: &Limits) -> io::Result<()> {
    let (bytes, files) = used_space(root)?;
    if bytes > limits.disk || files >= limits.files() {
        return Err(io::Error::other("they take more than the disk limit"));
    }
    Ok(())
}

fn place(path: &Path, node: &Node, is_folder: bool) -> io::Result<()> {
    let target = join_under(".", path);
    create(&target, node, is_folder)?;
    if node.is_mount() {
        mount::move_mount(
            CWD,
            join_under(STAGING_FOLDER, path),
            CWD,
            target,
            MoveMountFlags::empty(),
        )?;
    } else if matches!(node, Node::Inputs { .. }) {
        attach(new_tmpfs(&[])?, &target)?;
    }
    Ok(())
}

/// `hidepid` hides init, whose command line is the supervisor's.
fn mount_proc(stage: &Stage) -> io::Result<Option<Procfs>> {
    fs::create_dir("proc")?;
    match new_mount(c"proc", &[("hidepid", "ptraceable")], stage.proc_attributes) {
        Ok(proc) => {
            attach(&proc, Path::new("proc"))?;
            for path in HIDDEN_IN_PROC {
                cover(Path::new(path), EMPTY_FILE)?;
            }
            Ok(None)
        }
        // A container masks parts of its `/proc`. A new mount would reveal them, so the kernel
        // refuses it.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            for file in MACHINE_INFO_FILES {
                let path = join_under(".", Path::new(file));
                fs::write(&path, "")?;
                cover(&path, file)?;
            }
            Procfs::host().map(Some)
        }
        Err(error) => Err(error),
    }
}

/// Mounts the stage's file `with` over `path`, read-only, if both exist.
fn cover(path: &Path, with: &str) -> io::Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let attempt = || {
        let file = mount::open_tree(CWD, with, flags)?;
        make_read_only(&file)?;
        attach(file, path)
    };
    match attempt() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
