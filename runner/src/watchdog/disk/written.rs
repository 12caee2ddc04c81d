//! The kernel's count of the bytes that a call has written. It includes bytes that were written more
//! than once, so it is only an upper bound on what the call has stored.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::sys::prctl;

use crate::procfs::{Procfs, line_after};

pub struct Written {
    /// Init's own counts, which grow by those of each process that it reaps.
    reaped: File,
    at_start: u64,
    /// The last sum, and how far it has fallen in all. A child that nobody waits for takes its counts
    /// with it.
    last: u64,
    vanished: u64,
    /// Whether to count every `write`, to a pipe too. The count of bytes for a disk misses tmpfs.
    counts_every_write: bool,
}

impl Written {
    /// Call this before the program starts. It fails on a kernel that keeps no such count.
    pub fn new(procfs: &Procfs, counts_every_write: bool) -> io::Result<Self> {
        // An undumpable process does not own its files in /proc.
        prctl::set_dumpable(true)?;
        let reaped = procfs.open("self/io");
        prctl::set_dumpable(false)?;
        let mut written = Self {
            reaped: reaped?,
            at_start: 0,
            last: 0,
            vanished: 0,
            counts_every_write,
        };
        written.at_start = written.by_reaped()?;
        Ok(written)
    }

    /// `None` if a process hides its counts. `pids` must have parents before their children.
    pub fn total(&mut self, procfs: &Procfs, pids: &[i32]) -> Option<u64> {
        let mut total = self.by_reaped().ok()?.saturating_sub(self.at_start);
        for pid in pids {
            match procfs.read(&format!("{pid}/io")) {
                Ok(counts) => total += self.parse(&counts),
                // The files of a process that has exited are root's too.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    let status = procfs.read(&format!("{pid}/status")).unwrap_or_default();
                    if line_after(&status, "RssAnon:").is_some() {
                        return None;
                    }
                }
                Err(_) => {}
            }
        }
        self.vanished += self.last.saturating_sub(total);
        self.last = total;
        Some(total + self.vanished)
    }

    fn by_reaped(&self) -> io::Result<u64> {
        let mut counts = [0; 512];
        let length = self.reaped.read_at(&mut counts, 0)?;
        Ok(self.parse(&counts[..length]))
    }

    fn parse(&self, counts: &[u8]) -> u64 {
        let number = |key| {
            str::from_utf8(line_after(counts, key)?)
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        let to_disks = number("write_bytes:").unwrap_or(0);
        if self.counts_every_write {
            return number("wchar:").unwrap_or(0).max(to_disks);
        }
        to_disks
    }
}
