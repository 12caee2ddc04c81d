//! Turns what a program left in its copy into steps. Its processes are all gone by now.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use rustix::fs::FileType;

use super::change_set::{Draft, have_same_bytes};
use super::differences::Differences;
use super::index::{Copied, Index};
use super::refresh::{FILE_ACCESS, FOLDER_ACCESS};
use super::rules::Rules;
use super::step::{Content, State, Step, shown};
use super::tree::{self, Stamp, Tree, at, folders_above};
use super::{git_index, secrets};
use crate::base::mask::Mask;

/// How many paths get a warning of their own. The rest are only counted.
const MAX_WARNINGS: usize = 10;

/// A file that has only got another time, as `touch` and `make` give it.
pub struct Touch {
    pub path: OsString,
    pub original: Stamp,
    pub modified: i64,
}

pub struct Capture<'a> {
    pub workspace: &'a Tree,
    pub copy: &'a Tree,
    pub index: &'a Index,
    pub rules: &'a Rules,
    pub mask: &'a Mask,
}

/// The differences, sorted by what becomes of them.
#[derive(Default)]
pub struct Sorted<'a> {
    pub changes: Vec<(&'a OsStr, Option<&'a Stamp>)>,
    pub touches: Vec<Touch>,
    /// The files in which a secret is to be masked.
    masked: HashSet<&'a OsStr>,
    warnings: Vec<String>,
}

enum Verdict {
    Same,
    Change,
    Masked,
    LeftOut(&'static str),
}

impl Sorted<'_> {
    pub fn warnings(&self, mask: &Mask) -> Vec<String> {
        let mut warnings = Vec::from_iter(
            self.warnings
                .iter()
                .take(MAX_WARNINGS)
                .map(|warning| mask.text(warning)),
        );
        if let more @ 1.. = self.warnings.len().saturating_sub(MAX_WARNINGS) {
            warnings.push(format!(
                "{more} more changes to the workspace were left out or masked"
            ));
        }
        warnings
    }
}

