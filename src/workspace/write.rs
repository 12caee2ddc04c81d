//! Carries out a plan in the workspace.
//!
//! All new files are first written under temporary names and flushed. So a full disk or a closed folder shows before
//! anything has changed, and after a power cut each file is either the old one or the new one.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, RenameFlags, Uid, XattrFlags};
use rustix::io::Errno;

use super::change_set::ChangeSet;
use super::plan::Planned;
use super::step::{Content, State, Step};
use super::tree::{Stamp, Tree, at, folders_above, is_gone, modified_at, parent_of};
use crate::base::digest::sha256;

/// With more steps than this, one flush of the whole file system is quicker than one for each file.
const MAX_SINGLE_FLUSHES: usize = 32;
/// The kernel's limit on a file's list of attributes, and on the value of each.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

pub struct Writer<'a> {
    pub workspace: &'a Tree,
    pub set: &'a ChangeSet,
    /// The time that the files get, in place of their recorded ones.
    pub time: Option<i64>,
}

pub enum WriteError {
    /// Somebody else changed this path since the plan was made.
    Conflict(OsString),
    Io(io::Error),
}

impl From<io::Error> for WriteError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Flushes files one by one, or their file systems at the end.
struct Flusher {
    is_single: bool,
    file_systems: HashMap<u64, File>,
}

impl Flusher {
    fn add(&mut self, file: File) -> io::Result<()> {
        if !self.is_single {
            self.file_systems
                .entry(file.metadata()?.dev())
                .or_insert(file);
            return Ok(());
        }
        match fs::fsync(file) {
            // Not every file system can flush a folder.
            Ok(()) | Err(Errno::INVAL) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file_systems
            .drain()
            .try_for_each(|(_, file)| Ok(fs::syncfs(file)?))
    }
}

impl Writer<'_> {
    /// After an error, any of the steps may have been taken, and temporary files may be left.
    pub fn write(&self, plan: &[Planned]) -> Result<(), WriteError> {
        let mut flusher = Flusher {
            is_single: plan.len() <= MAX_SINGLE_FLUSHES,
            file_systems: HashMap::new(),
        };
        let mut staged_in = Vec::new();
        for Planned { step, .. } in plan {
            staged_in.push(self.stage(step, &mut flusher).map_err(at(&step.path))?);
        }
        flusher.flush()?;

        for planned in plan.iter().rev().filter(|planned| planned.step.removes()) {
            self.check_untouched(planned)?;
            let (folder, name) = self.workspace.parent(&planned.step.path)?;
            let flags = if planned.step.before.is_folder() {
                AtFlags::REMOVEDIR
            } else {
                AtFlags::empty()
            };
            fs::unlinkat(folder, name, flags)
                .map_err(|errno| refusal(&planned.step, errno.into()))?;
        }
        for (planned, folder) in plan.iter().zip(&staged_in) {
            let step = &planned.step;
            let is_new = step.before.is_absent() || step.removes();
            if !is_new {
                self.check_untouched(planned)?;
            }
            let placed = match (&step.after, folder) {
                (State::Folder { mode }, _) => self.make_folder(step, *mode, is_new),
                (_, Some(folder)) => self.put_in_place(step, folder, is_new),
                _ => Ok(()),
            };
            placed.map_err(|error| refusal(step, error))?;
        }

        let parents = plan.iter().map(|planned| parent_of(&planned.step.path));
        for path in BTreeSet::from_iter(parents.chain(staged_in.into_iter().flatten())) {
            match self.workspace.folder(path) {
                Err(error) if is_gone(&error) => {}
                folder => flusher.add(folder?)?,
            }
        }
        Ok(flusher.flush()?)
    }

    /// Removes what an interrupted write left under temporary names.
    pub fn remove_staged(&self, steps: &[Step]) {
        for step in steps {
            let name = self.temporary_name(step);
            for folder in folders_above(&step.path).chain(["".as_ref()]) {
                if let Ok(folder) = self.workspace.folder(folder) {
                    let _ = fs::unlinkat(folder, &name, AtFlags::empty());
                }
            }
        }
    }

    fn temporary_name(&self, step: &Step) -> String {
        let digest = sha256(
            [
                self.set.execution_id.as_bytes(),
                step.path.as_encoded_bytes(),
            ]
            .concat(),
        );
        format!(".sandbox-{}.tmp", &digest[..32])
    }

