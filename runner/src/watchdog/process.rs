//! The CPU time and memory of each process of a call, read from `/proc`. A process may vanish
//! between any two reads.

use std::io;
use std::time::Duration;

use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;

use super::cpu::CpuSample;
use crate::procfs::{Procfs, line_after, stat_field, unless_gone};
use crate::sys;

/// The process flag for a child that has not yet called `execve`.
const PF_FORKNOEXEC: u64 = 0x40;
/// How long after its start a child may be assumed to be between `vfork` and `execve`.
const VFORK_WINDOW: Duration = Duration::from_millis(100);

pub struct Process {
    pub threads: u64,
    /// Whether the first thread is running, or waits for a core.
    is_runnable: bool,
    /// The process's folder in /proc, or a live thread's if its first thread has exited.
    folder: String,
    pub clock: ClockId,
    pub cpu: CpuSample,
    pub memory: Footprint,
}

/// A process's memory, in bytes.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// Anonymous pages, resident or swapped, including those that a fork shares.
    pub anonymous: u64,
    /// Page tables and huge pages.
    pub other: u64,
    pub files: u64,
    /// The pages of shared memory and of tmpfs files that the process has mapped now.
    pub shared: u64,
    pub resident_peak: u64,
}

impl Procfs {
    /// Measures every process of the call except init, parents first. `known` are the pids of the
    /// previous sample.
    pub fn processes(&self, known: &[i32]) -> io::Result<Vec<Process>> {
        self.call_pids(known)?
            .into_iter()
            .filter_map(|pid| unless_gone(self.process(pid)).transpose())
            .collect()
    }

    fn process(&self, pid: i32) -> io::Result<Process> {
        let stat = self.read(&format!("{pid}/stat"))?;
        let field = |number| stat_field(&stat, number).unwrap_or(0);
        let parent = field(4) as i32;
        let waited_for = field(16) + field(17);
        let children = ticks(waited_for);
        let gone = |_| io::ErrorKind::NotFound;
        let clock = clock_getcpuclockid(Pid::from_raw(self.local_pid(pid)?)).map_err(gone)?;
        let own = clock.now().map_err(gone)?.into();
        let cpu = CpuSample { pid, own, children };

        // Between `vfork` and `execve` a child shows its parent's memory as its own, so that memory
        // is not counted. But `kcmp` compares first threads, and two that have exited also compare
        // as equal. So memory that was found through another thread still counts.
        let shares_memory = field(9) & PF_FORKNOEXEC != 0 && self.shares_memory(pid, &stat, parent);
        let borrowed = |(folder, _): &(String, _)| shares_memory && *folder == pid.to_string();
        let (folder, memory) = self
            .footprint(pid)?
            .filter(|found| !borrowed(found))
            .unwrap_or_default();
        Ok(Process {
            threads: field(20),
            is_runnable: is_runnable(&stat),
            folder,
            clock,
            cpu,
            memory,
        })
    }

    /// Whether any thread of `process` is running, or waits for a core.
    pub fn has_runnable_thread(&self, process: &Process) -> bool {
        if process.is_runnable || process.threads == 1 {
            return process.is_runnable;
        }
        let folder = format!("{}/task", process.cpu.pid);
        let threads = self.numeric_entries(&folder).unwrap_or_default();
        let stat = |thread| self.read(&format!("{folder}/{thread}/stat"));
        threads.iter().flat_map(stat).any(|stat| is_runnable(&stat))
    }

    /// Whether `pid` shares its parent's address space. If `kcmp` is denied, a very young child of
    /// its parent's size is assumed to. If that child is really a fork, it has had little time to
    /// get pages of its own.
    fn shares_memory(&self, pid: i32, stat: &[u8], parent: i32) -> bool {
        let ask_kernel = || sys::same_memory(self.local_pid(pid)?, self.local_pid(parent)?);
        ask_kernel().unwrap_or_else(|_| {
            let theirs = self.read(&format!("{parent}/stat")).unwrap_or_default();
            let [born, size, resident] =
                [22, 23, 24].map(|number| stat_field(stat, number).unwrap_or(0));
            let now = ClockId::CLOCK_BOOTTIME
                .now()
                .map_or(Duration::MAX, Duration::from);
            now.saturating_sub(ticks(born)) < VFORK_WINDOW
                && stat_field(&theirs, 23) == Some(size)
                && stat_field(&theirs, 24)
                    .is_some_and(|theirs| theirs.abs_diff(resident) <= theirs / 16)
        })
    }

