//! The files that a program sees: the system's, its own, its private folders and its grants.

use std::collections::{HashMap, VecDeque};
use std::fs::{self};
use std::io;
use std::iter::zip;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Component, Path, PathBuf};

use sandbox_runner::{Access, Node, Owner, SKILL_ID, View};

use crate::base::folders;
use crate::exec::files::paths::{IN, resolve};
use crate::exec::host::Host;
use crate::policy::granted::Granted;
use crate::policy::path::GrantedPath;
use crate::result::{Code, Failure};

pub const FOLDER: &str = "/skill";
pub const OUT: &str = "/out";
/// Where a skill with `output.cwd` starts.
pub const CWD: &str = "/run/skill/cwd";
pub const STATE: &str = "/run/skill/state";
pub const CONTEXT: &str = "/run/skill/context.json";
pub const METADATA: &str = "/run/skill/metadata.json";

/// What a grant may neither be inside of nor cover.
const RESERVED: [&str; 7] = [FOLDER, OUT, IN, "/run/skill", "/proc", "/dev", MOVED];
/// Private folders that a grant may cover, and the stand-in that is then used.
const HOME: (&str, &str) = ("/home/skill", "/run/skill/home");
const TMP: (&str, &str) = ("/tmp", "/run/skill/tmp");
const VAR_TMP: &str = "/var/tmp";
/// Landlock would let a read-only grant inside a private folder inherit the right to write, and with
/// it the grant's FIFOs. So such a grant is mounted under here, and a symlink leads to it.
const MOVED: &str = "/host";

/// The most entries of a folder that a writable stand-in mirrors.
const MAX_MIRRORED: usize = 500;

/// A view, and where its private folders ended up.
#[derive(Clone)]
pub struct Layout {
    pub view: View,
    pub home: &'static str,
    pub tmp: &'static str,
    /// The sandbox's own folders.
    pub secrets: Vec<PathBuf>,
    /// Canonical.
    secret_files: Vec<PathBuf>,
}

impl Layout {
    /// `folder` is the skill's own.
    pub fn new(granted: &Granted, folder: Option<&Path>, host: &Host) -> Result<Self, Failure> {
        let secret_files = host.config()?.secrets.files().map(resolve).collect();
        let layout = Self::build(granted, folder, host.private_folders(), secret_files);
        layout.map_err(|message| Code::INVALID_CONFIG.because(message))
    }

    fn build(
        granted: &Granted,
        folder: Option<&Path>,
        secrets: Vec<PathBuf>,
        secret_files: Vec<PathBuf>,
    ) -> Result<Self, String> {
        let grants = distinct(&granted.paths)?;
        let covered = |path: &str| {
            grants
                .iter()
                .any(|grant| Path::new(path).starts_with(&grant.canonical))
        };
        let choose = |(usual, stand_in)| if covered(usual) { stand_in } else { usual };
        let mut layout = Self {
            view: View::default(),
            home: choose(HOME),
            tmp: choose(TMP),
            secrets,
            secret_files,
        };

        let private = [
            layout.home,
            layout.tmp,
            VAR_TMP,
            OUT,
            "/run/skill",
            "/dev/shm",
        ];
        let private: Vec<_> = private.into_iter().filter(|path| !covered(path)).collect();
        for path in &private {
            layout.view.insert(path, Node::Scratch);
        }
        layout.add_devices();
        layout.add_etc();
        for path in expand(&granted.system) {
            if !grants
                .iter()
                .any(|grant| path.starts_with(&grant.canonical))
            {
                layout.add_system(&path)?;
            }
        }
        if let Some(folder) = folder {
            if folder.parent().is_none() {
                return Err("a skill's folder cannot be /".into());
            }
            layout.bind(FOLDER, folder, Access::Read, Owner::Program);
        }
        layout.add_grants(&grants, &granted.paths, &private);
        layout.hide_secrets()?;
        Ok(layout)
    }

