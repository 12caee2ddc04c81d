//! The rule for which of the host's files in `/etc` and `/var/lib` belong to its programs, and hold nothing of its
//! operator's. docs/policies.md states it.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use md5::{Digest, Md5};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use walkdir::WalkDir;

use super::dpkg::{self, Records};

/// The most that is shown of `/etc`, all of which is copied.
pub const MAX_BYTES: u64 = 16 << 20;

/// These are about logins, keys, package sources and databases. A host may have only their client, which has no
/// service.
const NEVER: [&str; 12] = [
    "apt",
    "dpkg",
    "ldap",
    "login",
    "mysql",
    "pam",
    "postgresql",
    "security",
    "snmp",
    "ssh",
    "ssl",
    "sudo",
];

/// What the rule shows of one host. Paths are relative to its root.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub id: String,
    /// The entries of `/etc`.
    pub etc: Vec<Entry>,
    /// Folders of `/var/lib` and `/var/spool`.
    pub data_folders: Vec<PathBuf>,
    /// Each path that the result depends on, as it was before it was read.
    stamps: Vec<(PathBuf, Option<Stamp>)>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub kind: Kind,
}

#[derive(Serialize, Deserialize)]
pub enum Kind {
    File(Stamp),
    Link(String),
    Folder {
        entries: Vec<Entry>,
        /// Whether all that the host has in it is shown.
        is_whole: bool,
    },
}

/// Differs after any change to a file's content, mode or owner, or to a folder's entries.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(status: &Metadata) -> Self {
        Self {
            inode: status.ino(),
            size: status.len(),
            changed: (status.ctime(), status.ctime_nsec()),
        }
    }

    /// The content and status of the file at `path`, if it still has this stamp once it has been read.
    pub fn read(self, path: &Path) -> io::Result<(Vec<u8>, Metadata)> {
        let file = File::options()
            .read(true)
            .custom_flags(O_NOFOLLOW | O_NONBLOCK)
            .open(path)?;
        let mut content = Vec::new();
        (&file).take(self.size).read_to_end(&mut content)?;
        let status = file.metadata()?;
        if Self::of(&status) != self {
            return Err(io::Error::other("it has changed"));
        }
        Ok((content, status))
    }
}

impl Entry {
    pub fn is_whole(&self) -> bool {
        match self.kind {
            Kind::Folder { is_whole, .. } => is_whole,
            Kind::File(_) | Kind::Link(_) => true,
        }
    }
}

impl Survey {
    pub fn take(root: &Path) -> io::Result<Self> {
        let mut surveyor = Surveyor {
            root,
            owner: root.metadata()?.uid(),
            records: Records::default(),
            stamps: Vec::new(),
            bytes_left: MAX_BYTES,
        };
        surveyor.watch(dpkg::STATUS.as_ref());
        surveyor.watch(dpkg::UCF_CHECKSUMS.as_ref());
        surveyor.records = Records::read(root);
        Ok(Self {
            id: Uuid::new_v4().to_string(),
            etc: surveyor.etc(),
            data_folders: surveyor.data_folders(),
            stamps: surveyor.stamps,
        })
    }

    pub fn is_current(&self, root: &Path) -> bool {
        self.stamps.iter().all(|(path, stamp)| {
            let status = root.join(path).symlink_metadata();
            status.ok().as_ref().map(Stamp::of) == *stamp
        })
    }
}

struct Surveyor<'a> {
    root: &'a Path,
    /// The superuser, as this process sees it.
    owner: u32,
    records: Records,
    stamps: Vec<(PathBuf, Option<Stamp>)>,
    bytes_left: u64,
}

