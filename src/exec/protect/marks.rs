//! Decides which of the paths that a search found are withheld from one call, and puts that into the call's view.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandbox_runner::{Access, Level, Node, SCRATCH_PREFIX, View, scratch_bases};

use super::search::{Found, Place, Search};
use crate::base::text;
use crate::manifest::grant::GrantKind;
use crate::policy::path::GrantedPath;
use crate::result::{Code, Denied, Failure};

/// Each one is a mount, which every call's sandbox has to copy.
const MAX_MARKS: usize = 4096;
/// How many paths a result or a refusal names.
const MAX_NAMED: usize = 16;

/// What is withheld from one call.
#[derive(Default)]
pub struct Marks {
    marks: BTreeMap<PathBuf, Mark>,
    /// The inode that each marked path had.
    inodes: Vec<(PathBuf, u64)>,
    grants: Vec<GrantedPath>,
    /// Where the program could make a frozen path.
    pub(super) writable: Vec<Place>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Hidden,
    /// Hidden by `--deny`, or as a folder of the supervisor's. No flag opens it.
    Denied,
    /// Hidden, because other calls have their scratch space there.
    Scratch,
    Frozen,
}

/// What a program may do with a path.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    NotGranted,
    Hidden,
    Granted(Access),
}

impl Marks {
    /// Searches the granted folders, and `files`, which only this call is shown.
    pub fn find(search: &Search, files: &[PathBuf]) -> Result<Self, Failure> {
        let failure = |reason| {
            Code::START_FAILED.because(format!(
                "cannot search the granted folders for protected paths: {reason}"
            ))
        };
        let files = files
            .iter()
            .map(|file| GrantedPath::new(file, Access::Read));
        let grants = search.grants.iter().cloned().map(Ok).chain(files);
        let found = grants.collect::<io::Result<Vec<_>>>().and_then(|grants| {
            let found = search.find_through_links(&Vec::from_iter(grants.iter().map(Place::of)))?;
            Ok((grants, found))
        });
        let (grants, found) = found.map_err(|error| failure(error.to_string()))?;
        if let Some(grant) = grants
            .iter()
            .find(|grant| found.closed.contains(&grant.canonical))
        {
            return Err(failure(format!(
                "{} cannot be listed",
                grant.named.display()
            )));
        }
        if let Some(grant) = grants
            .iter()
            .find(|grant| found.own.contains(&grant.canonical))
        {
            let path = grant.named.display();
            return Err(Code::INVALID_CONFIG.because(format!(
                "cannot show {path} to a skill: it is the sandbox's own folder"
            )));
        }
        let mut marks = Self::decide(search, grants, found);
        if let Some(example) = marks.marks.keys().nth(MAX_MARKS / 2)
            && marks.marks.len() > MAX_MARKS
        {
            let reason = format!("they have more than {MAX_MARKS}, such as {example:?}");
            return Err(failure(reason).suggest("Grant only the folders that it needs."));
        }
        let inodes = marks
            .marks
            .keys()
            .filter_map(|path| Some((path.clone(), inode(path)?)));
        marks.inodes = inodes.collect();
        Ok(marks)
    }

    /// A warning for each marked path that the host has replaced since the search. The kernel drops a mount with the
    /// file that it is on, so the new file had no protection.
    pub fn uncovered(&self) -> Vec<String> {
        let replaced = self
            .inodes
            .iter()
            .filter(|(path, old)| inode(path).is_some_and(|new| new != *old));
        let warnings = replaced.take(MAX_NAMED).map(|(path, _)| {
            let could = if self.marks[path] == Mark::Frozen { "change" } else { "open" };
            format!("{path:?} was replaced from outside during the call, so the skill could {could} the new file")
        });
        warnings.collect()
    }

