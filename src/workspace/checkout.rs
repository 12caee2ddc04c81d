//! One call's use of a private copy, from claiming it to leaving it clean.
//!
//! A copy has an index only while no program can be using it. One that is found without an index is thrown away.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytesize::ByteSize;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::capture::Capture;
use super::change_set::Draft;
use super::differences::{self, Differences};
use super::handle::Workspace;
use super::index::Index;
use super::kept::Kept;
use super::pending::Pending;
use super::refresh::{check_room, refresh};
use super::rules::Rules;
use super::transaction::{LOCK_TIMEOUT, Locked};
use super::tree::{Stamp, Tree};
use super::walk::{Entry, MAX_ENTRIES, MAX_PATH, WalkError, walk};
use crate::base::mask::Mask;
use crate::base::units::Unit;
use crate::base::{folders, text};
use crate::result::{Code, Failure};

/// The most bytes in a workspace's files.
const MAX_BYTES: u64 = 8 << 30;
const INDEX: &str = "index";

/// The exclusive right to one copy.
pub struct Slot {
    kept: Kept,
    state_folder: PathBuf,
    folder: PathBuf,
    is_dry_run: bool,
    _lock: File,
}

/// A copy that equals the workspace, and that a program may now change.
pub struct Checkout {
    slot: Slot,
    workspace: Tree,
    copy: Tree,
    index: Index,
    rules: Rules,
    /// The workspace's paths that the program cannot read because they are hidden.
    pub hidden: Vec<PathBuf>,
    warnings: Vec<String>,
}

impl Slot {
    /// Claims the first of `copies` copies that no call is using, if there is one.
    pub fn claim(
        workspace: &Workspace,
        state_folder: &Path,
        copies: usize,
    ) -> Result<Option<Self>, Failure> {
        let claim = || {
            let kept = Kept::create(state_folder, workspace.path())?;
            for number in 0..copies {
                let folder = kept.copies().join(number.to_string());
                folders::create_private(&folder)?;
                let lock = File::open(&folder)?;
                match lock.try_lock() {
                    // It may have been pruned since it was opened.
                    Ok(()) if lock.metadata()?.nlink() > 0 => {
                        return Ok(Some(Self {
                            kept,
                            state_folder: state_folder.into(),
                            folder,
                            is_dry_run: workspace.is_dry_run(),
                            _lock: lock,
                        }));
                    }
                    Ok(()) | Err(TryLockError::WouldBlock) => {}
                    Err(TryLockError::Error(error)) => return Err(error),
                }
            }
            Ok(None)
        };
        claim().map_err(|error| {
            Code::WORKSPACE_UNAVAILABLE.because(format!(
                "cannot keep a copy of the workspace in {}: {error}",
                state_folder.display()
            ))
        })
    }

    /// Brings the copy up to date, once no other process has the workspace locked. This blocks, until it is done or
    /// cancelled.
    pub fn check_out(
        self,
        mut rules: Rules,
        lock_timeout: Option<Duration>,
        cancel: &CancellationToken,
    ) -> Result<Checkout, Failure> {
        let kept = self.kept.clone();
        let cannot_copy = |error| kept.failure("copy", &error);
        let index = fs::read(self.folder.join(INDEX))
            .ok()
            .and_then(|bytes| Index::decode(&bytes));
        let mut locked = Locked::within(&kept, lock_timeout.unwrap_or(LOCK_TIMEOUT), cancel)?;
        let mut entries = list(&kept, &locked.tree, &rules)?;
        // The search that gave the rules does not go to every depth.
        let mut hides_more = false;
        for entry in &entries {
            if entry.stamp.kind().is_symlink() {
                hides_more |= rules.add_symlink(&entry.path);
            }
            if entry.path.as_encoded_bytes().ends_with(b"config") {
                rules.add_git_settings(&entry.path);
            }
        }
        if hides_more {
            entries = list(&kept, &locked.tree, &rules)?;
        }
        let (copy, mut index) = self.open_copy(index).map_err(cannot_copy)?;
        if let Err(error) = refresh(&locked.tree, &entries, &copy, &mut index, cancel) {
            self.discard();
            return Err(cannot_copy(error));
        }
        let hidden = entries
            .iter()
            .filter(|entry| entry.is_withheld && rules.withholds(&entry.path));
        Ok(Checkout {
            hidden: hidden
                .map(|entry| kept.workspace.join(&entry.path))
                .collect(),
            warnings: Vec::from_iter(locked.warning.take()),
            workspace: locked.tree,
            slot: self,
            copy,
            index,
            rules,
        })
    }

