//! A captured program's stderr, as the supervisor reads it while the program runs.
//!
//! Init collects stderr in a file in memory. Here the supervisor makes that file and keeps a
//! descriptor of it, so reading takes no message and can never keep the program waiting.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

/// The end of what a program has written to stderr so far.
#[derive(Debug)]
pub struct LiveStderr {
    file: File,
    /// Init frees what lies further than this from the end.
    window: u64,
}

impl LiveStderr {
    /// Adds init's descriptor of the file to `fds`.
    pub(crate) fn share(window: u64, fds: &mut Vec<OwnedFd>) -> io::Result<Self> {
        let file = memfd_create("output", MemfdFlags::CLOEXEC)?;
        fds.push(file.try_clone()?);
        let file = file.into();
        Ok(Self { file, window })
    }

    /// How many bytes the program has written.
    pub fn written(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// How many bytes came before the last `limit`, and those last ones. There are fewer if the
    /// program wrote so much meanwhile that they left the window.
    pub fn tail(&self, limit: u64) -> io::Result<(u64, Vec<u8>)> {
        let end = self.written()?;
        let start = end.saturating_sub(limit.min(self.window));
        let mut bytes = vec![0; (end - start) as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        let intact = self
            .written()?
            .saturating_sub(self.window)
            .clamp(start, end);
        bytes.drain(..(intact - start) as usize);
        Ok((intact, bytes))
    }
}
