//! Keeps a call from taking the last of a host's disk.
//!
//! Each disk has a reserve. Once the free space is within it, a call that has taken more than is
//! left is ended. So a small write still works on a disk that is nearly full, and a call is not
//! ended for a disk that others fill.

use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::fstatvfs;

use crate::view::open_path;

/// The reserve is a tenth of the disk, up to this size.
const MAX_RESERVE: u64 = 256 << 20;

/// The disks that a call can write to.
pub struct FreeSpace(Vec<Watched>);

struct Watched {
    handle: OwnedFd,
    free_at_start: u64,
    now: Space,
}

#[derive(Clone, Copy)]
struct Space {
    free: u64,
    reserve: u64,
}

impl FreeSpace {
    /// Watches the disks that hold `paths`, except those that state no size.
    pub fn new<'a>(paths: impl Iterator<Item = &'a Path>) -> Self {
        let mut devices = HashSet::new();
        let watch = |path| {
            let handle = open_path(path).ok()?;
            if !devices.insert(rustix::fs::fstat(&handle).ok()?.st_dev) {
                return None;
            }
            let now = Space::of(&handle)?;
            Some(Watched {
                handle,
                free_at_start: now.free,
                now,
            })
        };
        Self(paths.filter_map(watch).collect())
    }

    /// The bytes that the call can write to any of the disks without leaving it short.
    pub fn headroom(&self) -> u64 {
        let headroom = |disk: &Watched| disk.now.free.saturating_sub(disk.now.reserve);
        self.0.iter().map(headroom).min().unwrap_or(u64::MAX)
    }

    pub fn measure(&mut self) {
        for disk in &mut self.0 {
            disk.now = Space::of(&disk.handle).unwrap_or(disk.now);
        }
    }

    /// Makes now the start.
    pub fn restart(&mut self) {
        self.measure();
        for disk in &mut self.0 {
            disk.free_at_start = disk.now.free;
        }
    }

    /// The free space that the disks have lost since the start, to anyone.
    pub fn lost(&self) -> u64 {
        self.0.iter().map(Watched::lost).sum()
    }

    /// Whether the call has left a disk short. It has taken no more of a disk than it has `written`,
    /// and no more than the disk has lost.
    pub fn is_short(&self, written: u64) -> bool {
        let is_short = |disk: &Watched| disk.now.is_short(disk.lost().min(written));
        self.0.iter().any(is_short)
    }

    /// Whether adding `bytes` to `file` would leave its disk short.
    pub fn would_be_short(&self, file: impl AsFd, bytes: u64) -> bool {
        let after = |space: Space| Space {
            free: space.free.saturating_sub(bytes),
            ..space
        };
        !self.0.is_empty() && Space::of(file).is_some_and(|space| after(space).is_short(bytes))
    }
}

impl Watched {
    fn lost(&self) -> u64 {
        self.free_at_start.saturating_sub(self.now.free)
    }
}

impl Space {
    fn of(file: impl AsFd) -> Option<Self> {
        let status = fstatvfs(file).ok().filter(|status| status.f_blocks > 0)?;
        Some(Self {
            free: status.f_bavail.saturating_mul(status.f_frsize),
            reserve: (status.f_blocks.saturating_mul(status.f_frsize) / 10).min(MAX_RESERVE),
        })
    }

    fn is_short(self, taken: u64) -> bool {
        self.free < self.reserve.min(taken)
    }
}
