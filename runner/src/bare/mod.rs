//! The `landlock` and `weak` levels: a sandbox with no namespace.
//!
//! What a namespace would do is done by hand. Scratch space is a host folder (`site`), Landlock
//! stands in for the mounts (`reach`), and init and the keeper are subreapers that kill what is left
//! (`sweep`). Seccomp closes the rest, with init's help where a filter cannot tell (`attributes`).

pub mod attributes;
pub mod disk;
mod reach;
mod site;
mod sweep;
mod user;

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use landlock::RulesetCreated;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use rustix::net::{Shutdown, shutdown};
use rustix::process::{PidfdFlags, getpid, pidfd_open, setpgid};

use crate::error::{Error, Fault, Step};
use crate::init::{self, Cell};
use crate::keeper::{self, Ground, Plan, internal};
use crate::view::locate;
use crate::watch::procfs::Procfs;
use crate::{Access, Isolation, Level, sys, wire};
pub use reach::Reach;
pub use site::Site;
pub use sweep::sweep;
use user::User;
pub use user::hand_on_override;

/// What runtimes read of themselves. The rest of a process's folder shows the host, as `net` does.
const OWN_FILES: [&str; 9] = [
    "auxv", "cmdline", "comm", "fd", "limits", "maps", "stat", "statm", "status",
];

pub fn plan(level: Level) -> Result<Plan, Error> {
    Procfs::check_host().map_err(Error::isolation)?;
    let order = keeper::receive_order()?;
    let view = &order.0.view;
    let user = User::become_for(view, level)?;
    let site = Site::new(view, order.0.temporary.as_ref(), user.needs_copy)?;
    let isolation = Isolation {
        level,
        landlock: level == Level::Landlock,
        gaps: Vec::from_iter(user.gap),
        ..Isolation::default()
    };
    user.settle()
        .and_then(|()| harden())
        .map_err(Error::isolation)?;
    Plan::new(order, Ground::Bare(site), isolation)
}

/// The helpers share the program's uid, and their memory once held the supervisor's environment.
fn harden() -> Result<(), Fault> {
    prctl::set_dumpable(false).step("become undumpable")?;
    prctl::set_no_new_privs().step("set no_new_privs")?;
    prctl::set_child_subreaper(true).step("become a subreaper")
}

/// Init is a copy of the keeper here, so that the keeper is whole however init dies.
pub fn serve(plan: &Plan, site: &Site) -> Result<(), Error> {
    let mut stack = internal(sys::Stack::new(), "map a stack")?;
    loop {
        let init = sys::fork_sharing(|| {
            let parting = init::run(plan, &mut stack);
            if let Some(report) = parting.report {
                let _ = wire::send(&plan.socket, &report, &[]);
            }
            (!parting.go_on).into()
        });
        let init = internal(init, "fork init")?;
        let go_on = waitpid(init, None) == Ok(WaitStatus::Exited(init, 0));
        internal(sweep(), "end the processes")?;
        if !go_on {
            // The supervisor may be waiting to hear that, with the call's folder in its hands.
            let _ = shutdown(&plan.socket, Shutdown::Both);
        }
        internal(site.clear(), "remove the call's folder")?;
        if !go_on {
            return Ok(());
        }
    }
}

/// Init's part: it lays the private folders out, and makes the rules.
pub fn build(plan: &Plan, site: &Site) -> Result<Cell, Error> {
    let adopted = prctl::set_child_subreaper(true).step("become a subreaper");
    adopted.map_err(Error::isolation)?;
    let scratch = site.lay_out(&plan.view).step("make the call's folder");
    let scratch = scratch.map_err(Error::view)?;
    let reach = Reach::new(&plan.view, site);
    let ruleset = plan
        .isolation
        .landlock
        .then(|| reach.rules(&plan.terminals));
    Ok(Cell {
        root: site.root.clone(),
        scratch,
        lifeline: internal(pidfd_open(getpid(), PidfdFlags::empty()), "open a pidfd")?,
        ruleset: ruleset.transpose().map_err(Error::view)?,
        reach: Some(reach),
        procfs: Some(internal(Procfs::host(), "open /proc")?),
    })
}

/// The program's part, before it is confined. Landlock's rules on its own files in `/proc` last
/// for as long as the handles that this returns.
pub fn stand_apart(ruleset: Option<&mut RulesetCreated>) -> Result<Vec<OwnedFd>, Fault> {
    // A signal to its own group must not reach init.
    setpgid(None, None).step("start a process group")?;
    prctl::set_pdeathsig(Signal::SIGKILL).step("tie the program to init")?;

    // An undumpable process does not own its files in /proc. The helpers keep their score, as they
    // must live to clean up.
    prctl::set_dumpable(true).step("become dumpable")?;
    let first_to_die = fs::write("/proc/self/oom_score_adj", "1000");
    prctl::set_dumpable(false).step("become undumpable")?;
    first_to_die.step("set oom_score_adj")?;

    let Some(ruleset) = ruleset else {
        return Ok(Vec::new());
    };
    let folder = format!("/proc/{}", getpid().as_raw_pid());
    let allow = |name| -> io::Result<_> {
        let file = locate(&Path::new(&folder).join(name))?;
        crate::landlock::allow(ruleset, &file, Access::Read)?;
        Ok(file)
    };
    let files: io::Result<_> = OWN_FILES.map(allow).into_iter().collect();
    files.step("allow the program's own files in /proc")
}

/// How many processes and threads the host has, which no one user can exceed.
pub fn host_tasks() -> Result<u64, Fault> {
    let step = "count the host's tasks";
    let load = fs::read_to_string("/proc/loadavg").step(step)?;
    let total = load
        .split(['/', ' '])
        .nth(4)
        .and_then(|total| total.parse().ok());
    total.ok_or(io::ErrorKind::InvalidData).step(step)
}
