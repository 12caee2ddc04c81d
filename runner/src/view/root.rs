//! One call's root: a fresh tmpfs, with the staged mounts moved into it.
//!
//! All private folders are on that one file system, so one bound holds for all of them and a rename
//! works between any two.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::{fs, io};

use rustix::fs::CWD;
use rustix::mount::{self, MoveMountFlags, OpenTreeFlags};

use super::stage::{EMPTY_FILE, Stage, WAITING};
use super::{Node, attach, create, new_mount, new_tmpfs, under};
use crate::error::{Fault, Step};

/// Room beyond the disk limit, so that going over it can be measured and not just suspected.
const DISK_SLACK: u64 = 1 << 20;
/// Empty files take no blocks but do take kernel memory, so their number is bounded too.
const BYTES_PER_INODE: u64 = 4096;
const SPARE_INODES: u64 = 1024;
/// These show the host's boot arguments, and the names of the operator's keys.
const HIDDEN_IN_PROC: [&str; 2] = ["proc/cmdline", "proc/keys"];

/// Builds the root in this new mount namespace, and enters it.
pub fn enter(stage: &Stage, disk: u64) -> Result<OwnedFd, Fault> {
    let size = disk.saturating_add(DISK_SLACK).to_string();
    let inodes = (disk / BYTES_PER_INODE + SPARE_INODES).to_string();
    let root = new_tmpfs(&[("size", &size), ("nr_inodes", &inodes)]).step("mount scratch space")?;
    // On top of the stage, so that no `..` leads there. Until the `chroot`, absolute paths still
    // start in the stage, and relative ones in the new root.
    attach(&root, Path::new("/")).step("attach scratch space")?;
    rustix::process::fchdir(&root).step("enter scratch space")?;
    for (path, node, is_folder) in &stage.outermost {
        let placed = place(path, node, *is_folder);
        placed.step(format_args!("place {} in the sandbox", path.display()))?;
    }
    mount_proc(stage).step("mount /proc")?;
    rustix::process::chroot(".").step("change the root")?;
    Ok(root)
}

fn place(path: &Path, node: &Node, is_folder: bool) -> io::Result<()> {
    let target = under(".", path);
    create(&target, node, is_folder)?;
    if node.is_mount() {
        mount::move_mount(
            CWD,
            under(WAITING, path),
            CWD,
            target,
            MoveMountFlags::empty(),
        )?;
    } else if *node == Node::Inputs {
        attach(new_tmpfs(&[])?, &target)?;
    }
    Ok(())
}

/// `hidepid` hides init, whose command line is the supervisor's.
fn mount_proc(stage: &Stage) -> io::Result<()> {
    fs::create_dir("proc")?;
    let proc = new_mount(c"proc", &[("hidepid", "ptraceable")], stage.proc_attributes)?;
    attach(&proc, Path::new("proc"))?;
    for path in HIDDEN_IN_PROC.map(Path::new) {
        match hide(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result?,
        }
    }
    Ok(())
}

fn hide(path: &Path) -> io::Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    attach(mount::open_tree(CWD, EMPTY_FILE, flags)?, path)
}
