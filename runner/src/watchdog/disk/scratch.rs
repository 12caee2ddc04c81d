//! Measures a call's scratch space.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Instant;

use crate::call_sandbox::CallSandbox;
use crate::no_namespaces::disk::DiskUsage;
use crate::slot_config::SlotConfig;
use crate::spec::InputHeader;
use crate::view::input_copies::bound_growth;
use crate::view::mounts::used_space;
use crate::view::{join_under, open_path};

/// Roughly the kernel memory that one file in a tmpfs uses.
const INODE_BYTES: u64 = 1024;
/// Walking a host folder can be slow, so the pause after a walk is this many times the walk's
/// duration.
pub const WALK_PAUSE_FACTOR: u32 = 4;

/// What a call's inputs took before the program started, which is not charged to it.
#[derive(Default)]
pub struct Inputs {
    /// With namespaces, the inputs have a tmpfs of their own.
    tmpfs: Option<OwnedFd>,
    bytes: u64,
    files: u64,
}

impl Inputs {
    pub fn measure(config: &SlotConfig, sandbox: &CallSandbox) -> io::Result<Self> {
        let Some(folder) = config.view.inputs() else {
            return Ok(Self::default());
        };
        let folder = join_under(&sandbox.root, folder);
        if config.slot_folder().is_some() {
            let usage = DiskUsage::new(File::open(folder)?.as_fd(), &[], u64::MAX)?;
            return Ok(Self {
                tmpfs: None,
                bytes: usage.bytes,
                files: usage.files,
            });
        }
        let tmpfs = open_path(&folder)?;
        let (bytes, files) = used_space(&tmpfs)?;
        Ok(Self {
            tmpfs: Some(tmpfs),
            bytes,
            files,
        })
    }
}

pub struct ScratchUsage<'a> {
    inputs: Inputs,
    config: &'a SlotConfig,
    sandbox: &'a CallSandbox,
    pub bytes: u64,
    files: u64,
    /// Until then, [`Self::measure`] keeps the last figures.
    pub due: Instant,
}

impl<'a> ScratchUsage<'a> {
    pub fn new(config: &'a SlotConfig, sandbox: &'a CallSandbox, inputs: Inputs) -> Self {
        Self {
            inputs,
            config,
            sandbox,
            bytes: 0,
            files: 0,
            due: Instant::now(),
        }
    }

    /// See [`super::Disk::expect_inputs`].
    pub fn expect_inputs(&mut self, inputs: &[InputHeader]) -> io::Result<()> {
        let Some(folder) = self.config.view.inputs() else {
            return Ok(());
        };
        let page = rustix::param::page_size() as u64;
        let mut coming = (0, 0);
        for input in inputs {
            if Path::new(&input.path).starts_with(folder) {
                coming.0 += input.size.unwrap_or(0).next_multiple_of(page);
                coming.1 += 1;
            }
        }
        self.inputs.bytes += coming.0;
        self.inputs.files += coming.1;
        match &self.inputs.tmpfs {
            Some(tmpfs) => bound_growth(tmpfs, &self.config.limits, coming),
            None => Ok(()),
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
        let (bytes, files) = if self.config.slot_folder().is_none() {
            let (bytes, files) = used_space(scratch)?;
            let (input_bytes, input_files) =
                self.inputs.tmpfs.as_ref().map_or(Ok((0, 0)), used_space)?;
            (bytes + input_bytes, files + input_files)
        } else if began >= self.due {
            let max_files = self.config.limits.files() + self.inputs.files;
            let usage = DiskUsage::new(scratch, pids, max_files)?;
            self.due = Instant::now() + began.elapsed() * WALK_PAUSE_FACTOR;
            (usage.bytes, usage.files)
        } else {
            return Ok(());
        };
        self.bytes = bytes.saturating_sub(self.inputs.bytes);
        self.files = files.saturating_sub(self.inputs.files);
        Ok(())
    }
}
