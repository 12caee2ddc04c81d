//! Counts what a call adds to its write grants.
//!
//! Init sees each system call that opens a file for writing, or that makes, moves or removes a name.
//! It notes the file's size before that system call runs, and compares later. So the count is of
//! this call's own files, costs the same in a folder of any size, and misses no quick write.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, openat};
use rustix::process::{Pid, test_kill_process};

use super::caller::{Caller, FileId, Found, Place};
use super::ledger::{self, ENTRY_BYTES, Ledger};
use crate::call_sandbox::CallSandbox;
use crate::limits::Limits;
use crate::no_namespaces::disk::DiskUsage;
use crate::procfs::{Procfs, unless_gone};
use crate::seccomp::{Change, Operand};
use crate::slot_config::SlotConfig;
use crate::view::Access;

pub struct Growth<'a> {
    /// The write grants, by the paths that init finds them at.
    grants: Vec<&'a Path>,
    /// Without namespaces, the host folder that is scratch space. A grant may contain it.
    scratch: Option<&'a Path>,
    limits: &'a Limits,
    ledger: Ledger,
    /// By thread, the system calls that were let through and have shown no effect yet.
    expected: HashMap<i32, Expected>,
}

/// What a system call will do to a name, if it succeeds.
struct Expected {
    place: Place,
    /// The file that had the name.
    before: Option<FileId>,
    /// The bytes that are freed when that file loses the name.
    frees: u64,
    arrival: Arrival,
}

#[derive(PartialEq)]
enum Arrival {
    /// If a file gets the name, it is one that the grants have already.
    Known,
    New,
    /// A new file, which is made where the name leads if that is a symlink.
    NewTarget,
}

impl<'a> Growth<'a> {
    pub fn new(config: &'a SlotConfig, sandbox: &'a CallSandbox) -> Self {
        let scratch = config.slot_folder().map(|_| Path::new(&sandbox.root));
        let grants = config
            .view
            .binds()
            .filter(|(_, _, access, _)| *access == Access::Write);
        let grants = grants.map(|(path, source, ..)| if scratch.is_some() { source } else { path });
        let grants: Vec<_> = grants.collect();
        if !grants.is_empty() {
            // Init needs a descriptor for each file that any of the call's processes is writing.
            let _ = rlimit::increase_nofile_limit(u64::MAX);
        }
        Self {
            grants,
            scratch,
            limits: &config.limits,
            ledger: Ledger::default(),
            expected: HashMap::new(),
        }
    }

