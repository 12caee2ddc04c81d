//! Keeps the writable binds from a stand-in that waits for its call, by mounting an empty folder
//! over each.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::mount::{UnmountFlags, unmount};

use super::View;
use super::mounts::{attach, make_read_only, new_tmpfs};

#[derive(Default)]
pub struct Covers(Vec<OwnedFd>);

impl Covers {
    /// `view` must be this process's root.
    pub fn new(view: &View) -> io::Result<Self> {
        let mut covers = Vec::new();
        let mut last: Option<&Path> = None;
        for (path, _) in view.writable_binds() {
            if last.is_some_and(|covered| path.starts_with(covered)) {
                continue;
            }
            let tmpfs = new_tmpfs(&[])?;
            make_read_only(&tmpfs)?;
            attach(&tmpfs, path)?;
            covers.push(tmpfs);
            last = Some(path);
        }
        Ok(Self(covers))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each mount is found by its descriptor. Its path may lead to another by now, as the program
    /// can rename the folders above it.
    pub fn remove(&self) -> io::Result<()> {
        for cover in &self.0 {
            rustix::process::fchdir(cover)?;
            unmount(".", UnmountFlags::DETACH)?;
        }
        std::env::set_current_dir("/")
    }
}
