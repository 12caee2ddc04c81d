//! Reading a settings file, and replacing it in one step with its encoding, mode and owner kept.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};

use crate::base::document::{MAX_FILE, read_small};
use crate::base::text;

pub struct SettingsFile {
    /// The file, as the user would name it.
    pub name: String,
    target: PathBuf,
    /// Empty if there is no file yet.
    pub text: String,
    /// The encoding that its byte-order mark names.
    mark: Option<&'static Encoding>,
    metadata: Option<Metadata>,
}

impl SettingsFile {
    /// Where the file at `path` is, or will be, with each symlink followed.
    pub fn target_of(path: &Path) -> Result<PathBuf, String> {
        follow_links(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
    }

    /// Reads the file at the absolute `path`. It need not exist, and nor need its folder.
    pub fn read(path: &Path) -> Result<Self, String> {
        let name = path.display().to_string();
        let cannot_read = |error| format!("cannot read {name}: {error}");
        let target = Self::target_of(path)?;
        let metadata = match fs::metadata(&target) {
            Ok(metadata) => Some(metadata),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(cannot_read(error)),
        };
        let bytes = match &metadata {
            Some(metadata) if metadata.is_file() => File::open(&target).and_then(read_small),
            // Opening a FIFO would wait for ever.
            Some(_) => Err(io::Error::other("it is not a regular file")),
            None => Ok(Vec::new()),
        };
        let bytes = bytes.map_err(cannot_read)?;
        let text = text::decode(&bytes).map_err(|reason| format!("{name} {reason}"))?;
        Ok(Self {
            text: text.into(),
            mark: Encoding::for_bom(&bytes).map(|(encoding, _)| encoding),
            name,
            target,
            metadata,
        })
    }

    /// Replaces the file's text. A file that is new gets `new_mode`, less the umask.
    pub fn write(&self, text: &str, new_mode: u32) -> Result<(), String> {
        self.replace(&self.encode(text), new_mode)
            .map_err(|error| format!("cannot write {}: {error}", self.name))
    }

    fn encode(&self, text: &str) -> Vec<u8> {
        let Some(encoding) = self.mark else {
            return text.into();
        };
        let marked = format!("\u{feff}{text}");
        if encoding == UTF_16LE {
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect()
        } else if encoding == UTF_16BE {
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect()
        } else {
            marked.into()
        }
    }

    fn replace(&self, bytes: &[u8], new_mode: u32) -> io::Result<()> {
        if bytes.len() as u64 > MAX_FILE {
            return Err(io::Error::other("it would be too large to read again"));
        }
        let old = self.metadata.as_ref();
        if old.is_some_and(|old| old.permissions().readonly()) {
            return Err(io::Error::other("it is read-only"));
        }
        let folder = self.target.parent().unwrap_or(Path::new("/"));
        fs::create_dir_all(folder)?;
        let mode = old.map_or(new_mode, |_| 0o600);
        let mut draft = tempfile::Builder::new()
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(folder)?;
        draft.write_all(bytes)?;
        if let Some(old) = old {
            // Only root can give a file away. For anyone else, the group is what keeps it open to its other users.
            let _ = fchown(&draft, Some(old.uid()), Some(old.gid()))
                .or_else(|_| fchown(&draft, None, Some(old.gid())));
            draft.as_file().set_permissions(old.permissions())?;
        }
        draft.as_file().sync_all()?;
        draft.persist(&self.target)?;
        File::open(folder)?.sync_all()
    }
}

/// Like [`fs::canonicalize`], for a path whose last parts may not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    match (fs::canonicalize(path), path.parent(), path.file_name()) {
        (Err(error), Some(parent), Some(name)) if error.kind() == ErrorKind::NotFound => {
            if path.is_symlink() {
                let link = path.display();
                return Err(io::Error::other(format!("{link} is a symlink to nothing")));
            }
            Ok(follow_links(parent)?.join(name))
        }
        (outcome, ..) => outcome,
    }
}
