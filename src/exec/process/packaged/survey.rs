//! The rule for which of the host's files in `/etc` and `/var/lib` belong to its programs, and hold nothing of its
//! operator's. docs/policies.md states it.

use std::collections::BTreeSet;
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

/// Generated files with no checksum, which hold only search paths and sizes. Without namespaces, TeX stops if it finds
/// this one and cannot open it.
const GENERATED: [&str; 1] = ["etc/texmf/web2c/texmf.cnf"];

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
        /// Whether a service has its settings in it too, whose names must not show.
        has_service: bool,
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

    /// Whether its name, and each name in it, is one path component.
    fn has_plain_names(&self) -> bool {
        let inner = match &self.kind {
            Kind::Folder { entries, .. } => &entries[..],
            Kind::File(_) | Kind::Link(_) => &[],
        };
        Path::new(&self.name).file_name() == Some(self.name.as_ref())
            && inner.iter().all(Self::has_plain_names)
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

    /// `None` unless the bytes have the form that [`Self::take`] gives. They decide what is mounted and written.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let survey: Self = postcard::from_bytes(bytes).ok()?;
        let is_stamped = |path: &Path| {
            let mut stamps = survey.stamps.iter();
            stamps.any(|(stamped, stamp)| stamped == path && stamp.is_some())
        };
        let is_data_folder = |folder: &PathBuf| {
            let is_in = |top: &&str| folder.parent() == Some(top.as_ref());
            folder.file_name().is_some() && dpkg::DATA.iter().any(is_in) && is_stamped(folder)
        };
        let is_well_formed = is_stamped(dpkg::STATUS.as_ref())
            && survey.data_folders.iter().all(is_data_folder)
            && survey.etc.iter().all(Entry::has_plain_names);
        is_well_formed.then_some(survey)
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
                let kind = self.visit(&path);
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

    /// What is shown at `path`. A symlink shows nothing by itself, as its target is looked up in the sandbox.
    fn visit(&mut self, path: &Path) -> Option<Kind> {
        if let Ok(target) = fs::read_link(self.root.join(path)) {
            return Some(Kind::Link(target.to_str()?.into()));
        }
        let status = self.watch(path)?;
        if status.is_dir() && self.is_public(&status) {
            return self.visit_folder(path).ok();
        }
        if !self.is_public(&status) || status.len() > self.bytes_left {
            return None;
        }
        if !GENERATED.map(Path::new).contains(&path) {
            let installed = self.records.checksums.get(path)?;
            let (content, _) = Stamp::of(&status).read(&self.root.join(path)).ok()?;
            if *installed != hex::encode(Md5::digest(content)) {
                return None;
            }
        }
        self.bytes_left -= status.len();
        Some(Kind::File(Stamp::of(&status)))
    }

    fn visit_folder(&mut self, path: &Path) -> io::Result<Kind> {
        let mut entries = Vec::new();
        let mut is_whole = true;
        let has_service = self.records.of_services.contains(path);
        for found in fs::read_dir(self.root.join(path))? {
            let entry = found?.file_name().into_string().ok().and_then(|name| {
                let path = path.join(&name);
                if has_service
                    && !self.records.listed.contains(&path)
                    && !self.records.checksums.contains_key(&path)
                {
                    return None;
                }
                let kind = self.visit(&path)?;
                Some(Entry { name, kind })
            });
            is_whole &= entry.as_ref().is_some_and(Entry::is_whole);
            entries.extend(entry);
        }
        Ok(Kind::Folder {
            entries,
            is_whole,
            has_service,
        })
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
