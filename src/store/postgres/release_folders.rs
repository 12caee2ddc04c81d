//! Releases' files in the database. Each node's `registry/` folder is a cache of them.

use std::io::{self, Read, Seek, Write};
use std::path::Path;

use crate::base::folders;
use crate::result::{Code, Failure};
use crate::store::error::folder_error;
use crate::store::package::{archive, snapshot};
use crate::store::row::first;
use crate::store::{Database, Tx};

const PART_BYTES: u64 = 4 << 20;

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
        let failed = |error| folder_error(self.folder, format!("{}: {error}", folder.display()));
        let mut file = tempfile::tempfile_in(self.folder).map_err(failed)?;
        archive::pack_folder(folder, &mut file)
            .and_then(|()| file.rewind())
            .map_err(failed)?;
        for part in 0i64.. {
            let mut bytes = Vec::new();
            if (&file)
                .take(PART_BYTES)
                .read_to_end(&mut bytes)
                .map_err(failed)?
                == 0
            {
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
    /// Creates the folder `path` atomically, and only if the downloaded files have this digest.
    pub(in crate::store) fn download(&self, digest: &str, path: &Path) -> Result<(), Failure> {
        let parent = path.parent().unwrap_or(path);
        let failed = |error: io::Error| self.folder_error(error);
        folders::create_private(parent).map_err(failed)?;
        let mut file = tempfile::tempfile_in(parent).map_err(failed)?;
        let draft = tempfile::tempdir_in(parent).map_err(failed)?;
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
        match std::fs::rename(folder, path) {
            // Another process has got here first.
            Err(_) if path.exists() => Ok(()),
            renamed => renamed.map_err(failed),
        }
    }
}
