//! Published skills' files in the database, of which each node's `registry/` is a cache.

use std::io::{self, Read, Seek, Write};
use std::path::Path;

use crate::base::folders;
use crate::result::{Code, Failure};
use crate::store::package::{archive, snapshot};
use crate::store::tx::first;
use crate::store::{Database, Tx};

const PART: u64 = 4 << 20;

impl Tx<'_> {
    pub(in crate::store) fn upload(&self, digest: &str, folder: &Path) -> Result<(), Failure> {
        if self
            .one(
                "SELECT part FROM contents WHERE digest = ? LIMIT 1",
                &[&digest],
                first::<i64>,
            )?
            .is_some()
        {
            return Ok(());
        }
        let failed = |error| self.store.failed(format!("{}: {error}", folder.display()));
        let mut file = tempfile::tempfile_in(&self.store.folder).map_err(failed)?;
        archive::pack_folder(folder, &mut file)
            .and_then(|()| file.rewind())
            .map_err(failed)?;
        for part in 0i64.. {
            let mut bytes = Vec::new();
            if (&file).take(PART).read_to_end(&mut bytes).map_err(failed)? == 0 {
                break;
            }
            self.run(
                "INSERT INTO contents VALUES (?, ?, ?)",
                &[&digest, &part, &bytes],
            )?;
        }
        Ok(())
    }
}

impl Database {
    /// Makes the folder `place`, whole or not at all, and only with the files that have this digest.
    pub(in crate::store) fn download(&self, digest: &str, place: &Path) -> Result<(), Failure> {
        let all = place.parent().unwrap_or(place);
        let failed = |error: io::Error| self.failed(error);
        folders::create_private(all).map_err(failed)?;
        let mut file = tempfile::tempfile_in(all).map_err(failed)?;
        let draft = tempfile::tempdir_in(all).map_err(failed)?;
        self.read(|tx| {
            tx.each(
                "SELECT bytes FROM contents WHERE digest = ? ORDER BY part",
                &[&digest],
                first::<Vec<u8>>,
                |bytes| file.write_all(&bytes).map_err(failed),
            )
        })?;
        let folder = draft.path().join(digest);
        file.rewind()
            .and_then(|()| archive::unpack(&file, &folder, archive::Modes::ReadOnly))
            .map_err(failed)?;
        if snapshot::digest(&folder).map_err(failed)? != digest {
            return Err(Code::INVALID_MANIFEST.because(format!(
                "the files that the database has for {digest} are missing, or have another digest"
            )));
        }
        // Another process may have got here first.
        std::fs::rename(folder, place)
            .or_else(|error| place.exists().then_some(()).ok_or_else(|| failed(error)))
    }
}