    /// A process's memory, and the folder in /proc that it was read from. A process whose first
    /// thread has exited looks like a zombie with no memory while its other threads run on, so
    /// those are read instead.
    fn footprint(&self, pid: i32) -> io::Result<Option<(String, Footprint)>> {
        let of = |folder: String| -> io::Result<_> {
            let status = unless_gone(self.read(&format!("{folder}/status")))?;
            Ok(status
                .and_then(|status| Footprint::parse(&status))
                .map(|memory| (folder, memory)))
        };
        if let Some(found) = of(pid.to_string())? {
            return Ok(Some(found));
        }
        let threads = self
            .numeric_entries(&format!("{pid}/task"))?
            .into_iter()
            .rev();
        threads
            .map(|thread| of(format!("{pid}/task/{thread}")))
            .find_map(Result::transpose)
            .transpose()
    }

    /// A process's anonymous pages, with each shared page divided among the processes that share
    /// it. If `smaps_rollup` cannot be read, every page counts in full.
    pub fn proportional(&self, process: &Process) -> u64 {
        if process.folder.is_empty() {
            return 0;
        }
        match unless_gone(self.read(&format!("{}/smaps_rollup", process.folder))) {
            Ok(Some(rollup)) => size(&rollup, "Pss_Anon:")
                .map_or(process.memory.anonymous, |own| {
                    own + size(&rollup, "SwapPss:").unwrap_or(0)
                }),
            Ok(None) => 0,
            Err(_) => process.memory.anonymous,
        }
    }

    /// Like [`Self::proportional`], for the shared memory that the process has mapped.
    pub fn proportional_shared(&self, process: &Process) -> u64 {
        let whole = process.memory.shared;
        let rollup = (whole > 0).then(|| self.read(&format!("{}/smaps_rollup", process.folder)));
        rollup
            .and_then(|rollup| size(&rollup.ok()?, "Pss_Shmem:"))
            .unwrap_or(whole)
    }

    /// The inode of each shared anonymous mapping, which the kernel shows as a deleted `/dev/zero`,
    /// or under a name that the program gave it. `None` if `maps` cannot be read, or is longer than
    /// the bytes left in `budget`: a process can make that file as long as it likes.
    pub fn shared_mappings(&self, process: &Process, budget: &mut u64) -> Option<Vec<u64>> {
        if process.folder.is_empty() {
            return Some(Vec::new());
        }
        let maps = unless_gone(self.read_up_to(&format!("{}/maps", process.folder), *budget + 1));
        let maps = maps.ok()?.unwrap_or_default();
        *budget = budget.checked_sub(maps.len() as u64)?;
        let maps = String::from_utf8_lossy(&maps);
        let inode = |line: &str| {
            let mut fields = line.split_ascii_whitespace().skip(4);
            let inode = fields.next()?;
            let name = fields.next()?;
            (name == "/dev/zero" || name.starts_with("[anon_shmem:")).then(|| inode.parse().ok())?
        };
        Some(maps.lines().filter_map(inode).collect())
    }
}

impl Footprint {
    fn parse(status: &[u8]) -> Option<Self> {
        let optional = |key| size(status, key).unwrap_or(0);
        Some(Self {
            anonymous: size(status, "RssAnon:")? + optional("VmSwap:"),
            other: optional("VmPTE:") + optional("HugetlbPages:"),
            files: optional("RssFile:"),
            shared: optional("RssShmem:"),
            resident_peak: optional("VmHWM:"),
        })
    }
}

/// The state follows the name, which ends at the last parenthesis.
fn is_runnable(stat: &[u8]) -> bool {
    let rest = stat.rsplit(|byte| *byte == b')').next();
    rest.is_some_and(|rest| rest.starts_with(b" R"))
}

fn ticks(count: u64) -> Duration {
    Duration::from_secs(count) / rustix::param::clock_ticks_per_second() as u32
}

/// The bytes on a line such as `RssAnon:   120 kB`.
fn size(file: &[u8], key: &str) -> Option<u64> {
    let kibibytes: u64 = str::from_utf8(line_after(file, key)?)
        .ok()?
        .trim()
        .strip_suffix(" kB")?
        .parse()
        .ok()?;
    Some(kibibytes * 1024)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_process_name_changes_a_figure(name in r"(\) S 9|RssAnon: 1 kB|[ -~]){0,15}", value: u32) {
            let stat = format!("7 ({name}) S {value} 1 1");
            prop_assert_eq!(stat_field(stat.as_bytes(), 4), Some(value.into()));
            let status = format!("Name:\t{name}\nRssAnon:\t  {value} kB\n");
            let memory = Footprint::parse(status.as_bytes()).unwrap();
            prop_assert_eq!(memory.anonymous, u64::from(value) * 1024);
        }
    }
}
