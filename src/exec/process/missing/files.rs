//! Finds the host's files that a failed program wanted: those that it complains of, and that exist outside its view.
//!
//! The program chooses its complaints. So no flag is offered for what could be a key, an account or a whole home folder.

use std::cell::LazyCell;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use sandbox_runner::{Access, Opened};

use crate::base::text;
use crate::exec::files::paths::resolve;
use crate::exec::process::hints::{NO_NAMESPACES, REFUSED};
use crate::exec::process::reserved::overlapped_by;
use crate::exec::process::view::Layout;
use crate::manifest::grant::GrantKind;
use crate::policy::granted::Granted;
use crate::result::Denied;

/// The kind of a [`Denied`] that tells of the host's files, which only an admin may see.
pub const FILE: &str = "file";
const MAX_FILES: usize = 3;
/// The most paths that are looked for on the host.
const MAX_CANDIDATES: usize = 100;
/// Runtimes try many files in these, and do without them.
const PROBED: [&str; 6] = ["/etc", "/proc", "/run", "/sys", "/usr", "/var/lib"];
/// The folders that a program has at these paths only with namespaces, and what it can use in their place.
const PRIVATE: [(&str, &str); 7] = [
    ("/out", "$SKILL_OUT"),
    ("/skill", "$SKILL_DIR"),
    ("/in", "the path in its input"),
    ("/tmp", "$TMPDIR"),
    ("/var/tmp", "$TMPDIR"),
    ("/dev/shm", "$TMPDIR"),
    ("/home/skill", "$HOME"),
];
/// In lower case: what programs say of a path that they could not write, and of one that they could not use at all.
const NOT_WRITTEN: [&str; 5] = [
    "read-only",
    "erofs",
    "permission denied",
    "eacces",
    "errno == 13",
];
const NOT_USED: [&str; 13] = [
    "cannot read",
    "no such file",
    "enoent",
    "not found",
    "not exist",
    "not a git repository",
    "cannot open",
    "can't open",
    "could not open",
    "couldn't open",
    "unable to open",
    "failed to open",
    "could not be loaded",
];

/// The fields are those of `Evidence`.
pub struct Facts<'a> {
    pub opened: &'a [Opened],
    pub has_namespaces: bool,
    pub granted: &'a Granted,
    pub layout: &'a Layout,
    pub log: Option<&'a str>,
    pub argv: &'a [OsString],
    pub cwd: Option<&'a Path>,
}

/// A path as the program wrote it.
struct Wanted {
    path: PathBuf,
    may_be_for_writing: bool,
}