impl Capture<'_> {
    pub fn sort<'a>(&self, differences: &'a Differences) -> io::Result<Sorted<'a>> {
        let mut sorted = Sorted::default();
        // Paths that have no folder in the workspace for what the copy has in them.
        let mut refused = HashSet::new();
        // Folders that hold something which stays.
        let mut needed = HashSet::new();
        // The paths that are left out, by their inodes.
        let mut left_out = HashMap::new();
        for (path, now) in differences {
            let path = path.as_os_str();
            let now = now.as_ref();
            let before = self.index.0.get(path);
            if git_index::is_lock(path) && now.is_some_and(Stamp::is_file) {
                continue;
            } else if folders_above(path).any(|folder| refused.contains(folder)) {
                left_out.extend(now.map(|now| (now.inode, path)));
                continue;
            }
            match self.judge(path, before, now).map_err(at(path))? {
                Verdict::Same => sorted.touches.extend(self.touch(path, before, now)),
                Verdict::Change => sorted.changes.push((path, now)),
                Verdict::Masked => {
                    sorted.changes.push((path, now));
                    sorted.masked.insert(path);
                    sorted.warnings.push(format!(
                        "a secret was masked in the workspace's file {:?}",
                        self.name(path)
                    ));
                }
                Verdict::LeftOut(reason) => {
                    left_out.extend(now.map(|now| (now.inode, path)));
                    let stays_a_folder = before.is_some_and(|before| before.copy.is_folder())
                        && now.is_some_and(Stamp::is_folder);
                    if !stays_a_folder {
                        refused.insert(path);
                    }
                    if before.is_some() {
                        needed.extend(folders_above(path));
                    }
                    sorted.warnings.push(format!(
                        "the change to {:?} was left out: {reason}",
                        self.name(path)
                    ));
                }
            }
        }
        // Half of a move would only delete the file.
        let was_moved = |(path, now): &mut (&OsStr, Option<&Stamp>)| {
            now.is_none()
                && self.index.0.get(*path).is_some_and(|before| {
                    left_out
                        .get(&before.copy.inode)
                        .is_some_and(|to| self.has_existed_since(to, &before.copy))
                })
        };
        for (path, _) in Vec::from_iter(sorted.changes.extract_if(.., was_moved)) {
            needed.extend(folders_above(path));
            sorted.warnings.push(format!(
                "{:?} stays, as what it was moved to was left out",
                self.name(path)
            ));
        }
        sorted.changes.retain(|(path, now)| {
            let stays = needed.contains(path) && !now.is_some_and(Stamp::is_folder);
            if stays && now.is_some() {
                sorted.warnings.push(format!(
                    "the change to {:?} was left out: that folder holds a protected path",
                    self.name(path)
                ));
            }
            !stays
        });
        Ok(sorted)
    }

    /// Whether the copy's entry is as old as `stamp`. A new file may get the inode of one that was deleted.
    fn has_existed_since(&self, path: &OsStr, stamp: &Stamp) -> bool {
        self.copy
            .born(path)
            .is_none_or(|born| born <= stamp.changed)
    }

    /// The path for a warning. It is masked before it is cut, which could split a secret.
    fn name(&self, path: &OsStr) -> String {
        shown(self.mask.text(&path.to_string_lossy()))
    }

    fn judge(
        &self,
        path: &OsStr,
        before: Option<&Copied>,
        now: Option<&Stamp>,
    ) -> io::Result<Verdict> {
        if let (Some(before), Some(now)) = (before, now)
            && self.is_same(path, before, now)?
        {
            return Ok(Verdict::Same);
        }
        if self.rules.protects(self.copy, path, before.is_none(), now) {
            return Ok(Verdict::LeftOut("it is protected"));
        } else if before.is_some_and(|before| before.is_withheld) {
            return Ok(Verdict::LeftOut(
                "what is there cannot be read as a file or a folder",
            ));
        } else if before.is_none() && self.mask.is_in(path.as_encoded_bytes()) {
            return Ok(Verdict::LeftOut("its name holds a secret"));
        }
        Ok(match now.map(Stamp::kind) {
            None | Some(FileType::Directory) => Verdict::Change,
            Some(FileType::Symlink) => match self.link_target(path)? {
                None => Verdict::LeftOut(
                    "it is a symlink that leads outside the workspace, or to a hidden path",
                ),
                Some(target) if self.mask.is_in(target.as_encoded_bytes()) => {
                    Verdict::LeftOut("its target holds a secret")
                }
                Some(_) => Verdict::Change,
            },
            Some(FileType::RegularFile) if !secrets::are_in(self.mask, self.copy.file(path)?)? => {
                Verdict::Change
            }
            Some(FileType::RegularFile) => match self.workspace.file(path) {
                // Masking would destroy the user's own copy of the secret.
                Ok(original) if secrets::are_in(self.mask, &original)? => {
                    Verdict::LeftOut("the file holds one of the call's secrets")
                }
                _ => Verdict::Masked,
            },
            Some(_) => Verdict::LeftOut("it is not a file, a folder or a symlink"),
        })
    }

    fn link_target(&self, path: &OsStr) -> io::Result<Option<OsString>> {
        let target = self.copy.read_link(path)?;
        Ok(self
            .rules
            .link_target(self.copy, path, Path::new(&target))
            .map(Into::into))
    }

    /// Whether only the stamp differs. If somebody else has changed the original, that cannot be known.
    fn is_same(&self, path: &OsStr, before: &Copied, now: &Stamp) -> io::Result<bool> {
        if before.copy.kind() != now.kind() {
            return Ok(false);
        } else if before.is_withheld {
            return Ok(!now.is_folder() || before.copy.modified == now.modified);
        } else if before.staged.is_some()
            && git_index::staged(self.copy.file(path)?) == before.staged
        {
            return Ok(true);
        }
        Ok(match now.kind() {
            FileType::Directory => before.copy.permissions() == now.permissions() | FOLDER_ACCESS,
            FileType::Symlink => {
                self.workspace.read_link(path).ok() == Some(self.copy.read_link(path)?)
            }
            _ if before.copy.size != now.size
                || before.copy.permissions() != now.permissions() | FILE_ACCESS =>
            {
                false
            }
            _ => match self.workspace.file(path) {
                Ok(original) => {
                    have_same_bytes(&original, self.copy.file(path)?)?
                        && Stamp::of(original)? == before.original
                }
                Err(_) => false,
            },
        })
    }

    fn touch(&self, path: &OsStr, before: Option<&Copied>, now: Option<&Stamp>) -> Option<Touch> {
        let (before, now) = before.zip(now)?;
        let is_wanted = now.is_file()
            && now.modified != before.copy.modified
            && git_index::git_folder(path).is_none()
            && !self.rules.protects(self.copy, path, false, Some(now));
        is_wanted.then(|| Touch {
            path: path.into(),
            original: before.original,
            modified: not_in_future(now.modified),
        })
    }

    /// Writes both sides of each change to `draft`.
    pub fn steps(&self, sorted: &Sorted, draft: &mut Draft) -> io::Result<Vec<Step>> {
        let step = |&(path, now): &(&OsStr, Option<&Stamp>)| {
            let before = self.index.0.get(path);
            let after = self.after(path, before, now, sorted.masked.contains(path), draft);
            Ok(Step {
                after: after.map_err(at(path))?,
                before: self.before(path, before, draft).map_err(at(path))?,
                owner: before.map(|before| before.original.owner),
                path: path.into(),
            })
        };
        sorted.changes.iter().map(step).collect()
    }

    fn before(
        &self,
        path: &OsStr,
        copied: Option<&Copied>,
        draft: &mut Draft,
    ) -> io::Result<State> {
        let Some(Copied {
            original, staged, ..
        }) = copied
        else {
            return Ok(State::Absent);
        };
        if original.is_folder() {
            return Ok(State::Folder {
                mode: original.permissions(),
            });
        } else if original.kind().is_symlink() {
            let target = self.workspace.read_link(path).ok();
            let is_untouched = self.workspace.stamp(path)? == Some(*original);
            return Ok(match target {
                Some(target) if is_untouched => State::Link(target),
                _ => State::Lost,
            });
        }
        let Ok(mut file) = self.workspace.file(path) else {
            return Ok(State::Lost);
        };
        let stamp = Stamp::of(&file)?;
        if stamp != *original {
            if staged.is_none() || git_index::staged(&file) != *staged {
                return Ok(State::Lost);
            }
            file.rewind()?;
        }
        let (offset, length) = draft.add(|to| copy_bytes(&file, stamp.size, to))?;
        if Stamp::of(&file)? != stamp {
            return Ok(State::Lost);
        }
        Ok(State::File(Content {
            offset,
            length,
            mode: stamp.mode & 0o7777,
            modified: stamp.modified,
            source: Some(stamp),
        }))
    }

    fn after(
        &self,
        path: &OsStr,
        before: Option<&Copied>,
        now: Option<&Stamp>,
        is_masked: bool,
        draft: &mut Draft,
    ) -> io::Result<State> {
        let Some(now) = now else {
            return Ok(State::Absent);
        };
        if now.is_folder() {
            return Ok(State::Folder {
                mode: now.permissions() | FOLDER_ACCESS,
            });
        } else if now.kind().is_symlink() {
            return Ok(State::Link(
                self.link_target(path)?.ok_or(io::ErrorKind::NotFound)?,
            ));
        }
        let file = self.copy.file(path)?;
        let (offset, length) = if is_masked {
            draft.add(|to| secrets::copy_masked(self.mask, file, to))?
        } else {
            draft.add(|to| copy_bytes(&file, now.size, to))?
        };
        let mode = match before {
            Some(before) if before.copy.mode == now.mode => before.original.permissions(),
            _ => now.permissions() | FILE_ACCESS,
        };
        Ok(State::File(Content {
            offset,
            length,
            mode,
            modified: not_in_future(now.modified),
            source: None,
        }))
    }
}

fn copy_bytes(from: &File, length: u64, to: &mut File) -> io::Result<()> {
    io::copy(&mut from.take(length), to).map(drop)
}

/// With a later time, `make` would take a file for up to date until then.
fn not_in_future(time: i64) -> i64 {
    time.min(tree::now())
}
