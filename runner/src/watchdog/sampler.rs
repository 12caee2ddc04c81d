//! Samples the process tree: decides when the next sample is due, and whether a limit is exceeded.

use std::io;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::cpu::CpuCounter;
use super::disk::{Baseline, Disk};
use super::memory::Memory;
use super::rest::Rest;
use super::starvation::Starvation;
use crate::call_sandbox::CallSandbox;
use crate::cgroup::CgroupHandles;
use crate::outcome::{Resource, Usage};
use crate::procfs::LazyProcfs;
use crate::slot_config::SlotConfig;
use crate::sys::Notification;

/// The bounds on the time between samples. The closer a call is to a limit, the shorter that time
/// is.
const MIN_INTERVAL: Duration = Duration::from_millis(1);
const MAX_INTERVAL: Duration = Duration::from_millis(20);
/// The time until the first sample. A program that ends sooner is measured by its `rusage` alone.
const FIRST_SAMPLE_DELAY: Duration = Duration::from_millis(3);
/// How fast a program is assumed to be able to fill memory, in bytes per microsecond.
const FILL_RATE: u64 = 8000;

pub struct Sampler<'a> {
    config: &'a SlotConfig,
    cgroup: Option<&'a CgroupHandles>,
    procfs: &'a LazyProcfs<'a>,
    started: Instant,
    due: Instant,
    /// The time from the last sample to the next.
    pause: Duration,
    memory: Memory,
    /// The largest resident size of any reaped process, until a sample has found a live one. It
    /// includes mapped files.
    unsampled_peak: Option<u64>,
    cpu: CpuCounter,
    rest: Rest,
    pub disk: Disk<'a>,
    /// `None` while no timeout is running.
    starvation: Option<Starvation>,
    /// The processes of the last sample, and their total number of threads.
    pids: Vec<i32>,
    threads: u64,
    /// Whether the cgroup has run out of memory. `None` if no cgroup limits memory.
    out_of_memory: Option<bool>,
}

