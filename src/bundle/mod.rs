//! A skill's folder as one file, for `pack` and for OCI: a gzipped tar archive. Its signature, if it has one, is a file
//! in that folder, so it stays with the skill however that travels.

mod keys;
pub mod signature;

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

use crate::base::text;
use crate::manifest::folder::Folder;
use crate::policy::Grants;
use crate::result::{Code, Failure};
use crate::store::package::archive::{self, Modes};
use crate::store::package::snapshot::{MAX_BYTES, Snapshot};
pub use keys::SigningKey;

/// Room for the largest folder that a skill may have, and for its tar headers.
pub const MAX_ARCHIVE_BYTES: u64 = MAX_BYTES + (64 << 20);

/// Whether `path` is meant as a bundle, and not as a folder or a manifest.
pub fn is_bundle(path: &Path) -> bool {
    text::has_extension(path, &["skill"]) && path.is_file()
}

/// Packs `folder`, without the canonical paths in `skip`. With a `key`, a new signature takes the place of any that the
/// folder has.
pub fn pack(
    folder: &Folder,
    skip: &[PathBuf],
    key: Option<&SigningKey>,
    to: impl Write,
) -> Result<(), Failure> {
    let cannot_pack = |error| {
        Code::INVALID_MANIFEST.because(format!("cannot pack {}: {error}", folder.path.display()))
    };
    let mut skip = skip.to_vec();
    skip.extend(key.map(|_| folder.path.join(signature::FILE)));
    let snapshot = Snapshot::scan(folder, &skip).map_err(cannot_pack)?;
    refuse_keys(folder, &snapshot, key)?;
    let signed = match key {
        Some(key) => Some(signature::sign(
            folder,
            &snapshot.digest().map_err(cannot_pack)?,
            key,
        )?),
        None => None,
    };
    let extra = signed
        .as_ref()
        .map(|text| (signature::FILE, text.as_bytes()));
    let mut packed = GzEncoder::new(to, Compression::default());
    let written = archive::pack(&snapshot, extra, &mut packed).and_then(|()| packed.finish());
    written.map(drop).map_err(cannot_pack)
}

/// Makes the folder `to`, as [`archive::unpack`] does.
pub fn unpack(file: File, to: &Path) -> io::Result<()> {
    let archive = GzDecoder::new(BufReader::new(file));
    if archive.header().is_none() {
        return Err(io::Error::other(
            "it is not a bundle that `sandbox pack` has made",
        ));
    }
    archive::unpack(archive.take(MAX_ARCHIVE_BYTES), to, Modes::Writable)
}

/// Keeps the signing key, and what the default policy would hide from a skill, such as a `.env`, from leaving the
/// machine. A package's files are public already.
fn refuse_keys(
    folder: &Folder,
    snapshot: &Snapshot,
    key: Option<&SigningKey>,
) -> Result<(), Failure> {
    let hidden = Grants::new().decide_without_manifest()?.protected.hidden;
    let is_key = |path: &&Path| {
        let is_package = path.iter().any(|name| name == "node_modules");
        key.is_some_and(|key| key.path == folder.path.join(path))
            || (!is_package && hidden.matches(&Path::new("/").join(path)))
    };
    match snapshot.paths().find(is_key) {
        None => Ok(()),
        Some(path) => Err(Code::CHANGE_REFUSED
            .because(format!(
                "the skill's folder has {path:?}, which may hold a key, so nothing was packed"
            ))
            .suggest(
                "Move that out of the folder, or give it another name if it is meant to be public.",
            )),
    }
}
