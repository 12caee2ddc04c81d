//! Reading what a finished program left in its scratch space.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

/// A call's scratch space, which lives until this is dropped. Everything in it is hostile.
#[derive(Debug)]
pub struct Scratch(pub(crate) OwnedFd);

impl Scratch {
    /// The content of the regular file at `path`, as the program named it, if it has at most
    /// `limit` bytes. No symlink is followed and no mount is entered.
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let file = File::from(openat2(&self.0, path, flags, Mode::empty(), resolve)?);
        let status = file.metadata()?;
        if !status.is_file() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "not a regular file",
            ));
        }
        if status.len() > limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut content = Vec::new();
        file.take(limit).read_to_end(&mut content)?;
        Ok(content)
    }
}
