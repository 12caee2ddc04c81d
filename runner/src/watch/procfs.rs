//! Reading a call's processes from /proc. Any of them may vanish between two reads.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::time::Duration;

use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use rustix::fs::{Dir, Mode, OFlags, openat};
use rustix::mount::MountAttrFlags;

use super::cpu::Reading;
use crate::sys;
use crate::view::new_mount;

/// `PF_FORKNOEXEC` among a process's flags.
const NOT_EXECUTED: u64 = 0x40;
/// How long after its birth a child may be taken to be on its way from `vfork` to `execve`.
const NEWBORN: Duration = Duration::from_millis(100);

pub struct Procfs {
    pub(super) folder: OwnedFd,
    pub(super) scope: Scope,
}

#[derive(Clone, Copy)]
pub(super) enum Scope {
    /// Init's own mount. The program's has `hidepid`, under which a process can hide even from init,
    /// by executing a file that it may not read.
    Call,
    /// The host's, where init has this number, and is this many PID namespaces down.
    Host { init: i32, depth: usize },
}

pub struct Process {
    pub threads: u64,
    /// Its folder in /proc, or a live thread's if its first thread has exited.
    folder: String,
    pub cpu: Reading,
    pub memory: Footprint,
}

/// In bytes.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// Anonymous pages, resident or swapped, including those that a fork shares.
    pub anonymous: u64,
    /// Page tables and huge pages.
    pub other: u64,
    pub files: u64,
    /// The pages of shared memory and of tmpfs files that it has mapped now.
    pub shared: u64,
    pub resident_peak: u64,
}

impl Procfs {
    pub fn mount(attributes: MountAttrFlags) -> io::Result<Self> {
        Ok(Self {
            folder: new_mount(c"proc", &[], attributes)?,
            scope: Scope::Call,
        })
    }

    /// Every process of the call but init, parents first. `known` are those of the last look.
    pub fn processes(&self, known: &[i32]) -> io::Result<Vec<Process>> {
        let pids = match self.scope {
            Scope::Call => self
                .numbered(".")?
                .into_iter()
                .filter(|pid| *pid != 1)
                .collect(),
            Scope::Host { init, .. } => self.descendants(init, known)?,
        };
        pids.into_iter()
            .filter_map(|pid| unless_gone(self.process(pid)).transpose())
            .collect()
    }

    fn process(&self, pid: i32) -> io::Result<Process> {
        let stat = self.read(&format!("{pid}/stat"))?;
        let field = |number| stat_field(&stat, number).unwrap_or(0);
        let (parent, waited_for) = (field(4) as i32, field(16) + field(17));
        let children = ticks(waited_for);
        let own =
            clock_getcpuclockid(Pid::from_raw(self.local(pid)?)).and_then(|clock| clock.now());
        let own = own.map_err(|_| io::ErrorKind::NotFound)?.into();
        let cpu = Reading { pid, own, children };

        // Between `vfork` and `execve` a child shows its parent's memory as its own. The kernel
        // compares first threads, and two that have exited look alike to it too.
        let alike = field(9) & NOT_EXECUTED != 0 && self.shares_memory(pid, &stat, parent);
        let borrowed = |(folder, _): &(String, _)| alike && *folder == pid.to_string();
        let (folder, memory) = self
            .footprint(pid)?
            .filter(|found| !borrowed(found))
            .unwrap_or_default();
        Ok(Process {
            threads: field(20),
            folder,
            cpu,
            memory,
        })
    }

    /// Where the kernel may not be asked, a newborn of its parent's size is taken to. If it is a fork,
    /// it has had little time to make pages its own.
    fn shares_memory(&self, pid: i32, stat: &[u8], parent: i32) -> bool {
        let asked = || sys::same_memory(self.local(pid)?, self.local(parent)?);
        asked().unwrap_or_else(|_| {
            let theirs = self.read(&format!("{parent}/stat")).unwrap_or_default();
            let [born, size, resident] =
                [22, 23, 24].map(|number| stat_field(stat, number).unwrap_or(0));
            let now = ClockId::CLOCK_BOOTTIME
                .now()
                .map_or(Duration::MAX, Duration::from);
            now.saturating_sub(ticks(born)) < NEWBORN
                && stat_field(&theirs, 23) == Some(size)
                && stat_field(&theirs, 24)
                    .is_some_and(|theirs| theirs.abs_diff(resident) <= theirs / 16)
        })
    }

