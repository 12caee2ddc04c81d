//! The keeper: the process that holds a slot, and starts one init after another.

use std::io;
use std::os::fd::OwnedFd;

use nix::sched::{CloneFlags, unshare};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use rustix::net::{Shutdown, shutdown};

use crate::affinity::CpuAffinity;
use crate::error::{Error, Step, internal};
use crate::init::{self, InitResult};
use crate::level::Level;
use crate::no_namespaces::abandoned;
use crate::no_namespaces::kill::kill_descendants;
use crate::no_namespaces::slot_folder::SlotFolder;
use crate::slot_config::{Backend, SlotConfig};
use crate::wire::{self, Lifetime, Report};
use crate::{namespaces, no_namespaces, sys};

/// The keeper's main function. Its stdin is the slot's socket.
pub fn run(level: Level, lifetime: Lifetime, affinity: CpuAffinity) {
    sys::reset_signals();
    let config = match level {
        Level::Full => namespaces::set_up_keeper(),
        Level::Landlock | Level::Weak => no_namespaces::set_up_keeper(level),
    };
    let config = config.map(|config| SlotConfig { affinity, ..config });
    let served = config.and_then(|config| match &config.backend {
        Backend::Namespaces { to_keeper, .. } => {
            serve_with_namespaces(&config, lifetime, &to_keeper.1)
        }
        Backend::NoNamespaces(slot_folder) => serve_without_namespaces(&config, slot_folder),
    });
    if let Err(error) = served {
        let _ = wire::send(io::stdin(), &Report::Failed(error), &[]);
    }
}

/// Starts one init after another, each in new namespaces and sharing the keeper's memory.
fn serve_with_namespaces(
    config: &SlotConfig,
    lifetime: Lifetime,
    from_init: &OwnedFd,
) -> Result<(), Error> {
    let mut init_stack = internal(sys::Stack::new(), "map a stack")?;
    let mut program_stack = internal(sys::Stack::new(), "map a stack")?;
    let mut namespaces = CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC;
    // Init moves the staged mounts into its root, so it needs its own copy of them unless it is the
    // slot's only init.
    namespaces.set(CloneFlags::CLONE_NEWNS, lifetime == Lifetime::UntilClosed);
    loop {
        let mut result = InitResult::default();
        let init = sys::vfork(&mut init_stack, namespaces, || {
            result = init::run(config, &mut program_stack);
        });
        config.affinity.restore(Pid::this());
        let init = init
            .step("make PID, mount and IPC namespaces")
            .map_err(Error::isolation)?;
        // The kernel lets init be reaped only after every other process in its namespace.
        if internal(waitpid(init, None), "wait for init")? != WaitStatus::Exited(init, 0) {
            // Init was killed or panicked while it ran on this process's heap, which may now be
            // half-written. Exit without touching it: the supervisor sees the socket close.
            std::mem::forget(result);
            return Ok(());
        }
        if result.left_stdin {
            internal(wire::receive::<()>(from_init), "close the program's stdin")?;
        }
        if let Some(report) = result.report {
            internal(wire::send(&config.socket, &report, &[]), "report")?;
        }
        if !result.keep_slot || lifetime == Lifetime::OneCall {
            return Ok(());
        }
        // Connections linger in TIME_WAIT, where the next call would see them.
        if result.used_network {
            let renewed = unshare(CloneFlags::CLONE_NEWNET).step("renew the network namespace");
            renewed.map_err(Error::isolation)?;
        }
    }
}

/// Starts one init after another. Each is a full fork, so that the keeper's memory is intact for
/// the clean-up however init dies.
fn serve_without_namespaces(config: &SlotConfig, slot_folder: &SlotFolder) -> Result<(), Error> {
    // If this file system has no locks, no other keeper can take one either.
    let _in_use = abandoned::lock(slot_folder);
    let mut stack = internal(sys::Stack::new(), "map a stack")?;
    loop {
        let init = sys::fork_sharing(|| {
            let result = init::run(config, &mut stack);
            if let Some(report) = result.report {
                let _ = wire::send(&config.socket, &report, &[]);
            }
            (!result.keep_slot).into()
        });
        let init = internal(init, "fork init")?;
        let keep_slot = waitpid(init, None) == Ok(WaitStatus::Exited(init, 0));
        internal(kill_descendants(), "end the processes")?;
        if !keep_slot {
            // The supervisor may be waiting for the socket to close while it holds the lock on the
            // call's folder, and removing the folder waits for that lock.
            let _ = shutdown(&config.socket, Shutdown::Both);
        }
        internal(slot_folder.remove_call_folder(), "remove the call's folder")?;
        if !keep_slot {
            abandoned::sweep(slot_folder);
            return Ok(());
        }
    }
}
