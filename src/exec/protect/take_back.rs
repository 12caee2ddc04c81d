//! Takes back what a call did to frozen paths. Neither mounts nor Landlock can keep a program from creating one, and
//! only mounts can keep it from changing one.
//!
//! Nothing is deleted, as the change may be the user's own: the changed file is moved aside.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::fs::{Mode, mkdirat, renameat};
use uuid::Uuid;

use super::before::{Before, is_exempt};
use super::marks::Marks;
use super::no_follow;
use super::overlap::Published;
use super::search::{Found, Search};
use super::snapshot::{Content, Entry};
use crate::base::{folders, text};
use crate::result::Failure;
use crate::workspace::git;

/// The folder in the state folder that keeps what was moved aside.
const KEPT_FOLDER: &str = "taken-back";
const MAX_WARNINGS: usize = 10;
/// How long a program is given to die after its sandbox is dropped.
const KILL_TIME: Duration = Duration::from_millis(500);

/// The frozen paths as they were when a call began. Dropping this takes the call's changes back too, and logs them.
pub struct TakeBack {
    /// `None` once the work is done.
    work: Option<Work>,
    _published: Option<Published>,
}

struct Work {
    search: Arc<Search>,
    marks: Arc<Marks>,
    before: Before,
    /// The git folders whose settings and hooks are checked, so that a new `.git` file may name one.
    git_folders: BTreeSet<PathBuf>,
    kept_folder: Option<PathBuf>,
    warnings: Vec<String>,
}

impl TakeBack {
    /// Call this just before the program starts. `is_mounted` says whether mounts protect the frozen paths that exist.
    pub fn prepare(
        search: Arc<Search>,
        marks: Arc<Marks>,
        is_mounted: bool,
        timeout: Option<Duration>,
        state_folder: Option<&Path>,
    ) -> Result<Self, Failure> {
        let (before, published) = Before::note(&search, &marks, is_mounted, timeout)?;
        let warning = published.as_ref().err().map(|error| {
            format!("calls that overlap with this one may keep their changes to protected paths, as /dev/shm cannot be used: {error}")
        });
        let work = Work {
            search,
            marks,
            before,
            git_folders: BTreeSet::new(),
            kept_folder: state_folder
                .map(|folder| folder.join(KEPT_FOLDER).join(Uuid::now_v7().to_string())),
            warnings: Vec::from_iter(warning),
        };
        Ok(Self {
            work: Some(work),
            _published: published.ok(),
        })
    }

    /// Call this once the program's processes are all gone. Returns a warning for each change.
    pub fn finish(mut self) -> Vec<String> {
        self.work
            .take()
            .map(|mut work| work.run())
            .unwrap_or_default()
    }
}

impl Drop for TakeBack {
    /// The program is being killed, and may not have ended yet. So this looks twice.
    fn drop(&mut self) {
        let Some(mut work) = self.work.take() else {
            return;
        };
        let mut run = move || {
            for warning in work.run() {
                tracing::warn!(event = "taken_back", "{warning}");
            }
        };
        run();
        let _ = thread::Builder::new().spawn(move || {
            thread::sleep(KILL_TIME);
            run();
        });
    }
}

impl Work {
    fn run(&mut self) -> Vec<String> {
        self.take_back();
        let mut warnings = std::mem::take(&mut self.warnings);
        let more = warnings.len().saturating_sub(MAX_WARNINGS);
        warnings.truncate(MAX_WARNINGS);
        if more > 0 {
            warnings.push(format!("{more} more protected paths were changed"));
        }
        warnings
    }

    fn take_back(&mut self) {
        let mut tops: BTreeSet<PathBuf> = self.marks.frozen().map(Into::into).collect();
        // These paths had no symlink on the way, and a new one would lead to a file of the program's choice.
        let above = tops.iter().flat_map(|top| top.ancestors().skip(1));
        let links = above.filter(|path| self.marks.lets_write(path) && path.is_symlink());
        tops.extend(Vec::from_iter(links.map(PathBuf::from)));
        match self.search_again() {
            Ok(found) => {
                tops.extend(
                    found
                        .frozen
                        .into_iter()
                        .filter(|path| self.marks.must_freeze(path)),
                );
                self.git_folders = found.git_folders;
            }
            Err(error) => self.warnings.push(format!(
                "new protected paths may have been left in place: {error}"
            )),
        }
        let mut moved = BTreeSet::new();
        for top in &tops {
            let mut pending = vec![top.clone()];
            while let Some(path) = pending.pop() {
                if let Err(error) = self.check(&path, top, &mut pending, &mut moved) {
                    self.warn(
                        &path,
                        &format!("and a change to it could NOT be taken back: {error}"),
                    );
                }
            }
        }
        if !self.before.baseline.is_mounted {
            self.restore(&mut moved);
        }
    }

    /// Searches wherever the program could write. A folder that it closed is opened, to be searched.
    fn search_again(&self) -> io::Result<Found> {
        loop {
            let mut found = self.search.find(&self.marks.writable)?;
            found.closed.retain(|folder| self.marks.lets_write(folder));
            if found.closed.is_empty() {
                return Ok(found);
            }
            for folder in found.closed {
                no_follow::change_folder_mode(&folder, |mode| mode | 0o500)?;
            }
        }
    }

