//! The `landlock` and `weak` levels: a sandbox without namespaces.
//!
//! Other mechanisms do the namespaces' work. Scratch space is a host folder (`slot_folder`),
//! Landlock rules replace the mounts (`allowed_paths`), and init and the keeper are subreapers that
//! kill leftover processes (`kill`). Seccomp blocks the rest, and passes to init the system calls
//! that a filter cannot judge. Init also opens for the program what no Landlock rule could give it
//! alone (`own_proc`, `shared_memory`).

pub mod abandoned;
pub mod allowed_paths;
pub mod disk;
pub mod kill;
pub mod own_proc;
pub mod shared_memory;
pub mod slot_folder;
pub mod user;

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use landlock::RulesetCreated;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use rustix::process::{getpid, setpgid};

use crate::call_sandbox::CallSandbox;
use crate::error::{Error, Fault, Step, internal};
use crate::level::{Isolation, Level};
use crate::procfs::Procfs;
use crate::slot_config::{self, Backend, SlotConfig};
use crate::view::{Access, open_path};
use allowed_paths::AllowedPaths;
use slot_folder::SlotFolder;
use user::User;

/// Runs once in the keeper: receives the slot's request, makes its folder and drops privileges.
pub fn set_up_keeper(level: Level) -> Result<SlotConfig, Error> {
    Procfs::check_host().map_err(Error::isolation)?;
    let request = slot_config::receive_request()?;
    let view = &request.0.view;
    let user = User::switch_for(view, level)?;
    let slot_folder = SlotFolder::new(view, request.0.temp_dir.as_ref(), user.needs_copy)?;
    let isolation = Isolation {
        level,
        landlock: level == Level::Landlock,
        gaps: Vec::from_iter(user.gap),
        ..Isolation::default()
    };
    user.drop_capabilities()
        .and_then(|()| harden())
        .map_err(Error::isolation)?;
    SlotConfig::new(request, Backend::NoNamespaces(slot_folder), isolation)
}

/// The keeper and init have the program's uid, and their memory once held the supervisor's
/// environment, so the program must not be able to inspect them.
fn harden() -> Result<(), Fault> {
    prctl::set_dumpable(false).step("become undumpable")?;
    prctl::set_no_new_privs().step("set no_new_privs")?;
    prctl::set_child_subreaper(true).step("become a subreaper")
}

/// Runs in init: creates the call's private folders and builds its Landlock rules.
pub fn build_sandbox(config: &SlotConfig, slot_folder: &SlotFolder) -> Result<CallSandbox, Error> {
    let adopted = prctl::set_child_subreaper(true).step("become a subreaper");
    adopted.map_err(Error::isolation)?;
    let scratch = slot_folder
        .create_call_folder(&config.view)
        .step("make the call's folder");
    let scratch = scratch.map_err(Error::view)?;
    let allowed_paths = AllowedPaths::new(&config.view, slot_folder);
    let ruleset = config
        .isolation
        .landlock
        .then(|| allowed_paths.rules(&config.terminals));
    Ok(CallSandbox {
        covers: Default::default(),
        root: slot_folder.root.clone(),
        scratch,
        ruleset: ruleset.transpose().map_err(Error::view)?,
        allowed_paths: Some(allowed_paths),
        procfs: Some(internal(Procfs::host(), "open /proc")?),
    })
}

/// Runs in the program's process, before it is confined. With `ruleset`, the process can read its own
/// files in `/proc` without init's help, for as long as the returned descriptors stay open.
pub fn prepare_program(ruleset: Option<&mut RulesetCreated>) -> Result<Vec<OwnedFd>, Fault> {
    // A signal that the program sends to its own process group must not reach init.
    setpgid(None, None).step("start a process group")?;
    prctl::set_pdeathsig(Signal::SIGKILL).step("tie the program to init")?;

    // An undumpable process does not own its files in /proc, so it cannot write its OOM score. The
    // keeper and init keep their own score, because they must survive to clean up.
    prctl::set_dumpable(true).step("become dumpable")?;
    let adjusted = fs::write("/proc/self/oom_score_adj", "1000");
    prctl::set_dumpable(false).step("become undumpable")?;
    adjusted.step("set oom_score_adj")?;

    let Some(ruleset) = ruleset else {
        return Ok(Vec::new());
    };
    let folder = format!("/proc/{}", getpid().as_raw_pid());
    let allow = |name| -> io::Result<_> {
        let file = open_path(&Path::new(&folder).join(name))?;
        crate::landlock::allow(ruleset, &file, Access::Read)?;
        Ok(file)
    };
    let files: io::Result<_> = own_proc::USUAL_FILES.map(allow).into_iter().collect();
    files.step("allow the program's own files in /proc")
}

/// The number of processes and threads on the host, which is an upper bound for any one user's.
pub fn host_tasks() -> Result<u64, Fault> {
    let step = "count the host's tasks";
    let load = fs::read_to_string("/proc/loadavg").step(step)?;
    let total = load
        .split(['/', ' '])
        .nth(4)
        .and_then(|total| total.parse().ok());
    total.ok_or(io::ErrorKind::InvalidData).step(step)
}