impl Surveyor<'_> {
    fn watch(&mut self, path: &Path) -> Option<Metadata> {
        let status = self.root.join(path).symlink_metadata().ok();
        self.stamps
            .push((path.into(), status.as_ref().map(Stamp::of)));
        status
    }

    /// Whether this is a file or folder of the superuser's, which all may read and not all may write.
    fn is_public(&self, status: &Metadata) -> bool {
        let wanted = if status.is_dir() { 0o5 } else { 0o4 };
        (status.is_dir() || status.is_file())
            && status.uid() == self.owner
            && status.mode() & (wanted | 0o2) == wanted
    }

    fn etc(&mut self) -> Vec<Entry> {
        let paths = self.records.checksums.keys();
        let names = paths.filter_map(|path| path.strip_prefix("etc").ok()?.iter().next()?.to_str());
        let names: BTreeSet<_> = names.map(String::from).collect();
        let mut entries = Vec::new();
        for name in names {
            if !is_never_shown(&name) && self.is_named_for_a_program(&name) {
                let path = Path::new("etc").join(&name);
                let vocabulary = self.vocabulary(&name);
                let kind = self.visit(&path, &vocabulary);
                entries.extend(kind.map(|kind| Entry { name, kind }));
            }
        }
        entries
    }

    /// `chromium.d` is named for `chromium`, and `ImageMagick-6` for itself.
    fn is_named_for_a_program(&self, name: &str) -> bool {
        let exists = |name| {
            let mut folders = ["usr/bin", "usr/lib", "usr/share"].iter();
            folders.any(|folder| self.root.join(folder).join(name).exists())
        };
        exists(name) || (!stem(name).is_empty() && exists(stem(name)))
    }

    /// The words that `update-NAME` can have put into a file: its own, and those of the unchanged files in
    /// `/etc/NAME` and of their paths. Empty if there is no such generator.
    fn vocabulary(&self, name: &str) -> HashSet<Vec<u8>> {
        let Ok(mut text) = fs::read(self.root.join(format!("usr/sbin/update-{name}"))) else {
            return HashSet::new();
        };
        let folder = Path::new("etc").join(name);
        for path in self.records.checksums.keys() {
            if path.starts_with(&folder)
                && let Ok(status) = self.root.join(path).symlink_metadata()
                && let Some(content) = self.content(path, &status)
                && self.is_as_installed(path, &content)
            {
                text.extend(format!(" {} ", path.display()).bytes().chain(content));
            }
        }
        words(&text).map(Vec::from).collect()
    }

    fn content(&self, path: &Path, status: &Metadata) -> Option<Vec<u8>> {
        if !self.is_public(status) || status.len() > self.bytes_left {
            return None;
        }
        let (content, _) = Stamp::of(status).read(&self.root.join(path)).ok()?;
        Some(content)
    }

    fn is_as_installed(&self, path: &Path, content: &[u8]) -> bool {
        let installed = self.records.checksums.get(path);
        installed.is_some_and(|checksum| *checksum == hex::encode(Md5::digest(content)))
    }

    /// What is shown at `path`. A symlink shows nothing by itself, as its target is looked up in the sandbox.
    fn visit(&mut self, path: &Path, vocabulary: &HashSet<Vec<u8>>) -> Option<Kind> {
        if let Ok(target) = fs::read_link(self.root.join(path)) {
            return Some(Kind::Link(target.to_str()?.into()));
        }
        let status = self.watch(path)?;
        if status.is_dir() && self.is_public(&status) {
            return self.visit_folder(path, vocabulary).ok();
        }
        let is_recorded = self.records.checksums.contains_key(path);
        if !is_recorded && vocabulary.is_empty() {
            return None;
        }
        let content = self.content(path, &status)?;
        let is_shown = if is_recorded {
            self.is_as_installed(path, &content)
        } else {
            words(&content).all(|word| vocabulary.contains(word))
        };
        if !is_shown {
            return None;
        }
        self.bytes_left -= status.len();
        Some(Kind::File(Stamp::of(&status)))
    }

    fn visit_folder(&mut self, path: &Path, vocabulary: &HashSet<Vec<u8>>) -> io::Result<Kind> {
        let mut entries = Vec::new();
        let mut is_whole = true;
        for found in fs::read_dir(self.root.join(path))? {
            let entry = found?.file_name().into_string().ok().and_then(|name| {
                let kind = self.visit(&path.join(&name), vocabulary)?;
                Some(Entry { name, kind })
            });
            is_whole &= entry.as_ref().is_some_and(Entry::is_whole);
            entries.extend(entry);
        }
        Ok(Kind::Folder { entries, is_whole })
    }

    fn data_folders(&mut self) -> Vec<PathBuf> {
        let mut shown = Vec::new();
        for folder in std::mem::take(&mut self.records.data_folders) {
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            if !is_never_shown(&name)
                && self.is_linked_from_usr(&name, &folder)
                && self.watch(&folder).is_some_and(|status| status.is_dir())
                && self.is_all_public(&folder)
            {
                shown.push(folder);
            }
        }
        shown
    }

    /// Whether a symlink in the program's own folder in `/usr` leads into `folder`.
    fn is_linked_from_usr(&self, name: &str, folder: &Path) -> bool {
        let leads_there = |target: PathBuf| {
            let parts = target.iter();
            let below_root = parts.skip_while(|part| *part == "/" || *part == "..");
            PathBuf::from_iter(below_root).starts_with(folder)
        };
        let own = ["usr/share", "usr/lib"].map(|usr| self.root.join(usr).join(name));
        let entries = own.iter().flat_map(WalkDir::new).flatten();
        let links = entries.filter(|entry| entry.file_type().is_symlink());
        links
            .flat_map(|link| fs::read_link(link.path()))
            .any(leads_there)
    }

    fn is_all_public(&self, folder: &Path) -> bool {
        let mut entries = WalkDir::new(self.root.join(folder)).into_iter();
        entries.all(|entry| {
            let status = entry.and_then(|entry| entry.metadata());
            status.is_ok_and(|status| status.is_symlink() || self.is_public(&status))
        })
    }
}

/// `name` up to its first dot or hyphen.
fn stem(name: &str) -> &str {
    name.split(['.', '-']).next().unwrap_or(name)
}

fn is_never_shown(name: &str) -> bool {
    NEVER.contains(&stem(name))
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let parts = text.split(|byte| byte.is_ascii_whitespace() || byte.is_ascii_punctuation());
    parts.filter(|word| !word.is_empty())
}