    /// Moves `path`, which is in the frozen `top`, aside if it is not as it should be. If it is a folder that may stay,
    /// its entries are added to `pending`.
    fn check(
        &mut self,
        path: &Path,
        top: &Path,
        pending: &mut Vec<PathBuf>,
        moved: &mut BTreeSet<PathBuf>,
    ) -> io::Result<()> {
        if is_exempt(&self.marks, path) {
            return Ok(());
        }
        let seen = self.before.seen.get(path);
        let wanted = self.before.baseline.snapshot.get(path);
        let sizes = seen.into_iter().chain(wanted).map(Entry::size);
        let Some(now) = Entry::read(path, sizes.fold(git::MAX_CONFIG, u64::max))? else {
            return Ok(());
        };
        if self.before.baseline.is_mounted
            && seen.is_some_and(|seen| wanted.is_some() || seen.inode == now.inode)
        {
            return Ok(());
        }
        if now.content == Content::Folder {
            let before = wanted
                .into_iter()
                .chain(seen)
                .find(|before| before.content == Content::Folder);
            if before.is_some() || git::is_hooks_folder(path) {
                let mode = before.map_or(now.mode | 0o700, |before| before.mode);
                if mode != now.mode {
                    no_follow::change_folder_mode(path, |_| mode)?;
                }
                for listed in no_follow::list(path)? {
                    pending.push(path.join(listed?.0));
                }
                return Ok(());
            }
        } else if seen == Some(&now) || wanted.is_some_and(|wanted| wanted.is_met_by(&now)) {
            return Ok(());
        }

        if let Content::File(content) = &now.content
            && wanted.is_none()
            && now.links == 1
            && git::pointed_to(path, content)
                .is_some_and(|folder| self.git_folders.contains(&folder))
        {
            return Ok(());
        }
        let mut harmless = None;
        if let Content::File(config) = &now.content
            && wanted.is_none()
            && git::is_config(path)
        {
            let mut entry = now.clone();
            entry.content = Content::File(git::harmless_lines(config));
            if entry == now && now.links == 1 {
                return Ok(());
            }
            harmless = Some(entry);
        }
        self.move_aside(path, top)?;
        moved.insert(path.into());
        harmless.map_or(Ok(()), |entry| entry.write(path))
    }

    /// Puts back what is missing. `reported` has the paths that have a warning already.
    fn restore(&mut self, reported: &mut BTreeSet<PathBuf>) {
        for (path, entry) in self.before.baseline.snapshot.0.clone() {
            let path = PathBuf::from(path);
            let restored = match Entry::read(&path, 0) {
                Ok(Some(_)) => continue,
                Ok(None) => self
                    .make_parents(&path)
                    .and_then(|()| with_access(&path, || entry.write(&path))),
                Err(error) => Err(error),
            };
            match restored {
                Err(error) => self.warn(&path, &format!("and it could NOT be put back: {error}")),
                Ok(()) if path.ancestors().any(|path| reported.contains(path)) => {}
                Ok(()) => self.warn(&path, "so it was put back after it was removed"),
            }
            reported.insert(path);
        }
    }

    /// Makes the folders that led to `path`. Whatever else has taken the name of one is moved aside.
    fn make_parents(&mut self, path: &Path) -> io::Result<()> {
        let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        match Entry::read(folder, 0)? {
            Some(entry) if entry.content == Content::Folder => return Ok(()),
            _ if !self
                .marks
                .write_grants()
                .any(|grant| folder.starts_with(grant) && folder != grant) =>
            {
                return Err(io::Error::other("the granted folder has gone"));
            }
            Some(_) => self.move_aside(folder, folder)?,
            None => self.make_parents(folder)?,
        }
        with_access(folder, || {
            let (parent, name) = no_follow::parent(folder)?;
            Ok(mkdirat(parent, name, Mode::from(0o777))?)
        })
    }

    /// Moves `path` to the state folder. If that is on another file system, it gets a harmless name beside `top`.
    fn move_aside(&mut self, path: &Path, top: &Path) -> io::Result<()> {
        let move_to = |to: PathBuf| {
            with_access(path, || {
                let (folder, name) = no_follow::parent(path)?;
                let (to_folder, to_name) = no_follow::parent(&to)?;
                Ok(renameat(folder, name, to_folder, to_name)?)
            })
            .map(|()| to)
        };
        let name = Uuid::new_v4().simple().to_string();
        let kept = self.kept_folder.as_ref().and_then(|folder| {
            folders::create_private(folder).ok()?;
            let own_name = path.file_name()?.to_string_lossy();
            let to = folder.canonicalize().ok()?.join(format!(
                "{}-{}",
                &name[..8],
                text::shorten(&own_name, 100)
            ));
            move_to(to)
                .inspect_err(|_| _ = std::fs::remove_dir(folder))
                .ok()
        });
        let kept = kept.map_or_else(
            || move_to(top.with_file_name(format!(".taken-back-{name}"))),
            Ok,
        )?;
        self.warn(
            path,
            &format!("so the change to it was taken back; what was there is now {kept:?}"),
        );
        Ok(())
    }

    fn warn(&mut self, path: &Path, rest: &str) {
        let path = path.to_string_lossy();
        self.warnings.push(format!(
            "{:?} is protected, {rest}",
            text::shorten(&path, 1024)
        ));
    }
}

/// Makes a change at `path`. If the program has taken away a permission that this needs, it is given back.
fn with_access(path: &Path, change: impl Fn() -> io::Result<()>) -> io::Result<()> {
    change().or_else(|error| {
        if error.kind() != io::ErrorKind::PermissionDenied {
            return Err(error);
        }
        for folder in path.parent().into_iter().chain([path]) {
            let _ = no_follow::change_folder_mode(folder, |mode| mode | 0o700);
        }
        change()
    })
}
