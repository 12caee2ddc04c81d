//! The digest that represents a file or folder in the input's hash. It is the same whether the content came inline in
//! JSON or from the host.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use sandbox_runner::Input;
use serde_json::{Value, json};
use tokio::task::yield_now;
use walkdir::WalkDir;

use super::paths;
use crate::base::digest::{Hasher, sha256};

/// Takes the place of a content digest for an entry that is a folder.
const FOLDER: &str = "folder";

/// The digest of a folder. Entries must be added in the order of their paths.
#[derive(Default)]
struct FolderDigest(Hasher);

impl FolderDigest {
    fn add(&mut self, path: &Path, content: &str) {
        self.0
            .add_entry(&[path.as_os_str().as_bytes(), content.as_bytes()]);
    }

    fn finish(self, name: &str) -> Value {
        json!({"name": name, "files": self.0.finish()})
    }
}

/// The digest of the inline file or folder `name`. `inputs` holds every inline entry of the call.
pub fn inline(name: &str, inputs: &[Input]) -> Value {
    let entries = inputs.iter().filter_map(|input| {
        let path = input
            .path
            .strip_prefix(Path::new(paths::IN).join(name))
            .ok()?;
        Some((path, input.content.as_ref().map(sha256)))
    });
    let mut entries: Vec<_> = entries.collect();
    entries.sort();
    if let [(_, Some(digest))] = &entries[..] {
        return json!({"name": name, "sha256": digest});
    }
    let mut folder = FolderDigest::default();
    for (path, digest) in entries {
        folder.add(path, digest.as_deref().unwrap_or(FOLDER));
    }
    folder.finish(name)
}

/// The digest of the host file or folder `source`. The `hidden` folders are skipped, because the skill sees them as
/// empty.
pub async fn host(name: &str, source: &Path, hidden: &[PathBuf]) -> io::Result<Value> {
    if !source.is_dir() {
        return Ok(json!({"name": name, "sha256": file_digest(source).await?}));
    }
    let mut folder = FolderDigest::default();
    let walk = WalkDir::new(source).sort_by_file_name();
    for entry in walk
        .into_iter()
        .filter_entry(|entry| !hidden.iter().any(|path| path == entry.path()))
    {
        // What the operator cannot read, the skill cannot either.
        let Ok(entry) = entry else { continue };
        let content = match entry.file_type() {
            kind if kind.is_dir() => FOLDER.into(),
            kind if kind.is_file() => file_digest(entry.path()).await.unwrap_or_default(),
            _ => format!("{:?}", fs::read_link(entry.path()).ok()),
        };
        folder.add(
            entry.path().strip_prefix(source).unwrap_or(entry.path()),
            &content,
        );
        yield_now().await;
    }
    Ok(folder.finish(name))
}

/// Yields after each chunk, so that a call with a large file can be cancelled and does not block other calls.
async fn file_digest(path: &Path) -> io::Result<String> {
    let mut file = File::options()
        .read(true)
        .custom_flags(O_NOFOLLOW | O_NONBLOCK)
        .open(path)?;
    let mut hasher = Hasher::default();
    while hasher.add_chunk(&mut file)? {
        yield_now().await;
    }
    Ok(hasher.finish())
}