impl<'a> Sampler<'a> {
    pub fn new(
        config: &'a SlotConfig,
        sandbox: &'a CallSandbox,
        procfs: &'a LazyProcfs<'a>,
        cgroup: Option<&'a CgroupHandles>,
        baseline: Baseline<'a>,
        started: Instant,
    ) -> Self {
        Self {
            config,
            cgroup,
            procfs,
            started,
            due: started + FIRST_SAMPLE_DELAY,
            pause: FIRST_SAMPLE_DELAY,
            memory: Memory::new(&config.limits, config.filter.has_listener),
            cpu: CpuCounter::default(),
            rest: Rest::default(),
            unsampled_peak: Some(0),
            disk: Disk::new(config, sandbox, baseline),
            starvation: None,
            pids: Vec::new(),
            threads: 0,
            out_of_memory: None,
        }
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    /// Starts to measure the time that the host takes from the call.
    pub fn start_timeout(&mut self) {
        self.starvation = Some(Starvation::new(Instant::now(), self.cpu.total()));
    }

    pub fn starved(&self) -> Duration {
        let starvation = self.starvation.as_ref();
        starvation.map_or(Duration::ZERO, |starvation| starvation.lost)
    }

    pub fn refused_allocation(&self) -> Option<u64> {
        self.memory.refused
    }

    /// Takes note of an `mmap` that is about to run.
    pub fn before_mapping(&mut self, waiting: &Notification) -> io::Result<()> {
        let [_, size, protection, flags, ..] = waiting.data.args;
        let shared_anonymous = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
        if flags as i32 & shared_anonymous == shared_anonymous && self.memory.could_overcharge(size)
        {
            let procfs = self.procfs.get()?;
            // The second list shows a process that was born, or adopted, while the first was read.
            if let [only] = &procfs.processes(&self.pids)?[..]
                && only.threads == 1
                && procfs.call_pids(&self.pids)?.len() == 1
            {
                self.memory.forget_unmapped(procfs, only);
            }
        }
        self.memory
            .note_mapping(size, protection as i32, flags as i32);
        Ok(())
    }

    /// The limit that a waiting `fallocate` would pass, if any.
    pub fn before_allocating(&mut self, waiting: &Notification) -> io::Result<Option<Resource>> {
        Ok(self.disk.before_allocating(waiting, self.procfs.get()?))
    }

    /// What the call has used. A cgroup's own peak includes cached files, so the watchdog's peak is
    /// reported even with a cgroup.
    pub fn usage(&self) -> Usage {
        let limit = self.config.limits.memory;
        let unsampled = self.unsampled_peak.unwrap_or(0).min(limit);
        let peak = self.memory.peak().max(unsampled);
        Usage {
            cpu: self.cpu.total(),
            peak_memory: match self.out_of_memory {
                None => peak,
                Some(false) => peak.min(limit),
                Some(true) => limit,
            },
        }
    }

    /// Takes the sample that is due, unless no process has run since the last one.
    pub fn sample_if_changed(&mut self) -> io::Result<Option<Resource>> {
        if !self.rest.goes_on(reaped_usage()?.0) {
            return self.sample();
        }
        let now = Instant::now();
        if let Some(starvation) = &mut self.starvation {
            let late = now.saturating_duration_since(self.due);
            starvation.record(now, late, self.cpu.total(), || false);
        }
        self.due = now + self.pause;
        Ok(None)
    }

    /// Samples every process, and returns the limit that the tree is over, if any.
    pub fn sample(&mut self) -> io::Result<Option<Resource>> {
        let began = Instant::now();
        let procfs = self.procfs.get()?;
        // Read the usage of reaped processes first, so that no process counts as both reaped and
        // running.
        let (reaped_cpu, reaped_peak) = reaped_usage()?;
        let processes = procfs.processes(&self.pids)?;
        self.pids = processes.iter().map(|process| process.cpu.pid).collect();
        self.threads = processes.iter().map(|process| process.threads).sum();
        self.cpu
            .record(reaped_cpu, processes.iter().map(|process| process.cpu));
        let disk_exceeded = self.disk.measure(Some(procfs), &self.pids)?;
        self.memory.note_resident_peak(reaped_peak);
        let used = self.memory.sample(procfs, &processes, self.disk.memory());
        if let Some(cgroup) = self.cgroup {
            self.cpu.record_exact(cgroup.cpu()?);
        }
        if processes.iter().any(|process| process.memory.anonymous > 0) {
            self.unsampled_peak = None;
        }
        self.unsampled_peak = self.unsampled_peak.and(Some(reaped_peak));
        let is_runnable = || processes.iter().any(|one| procfs.has_runnable_thread(one));
        self.rest.record(reaped_cpu, &processes, is_runnable);
        if let Some(starvation) = &mut self.starvation {
            let late = began.saturating_duration_since(self.due);
            starvation.record(began, late, self.cpu.total(), is_runnable);
        }

        let limits = &self.config.limits;
        let headroom = limits.memory.saturating_sub(used).min(self.disk.headroom());
        let pause = Duration::from_micros(headroom / FILL_RATE).min(self.started.elapsed());
        // A large tree takes long to sample, and the watchdog should not take a whole core.
        self.pause = pause.max(began.elapsed()).clamp(MIN_INTERVAL, MAX_INTERVAL);
        self.due = Instant::now() + self.pause;
        Ok(disk_exceeded.or(self.exceeded()?))
    }

    /// Takes the final sample. If no process is left, only `rusage` and the files remain to be read.
    pub fn finish(&mut self, all_reaped: bool) -> io::Result<Option<Resource>> {
        self.disk.hurry();
        if !all_reaped {
            return self.sample();
        }
        self.pids.clear();
        let procfs = self.disk.has_grants().then(|| self.procfs.get());
        let disk_exceeded = self.disk.measure(procfs.transpose()?, &[])?;
        let (cpu, peak) = reaped_usage()?;
        self.cpu.record(cpu, []);
        if let Some(cgroup) = self.cgroup {
            self.cpu.record_exact(cgroup.cpu()?);
        }
        self.memory.note_used(self.disk.memory());
        self.memory.note_resident_peak(peak);
        self.unsampled_peak = self.unsampled_peak.and(Some(peak));
        Ok(disk_exceeded.or(self.exceeded()?))
    }

    /// The limit on memory, CPU time or processes that the call is over, if any. A cgroup's figures
    /// replace the watchdog's.
    fn exceeded(&mut self) -> io::Result<Option<Resource>> {
        if let Some(cgroup) = self.cgroup {
            self.out_of_memory = cgroup.ran_out_of_memory()?;
        }
        let limits = &self.config.limits;
        let lacks_namespaces = self.config.slot_folder().is_some();
        let counts_threads =
            lacks_namespaces && !self.cgroup.is_some_and(|cgroup| cgroup.controllers.pids);
        let verdicts = [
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