    /// A process whose first thread has exited looks like a zombie, with no memory, while its other
    /// threads run on.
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
        let threads = self.numbered(&format!("{pid}/task"))?.into_iter().rev();
        threads
            .map(|thread| of(format!("{pid}/task/{thread}")))
            .find_map(Result::transpose)
            .transpose()
    }

    /// A process's anonymous pages, with each shared one divided among its sharers. If the kernel
    /// will not say, all of them.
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

    /// The same for the shared memory that it has mapped.
    pub fn proportional_shared(&self, process: &Process) -> u64 {
        let whole = process.memory.shared;
        let rollup = (whole > 0).then(|| self.read(&format!("{}/smaps_rollup", process.folder)));
        rollup
            .and_then(|rollup| size(&rollup.ok()?, "Pss_Shmem:"))
            .unwrap_or(whole)
    }

    /// The inode of each shared anonymous mapping, which the kernel shows as a deleted `/dev/zero`,
    /// or under a name that the program gave it. `None` if the kernel will not say, or if that takes
    /// more than is left of `budget`, in bytes: a process can make its list as long as it likes.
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
            let (inode, name) = (fields.next()?, fields.next()?);
            (name == "/dev/zero" || name.starts_with("[anon_shmem:")).then(|| inode.parse().ok())?
        };
        Some(maps.lines().filter_map(inode).collect())
    }

    pub(super) fn numbered(&self, folder: &str) -> io::Result<Vec<i32>> {
        let folder = openat(
            &self.folder,
            folder,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let mut numbers = Vec::new();
        for entry in Dir::new(folder)? {
            numbers.extend(
                entry?
                    .file_name()
                    .to_str()
                    .ok()
                    .and_then(|name| name.parse::<i32>().ok()),
            );
        }
        Ok(numbers)
    }

    pub(super) fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        self.read_up_to(path, u64::MAX)
    }

    fn read_up_to(&self, path: &str, limit: u64) -> io::Result<Vec<u8>> {
        let file = File::from(openat(&self.folder, path, OFlags::CLOEXEC, Mode::empty())?);
        let mut content = Vec::with_capacity(4096);
        file.take(limit).read_to_end(&mut content)?;
        Ok(content)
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

fn ticks(count: u64) -> Duration {
    Duration::from_secs(count) / rustix::param::clock_ticks_per_second() as u32
}

pub(super) fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
        result => result.map(Some),
    }
}

/// The rest of the line that `key` begins. The kernel escapes a newline in a process's name, so no
/// name can begin one.
pub(super) fn line<'a>(file: &'a [u8], key: &str) -> Option<&'a [u8]> {
    file.split(|byte| *byte == b'\n')
        .find_map(|line| line.strip_prefix(key.as_bytes()))
}

/// The bytes on a line such as `RssAnon:   120 kB`.
fn size(file: &[u8], key: &str) -> Option<u64> {
    let kibibytes: u64 = str::from_utf8(line(file, key)?)
        .ok()?
        .trim()
        .strip_suffix(" kB")?
        .parse()
        .ok()?;
    Some(kibibytes * 1024)
}

/// A numeric field of `/proc/PID/stat`, numbered as in proc_pid_stat(5). The second field is a name
/// that the process chose, which may hold anything, so the count starts after its last parenthesis.
pub fn stat_field(stat: &[u8], number: usize) -> Option<u64> {
    let rest = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(rest)
        .ok()?
        .split_ascii_whitespace()
        .nth(number - 3)?
        .parse()
        .ok()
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