    /// Adds a writable folder with the folders of the skill's own, and a symlink to each of its files.
    /// A folder that is hidden, or for whose entries there is no room, is a symlink too.
    pub fn add_cwd(&mut self, folder: &Path) -> Result<(), String> {
        let secrets: Vec<_> = self.secrets.iter().map(|path| resolve(path)).collect();
        let mut pending = VecDeque::from([(PathBuf::new(), true)]);
        let mut room = MAX_MIRRORED;
        while let Some((path, is_folder)) = pending.pop_front() {
            let [source, place, target] = [folder, CWD.as_ref(), FOLDER.as_ref()]
                .map(|top| top.join(&path).components().collect::<PathBuf>());
            let entries = (is_folder && !secrets.contains(&source))
                .then(|| fs::read_dir(&source).ok())
                .flatten();
            let entries =
                entries.map(|entries| entries.flatten().take(room + 1).collect::<Vec<_>>());
            match entries.filter(|entries| entries.len() <= room) {
                Some(mut entries) => {
                    room -= entries.len();
                    entries.sort_by_key(fs::DirEntry::file_name);
                    pending.extend(entries.iter().map(|entry| {
                        let is_hidden = entry.file_name().as_bytes().starts_with(b".");
                        (
                            path.join(entry.file_name()),
                            !is_hidden && entry.file_type().is_ok_and(|kind| kind.is_dir()),
                        )
                    }));
                    self.view.insert(place, Node::Scratch);
                }
                None if source == folder => {
                    return Err(format!(
                        "output.cwd needs a folder that can be listed, with at most {MAX_MIRRORED} entries at its top"
                    ));
                }
                None => self.view.insert(place, Node::Link(target.into())),
            }
        }
        Ok(())
    }

    /// The view with host files under `/in`, each by its name there and its canonical path.
    pub fn with_files(&self, files: &[(String, PathBuf)]) -> Result<View, String> {
        let mut layout = self.clone();
        for (name, source) in files {
            layout.bind(
                Path::new(IN).join(name),
                source,
                Access::Read,
                Owner::Operator,
            );
        }
        layout.hide_secrets()?;
        Ok(layout.view)
    }

    fn hide_secrets(&mut self) -> Result<(), String> {
        let is_hidden = |file: &&PathBuf| {
            self.secrets
                .iter()
                .any(|folder| file.starts_with(resolve(folder)))
        };
        for file in self.secret_files.iter().filter(|file| !is_hidden(file)) {
            for (_, node) in self.view.iter() {
                if let Node::Bind { source, .. } = node
                    && file.starts_with(source)
                {
                    return Err(format!(
                        "cannot show {} to a skill: {} holds a secret",
                        source.display(),
                        file.display()
                    ));
                }
            }
        }
        self.secrets
            .clone()
            .iter()
            .try_for_each(|secret| self.hide(secret))
    }

    fn bind(&mut self, at: impl Into<PathBuf>, source: &Path, access: Access, owner: Owner) {
        self.view.insert(
            at,
            Node::Bind {
                source: source.into(),
                access,
                owner,
            },
        );
    }

    fn add_devices(&mut self) {
        for device in ["/dev/null", "/dev/full", "/dev/tty"] {
            self.bind(device, Path::new(device), Access::Device, Owner::System);
        }
        // Mapped for writing, /dev/zero would be shared memory that the watchdog never hears of.
        for device in ["/dev/zero", "/dev/random", "/dev/urandom"] {
            self.bind(device, Path::new(device), Access::ReadDevice, Owner::System);
        }
        self.view.insert("/dev/pts", Node::Terminals);
        let links = [
            ("/dev/ptmx", "pts/ptmx"),
            ("/dev/fd", "/proc/self/fd"),
            ("/dev/stdin", "/proc/self/fd/0"),
            ("/dev/stdout", "/proc/self/fd/1"),
            ("/dev/stderr", "/proc/self/fd/2"),
        ];
        for (path, target) in links {
            self.view.insert(path, Node::Link(target.into()));
        }
    }