    /// The copy has the workspace's own name, which tools take for the project's.
    fn open_copy(&self, index: Option<Index>) -> io::Result<(Tree, Index)> {
        let path = self
            .folder
            .join("tree")
            .join(self.kept.workspace.file_name().unwrap_or("root".as_ref()));
        if let (Some(index), Ok(copy)) = (index, Tree::open(&path)) {
            fs::remove_file(self.folder.join(INDEX))?;
            return Ok((copy, index));
        }
        self.discard();
        folders::create_private(&path)?;
        let copy = Tree::open(&path)?;
        if !copy.list("".as_ref())?.is_empty() {
            return Err(io::Error::other(format!(
                "{} cannot be emptied",
                path.display()
            )));
        }
        Ok((copy, Index::default()))
    }

    /// The copy is moved away first, as a program whose supervisor died may still be writing to it.
    fn discard(&self) {
        let _ = fs::remove_file(self.folder.join(INDEX));
        let _ = fs::rename(
            self.folder.join("tree"),
            self.folder.join(Uuid::new_v4().to_string()),
        );
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let _ = sandbox_runner::remove_folder(&entry.path());
        }
    }
}

/// The workspace's entries. The walk stops soon after it has passed a limit.
fn list(kept: &Kept, workspace: &Tree, rules: &Rules) -> Result<Vec<Entry>, Failure> {
    let bytes = AtomicU64::new(0);
    let walked = walk(workspace, &|path, stamp| {
        let is_withheld = rules.withholds(path);
        let size = if is_withheld {
            0
        } else {
            file_size(stamp).min(MAX_BYTES + 1)
        };
        bytes.fetch_add(size, Relaxed) > MAX_BYTES || is_withheld
    });
    let mut example = "PATH".into();
    let reason = match walked {
        Ok(entries) if bytes.into_inner() <= MAX_BYTES => return Ok(entries),
        Ok(entries) => {
            let largest = kept.workspace.join(largest_part(&entries, rules));
            example = text::shell_word(&largest.to_string_lossy()).into_owned();
            format!("it has more than {} in files", ByteSize(MAX_BYTES))
        }
        Err(WalkError::TooMany) => {
            format!("it has too many files and folders, of which there may be {MAX_ENTRIES}")
        }
        Err(WalkError::TooDeep) => format!("it has a path of more than {MAX_PATH} bytes"),
        Err(WalkError::Io(error)) => return Err(kept.failure("read", &error)),
    };
    Err(Code::INVALID_CONFIG
        .because(format!("cannot use {} as the workspace: {reason}", kept.workspace.display()))
        .suggest(format!("Name the project's own folder, or leave a part out with --deny {example}. Or use --allow-write, which makes no copy.")))
}

/// The entry at the top that has the most bytes.
fn largest_part(entries: &[Entry], rules: &Rules) -> OsString {
    let mut sizes = BTreeMap::<_, u64>::new();
    for entry in entries.iter().filter(|entry| !rules.withholds(&entry.path)) {
        let size = sizes
            .entry(Path::new(&entry.path).iter().next())
            .or_default();
        *size = size.saturating_add(file_size(&entry.stamp));
    }
    sizes
        .into_iter()
        .max_by_key(|(_, size)| *size)
        .and_then(|(name, _)| name)
        .unwrap_or_default()
        .into()
}

