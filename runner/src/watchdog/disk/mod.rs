//! The limits on what a call stores: in scratch space, in its write grants, and on the host's disks.

mod caller;
mod free_space;
mod growth;
mod ledger;
mod scratch;

use std::io;
use std::time::Instant;

use crate::call_sandbox::CallSandbox;
use crate::limits::Limits;
use crate::outcome::Resource;
use crate::procfs::Procfs;
use crate::seccomp::Change;
use crate::slot_config::SlotConfig;
use crate::sys::Notification;
use caller::Caller;
use free_space::FreeSpace;
use growth::Growth;
use scratch::ScratchUsage;

pub struct Disk<'a> {
    limits: &'a Limits,
    scratch: ScratchUsage<'a>,
    growth: Growth<'a>,
    free_space: FreeSpace,
}

/// What becomes of a system call that is about to change a file.
pub enum Decision {
    Allow,
    Deny,
    End(Resource),
}

impl<'a> Disk<'a> {
    pub fn new(config: &'a SlotConfig, sandbox: &'a CallSandbox, started: Instant) -> Self {
        let growth = Growth::new(config, sandbox);
        let host_scratch = config.slot_folder().map(|folder| folder.root.as_ref());
        Self {
            limits: &config.limits,
            scratch: ScratchUsage::new(config, sandbox, started),
            free_space: FreeSpace::new(growth.grants().chain(host_scratch)),
            growth,
        }
    }

    /// The memory that scratch files count for.
    pub fn memory(&self) -> u64 {
        self.scratch.memory()
    }

    /// The bytes that the call can store before it reaches any of these limits.
    pub fn headroom(&self) -> u64 {
        let mut headroom = self.limits.disk.saturating_sub(self.scratch.bytes);
        if self.growth.is_watching() {
            headroom = headroom.min(self.limits.disk_growth.saturating_sub(self.growth.bytes()));
        }
        headroom.min(self.free_space.headroom())
    }

    /// Takes note of a system call that is about to change a file.
    pub fn before(
        &mut self,
        change: Change,
        waiting: &Notification,
        procfs: &Procfs,
    ) -> io::Result<Decision> {
        let caller = Caller::new(waiting, procfs);
        let decided = match change {
            Change::Allocate => self.before_allocating(&caller),
            _ => self.growth.before(change, &caller).map(|is_allowed| {
                if is_allowed {
                    Decision::Allow
                } else {
                    Decision::Deny
                }
            }),
        };
        match decided {
            // What cannot be measured is not allowed.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(Decision::Deny),
            decided => decided,
        }
    }

    fn before_allocating(&mut self, caller: &Caller) -> io::Result<Decision> {
        let [fd, mode, offset, length, ..] = caller.args;
        let frees = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_COLLAPSE_RANGE;
        let is_valid = (offset as i64) >= 0 && (length as i64) > 0;
        if mode as i32 & frees != 0 || !is_valid {
            return Ok(Decision::Allow);
        }
        let file = caller.descriptor(fd as i32)?;
        let Some(file) = file.filter(|file| file.kind().is_file()) else {
            return Ok(Decision::Allow);
        };
        // The range may cover all the blocks that the file has.
        let at_least = length.saturating_sub(file.status.st_blocks as u64 * 512);
        let exceeded = if self.growth.is_granted(&file, caller.procfs)? {
            self.growth.measure(Some(caller.procfs), &[])?;
            let added = self.growth.bytes().saturating_add(at_least);
            (added > self.limits.disk_growth).then_some(Resource::DiskGrowth)
        } else {
            (at_least > self.limits.disk).then_some(Resource::Disk)
        };
        let is_full = || self.free_space.would_be_short(&file.handle, at_least);
        Ok(exceeded
            .or_else(|| is_full().then_some(Resource::HostDisk))
            .map_or(Decision::Allow, Decision::End))
    }

    /// Measures, and returns the limit that the call is over, if any. `procfs` is `None` only if the
    /// call is over, and init never needed it.
    pub fn measure(
        &mut self,
        procfs: Option<&Procfs>,
        pids: &[i32],
    ) -> io::Result<Option<Resource>> {
        self.scratch.measure(pids)?;
        self.growth.measure(procfs, pids)?;
        let counted = self.scratch.bytes + self.growth.bytes();
        let written = || counted.max(free_space::written(procfs, pids));
        Ok(if self.scratch.is_over_limit() {
            Some(Resource::Disk)
        } else if self.growth.bytes() > self.limits.disk_growth {
            Some(Resource::DiskGrowth)
        } else {
            let is_short = self.free_space.measure(written);
            is_short.then_some(Resource::HostDisk)
        })
    }

    /// Makes the next [`Self::measure`] look at scratch space, whenever that was due.
    pub fn hurry(&mut self) {
        self.scratch.due = Instant::now();
    }
}
