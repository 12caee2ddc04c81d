//! Releases' files in the database. Each node's `registry/` folder is a cache of them.

use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::Path;

use crate::base::folders;
use crate::result::Failure;
use crate::store::error::folder_error;
use crate::store::package::{archive, snapshot};
use crate::store::row::first;
use crate::store::{Database, Release, Tx};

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
    /// Downloads a release's files, and checks their digest. They replace the folder `path` atomically if that is
    /// missing or damaged.
    pub(in crate::store) fn download(&self, release: &Release, path: &Path) -> Result<(), Failure> {
        let digest = release.digest.as_str();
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
        file.rewind().map_err(failed)?;
        let unpacked = archive::unpack(&file, &folder, archive::Modes::ReadOnly);
        let is_whole = match unpacked.and_then(|()| snapshot::digest(&folder)) {
            Ok(found) => found == digest,
            // The archive is damaged, and not this machine.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Other | ErrorKind::InvalidData | ErrorKind::UnexpectedEof
                ) =>
            {
                false
            }
            Err(error) => return Err(failed(error)),
        };
        if !is_whole {
            return Err(release.damaged("its files in the database"));
        }
        snapshot::install(&folder, path, digest).map_err(failed)
    }
}