fn file_size(stamp: &Stamp) -> u64 {
    if stamp.is_file() { stamp.size } else { 0 }
}

impl Checkout {
    /// The copy's path on the host.
    pub fn path(&self) -> &Path {
        &self.copy.path
    }

    /// Keeps the program's changes aside, and takes them out of the copy. Its processes must all be gone. `max_growth`
    /// is how many bytes it may have added. This blocks.
    pub fn finish(
        mut self,
        execution_id: &str,
        mask: &Mask,
        max_growth: u64,
    ) -> Result<Pending, Failure> {
        let kept = self.slot.kept.clone();
        // An earlier attempt's changes give way to this one's.
        let _ = fs::remove_file(kept.changes().join(execution_id));
        let too_much = |what: String| {
            Code::DISK_LIMIT.because(format!("the program left {what} in the workspace"))
        };
        let differences =
            differences::find(&self.workspace, &self.copy, &self.index).map_err(|error| {
                self.slot.discard();
                match error {
                    WalkError::TooMany => {
                        too_much(format!("more than {MAX_ENTRIES} files and folders"))
                    }
                    WalkError::TooDeep => too_much(format!("a path of more than {MAX_PATH} bytes")),
                    WalkError::Io(error) => kept.failure("read the changes to", &error),
                }
            })?;
        // The watchdog counts blocks, of which a sparse file or a hard link has fewer than its copy will.
        let (before, after) = self.sizes(
            differences
                .iter()
                .map(|(path, now)| (&**path, now.as_ref())),
        );
        let pending = if after.saturating_sub(before) > max_growth {
            let failure = too_much(format!("over {} more", Unit::Size.show(max_growth)));
            Err(failure.suggest("If it needs more, pass --disk-growth."))
        } else {
            self.keep(&differences, execution_id, mask)
                .map_err(|error| {
                    let mut failure = kept.failure("keep the changes to", &error);
                    failure.message = mask.text(&failure.message);
                    failure
                })
        };
        let purged = differences::purge(&self.copy, &mut self.index, &differences);
        if purged
            .and_then(|()| fs::write(self.slot.folder.join(INDEX), self.index.encode()))
            .is_err()
        {
            self.slot.discard();
        }
        kept.prune(&self.slot.state_folder);
        pending
    }

    /// The bytes in these files before the call, and now.
    fn sizes<'a>(&self, paths: impl Iterator<Item = (&'a OsStr, Option<&'a Stamp>)>) -> (u64, u64) {
        paths.fold((0, 0), |(before, after), (path, now)| {
            let old = self
                .index
                .0
                .get(path)
                .map_or(0, |copied| file_size(&copied.copy));
            (before + old, after.saturating_add(now.map_or(0, file_size)))
        })
    }

    fn keep(
        &self,
        differences: &Differences,
        execution_id: &str,
        mask: &Mask,
    ) -> io::Result<Pending> {
        let capture = Capture {
            workspace: &self.workspace,
            copy: &self.copy,
            index: &self.index,
            rules: &self.rules,
            mask,
        };
        let sorted = capture.sort(differences)?;
        let mut set = None;
        if !sorted.changes.is_empty() {
            let mut draft = Draft::new(&self.slot.kept.changes(), execution_id)?;
            let (before, after) = self.sizes(sorted.changes.iter().copied());
            check_room(&draft.file, before + after)?;
            let steps = capture.steps(&sorted, &mut draft)?;
            set = Some(draft.finish(execution_id, steps)?);
        }
        Ok(Pending {
            warnings: [self.warnings.clone(), sorted.warnings(mask)].concat(),
            kept: self.slot.kept.clone(),
            set,
            touches: sorted.touches,
            is_dry_run: self.slot.is_dry_run,
        })
    }
}