    /// Writes a file or a symlink in the nearest folder that exists, and returns that folder.
    fn stage<'a>(&self, step: &'a Step, flusher: &mut Flusher) -> io::Result<Option<&'a OsStr>> {
        if !matches!(step.after, State::File(_) | State::Link(_)) {
            return Ok(None);
        }
        let is_folder = |path: &&OsStr| matches!(self.workspace.stamp(path), Ok(Some(stamp)) if stamp.is_folder());
        let path = folders_above(&step.path)
            .find(is_folder)
            .unwrap_or("".as_ref());
        let folder = self.workspace.folder(path)?;
        let name = self.temporary_name(step);
        if let State::Link(target) = &step.after {
            fs::symlinkat(target, &folder, &name)?;
            give_to_owner(step, &folder, |user, group| {
                fs::chownat(&folder, &name, user, group, AtFlags::SYMLINK_NOFOLLOW)
            })?;
        } else if let State::File(content) = &step.after {
            flusher.add(self.stage_file(step, content, &folder, &name)?)?;
        }
        Ok(Some(path))
    }

    fn stage_file(
        &self,
        step: &Step,
        content: &Content,
        folder: &File,
        name: &str,
    ) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(fs::openat(folder, name, flags, Mode::from(0o600))?);
        if io::copy(&mut self.set.reader(content)?, &mut file)? != content.length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if let Ok(old) = self.workspace.file(&step.path) {
            copy_attributes(&old, &file);
        }
        // Only an undo has set-id bits to restore, and they are for the old owner alone.
        let has_owner = give_to_owner(step, folder, |user, group| fs::fchown(&file, user, group))?;
        fs::fchmod(
            &file,
            Mode::from(content.mode & if has_owner { 0o7777 } else { 0o777 }),
        )?;
        fs::futimens(&file, &modified_at(self.time.unwrap_or(content.modified)))?;
        Ok(file)
    }

    /// Staging takes time, so each path is looked at once more. Replacing one of a file's hard links changes `changed`
    /// for the others, so that is left out.
    fn check_untouched(&self, Planned { step, found }: &Planned) -> Result<(), WriteError> {
        let essence = |stamp: Stamp| {
            (
                stamp.inode,
                (!stamp.is_folder()).then_some((stamp.mode, stamp.size, stamp.modified)),
            )
        };
        if self.workspace.stamp(&step.path)?.map(essence) != found.map(essence) {
            return Err(WriteError::Conflict(step.path.clone()));
        }
        Ok(())
    }

    fn make_folder(&self, step: &Step, mode: u32, is_new: bool) -> io::Result<()> {
        let (parent, name) = self.workspace.parent(&step.path)?;
        if is_new {
            fs::mkdirat(&parent, name, Mode::from(0o700))?;
        }
        let folder = self.workspace.folder(&step.path)?;
        if is_new || step.owner.is_some() {
            give_to_owner(step, &parent, |user, group| {
                fs::fchown(&folder, user, group)
            })?;
        }
        // A team's folder keeps its set-gid bit, and a new one inherits it. A new one must also take its files.
        let old = Stamp::of(&folder)?.mode & 0o7777;
        let new = mode | old & if is_new { 0o7700 } else { 0o7000 };
        if new != old {
            fs::fchmod(folder, Mode::from(new))?;
        }
        Ok(())
    }

    fn put_in_place(&self, step: &Step, staged_in: &OsStr, is_new: bool) -> io::Result<()> {
        let from = self.workspace.folder(staged_in)?;
        let temporary = self.temporary_name(step);
        let (to, name) = self.workspace.parent(&step.path)?;
        let flags = if is_new {
            RenameFlags::NOREPLACE
        } else {
            RenameFlags::empty()
        };
        match fs::renameat_with(&from, &temporary, &to, name, flags) {
            // NFS has no such flag.
            Err(Errno::INVAL) if self.workspace.stamp(&step.path)?.is_none() => {
                Ok(fs::renameat(from, temporary, to, name)?)
            }
            renamed => Ok(renamed?),
        }
    }
}

fn refusal(step: &Step, error: io::Error) -> WriteError {
    match Errno::from_io_error(&error) {
        Some(Errno::EXIST | Errno::NOTEMPTY | Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {
            WriteError::Conflict(step.path.clone())
        }
        _ => WriteError::Io(at(&step.path)(error)),
    }
}

/// Gives a new entry the owner of what it replaces. What root adds goes to the owner of its folder. Returns whether it
/// has the old owner: an ordinary user can set only the group.
fn give_to_owner(
    step: &Step,
    folder: &File,
    chown: impl Fn(Option<Uid>, Option<Gid>) -> rustix::io::Result<()>,
) -> io::Result<bool> {
    let (user, group) = match step.owner {
        Some(owner) => owner,
        None if rustix::process::geteuid().is_root() => Stamp::of(folder)?.owner,
        None => return Ok(false),
    };
    let group = Some(Gid::from_raw(group));
    let is_given = chown(Some(Uid::from_raw(user)), group).is_ok();
    if !is_given {
        let _ = chown(None, group);
    }
    Ok(is_given && step.owner.is_some())
}

/// Keeps a replaced file's access list and the user's own attributes, where the file system lets us.
fn copy_attributes(from: &File, to: &File) {
    let mut names = vec![0; fs::flistxattr(from, &mut [0u8; 0][..]).unwrap_or(0)];
    let length = fs::flistxattr(from, &mut names[..])
        .unwrap_or(0)
        .min(names.len());
    for name in names[..length].split(|byte| *byte == 0) {
        if name.starts_with(b"user.") || name == b"system.posix_acl_access" {
            let mut value = vec![0; MAX_ATTRIBUTE_BYTES];
            if let Ok(length) = fs::fgetxattr(from, name, &mut value[..]) {
                let _ = fs::fsetxattr(to, name, &value[..length], XattrFlags::empty());
            }
        }
    }
}
