//! Keeps a spec's late bind from a prestarted program, by mounting an empty folder over it.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::mount::{UnmountFlags, unmount};

use super::mounts::{attach, make_read_only, new_tmpfs};

pub struct Cover(OwnedFd);

impl Cover {
    pub fn new(path: &Path) -> io::Result<Self> {
        let tmpfs = new_tmpfs(&[])?;
        make_read_only(&tmpfs)?;
        attach(&tmpfs, path)?;
        Ok(Self(tmpfs))
    }

    /// The mount is found by its descriptor. Its path may lead to another by now, as the program
    /// can rename the folders above it.
    pub fn remove(&self) -> io::Result<()> {
        rustix::process::fchdir(&self.0)?;
        unmount(".", UnmountFlags::DETACH)?;
        std::env::set_current_dir("/")
    }
}