impl Facts<'_> {
    pub fn denied(&self) -> Vec<Denied> {
        let mut all = Vec::new();
        let shows = LazyCell::new(|| self.layout.shown());
        for denied in self
            .wanted()
            .iter()
            .filter_map(|wanted| self.check(wanted, &*shows))
        {
            if all.len() < MAX_FILES
                && !all
                    .iter()
                    .any(|earlier: &Denied| earlier.flag == denied.flag)
            {
                all.push(denied);
            }
        }
        all
    }

    /// The explanation, if the program wanted a folder that only namespaces could give it.
    pub fn lacking_folder(&self) -> Option<String> {
        if self.has_namespaces {
            return None;
        }
        let shows = LazyCell::new(|| self.layout.shown());
        let wanted = self.wanted();
        let is_above_view = |path: &Path| {
            let sources = self.layout.view.binds().map(|(_, source, ..)| source);
            let mut sources = sources.chain(self.layout.workspace.iter().map(|mount| &*mount.copy));
            path.is_absolute() && sources.any(|source| source.starts_with(path)) && !shows(path)
        };
        if let Some(Wanted { path, .. }) = wanted
            .iter()
            .find(|wanted| !wanted.may_be_for_writing && is_above_view(&wanted.path))
        {
            let path = path.display();
            return Some(format!(
                "{REFUSED} {path}, which may be why: a program cannot list the folders above its own {NO_NAMESPACES}"
            ));
        }
        // A program that could not write may not say where.
        let written = self.opened.iter().filter(|opened| opened.is_for_writing);
        let paths = wanted.into_iter().map(|wanted| wanted.path);
        paths.chain(written.map(|opened| opened.path.clone().into())).find_map(|path| {
            let (folder, instead) = PRIVATE.iter().find(|(folder, _)| path.starts_with(folder))?;
            let is_hosts = path != Path::new(folder) && path.exists();
            let is_scratch = path.to_string_lossy().contains(sandbox_runner::SCRATCH_PREFIX);
            (!is_hosts && !is_scratch && !shows(&path)).then(|| {
                let path = text::shorten(&path.to_string_lossy(), 200).into_owned();
                format!(
                    "{REFUSED} {path}, which may be why. Have it use {instead}, as it has no {folder} {NO_NAMESPACES}"
                )
            })
        })
    }

    /// The likeliest come first.
    fn wanted(&self) -> Vec<Wanted> {
        let mut wanted = Vec::new();
        match self.log {
            Some(log) => log
                .lines()
                .rev()
                .for_each(|line| wanted.extend(complaints(line))),
            None => {
                let is_named = |path: &OsString| {
                    self.argv
                        .iter()
                        .any(|word| word.to_string_lossy().contains(&*path.to_string_lossy()))
                };
                let is_probe = |path: &OsString| {
                    PROBED.iter().any(|top| Path::new(path).starts_with(top)) && !is_named(path)
                };
                wanted.extend(
                    self.opened
                        .iter()
                        .filter(|opened| !is_probe(&opened.path))
                        .map(|opened| Wanted {
                            path: opened.path.clone().into(),
                            may_be_for_writing: opened.is_for_writing,
                        }),
                );
                let words = self.argv.iter().skip(1).map(PathBuf::from);
                wanted.extend(words.chain(self.worktrees_repository()).map(|path| Wanted {
                    path,
                    may_be_for_writing: false,
                }));
            }
        }
        wanted.truncate(MAX_CANDIDATES);
        wanted
    }

    /// Where git's files are, if the command is git in a worktree. git looks for them without opening any.
    fn worktrees_repository(&self) -> Option<PathBuf> {
        let link = self.cwd?.join(".git");
        let is_small = link
            .symlink_metadata()
            .is_ok_and(|status| status.is_file() && status.len() < 4096);
        if !is_small || !Path::new(self.argv.first()?).ends_with("git") {
            return None;
        }
        Some(
            fs::read_to_string(link)
                .ok()?
                .strip_prefix("gitdir:")?
                .trim()
                .into(),
        )
    }

    fn check(&self, wanted: &Wanted, shows: impl Fn(&Path) -> bool) -> Option<Denied> {
        let path = match wanted.path.is_absolute() {
            true => wanted.path.clone(),
            false => self.cwd?.join(&wanted.path),
        };
        let real = resolve(&path);
        let is_granted = |path: &Path, access| self.granted.covers(path, access);
        let (access, to_grant) = if !shows(&real) {
            let status = real.metadata().ok()?;
            let is_closed = real.starts_with("/etc") && status.mode() & 0o004 == 0;
            if is_closed || !(status.is_file() || status.is_dir()) {
                return None;
            }
            let repository = real.ancestors().find(|folder| folder.ends_with(".git"));
            let can_write = self
                .granted
                .paths
                .iter()
                .any(|grant| grant.access == Access::Write);
            match (repository, self.cwd) {
                (Some(repository), _) if can_write => (Access::Write, repository),
                (Some(repository), _) => (Access::Read, repository),
                // The program starts in the current folder only if it is granted.
                (_, Some(cwd)) if wanted.path.is_relative() && !shows(cwd) => (Access::Read, cwd),
                // A link in the view leads out of it.
                _ if path.ancestors().any(|link| {
                    link.is_symlink() && shows(&resolve(link.parent().unwrap_or(link)))
                }) =>
                {
                    (Access::Read, &*real)
                }
                _ => (Access::Read, &*path),
            }
        } else if wanted.may_be_for_writing
            && is_granted(&real, Access::Read)
            && !is_granted(&real, Access::Write)
        {
            let is_new = !real.exists() && wanted.path.components().count() > 1;
            (
                Access::Write,
                if is_new {
                    real.parent()?
                } else {
                    real.exists().then_some(&*real)?
                },
            )
        } else {
            return None;
        };
        if !self.may_suggest(&resolve(to_grant), access) {
            return None;
        }
        let kind = if access == Access::Write {
            GrantKind::Write
        } else {
            GrantKind::Read
        };
        Some(Denied {
            kind: FILE.into(),
            name: path.to_str()?.into(),
            flag: Some(kind.flag(to_grant.to_str()?)),
        })
    }

    fn may_suggest(&self, path: &Path, access: Access) -> bool {
        let root = Path::new("/");
        let protected = &self.granted.protected;
        let home = std::env::home_dir().map(|home| resolve(&home));
        // Programs keep their settings, and their users' keys, under names with a dot.
        let is_settings = home.as_ref().and_then(|home| path.strip_prefix(home).ok()).is_some_and(|within| {
            matches!(within.components().next(), Some(Component::Normal(name)) if name.as_encoded_bytes().starts_with(b"."))
        });
        path.components().count() > 2
            && path.exists()
            && !is_settings
            && !home.is_some_and(|home| home.starts_with(path))
            && overlapped_by(path).is_none()
            && !self.layout.is_supervisors(path)
            && !protected.hides(root, path)
            && !(access == Access::Write && protected.freezes(root, path))
    }
}

