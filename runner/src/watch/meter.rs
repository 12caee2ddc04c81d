//! The watchdog: when to look at the process tree, and what a look means.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::cpu::Ledger;
use super::memory::Memory;
use super::procfs::Procfs;
use crate::keeper::Plan;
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

pub struct Meter<'a> {
    plan: &'a Plan,
    scratch: BorrowedFd<'a>,
    /// Mounted for the first look.
    procfs: Option<Procfs>,
    started: Instant,
    due: Instant,
    pub memory: Memory,
    cpu: Ledger,
}

/// What is in scratch space.
struct Disk {
    bytes: u64,
    files: u64,
    out_of_files: bool,
}

impl<'a> Meter<'a> {
    pub fn new(plan: &'a Plan, scratch: BorrowedFd<'a>, started: Instant) -> Self {
        let (memory, cpu) = (Memory::new(&plan.limits), Ledger::default());
        Self {
            plan,
            scratch,
            procfs: None,
            started,
            due: started + FIRST,
            memory,
            cpu,
        }
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    pub fn usage(&self) -> Usage {
        Usage {
            cpu: self.cpu.total(),
            peak_memory: self.memory.peak(),
        }
    }

    /// Looks at every process, and returns the limit that the tree is over, if any.
    pub fn sample(&mut self) -> io::Result<Option<Resource>> {
        let (began, disk) = (Instant::now(), self.disk()?);
        let procfs = match &mut self.procfs {
            Some(procfs) => procfs,
            none => none.insert(Procfs::mount(self.plan.stage.proc_attributes)?),
        };
        // What init has reaped comes first, so that no process counts as both reaped and running.
        let (reaped_cpu, reaped_peak) = reaped()?;
        let processes = procfs.processes()?;
        self.cpu
            .record(reaped_cpu, processes.iter().map(|process| process.cpu));
        let held = self.memory.sample(procfs, &processes, disk.memory());
        self.memory.note_resident_peak(reaped_peak);

        let limits = &self.plan.limits;
        let room = limits
            .memory
            .saturating_sub(held)
            .min(limits.disk.saturating_sub(disk.bytes));
        let pause = Duration::from_micros(room / FILL_RATE).min(self.started.elapsed());
        // A large tree takes long to look at, and the watchdog should not take a whole core.
        let pause = pause.max(began.elapsed()).clamp(SHORTEST, LONGEST);
        self.due = Instant::now() + pause;
        Ok(self.exceeded(&disk))
    }

    /// The last look. With no process left, the kernel's own figures are all there is to read.
    pub fn finish(&mut self, all_reaped: bool) -> io::Result<Option<Resource>> {
        if !all_reaped {
            return self.sample();
        }
        let (disk, (cpu, peak)) = (self.disk()?, reaped()?);
        self.cpu.record(cpu, []);
        self.memory.note_held(disk.memory());
        self.memory.note_resident_peak(peak);
        Ok(self.exceeded(&disk))
    }

    fn exceeded(&self, disk: &Disk) -> Option<Resource> {
        let limits = &self.plan.limits;
        if disk.bytes > limits.disk || disk.out_of_files {
            Some(Resource::Disk)
        } else if self.memory.peak() > limits.memory {
            Some(Resource::Memory)
        } else {
            limits
                .cpu
                .is_some_and(|limit| self.cpu.total() > limit)
                .then_some(Resource::Cpu)
        }
    }

    fn disk(&self) -> io::Result<Disk> {
        let status = rustix::fs::fstatvfs(self.scratch)?;
        Ok(Disk {
            bytes: (status.f_blocks - status.f_bfree) * status.f_frsize,
            files: status.f_files - status.f_ffree,
            out_of_files: status.f_ffree == 0,
        })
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
