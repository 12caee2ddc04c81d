//! Measures a call's scratch space.

use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use crate::call_sandbox::CallSandbox;
use crate::no_namespaces::disk::DiskUsage;
use crate::slot_config::SlotConfig;

/// Roughly the kernel memory that one file in a tmpfs uses.
const INODE_BYTES: u64 = 1024;
/// Walking a host folder can be slow, so the pause after a walk is this many times the walk's
/// duration.
pub const WALK_PAUSE_FACTOR: u32 = 4;

pub struct ScratchUsage<'a> {
    config: &'a SlotConfig,
    sandbox: &'a CallSandbox,
    pub bytes: u64,
    files: u64,
    /// Until then, [`Self::measure`] keeps the last figures.
    pub due: Instant,
}

impl<'a> ScratchUsage<'a> {
    pub fn new(config: &'a SlotConfig, sandbox: &'a CallSandbox, started: Instant) -> Self {
        Self {
            config,
            sandbox,
            bytes: 0,
            files: 0,
            due: started,
        }
    }

    pub fn memory(&self) -> u64 {
        self.bytes + self.files * INODE_BYTES
    }

    pub fn is_over_limit(&self) -> bool {
        let limits = &self.config.limits;
        self.bytes > limits.disk || self.files >= limits.files()
    }

    pub fn measure(&mut self, pids: &[i32]) -> io::Result<()> {
        let scratch = self.sandbox.scratch.as_fd();
        let began = Instant::now();
        if self.config.slot_folder().is_none() {
            let status = rustix::fs::fstatvfs(scratch)?;
            self.bytes = (status.f_blocks - status.f_bfree) * status.f_frsize;
            self.files = status.f_files - status.f_ffree;
        } else if began >= self.due {
            let inputs = self.config.view.inputs();
            let usage = DiskUsage::new(scratch, inputs, pids, self.config.limits.files())?;
            self.bytes = usage.bytes;
            self.files = usage.files;
            self.due = Instant::now() + began.elapsed() * WALK_PAUSE_FACTOR;
        }
        Ok(())
    }
}