/// The paths in `line`, if it is a complaint about one.
fn complaints(line: &str) -> Vec<Wanted> {
    static PATH: LazyLock<Regex> = LazyLock::new(|| {
        // Quoted, or between a colon and the reason, or a word.
        Regex::new(r#"'([^']+)'|"([^"]+)"|‘([^’]+)’|: (/[^:'"]+):|([^\s:'"`,;()]+)"#)
            .expect("it is constant")
    });
    let lower_case = line.to_lowercase();
    let says = |all: &[&str]| all.iter().any(|words| lower_case.contains(words));
    if !says(&NOT_WRITTEN) && !says(&NOT_USED) {
        return Vec::new();
    }
    let line = line.replace("n't ", "nt ");
    let found = PATH
        .captures_iter(&line)
        .filter_map(|found| found.iter().skip(1).flatten().next());
    let paths = found.map(|path| path.as_str().trim_end_matches('.'));
    let wanted = paths
        .filter(|path| path.contains(['/', '.']))
        .map(|path| Wanted {
            path: path.into(),
            may_be_for_writing: says(&NOT_WRITTEN),
        });
    wanted.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_taken_from_a_complaint_as_programs_word_it() {
        for (line, path) in [
            ("cat: /a/my file: No such file or directory", "/a/my file"),
            (
                "python3: can't open file '/a/b c.py': [Errno 2] No such file or directory",
                "/a/b c.py",
            ),
            (
                "Error: ENOENT: no such file or directory, open '/a/b'",
                "/a/b",
            ),
            ("open /a/b: permission denied", "/a/b"),
            (
                "java.io.FileNotFoundException: /a/b (No such file or directory)",
                "/a/b",
            ),
            (
                "ls: cannot access ‘/a/b’: No such file or directory",
                "/a/b",
            ),
            (
                "fatal: not a git repository: /a/.git/worktrees/b",
                "/a/.git/worktrees/b",
            ),
            ("sh: 0: cannot open run.sh: No such file", "run.sh"),
        ] {
            assert!(
                complaints(line)
                    .iter()
                    .any(|wanted| wanted.path == Path::new(path)),
                "{line}"
            );
        }
        assert!(complaints("  File \"/a/b.py\", line 1, in <module>").is_empty());
    }
}