    fn add_etc(&mut self) {
        let id = SKILL_ID;
        let home = self.home;
        let users =
            format!("skill:x:{id}:{id}::{home}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n");
        let files = [
            ("passwd", format!("root:x:0:0::/root:/bin/false\n{users}")),
            (
                "group",
                format!("root:x:0:\nskill:x:{id}:\nnogroup:x:65534:\n"),
            ),
            (
                "hosts",
                "127.0.0.1 localhost sandbox\n::1 localhost\n".into(),
            ),
            (
                "nsswitch.conf",
                "passwd: files\ngroup: files\nhosts: files\n".into(),
            ),
        ];
        self.view.insert("/etc", Node::ReadOnlyFolder);
        for (name, text) in files {
            self.view
                .insert(Path::new("/etc").join(name), Node::Text(text));
        }
    }

    /// A symlink stays one, as `/bin` does under a merged `/usr`. What the host lacks is left out.
    fn add_system(&mut self, path: &Path) -> Result<(), String> {
        check_place(path)?;
        match fs::read_link(path) {
            Ok(target) => self.view.insert(path, Node::Link(target.into())),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                self.bind(path, &resolve(path), Access::Read, Owner::System)
            }
            Err(_) => {}
        }
        Ok(())
    }

    fn add_grants(&mut self, grants: &[&GrantedPath], all: &[GrantedPath], private: &[&str]) {
        let in_private = |path: &Path| private.iter().any(|folder| path.starts_with(folder));
        let moved = |path: &Path| {
            let around = |grant: &&&GrantedPath| {
                grant.access == Access::Read && path.starts_with(&grant.canonical)
            };
            grants
                .iter()
                .filter(around)
                .any(|grant| in_private(&grant.canonical))
        };
        let mut links = Vec::new();
        for GrantedPath {
            canonical, access, ..
        } in grants
        {
            let mut place = canonical.clone();
            if moved(canonical) {
                place = Path::new(MOVED).join(canonical.strip_prefix("/").unwrap_or(canonical));
                links.push((canonical, place.clone()));
            }
            self.bind(place, canonical, *access, Owner::Operator);
        }
        // A path that was named through a symlink works under that name too.
        let renamed = all.iter().filter(|grant| grant.named != grant.canonical);
        links.extend(renamed.map(|grant| (&grant.named, grant.canonical.clone())));
        links.sort();
        for (path, target) in links {
            let clashes = |(other, node): (&Path, &Node)| {
                other.starts_with(path)
                    || (path.starts_with(other) && matches!(node, Node::Link(_)))
            };
            let plain = path.components().all(|part| part != Component::ParentDir);
            if plain && check_place(path).is_ok() && !self.view.iter().any(clashes) {
                self.view.insert(path, Node::Link(target.into()));
            }
        }
    }

    /// Covers `secret` wherever a mount would show it.
    fn hide(&mut self, secret: &Path) -> Result<(), String> {
        let real = resolve(secret);
        let binds = self.view.iter().filter_map(|(at, node)| match node {
            Node::Bind {
                source,
                access,
                owner,
            } => Some((at.to_owned(), PathBuf::from(source), *access, *owner)),
            _ => None,
        });
        for (at, source, access, owner) in binds.collect::<Vec<_>>() {
            let refusal = |why| {
                format!(
                    "cannot show {} to a skill: {why} the sandbox's own folder, {}",
                    source.display(),
                    secret.display()
                )
            };
            if source == real || (owner == Owner::Operator && source.starts_with(&real)) {
                return Err(refusal("it is, or is in,"));
            }
            let links = secret.ancestors().filter(|step| step.is_symlink());
            if access == Access::Write
                && links
                    .filter_map(Path::parent)
                    .any(|parent| resolve(parent).starts_with(&source))
            {
                return Err(refusal("it could redirect a symlink on the way to"));
            }
            let Ok(within) = real.strip_prefix(&source) else {
                continue;
            };
            // Only what exists can be covered, and it may be made while the program runs.
            let made = folders::create_private(&real);
            if made.is_err() && access != Access::Write {
                continue;
            }
            made.map_err(|_| refusal("it could create"))?;
            // A mount point cannot be renamed, so nothing on the way can be swapped for another.
            if access == Access::Write {
                for step in within
                    .ancestors()
                    .skip(1)
                    .filter(|step| step.parent().is_some())
                {
                    self.bind(at.join(step), &source.join(step), access, owner);
                }
            }
            self.view.insert(at.join(within), Node::ReadOnlyFolder);
        }
        Ok(())
    }
}

