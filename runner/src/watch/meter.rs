//! The watchdog: when to look at the process tree, and what a look means.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::cpu::Ledger;
use super::memory::Memory;
use super::procfs::Procfs;
use crate::bare::disk::Tally;
use crate::cgroup::Member;
use crate::init::Cell;
use crate::keeper::{Ground, Plan};
use crate::{Resource, Usage};

/// Looks come as often as the room under the limits calls for, within these bounds.
const SHORTEST: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_millis(20);
/// The first look. A quicker program is measured by what the kernel says when it is reaped.
const FIRST: Duration = Duration::from_millis(3);
/// How fast a program is taken to be able to fill memory, in bytes per microsecond.
const FILL_RATE: u64 = 8000;
/// About what the kernel holds for one file in a tmpfs.
const INODE_BYTES: u64 = 1024;
/// Walking a host folder can be slow, so this many times as long passes between two walks.
const REST_AFTER_WALK: u32 = 4;

pub struct Meter<'a> {
    plan: &'a Plan,
    cell: &'a Cell,
    cgroup: Option<&'a Member>,
    /// Mounted for the first look, unless the cell has the host's.
    procfs: Option<Procfs>,
    started: Instant,
    due: Instant,
    pub memory: Memory,
    cpu: Ledger,
    disk: Disk,
    disk_due: Instant,
    /// The processes of the last look, and their threads in all.
    pids: Vec<i32>,
    threads: u64,
    /// Whether the cgroup has run out of memory, if it limits that.
    out_of_memory: Option<bool>,
}

/// What is in scratch space.
#[derive(Default)]
struct Disk {
    bytes: u64,
    files: u64,
    out_of_files: bool,
}

impl<'a> Meter<'a> {
    pub fn new(
        plan: &'a Plan,
        cell: &'a Cell,
        cgroup: Option<&'a Member>,
        started: Instant,
    ) -> Self {
        Self {
            plan,
            cell,
            cgroup,
            procfs: None,
            started,
            due: started + FIRST,
            memory: Memory::new(&plan.limits, plan.filter.has_listener),
            cpu: Ledger::default(),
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

    /// A cgroup's own peak includes cached files, so the watchdog's figure is given there too.
    pub fn usage(&self) -> Usage {
        let (peak, limit) = (self.memory.peak(), self.plan.limits.memory);
        Usage {
            cpu: self.cpu.total(),
            peak_memory: match self.out_of_memory {
                None => peak,
                Some(false) => peak.min(limit),
                Some(true) => limit,
            },
        }
    }

    /// Looks at every process, and returns the limit that the tree is over, if any.
    pub fn sample(&mut self) -> io::Result<Option<Resource>> {
        let began = Instant::now();
        if began >= self.disk_due {
            self.measure_disk()?;
        }
        let procfs = match (&self.cell.procfs, &mut self.procfs, &self.plan.ground) {
            (Some(procfs), ..) => procfs,
            (_, Some(procfs), _) => procfs,
            (_, none, Ground::Namespaces { stage, .. }) => {
                none.insert(Procfs::mount(stage.proc_attributes)?)
            }
            (.., Ground::Bare(_)) => return Err(io::ErrorKind::NotFound.into()),
        };
        // What init has reaped comes first, so that no process counts as both reaped and running.
        let (reaped_cpu, reaped_peak) = reaped()?;
        let processes = procfs.processes(&self.pids)?;
        self.pids = processes.iter().map(|process| process.cpu.pid).collect();
        self.threads = processes.iter().map(|process| process.threads).sum();
        self.cpu
            .record(reaped_cpu, processes.iter().map(|process| process.cpu));
        let held = self.memory.sample(procfs, &processes, self.disk.memory());
        self.memory.note_resident_peak(reaped_peak);

        let limits = &self.plan.limits;
        let room = limits
            .memory
            .saturating_sub(held)
            .min(limits.disk.saturating_sub(self.disk.bytes));
        let pause = Duration::from_micros(room / FILL_RATE).min(self.started.elapsed());
        // A large tree takes long to look at, and the watchdog should not take a whole core.
        let pause = pause.max(began.elapsed()).clamp(SHORTEST, LONGEST);
        self.due = Instant::now() + pause;
        self.exceeded()
    }

    /// The last look. With no process left, the kernel's own figures are all there is to read.
    pub fn finish(&mut self, all_reaped: bool) -> io::Result<Option<Resource>> {
        if !all_reaped {
            self.disk_due = self.started;
            return self.sample();
        }
        self.pids.clear();
        self.measure_disk()?;
        let (cpu, peak) = reaped()?;
        self.cpu.record(cpu, []);
        self.memory.note_held(self.disk.memory());
        self.memory.note_resident_peak(peak);
        self.exceeded()
    }

    /// Where there is a cgroup, its word replaces the watchdog's.
    fn exceeded(&mut self) -> io::Result<Option<Resource>> {
        if let Some(cgroup) = self.cgroup {
            self.cpu.record_exact(cgroup.cpu()?);
            self.out_of_memory = cgroup.ran_out_of_memory()?;
        }
        let limits = &self.plan.limits;
        let counts_threads =
            self.plan.site().is_some() && !self.cgroup.is_some_and(|cgroup| cgroup.has.pids);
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
        let (scratch, began) = (self.cell.scratch.as_fd(), Instant::now());
        self.disk = if self.plan.site().is_some() {
            let tally = Tally::new(
                scratch,
                self.plan.view.inputs(),
                &self.pids,
                self.plan.limits.files(),
            )?;
            self.disk_due = Instant::now() + began.elapsed() * REST_AFTER_WALK;
            Disk {
                bytes: tally.bytes,
                files: tally.files,
                out_of_files: tally.is_out_of_files(),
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

/// The CPU time of all that init has reaped, and the largest resident size of any of it.
fn reaped() -> io::Result<(Duration, u64)> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let cpu = (usage.user_time() + usage.system_time()).num_microseconds();
    Ok((
        Duration::from_micros(cpu as u64),
        usage.max_rss() as u64 * 1024,
    ))
}
