//! Carries out a plan in the workspace.
//!
//! All new files are first written under temporary names and flushed. So a full disk or a closed folder shows before
//! anything has changed, and after a power cut each file is either the old one or the new one.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Uid, XattrFlags};
use rustix::io::Errno;

use super::change_set::ChangeSet;
use super::displace::displace;
use super::plan::{Interference, Planned, Purpose};
use super::step::{Content, State, Step};
use super::tree::{Stamp, Tree, at, folders_above, is_gone, modified_at, parent_of};

/// With more steps than this, one flush of the whole file system is quicker than one for each file.
const MAX_SINGLE_FLUSHES: usize = 32;
/// The kernel's limit on a file's list of attributes, and on the value of each.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

pub struct Writer<'a> {
    pub workspace: &'a Tree,
    pub set: &'a ChangeSet,
    pub purpose: Purpose,
    /// The time that the files get, in place of their recorded ones.
    pub time: Option<i64>,
}

/// A plan whose new files are all on the disk.
pub struct Staged<'a> {
    plan: &'a [Planned],
    /// The folder that has each step's file.
    staged_in: Vec<Option<&'a OsStr>>,
    flusher: Flusher,
}

pub enum WriteError {
    Conflict(OsString, Interference),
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
    /// Changes none of the workspace's own files. After an error, staged files may be left.
    pub fn stage<'a>(&self, plan: &'a [Planned]) -> Result<Staged<'a>, WriteError> {
        let mut flusher = Flusher {
            is_single: plan.len() <= MAX_SINGLE_FLUSHES,
            file_systems: HashMap::new(),
        };
        let mut staged_in = Vec::new();
        for Planned { step, .. } in plan {
            staged_in.push(
                self.stage_step(step, &mut flusher)
                    .map_err(at(&step.path))?,
            );
        }
        flusher.flush()?;
        // Staging takes time, and a conflict that is found now has nothing to roll back.
        self.workspace
            .wait_for_writers(plan.iter().map(|planned| &*planned.step.path));
        for planned in plan {
            self.check_untouched(planned)?;
        }
        Ok(Staged {
            plan,
            staged_in,
            flusher,
        })
    }

    /// After an error, any of the steps may have been taken, and temporary files may be left.
    pub fn place(&self, staged: Staged) -> Result<(), WriteError> {
        let Staged {
            plan,
            staged_in,
            mut flusher,
        } = staged;
        for planned in plan.iter().rev().filter(|planned| planned.step.removes()) {
            self.check_untouched(planned)?;
            let step = &planned.step;
            if step.before.is_folder() {
                let (folder, name) = self.workspace.parent(&step.path)?;
                fs::unlinkat(folder, name, AtFlags::REMOVEDIR)
                    .map_err(|errno| refusal(step, errno.into()))?;
            } else {
                self.displace(planned, None)?;
            }
        }
        for (planned, folder) in plan.iter().zip(&staged_in) {
            let step = &planned.step;
            let is_new = step.before.is_absent() || step.removes();
            if !is_new {
                self.check_untouched(planned)?;
            }
            let refuse = |error| refusal(step, error);
            match (&step.after, folder) {
                (State::Folder { mode }, _) => {
                    self.make_folder(step, *mode, is_new).map_err(refuse)?
                }
                (_, Some(folder)) if is_new => {
                    let staged = Path::new(folder).join(self.staged_name(step));
                    self.workspace
                        .rename_to_new(staged.as_os_str(), &step.path)
                        .map_err(refuse)?;
                }
                (_, Some(_)) => self.displace(planned, Some(&self.staged_name(step)))?,
                (_, None) => {}
            }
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

    /// Removes the files that an interrupted write had staged.
    pub fn remove_staged(&self, steps: &[Step]) {
        for path in steps.iter().flat_map(|step| self.staged_paths(step)) {
            if let Ok((folder, name)) = self.workspace.parent(&path) {
                let _ = fs::unlinkat(folder, name, AtFlags::empty());
            }
        }
    }

    /// Whether an interrupted write has left the step's file under its staged name.
    pub fn is_staged(&self, step: &Step) -> bool {
        self.staged_paths(step)
            .any(|path| matches!(self.workspace.stamp(&path), Ok(Some(_))))
    }

    /// Each path at which the step's file may have been staged.
    fn staged_paths(&self, step: &Step) -> impl Iterator<Item = OsString> {
        let name = self.staged_name(step);
        let folders = Path::new(&step.path).ancestors().skip(1);
        folders.map(move |folder| folder.join(&name).into())
    }

    fn staged_name(&self, step: &Step) -> String {
        let extension = match self.purpose {
            Purpose::Change => "tmp",
            Purpose::RollBack => "back",
        };
        self.set.temporary_name(step, extension)
    }

    /// Writes a file or a symlink in the nearest folder that exists, and returns that folder.
    fn stage_step<'a>(
        &self,
        step: &'a Step,
        flusher: &mut Flusher,
    ) -> io::Result<Option<&'a OsStr>> {
        if !matches!(step.after, State::File(_) | State::Link(_)) {
            return Ok(None);
        }
        let is_folder = |path: &&OsStr| matches!(self.workspace.stamp(path), Ok(Some(stamp)) if stamp.is_folder());
        let path = folders_above(&step.path)
            .find(is_folder)
            .unwrap_or("".as_ref());
        let folder = self.workspace.folder(path)?;
        let name = self.staged_name(step);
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

    fn check_untouched(&self, planned: &Planned) -> Result<(), WriteError> {
        let path = &planned.step.path;
        match planned.interference(self.workspace, path)? {
            None => Ok(()),
            Some(interference) => Err(WriteError::Conflict(path.clone(), interference)),
        }
    }

    fn displace(&self, planned: &Planned, staged: Option<&str>) -> Result<(), WriteError> {
        let step = &planned.step;
        match displace(self.workspace, self.set, planned, staged) {
            Ok(None) => Ok(()),
            Ok(Some(interference)) => Err(WriteError::Conflict(step.path.clone(), interference)),
            Err(error) => Err(refusal(step, error)),
        }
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
}

fn refusal(step: &Step, error: io::Error) -> WriteError {
    match Errno::from_io_error(&error) {
        Some(Errno::EXIST | Errno::NOTEMPTY | Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {
            WriteError::Conflict(step.path.clone(), Interference::Changed)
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