    pub fn grants(&self) -> impl Iterator<Item = &'a Path> {
        self.grants.iter().copied()
    }

    pub fn is_watching(&self) -> bool {
        !self.grants.is_empty()
    }

    /// What the call had added at the last [`Self::measure`].
    pub fn bytes(&self) -> u64 {
        self.ledger.added()
    }

    pub fn is_granted(&self, file: &Found, procfs: &Procfs) -> io::Result<bool> {
        let path = match procfs.path_of(file.handle.as_fd()) {
            // Too deep for the kernel to name. Counting it is the safe choice.
            Err(error) if error.raw_os_error() == Some(libc::ENAMETOOLONG) => {
                return Ok(self.is_watching());
            }
            path => path?,
        };
        let is_within = |folder: &Path| path.starts_with(folder);
        Ok(self.grants().any(is_within) && !self.scratch.is_some_and(is_within))
    }

    /// Takes note of a system call that is about to run. Returns whether it may.
    pub fn before(&mut self, change: Change, caller: &Caller) -> io::Result<bool> {
        // The thread's previous system call is over, with or without an effect.
        self.settle(caller.procfs, |thread| thread == caller.thread)?;
        if self.ledger.is_crowded() {
            self.measure(Some(caller.procfs), &[])?;
        }
        match change {
            Change::Open(flags) => {
                let operand = if flags == 1 {
                    Operand::Path(0)
                } else {
                    Operand::At(0)
                };
                return self.before_writing(operand, caller.args[flags] as i32, caller);
            }
            Change::Write(file) => return self.before_writing(file, libc::O_CREAT, caller),
            Change::Create(name) => self.expect(name, Arrival::New, false, caller)?,
            Change::Remove(name) => self.expect(name, Arrival::Known, true, caller)?,
            Change::Link(from, to) | Change::Move(from, to) => {
                let source = caller.place(from)?.map(|place| place.entry());
                let source = source.transpose()?.flatten();
                let mut arrival = Arrival::New;
                if let Some(source) = source
                    && self.is_granted(&source, caller.procfs)?
                {
                    arrival = Arrival::Known;
                    // Losing its old name will not mean that the file is gone.
                    let is_kept = |expected: &Expected| expected.before != Some(source.id());
                    self.expected.retain(|_, expected| is_kept(expected));
                }
                self.expect(to, arrival, matches!(change, Change::Move(..)), caller)?;
            }
            Change::Allocate => {}
        }
        Ok(true)
    }

    fn before_writing(&mut self, file: Operand, flags: i32, caller: &Caller) -> io::Result<bool> {
        let Some(place) = caller.place(file)? else {
            return Ok(true);
        };
        match place.target()? {
            Some(file) if file.kind().is_file() && self.is_granted(&file, caller.procfs)? => {
                // `write` clears a file's set-id bits, but writing through a mapping does not.
                if flags & libc::O_ACCMODE == libc::O_RDWR && is_set_id(file.status.st_mode) {
                    return Ok(false);
                }
                let size = ledger::size(&file.status);
                self.ledger.follow(file, size);
            }
            None if flags & libc::O_CREAT != 0 => {
                let expected = Expected {
                    place,
                    before: None,
                    frees: 0,
                    arrival: Arrival::NewTarget,
                };
                self.expected.insert(caller.thread, expected);
            }
            _ => {}
        }
        Ok(true)
    }

    /// `removes` is whether the system call takes the name from the file that has it.
    fn expect(
        &mut self,
        name: Operand,
        arrival: Arrival,
        removes: bool,
        caller: &Caller,
    ) -> io::Result<()> {
        let Some(place) = caller.place(name)? else {
            return Ok(());
        };
        if !self.is_granted(&place.folder, caller.procfs)? {
            return Ok(());
        }
        let entry = place.entry()?;
        let before = entry.as_ref().map(Found::id);
        let is_expected = self.expected.values().any(|other| other.before == before);
        let mut frees = 0;
        if let Some(entry) = entry
            && removes
            && !is_expected
            && (entry.status.st_nlink == 1 || entry.kind().is_dir())
        {
            // A descriptor of init's would keep the file on the disk, and on NFS in its folder. If
            // the call has the file open, the next sample finds it again.
            self.ledger.let_go(&entry);
            frees = ledger::size(&entry.status);
        }
        let expected = Expected {
            place,
            before,
            frees,
            arrival,
        };
        self.expected.insert(caller.thread, expected);
        Ok(())
    }

    /// Accounts for each expected change that has happened, and forgets those of threads whose
    /// system call `is_over`.
    fn settle(&mut self, procfs: &Procfs, is_over: impl Fn(i32) -> bool) -> io::Result<()> {
        for (thread, expected) in std::mem::take(&mut self.expected) {
            let is_over = is_over(thread);
            let now = match expected.arrival {
                Arrival::NewTarget => expected.place.target()?,
                _ => expected.place.entry()?,
            };
            if now.as_ref().map(Found::id) == expected.before {
                if !is_over {
                    self.expected.insert(thread, expected);
                } else if let Some(kept) = now
                    && expected.frees > 0
                {
                    self.ledger.follow(kept, expected.frees);
                }
                continue;
            }
            // The ledger sees for itself that a file which it follows is gone.
            if !expected.before.is_some_and(|id| self.ledger.follows(id)) {
                self.ledger.subtract(expected.frees);
            }
            if let Some(new) = now
                && expected.arrival != Arrival::Known
                && self.is_granted(&new, procfs)?
            {
                self.add_new(new);
            }
        }
        Ok(())
    }

    fn add_new(&mut self, new: Found) {
        if new.kind().is_file() {
            return self.ledger.follow(new, 0);
        }
        self.ledger.add(ENTRY_BYTES);
        // Without namespaces, a whole folder can be moved in from scratch space.
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        if self.scratch.is_some()
            && let Ok(folder) = openat(&new.handle, ".", flags, Mode::empty())
            && let Ok(usage) = DiskUsage::new(folder.as_fd(), None, &[], self.limits.files())
        {
            self.ledger.add(usage.bytes.max(usage.files * ENTRY_BYTES));
        }
    }

    /// Brings the count up to date. `known` are the pids of the last sample.
    pub fn measure(&mut self, procfs: Option<&Procfs>, known: &[i32]) -> io::Result<()> {
        let Some(procfs) = procfs.filter(|_| self.is_watching()) else {
            return Ok(());
        };
        self.settle(procfs, |thread| {
            Pid::from_raw(thread).is_none_or(|pid| test_kill_process(pid).is_err())
        })?;
        let mut open = HashSet::new();
        for pid in procfs.call_pids(known)? {
            self.find_open_files(procfs, pid, &mut open)?;
        }
        self.ledger.measure(&open);
        Ok(())
    }

    /// Adds to `open` the granted files that a process has open for writing. This also finds those
    /// that no path led to: a file with no name, or one that was opened through `/proc`.
    fn find_open_files(
        &mut self,
        procfs: &Procfs,
        pid: i32,
        open: &mut HashSet<FileId>,
    ) -> io::Result<()> {
        for link in procfs.files_open_for_writing(pid) {
            let handle = match unless_gone(procfs.follow(&link)) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
                handle => handle?,
            };
            let Some(file) = handle.and_then(|handle| Found::new(handle).ok()) else {
                continue;
            };
            if self.ledger.follows(file.id()) {
                open.insert(file.id());
            } else if file.kind().is_file() && self.is_granted(&file, procfs)? {
                open.insert(file.id());
                let mut expected = self.expected.values();
                let removal = expected.find(|one| one.frees > 0 && one.before == Some(file.id()));
                let counted = match removal {
                    Some(removal) => removal.frees,
                    None if file.status.st_nlink == 0 => 0,
                    None => ledger::size(&file.status),
                };
                self.ledger.follow(file, counted);
            }
        }
        Ok(())
    }
}

/// Whether a file with this mode runs as its owner or its group.
fn is_set_id(mode: u32) -> bool {
    let as_group = libc::S_ISGID | libc::S_IXGRP;
    mode & libc::S_ISUID != 0 || mode & as_group == as_group
}
