//! Finding a call's processes among the host's. Init adopts every orphan, so they are exactly its
//! descendants.

use std::collections::HashSet;
use std::{fs, io};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, getpid, test_kill_process};

use super::procfs::{Procfs, Scope, line, stat_field, unless_gone};
use crate::error::{Fault, Step};

/// How often a line of ancestors is followed again when one of them exits on the way.
const TRIES: usize = 8;

impl Procfs {
    /// The `/proc` that this process came with.
    pub fn host() -> io::Result<Self> {
        let folder = rustix::fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let pids = pids(&fs::read("/proc/self/status")?);
        // Without this list, a call would seem to have no process.
        fs::metadata("/proc/thread-self/children")?;
        let scope = Scope::Host {
            init: pids.first().copied().unwrap_or(getpid().as_raw_pid()),
            depth: pids.len().saturating_sub(1),
        };
        Ok(Self { folder, scope })
    }

    /// Without a PID namespace, the numbers in `/proc` are used for signals, and must be ours.
    pub fn check_host() -> Result<(), Fault> {
        let step = "list a process's children in /proc";
        match Self::host().step(step)?.scope {
            Scope::Host { depth: 0, .. } => Ok(()),
            _ => Err(io::Error::other("it is another PID namespace's")).step(step),
        }
    }

    /// Parents come before their children. The kernel's lists can skip a process while others exit,
    /// so each that is `known` from an earlier look is also asked for by name.
    pub fn descendants(&self, init: i32, known: &[i32]) -> io::Result<Vec<i32>> {
        let (mut found, mut seen, mut next) = (vec![init], HashSet::new(), 0);
        let mut known = known.iter().copied();
        while let Some(&parent) = found.get(next) {
            let children = self.children(parent)?.into_iter();
            found.extend(children.filter(|child| seen.insert(*child)));
            next += 1;
            if next == found.len() {
                found.extend(known.find(|pid| seen.insert(*pid) && self.descends(*pid, init)));
            }
        }
        Ok(found.split_off(1))
    }

    /// Whether the process or thread `pid` is below `ancestor`.
    pub fn descends(&self, pid: i32, ancestor: i32) -> bool {
        let parent =
            |pid: i32| Some(stat_field(&self.read(&format!("{pid}/stat")).ok()?, 4)? as i32);
        let follow = |_| {
            let mut above = parent(pid)?;
            while above != ancestor && above != 0 {
                above = parent(above)?;
            }
            Some(above == ancestor)
        };
        (0..TRIES).find_map(follow).unwrap_or(false)
    }

    /// The number by which init knows the process that is `pid` here.
    pub(super) fn local(&self, pid: i32) -> io::Result<i32> {
        let Scope::Host {
            depth: depth @ 1.., ..
        } = self.scope
        else {
            return Ok(pid);
        };
        let pids = pids(&self.read(&format!("{pid}/status"))?);
        pids.get(depth)
            .copied()
            .ok_or(io::ErrorKind::NotFound.into())
    }

    fn children(&self, pid: i32) -> io::Result<Vec<i32>> {
        let Some(threads) = unless_gone(self.numbered(&format!("{pid}/task")))? else {
            return self.check_gone(pid).map(|()| Vec::new());
        };
        let mut children = Vec::new();
        for thread in threads {
            let listed = unless_gone(self.read(&format!("{pid}/task/{thread}/children")))?;
            children.extend(numbers(&listed.unwrap_or_default()));
        }
        Ok(children)
    }

    /// Under `hidepid`, an undumpable process seems to have gone.
    fn check_gone(&self, pid: i32) -> io::Result<()> {
        let is_alive = || Pid::from_raw(pid).is_some_and(|pid| test_kill_process(pid).is_ok());
        if matches!(self.scope, Scope::Host { depth: 0, .. })
            && is_alive()
            && self.read(&format!("{pid}/stat")).is_err()
        {
            // One that is just being reaped is briefly in that state too.
            std::thread::sleep(std::time::Duration::from_millis(5));
            if is_alive() {
                return Err(io::Error::other("one of them is hidden in /proc"));
            }
        }
        Ok(())
    }
}

/// A process's number in each PID namespace, from that of this `/proc` inwards.
fn pids(status: &[u8]) -> Vec<i32> {
    numbers(line(status, "NSpid:").unwrap_or_default())
}

fn numbers(text: &[u8]) -> Vec<i32> {
    String::from_utf8_lossy(text)
        .split_whitespace()
        .flat_map(str::parse)
        .collect()
}
