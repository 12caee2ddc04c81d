//! The user that a program runs as without a user namespace: the operator, or `nobody` if the
//! operator is root.
//!
//! There are no idmapped mounts to give `nobody` access to root's files. So the program's own
//! folder is copied if `nobody` cannot read it. If `nobody` cannot use a granted path, the program
//! keeps `CAP_DAC_OVERRIDE`, and only Landlock limits which files it opens.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use caps::{CapSet, Capability, CapsHashSet};
use nix::sys::prctl;
use nix::unistd::{self, Gid, Uid};
use walkdir::WalkDir;

use crate::error::{Error, Fault, Step};
use crate::identity::{NOBODY, is_hosts_root};
use crate::level::{Gap, Level};
use crate::sys;
use crate::view::{Access, Owner, View};

/// How many entries of a folder tree have their modes checked. The rest are assumed to be alike.
const ENTRIES_CHECKED: usize = 4096;

pub struct User {
    pub needs_copy: bool,
    pub gap: Option<Gap>,
}

impl User {
    /// Switches from root to `nobody`, where that is possible. Until [`Self::drop_capabilities`],
    /// this process can still read what root could.
    pub fn switch_for(view: &View, level: Level) -> Result<Self, Error> {
        if !Uid::effective().is_root() || leave_root().is_err() {
            // The operator is not root, or this is a container with only one uid or no right to
            // change it.
            let is_root = is_hosts_root().map_err(Error::isolation)?;
            return Ok(Self {
                needs_copy: false,
                gap: is_root.then_some(Gap::UnprivilegedUser),
            });
        }
        let overrides = caps::raise(None, CapSet::Effective, Capability::CAP_DAC_OVERRIDE).is_ok();
        let hidden = view.hidden_host_paths();
        let first_inaccessible = |whose| {
            let mut owned = view.binds().filter(|(.., owner)| *owner == whose);
            owned.find(|(_, source, access, _)| !is_accessible_to_nobody(source, *access, &hidden))
        };
        match first_inaccessible(Owner::Operator) {
            None => Ok(Self {
                needs_copy: first_inaccessible(Owner::Program).is_some(),
                gap: None,
            }),
            Some(_) if overrides && level == Level::Landlock => Ok(Self {
                needs_copy: false,
                gap: Some(Gap::FileModes),
            }),
            Some((_, source, ..)) => Err(Error::View(Fault::new(
                format_args!(
                    "give {} to the program, which here runs as nobody",
                    source.display()
                ),
                io::Error::other(
                    "open it to all users, or start the sandbox as its owner and not as root",
                ),
            ))),
        }
    }

    /// Drops every capability that the keeper and init do not need.
    pub fn drop_capabilities(self) -> Result<(), Fault> {
        let mut kept = CapsHashSet::new();
        if self.gap == Some(Gap::FileModes) {
            // Only init keeps the last two: to set modes and times in a write grant, and to leave a
            // folder its set-gid bit.
            let wanted = [
                Capability::CAP_DAC_OVERRIDE,
                Capability::CAP_FOWNER,
                Capability::CAP_FSETID,
            ];
            kept.extend(
                wanted
                    .into_iter()
                    .filter(|cap| caps::raise(None, CapSet::Effective, *cap).is_ok()),
            );
            // Without `CAP_SETPCAP` the only harm is that `access(2)` refuses some files that can
            // be opened.
            if caps::raise(None, CapSet::Effective, Capability::CAP_SETPCAP).is_ok() {
                sys::keep_capabilities().step("keep a capability")?;
            }
        }
        limit_to(&kept).step("drop capabilities")
    }
}

/// Drops every capability except `CAP_DAC_OVERRIDE`, which stays in force across `execve`.
pub fn keep_only_dac_override() -> io::Result<()> {
    limit_to(&[Capability::CAP_DAC_OVERRIDE].into())?;
    caps::raise(None, CapSet::Ambient, Capability::CAP_DAC_OVERRIDE).map_err(io::Error::other)
}

fn limit_to(kept: &CapsHashSet) -> io::Result<()> {
    let mut sets = [CapSet::Effective, CapSet::Inheritable, CapSet::Permitted].into_iter();
    sets.try_for_each(|set| caps::set(None, set, kept))
        .map_err(io::Error::other)
}

fn leave_root() -> nix::Result<()> {
    let uid = Uid::from_raw(NOBODY);
    let gid = Gid::from_raw(NOBODY);
    unistd::setgroups(&[])?;
    unistd::setresgid(gid, gid, gid)?;
    prctl::set_keepcaps(true)?;
    unistd::setresuid(uid, uid, uid)
}

/// Whether the file modes let `nobody` reach `path`, and do there as much of `access` as the owner
/// of each file can.
fn is_accessible_to_nobody(path: &Path, access: Access, hidden: &[PathBuf]) -> bool {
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
