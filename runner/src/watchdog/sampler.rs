//! Samples the process tree: decides when the next sample is due, and whether a limit is exceeded.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::cpu::CpuCounter;
use super::memory::Memory;
use crate::call_sandbox::CallSandbox;
use crate::cgroup::CgroupHandles;
use crate::no_namespaces::disk::DiskUsage;
use crate::outcome::{Resource, Usage};
use crate::procfs::Procfs;
use crate::slot_config::{Backend, SlotConfig};

/// The bounds on the time between samples. The closer a call is to a limit, the shorter that time
/// is.
const MIN_INTERVAL: Duration = Duration::from_millis(1);
const MAX_INTERVAL: Duration = Duration::from_millis(20);
/// The time until the first sample. A program that ends sooner is measured by its `rusage` alone.
const FIRST_SAMPLE_DELAY: Duration = Duration::from_millis(3);
/// How fast a program is assumed to be able to fill memory, in bytes per microsecond.
const FILL_RATE: u64 = 8000;
/// Roughly the kernel memory that one file in a tmpfs uses.
const INODE_BYTES: u64 = 1024;
/// Walking a host folder can be slow, so the pause after a walk is this many times the walk's
/// duration.
const WALK_PAUSE_FACTOR: u32 = 4;

pub struct Sampler<'a> {
    config: &'a SlotConfig,
    sandbox: &'a CallSandbox,
    cgroup: Option<&'a CgroupHandles>,
    /// Init's own `/proc`, mounted at the first sample unless the sandbox has the host's.
    procfs: Option<Procfs>,
    started: Instant,
    due: Instant,
    pub memory: Memory,
    cpu: CpuCounter,
    disk: Disk,
    disk_due: Instant,
    /// The processes of the last sample, and their total number of threads.
    pids: Vec<i32>,
    threads: u64,
    /// Whether the cgroup has run out of memory. `None` if no cgroup limits memory.
    out_of_memory: Option<bool>,
}

/// The usage of scratch space.
#[derive(Default)]
struct Disk {
    bytes: u64,
    files: u64,
    out_of_files: bool,
}