    fn decide(search: &Search, mut grants: Vec<GrantedPath>, found: Found) -> Self {
        let protected = &search.protected;
        grants.retain(|grant| !protected.denied.contains(&grant.canonical));
        let is_named = |path: &PathBuf| grants.iter().any(|grant| grant.canonical == *path);
        let hidden = found
            .hidden
            .into_iter()
            .chain(found.closed)
            .filter(|path| !is_named(path));
        let bases = scratch_bases(&std::env::temp_dir()).into_iter();
        let scratch = found
            .scratch
            .into_iter()
            .chain(bases.map(|base| base.join(SCRATCH_PREFIX)));
        let frozen = found
            .frozen
            .into_iter()
            .chain(protected.read_only.iter().cloned());
        let denied = found
            .own
            .into_iter()
            .chain(protected.denied.iter().cloned());
        // A later mark for the same path replaces an earlier one.
        let wanted: BTreeMap<_, _> = (frozen.map(|path| (path, Mark::Frozen)))
            .chain(hidden.map(|path| (path, Mark::Hidden)))
            .chain(scratch.map(|path| (path, Mark::Scratch)))
            .chain(denied.map(|path| (path, Mark::Denied)))
            .collect();

        let mut marks = Self {
            grants,
            ..Self::default()
        };
        // A folder comes before what is in it.
        for (path, mark) in wanted {
            let is_needed = match mark {
                _ if search
                    .own_folders
                    .iter()
                    .any(|folder| path.starts_with(folder)) =>
                {
                    false
                }
                Mark::Frozen => marks.must_freeze(&path),
                Mark::Denied => marks.reach(&path) != Reach::Hidden,
                Mark::Hidden | Mark::Scratch => matches!(marks.reach(&path), Reach::Granted(_)),
            };
            if is_needed {
                marks.marks.insert(path, mark);
            }
        }
        let granted = marks.grants.iter().map(Place::of);
        let is_writable = |place: &Place| marks.lets_write(&place.real);
        marks.writable = granted.chain(found.linked).filter(is_writable).collect();
        marks
    }

    fn reach(&self, path: &Path) -> Reach {
        let mut reach = Reach::NotGranted;
        for path in Vec::from_iter(path.ancestors()).into_iter().rev() {
            for grant in self.grants.iter().filter(|grant| grant.canonical == path) {
                if reach != Reach::Granted(Access::Write) {
                    reach = Reach::Granted(grant.access);
                }
            }
            match self.marks.get(path) {
                None => {}
                Some(Mark::Frozen) => reach = Reach::Granted(Access::Read),
                Some(_) => reach = Reach::Hidden,
            }
        }
        reach
    }

    pub fn is_empty(&self) -> bool {
        self.marks.is_empty()
    }

    pub fn lets_write(&self, path: &Path) -> bool {
        self.reach(path) == Reach::Granted(Access::Write)
    }

    /// Whether the program could write to `path`, which is on the frozen list, without a grant that names it.
    pub(super) fn must_freeze(&self, path: &Path) -> bool {
        self.lets_write(path) && !self.write_grants().any(|grant| grant == path)
    }

    pub(super) fn write_grants(&self) -> impl Iterator<Item = &Path> {
        let grants = self
            .grants
            .iter()
            .filter(|grant| grant.access == Access::Write);
        grants.map(|grant| &*grant.canonical)
    }

    pub(super) fn frozen(&self) -> impl Iterator<Item = &Path> {
        let frozen = self.marks.iter().filter(|(_, mark)| **mark == Mark::Frozen);
        frozen.map(|(path, _)| &**path)
    }

    pub(super) fn is_hidden(&self, path: &Path) -> bool {
        self.reach(path) == Reach::Hidden
    }

    pub fn can_write(&self) -> bool {
        self.writable.iter().any(|place| place.real.is_dir())
    }

    /// `view` with a node for each mark, wherever a bind shows the marked path.
    pub fn apply(&self, view: &View) -> View {
        let mut view = view.clone();
        // A grant inside a marked path opens that much of it.
        for (at, source, access, owner) in binds(&view) {
            for grant in &self.grants {
                let path = &grant.canonical;
                let is_between =
                    |marked: &Path| marked.starts_with(&source) && self.marks.contains_key(marked);
                if let Ok(within) = path.strip_prefix(&source)
                    && path.ancestors().skip(1).any(is_between)
                    && let Reach::Granted(own) = self.reach(path)
                    && view.get(&at.join(within)).is_none()
                {
                    let access = if own == Access::Write { access } else { own };
                    view.insert(
                        at.join(within),
                        Node::Bind {
                            source: path.into(),
                            access,
                            owner,
                        },
                    );
                }
            }
        }
        for (at, source, access, _) in binds(&view) {
            for (path, mark) in &self.marks {
                match (path.strip_prefix(&source), mark) {
                    (Ok(within), _) if within.as_os_str().is_empty() => {}
                    (Ok(within), Mark::Frozen)
                        if access == Access::Write && view.get(&at.join(within)).is_none() =>
                    {
                        view.insert(at.join(within), Node::Frozen)
                    }
                    (Err(_), _) | (_, Mark::Frozen) => {}
                    (Ok(within), _) => view.insert(at.join(within), Node::Hidden),
                }
            }
        }
        view
    }

