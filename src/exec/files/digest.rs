//! What stands for a file or folder in the input's hash. It is the same whether the content came in
//! JSON or from the host.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use sandbox_runner::Input;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::task::yield_now;
use walkdir::WalkDir;

use super::paths;

const FOLDER: &str = "folder";

/// The digest of a folder, which is given its entries in order of their paths.
#[derive(Default)]
struct Listing(Sha256);

impl Listing {
    fn add(&mut self, path: &Path, what: &str) {
        self.0
            .update([path.as_os_str().as_bytes(), b"\0", what.as_bytes(), b"\0"].concat());
    }

    fn finish(self, name: &str) -> Value {
        json!({"name": name, "files": hex::encode(self.0.finalize())})
    }
}

pub fn inline(name: &str, inputs: &[Input]) -> Value {
    let within = inputs.iter().filter_map(|input| {
        let path = input
            .path
            .strip_prefix(Path::new(paths::IN).join(name))
            .ok()?;
        Some((
            path,
            input
                .content
                .as_ref()
                .map(|content| hex::encode(Sha256::digest(content))),
        ))
    });
    let mut within: Vec<_> = within.collect();
    within.sort();
    if let [(_, Some(digest))] = &within[..] {
        return json!({"name": name, "sha256": digest});
    }
    let mut listing = Listing::default();
    for (path, digest) in within {
        listing.add(path, digest.as_deref().unwrap_or(FOLDER));
    }
    listing.finish(name)
}

/// `hidden` are folders that a skill is shown as empty.
pub async fn host(name: &str, source: &Path, hidden: &[PathBuf]) -> io::Result<Value> {
    if !source.is_dir() {
        return Ok(json!({"name": name, "sha256": file(source).await?}));
    }
    let mut listing = Listing::default();
    let walk = WalkDir::new(source).sort_by_file_name();
    for entry in walk
        .into_iter()
        .filter_entry(|entry| !hidden.iter().any(|path| path == entry.path()))
    {
        // What the operator cannot read, the skill cannot either.
        let Ok(entry) = entry else { continue };
        let what = match entry.file_type() {
            kind if kind.is_dir() => FOLDER.into(),
            kind if kind.is_file() => file(entry.path()).await.unwrap_or_default(),
            _ => format!("{:?}", fs::read_link(entry.path()).ok()),
        };
        listing.add(
            entry.path().strip_prefix(source).unwrap_or(entry.path()),
            &what,
        );
        yield_now().await;
    }
    Ok(listing.finish(name))
}

/// Yields as it goes, so that a call with a large file can be cancelled and holds up no other.
async fn file(path: &Path) -> io::Result<String> {
    let mut file = File::options()
        .read(true)
        .custom_flags(O_NOFOLLOW | O_NONBLOCK)
        .open(path)?;
    let mut hasher = Sha256::new();
    let mut chunk = vec![0; 64 << 10];
    loop {
        match file.read(&mut chunk)? {
            0 => return Ok(hex::encode(hasher.finalize())),
            read => hasher.update(&chunk[..read]),
        }
        yield_now().await;
    }
}