impl<'a> Sampler<'a> {
    pub fn new(
        config: &'a SlotConfig,
        sandbox: &'a CallSandbox,
        cgroup: Option<&'a CgroupHandles>,
        started: Instant,
    ) -> Self {
        Self {
            config,
            sandbox,
            cgroup,
            procfs: None,
            started,
            due: started + FIRST_SAMPLE_DELAY,
            memory: Memory::new(&config.limits, config.filter.has_listener),
            cpu: CpuCounter::default(),
            disk: Disk::default(),
            disk_due: started,
            pids: Vec::new(),
            threads: 0,
            out_of_memory: None,
        }
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    /// What the call has used. A cgroup's own peak includes cached files, so the watchdog's peak is
    /// reported even with a cgroup.
    pub fn usage(&self) -> Usage {
        let peak = self.memory.peak();
        let limit = self.config.limits.memory;
        Usage {
            cpu: self.cpu.total(),
            peak_memory: match self.out_of_memory {
                None => peak,
                Some(false) => peak.min(limit),
                Some(true) => limit,
            },
        }
    }

    /// Samples every process, and returns the limit that the tree is over, if any.
    pub fn sample(&mut self) -> io::Result<Option<Resource>> {
        let began = Instant::now();
        if began >= self.disk_due {
            self.measure_disk()?;
        }
        let procfs = match (&self.sandbox.procfs, &mut self.procfs, &self.config.backend) {
            (Some(procfs), ..) => procfs,
            (_, Some(procfs), _) => procfs,
            (_, none, Backend::Namespaces { stage, .. }) => {
                none.insert(Procfs::mount(stage.proc_attributes)?)
            }
            (.., Backend::NoNamespaces(_)) => return Err(io::ErrorKind::NotFound.into()),
        };
        // Read the usage of reaped processes first, so that no process counts as both reaped and
        // running.
        let (reaped_cpu, reaped_peak) = reaped_usage()?;
        let processes = procfs.processes(&self.pids)?;
        self.pids = processes.iter().map(|process| process.cpu.pid).collect();
        self.threads = processes.iter().map(|process| process.threads).sum();
        self.cpu
            .record(reaped_cpu, processes.iter().map(|process| process.cpu));
        let used = self.memory.sample(procfs, &processes, self.disk.memory());
        self.memory.note_resident_peak(reaped_peak);

        let limits = &self.config.limits;
        let headroom = limits
            .memory
            .saturating_sub(used)
            .min(limits.disk.saturating_sub(self.disk.bytes));
        let pause = Duration::from_micros(headroom / FILL_RATE).min(self.started.elapsed());
        // A large tree takes long to sample, and the watchdog should not take a whole core.
        let pause = pause.max(began.elapsed()).clamp(MIN_INTERVAL, MAX_INTERVAL);
        self.due = Instant::now() + pause;
        self.exceeded()
    }

    /// Takes the final sample. If no process is left, only `rusage` and scratch space remain to be
    /// read.
    pub fn finish(&mut self, all_reaped: bool) -> io::Result<Option<Resource>> {
        if !all_reaped {
            // Scratch space is measured now, whenever it was due.
            self.disk_due = self.started;
            return self.sample();
        }
        self.pids.clear();
        self.measure_disk()?;
        let (cpu, peak) = reaped_usage()?;
        self.cpu.record(cpu, []);
        self.memory.note_used(self.disk.memory());
        self.memory.note_resident_peak(peak);
        self.exceeded()
    }

    /// The limit that the call is over, if any. A cgroup's figures for CPU time and memory replace
    /// the watchdog's.
    fn exceeded(&mut self) -> io::Result<Option<Resource>> {
        if let Some(cgroup) = self.cgroup {
            self.cpu.record_exact(cgroup.cpu()?);
            self.out_of_memory = cgroup.ran_out_of_memory()?;
        }
        let limits = &self.config.limits;
        let lacks_namespaces = self.config.slot_folder().is_some();
        let counts_threads =
            lacks_namespaces && !self.cgroup.is_some_and(|cgroup| cgroup.controllers.pids);
        let verdicts = [
            (
                Resource::Disk,
                self.disk.bytes > limits.disk || self.disk.out_of_files,
            ),
            (
                Resource::Memory,
                self.out_of_memory
                    .unwrap_or(self.memory.peak() > limits.memory),
            ),
            (
                Resource::Cpu,
                limits.cpu.is_some_and(|limit| self.cpu.total() > limit),
            ),
            (
                Resource::Processes,
                counts_threads && self.threads > limits.processes,
            ),
        ];
        Ok(verdicts
            .into_iter()
            .find(|(_, is_over)| *is_over)
            .map(|(resource, _)| resource))
    }

    fn measure_disk(&mut self) -> io::Result<()> {
        let scratch = self.sandbox.scratch.as_fd();
        let began = Instant::now();
        self.disk = if self.config.slot_folder().is_some() {
            let usage = DiskUsage::new(
                scratch,
                self.config.view.inputs(),
                &self.pids,
                self.config.limits.files(),
            )?;
            self.disk_due = Instant::now() + began.elapsed() * WALK_PAUSE_FACTOR;
            Disk {
                bytes: usage.bytes,
                files: usage.files,
                out_of_files: usage.is_out_of_files(),
            }
        } else {
            let status = rustix::fs::fstatvfs(scratch)?;
            Disk {
                bytes: (status.f_blocks - status.f_bfree) * status.f_frsize,
                files: status.f_files - status.f_ffree,
                out_of_files: status.f_ffree == 0,
            }
        };
        Ok(())
    }
}

impl Disk {
    fn memory(&self) -> u64 {
        self.bytes + self.files * INODE_BYTES
    }
}

/// The total CPU time of the processes that init has reaped, and the largest resident size of any
/// of them.
fn reaped_usage() -> io::Result<(Duration, u64)> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let cpu = (usage.user_time() + usage.system_time()).num_microseconds();
    Ok((
        Duration::from_micros(cpu as u64),
        usage.max_rss() as u64 * 1024,
    ))
}