/// The grants that add something: none that lies in another with as much access.
fn distinct(paths: &[GrantedPath]) -> Result<Vec<&GrantedPath>, String> {
    let mut sorted: Vec<_> = paths.iter().collect();
    sorted.sort_by_key(|grant| (&grant.canonical, grant.access == Access::Read));
    let mut kept: Vec<&GrantedPath> = Vec::new();
    for grant in sorted {
        check_place(&grant.canonical)?;
        let kind = fs::metadata(&grant.canonical).map(|status| status.file_type());
        if kind.is_ok_and(|kind| {
            kind.is_socket() || kind.is_fifo() || kind.is_char_device() || kind.is_block_device()
        }) {
            return Err(format!(
                "cannot grant {}: it is neither a file nor a folder",
                grant.named.display()
            ));
        }
        let mut around = kept
            .iter()
            .filter(|outer| grant.canonical.starts_with(&outer.canonical));
        if !around.any(|outer| outer.access == Access::Write || grant.access == Access::Read) {
            kept.push(grant);
        }
    }
    Ok(kept)
}

fn check_place(path: &Path) -> Result<(), String> {
    let shown = path.display();
    let overlaps = |reserved: &&str| zip(path, Path::new(reserved)).all(|(ours, its)| ours == its);
    match RESERVED.into_iter().find(overlaps) {
        None => Ok(()),
        Some(reserved) if path.starts_with(reserved) => Err(format!(
            "cannot grant {shown}: the sandbox has its own {reserved}"
        )),
        Some(_) => Err(format!(
            "cannot grant all of {shown}; name the folders in it that are needed"
        )),
    }
}

/// `patterns`, with each final `*` replaced by the names that it stands for.
fn expand(patterns: &[PathBuf]) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    let mut listings = HashMap::new();
    for pattern in patterns {
        let prefix = pattern
            .file_name()
            .and_then(|name| name.as_bytes().strip_suffix(b"*"));
        let (Some(prefix), Some(parent)) = (prefix, pattern.parent()) else {
            paths.push(pattern.clone());
            continue;
        };
        let names: &Vec<_> = listings.entry(parent).or_insert_with(|| {
            let entries = fs::read_dir(parent).into_iter().flatten().flatten();
            entries.map(|entry| entry.file_name()).collect()
        });
        let matching = names
            .iter()
            .filter(|name| name.as_bytes().starts_with(prefix));
        paths.extend(matching.map(|name| parent.join(name)));
    }
    paths
}

/// `word`, for a sandbox whose private folders are under `root`. It changes if it begins with one of
/// the three folders that have a name at every level, or has one after its first `=`.
pub fn placed(root: &str, word: &str) -> String {
    let is_ours = |path: &str| {
        !path.starts_with(root)
            && [IN, OUT, FOLDER]
                .iter()
                .any(|folder| Path::new(path).starts_with(folder))
    };
    match word.split_once('=') {
        _ if is_ours(word) => [root, word].concat(),
        Some((option, path)) if is_ours(path) => format!("{option}={root}{path}"),
        _ => word.into(),
    }
}