    /// The weakest level that can hide all that is to be hidden.
    pub fn min_level(&self) -> Level {
        let levels = self.marks.keys().map(|path| self.level_for(path));
        levels.max().unwrap_or(Level::Weak)
    }

    /// Landlock cannot take a right away inside a folder. It can give the rest of a read-only folder entry by entry,
    /// but not the entries that a program would make in a writable one.
    fn level_for(&self, path: &Path) -> Level {
        match self.marks[path] {
            Mark::Frozen => Level::Weak,
            _ if self.write_grants().any(|grant| path.starts_with(grant)) => Level::Full,
            Mark::Scratch => Level::Weak,
            Mark::Hidden | Mark::Denied => Level::Landlock,
        }
    }

    /// The refusal on a host whose `best` level is below [`Self::min_level`], with the ways out.
    pub fn refusal(&self, best: Level) -> Failure {
        let exposed = self
            .marks
            .iter()
            .filter(|(path, _)| self.level_for(path) > best);
        let exposed: Vec<_> = exposed.take(MAX_NAMED).collect();
        let names = exposed.iter().map(|(path, mark)| match path.parent() {
            Some(base) if **mark == Mark::Scratch => {
                format!("other calls' scratch space in {}", base.display())
            }
            _ => path.display().to_string(),
        });
        let mut names: Vec<_> = names.collect();
        names.dedup();
        let reason = match best {
            Level::Weak => "without user namespaces or Landlock, this host cannot hide",
            _ => {
                "without user namespaces, this host cannot hide a part of a folder that the skill may write to:"
            }
        };
        let mut ways = vec!["Grant only the folders inside that it needs.".to_owned()];
        if best > Level::Weak {
            ways.push(
                "Or give the whole with --allow-read, and only a part with --allow-write.".into(),
            );
        }
        let flags: Vec<_> = exposed
            .iter()
            .filter_map(|(path, mark)| mark.flag(path))
            .collect();
        if flags.len() == exposed.len() {
            ways.push(format!(
                "Or, if you trust it with that, add: {}.",
                flags.join(" ")
            ));
        }
        ways.push("`sandbox doctor` says how to get user namespaces.".into());
        Code::ISOLATION_UNAVAILABLE
            .because(format!("{reason} {}", names.join(", ")))
            .suggest(ways.join(" "))
            .detail("level", best.name())
            .detail("flags", flags)
    }

    /// What was withheld, for the result of a call that failed. The paths that its `log` mentions come first.
    pub fn withheld(&self, log: &str) -> Vec<Denied> {
        let mut marks: Vec<_> = self
            .marks
            .iter()
            .filter(|(_, mark)| **mark != Mark::Scratch)
            .collect();
        marks.sort_by_cached_key(|(path, mark)| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            (!log.contains(&*name), **mark == Mark::Frozen)
        });
        let named = marks
            .into_iter()
            .take(MAX_NAMED)
            .map(|(path, mark)| Denied {
                kind: "path".into(),
                name: text::shorten(&path.to_string_lossy(), 1024).into(),
                flag: mark.flag(path),
            });
        named.collect()
    }
}

impl Mark {
    /// The flag that would open `path`.
    fn flag(self, path: &Path) -> Option<String> {
        let kind = match self {
            Self::Hidden => GrantKind::Read,
            Self::Frozen => GrantKind::Write,
            Self::Denied | Self::Scratch => return None,
        };
        Some(kind.flag(&path.to_string_lossy()))
    }
}

fn binds(view: &View) -> Vec<(PathBuf, PathBuf, Access, sandbox_runner::Owner)> {
    let binds = view
        .binds()
        .map(|(at, source, access, owner)| (at.into(), source.into(), access, owner));
    binds.collect()
}

fn inode(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().map(|status| status.ino())
}
