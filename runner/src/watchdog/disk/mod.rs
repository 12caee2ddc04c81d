//! The limits on what a call stores: in scratch space, in its write grants, and on the host's disks.

mod free_space;
mod growth;
mod scratch;
mod written;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;
use std::{io, mem};

use crate::call_sandbox::CallSandbox;
use crate::limits::Limits;
use crate::outcome::Resource;
use crate::procfs::Procfs;
use crate::slot_config::SlotConfig;
use crate::spec::InputHeader;
use crate::sys::Notification;
use free_space::FreeSpace;
use growth::Growth;
use scratch::{Inputs, ScratchUsage};
use written::Written;

/// The state of the host's disks, and of the call's inputs, before the program starts.
pub struct Baseline<'a> {
    growth: Growth<'a>,
    free_space: FreeSpace,
    /// `None` if the call has no write grant, or the kernel keeps no count.
    written: Option<Written>,
    inputs: Inputs,
}

pub struct Disk<'a> {
    limits: &'a Limits,
    scratch: ScratchUsage<'a>,
    host: Baseline<'a>,
    /// The bytes that `fallocate` has reserved in the grants, which are not counted as written.
    allocated: u64,
    /// The most that the call had added to its grants at the last [`Self::measure`].
    added: u64,
}

impl<'a> Baseline<'a> {
    pub fn new(config: &'a SlotConfig, sandbox: &CallSandbox) -> io::Result<Self> {
        let growth = Growth::new(config);
        let host_scratch = config.slot_folder().map(|folder| folder.root.as_ref());
        let has_no_device = |grant: &Path| {
            let status = grant.metadata();
            status.is_ok_and(|status| rustix::fs::major(status.dev()) == 0)
        };
        let count = |procfs: &Procfs| Written::new(procfs, growth.grants().any(has_no_device));
        let written = growth.is_watching().then(|| match &sandbox.procfs {
            Some(procfs) => count(procfs),
            None => count(&Procfs::host()?),
        });
        Ok(Self {
            inputs: Inputs::measure(config, sandbox)?,
            free_space: FreeSpace::new(growth.grants().chain(host_scratch)),
            written: written.and_then(Result::ok),
            growth,
        })
    }
}

impl<'a> Disk<'a> {
    pub fn new(config: &'a SlotConfig, sandbox: &'a CallSandbox, mut host: Baseline<'a>) -> Self {
        Self {
            limits: &config.limits,
            scratch: ScratchUsage::new(config, sandbox, mem::take(&mut host.inputs)),
            host,
            allocated: 0,
            added: 0,
        }
    }

    /// Makes room for inputs that come after the program has started, and does not charge it for
    /// them.
    pub fn expect_inputs(&mut self, inputs: &[InputHeader]) -> io::Result<()> {
        self.scratch.expect_inputs(inputs)
    }

    /// Measures the grants and their disks anew, for a program that could not reach them until now.
    pub fn restart(&mut self) {
        self.host.growth.restart();
        self.host.free_space.restart();
    }

    /// The memory that scratch files count for.
    pub fn memory(&self) -> u64 {
        self.scratch.memory()
    }

    pub fn has_grants(&self) -> bool {
        self.host.growth.is_watching()
    }

    /// The bytes that the call can store before it reaches any of these limits.
    pub fn headroom(&self) -> u64 {
        let mut headroom = self.limits.disk.saturating_sub(self.scratch.bytes);
        if self.has_grants() {
            headroom = headroom.min(self.limits.disk_growth.saturating_sub(self.added));
        }
        headroom.min(self.host.free_space.headroom())
    }

    /// The limit that a waiting `fallocate` would pass, if any. It could fill a disk between two
    /// samples, or fail with nothing left to measure.
    pub fn before_allocating(
        &mut self,
        waiting: &Notification,
        procfs: &Procfs,
    ) -> Option<Resource> {
        let [fd, mode, offset, length, ..] = waiting.data.args;
        let frees = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_COLLAPSE_RANGE;
        if mode as i32 & frees != 0 || (offset as i64) < 0 || (length as i64) < 0 {
            return None;
        }
        self.allocated = self.allocated.saturating_add(length);
        let thread = procfs.thread_folder(waiting.pid as i32).ok()?;
        let file = File::from(procfs.follow(&format!("{thread}/fd/{}", fd as i32)).ok()?);
        let status = file.metadata().ok().filter(|status| status.is_file())?;
        // The range may cover all the blocks that the file has.
        let at_least = length.saturating_sub(status.blocks() * 512);
        let (limit, resource) = if self.host.growth.is_granted(&file, procfs) {
            (self.limits.disk_growth, Resource::DiskGrowth)
        } else {
            (self.limits.disk, Resource::Disk)
        };
        if at_least > limit {
            return Some(resource);
        }
        let is_short = self.host.free_space.would_be_short(&file, at_least);
        is_short.then_some(Resource::HostDisk)
    }

    /// Measures, and returns the limit that the call is over, if any. A call with grants needs
    /// `procfs`.
    pub fn measure(
        &mut self,
        procfs: Option<&Procfs>,
        pids: &[i32],
    ) -> io::Result<Option<Resource>> {
        self.scratch.measure(pids)?;
        self.host.free_space.measure();
        let mut taken = self.scratch.bytes;
        if let Some(procfs) = procfs
            && self.has_grants()
        {
            let written = self.host.written.as_mut();
            let written = written.and_then(|written| written.total(procfs, pids));
            self.added = written.unwrap_or(u64::MAX).saturating_add(self.allocated);
            taken = taken.max(self.added);
            if self.added > self.limits.disk_growth {
                let gained = self.host.growth.gained(procfs, pids);
                let lost = || self.host.free_space.lost();
                self.added = self.added.min(gained.unwrap_or_else(lost));
            }
        }
        Ok(if self.scratch.is_over_limit() {
            Some(Resource::Disk)
        } else if self.added > self.limits.disk_growth {
            Some(Resource::DiskGrowth)
        } else {
            let is_short = self.host.free_space.is_short(taken);
            is_short.then_some(Resource::HostDisk)
        })
    }

    /// Makes the next [`Self::measure`] walk the folders, whenever that was due.
    pub fn hurry(&mut self) {
        self.scratch.due = Instant::now();
        self.host.growth.due = Instant::now();
    }
}
