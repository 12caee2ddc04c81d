//! Who a program is without a user namespace: the operator or, if that is root, nobody.
//!
//! No mount can then lend it root's files. Its own folder is copied if nobody could not read it.
//! For a grant that needs more, it keeps `CAP_DAC_OVERRIDE`, and Landlock alone says where.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use caps::{CapSet, Capability, CapsHashSet};
use nix::sys::prctl;
use nix::unistd::{self, Gid, Uid};
use walkdir::WalkDir;

use super::reach::{binds, hidden};
use crate::error::{Error, Fault, Step};
use crate::identity::{NOBODY, is_hosts_root};
use crate::{Access, Gap, Level, Owner, View, sys};

/// How many entries of a folder stand for the rest.
const ENTRIES_CHECKED: usize = 4096;

pub struct User {
    pub needs_copy: bool,
    pub gap: Option<Gap>,
}

impl User {
    /// Leaves root, but until `settle` can still read what root could.
    pub fn become_for(view: &View, level: Level) -> Result<Self, Error> {
        if !Uid::effective().is_root() || leave_root().is_err() {
            // A container may have one uid, or no right to change it.
            let is_root = is_hosts_root().map_err(Error::isolation)?;
            return Ok(Self {
                needs_copy: false,
                gap: is_root.then_some(Gap::UnprivilegedUser),
            });
        }
        let overrides = caps::raise(None, CapSet::Effective, Capability::CAP_DAC_OVERRIDE).is_ok();
        let hidden = hidden(view);
        let first_closed = |whose| {
            let mut owned = binds(view).filter(|(.., owner)| *owner == whose);
            owned.find(|(_, source, access, _)| !is_open(source, *access, &hidden))
        };
        match first_closed(Owner::Operator) {
            None => Ok(Self {
                needs_copy: first_closed(Owner::Program).is_some(),
                gap: None,
            }),
            Some(_) if overrides && level == Level::Landlock => Ok(Self {
                needs_copy: false,
                gap: Some(Gap::FileModes),
            }),
            Some((_, source, ..)) => Err(Error::View(Fault::new(
                format_args!(
                    "lend {} to the program, which here runs as nobody",
                    source.display()
                ),
                io::Error::other(
                    "open it to all users, or start the sandbox as its owner and not as root",
                ),
            ))),
        }
    }

    /// Gives up every capability that the helpers do not need.
    pub fn settle(self) -> Result<(), Fault> {
        let mut kept = CapsHashSet::new();
        if self.gap == Some(Gap::FileModes) {
            // The second is init's alone, to set modes and times in a write grant.
            let wanted = [Capability::CAP_DAC_OVERRIDE, Capability::CAP_FOWNER];
            kept.extend(
                wanted
                    .into_iter()
                    .filter(|cap| caps::raise(None, CapSet::Effective, *cap).is_ok()),
            );
            // Without this right, `access` only errs on the side of "no".
            if caps::raise(None, CapSet::Effective, Capability::CAP_SETPCAP).is_ok() {
                sys::keep_capabilities().step("keep a capability")?;
            }
        }
        limit_to(&kept).step("drop capabilities")
    }
}

/// Leaves this process, and the programs that it executes, with `CAP_DAC_OVERRIDE` alone.
pub fn hand_on_override() -> io::Result<()> {
    limit_to(&[Capability::CAP_DAC_OVERRIDE].into())?;
    caps::raise(None, CapSet::Ambient, Capability::CAP_DAC_OVERRIDE).map_err(io::Error::other)
}

fn limit_to(kept: &CapsHashSet) -> io::Result<()> {
    let mut sets = [CapSet::Effective, CapSet::Inheritable, CapSet::Permitted].into_iter();
    sets.try_for_each(|set| caps::set(None, set, kept))
        .map_err(io::Error::other)
}

fn leave_root() -> nix::Result<()> {
    let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    unistd::setgroups(&[])?;
    unistd::setresgid(gid, gid, gid)?;
    prctl::set_keepcaps(true)?;
    unistd::setresuid(uid, uid, uid)
}

/// Whether the modes let any user do at `path` what its owner may, and `access` calls for.
fn is_open(path: &Path, access: Access, hidden: &[PathBuf]) -> bool {
    let wanted = if access == Access::Write { 0o7 } else { 0o5 };
    let can_enter = |folder: &Path| {
        folder
            .metadata()
            .is_ok_and(|status| status.mode() & 0o1 != 0)
    };
    let walk = WalkDir::new(path).follow_root_links(false).into_iter();
    let entries = walk.filter_entry(|entry| !hidden.iter().any(|path| path == entry.path()));
    let mut statuses = entries
        .take(ENTRIES_CHECKED)
        .flat_map(|entry| entry?.metadata());
    path.ancestors().skip(1).all(can_enter)
        && statuses.all(|status| {
            status.uid() == NOBODY || (status.mode() >> 6) & wanted & !status.mode() == 0
        })
}
