//! One call's changes, in one file: the files' bytes from before and after, then the steps, then where those begin.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::step::{Content, Step};
use crate::base::digest::sha256;

/// The last bytes of the file, which name its format.
const FORMAT: &[u8; 8] = b"changes1";
const TRAILER: u64 = 16;
const CHUNK: usize = 64 << 10;
pub const DRAFT_EXTENSION: &str = "draft";

/// It holds a shared lock on its file, which keeps that from being pruned.
pub struct ChangeSet {
    pub execution_id: String,
    pub steps: Vec<Step>,
    file: File,
}

/// A change set that is being written. Dropping it removes it.
pub struct Draft {
    pub file: File,
    path: PathBuf,
}

impl Draft {
    pub fn new(folder: &Path, execution_id: &str) -> io::Result<Self> {
        let path = folder.join(execution_id).with_extension(DRAFT_EXTENSION);
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&path)?;
        file.lock_shared()?;
        Ok(Self { file, path })
    }

    /// Adds the bytes that `write` writes, and returns their offset and length.
    pub fn add(
        &mut self,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<(u64, u64)> {
        let offset = self.file.stream_position()?;
        write(&mut self.file)?;
        Ok((offset, self.file.stream_position()? - offset))
    }

    pub fn finish(mut self, execution_id: &str, steps: Vec<Step>) -> io::Result<ChangeSet> {
        let mut end = postcard::to_stdvec(&steps).map_err(io::Error::other)?;
        end.extend(self.file.stream_position()?.to_le_bytes());
        end.extend(FORMAT);
        self.file.write_all(&end)?;
        self.file.sync_data()?;
        fs::rename(&self.path, self.path.with_extension(""))?;
        Ok(ChangeSet {
            execution_id: execution_id.into(),
            steps,
            file: self.file.try_clone()?,
        })
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl ChangeSet {
    pub fn open(folder: &Path, execution_id: &str) -> io::Result<Self> {
        let path = folder.join(execution_id);
        let damaged = || io::Error::other(format!("{} is damaged", path.display()));
        let mut file = File::open(&path)?;
        file.lock_shared()?;
        let end = file
            .metadata()?
            .len()
            .checked_sub(TRAILER)
            .ok_or_else(damaged)?;
        let mut trailer = [[0; 8]; 2];
        file.read_exact_at(trailer.as_flattened_mut(), end)?;
        let start = u64::from_le_bytes(trailer[0]);
        if trailer[1] != *FORMAT || start > end {
            return Err(damaged());
        }
        let mut steps = Vec::new();
        file.seek(SeekFrom::Start(start))?;
        file.read_to_end(&mut steps)?;
        let steps = postcard::from_bytes(&steps).map_err(|_| damaged())?;
        Ok(Self {
            execution_id: execution_id.into(),
            steps,
            file,
        })
    }

    /// The name of a file in the workspace that `step` needs for a while. Whoever rolls back must find the same name.
    pub fn temporary_name(&self, step: &Step, extension: &str) -> String {
        let digest = sha256([self.execution_id.as_bytes(), step.path.as_encoded_bytes()].concat());
        format!(".sandbox-{}.{extension}", &digest[..32])
    }

    /// Only one reader can be in use at a time.
    pub fn reader(&self, content: &Content) -> io::Result<io::Take<&File>> {
        (&self.file).seek(SeekFrom::Start(content.offset))?;
        Ok((&self.file).take(content.length))
    }

    pub fn read(&self, content: &Content) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader(content)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

pub fn have_same_bytes(mut one: impl Read, mut other: impl Read) -> io::Result<bool> {
    let mut ours = Vec::with_capacity(CHUNK);
    let mut theirs = Vec::with_capacity(CHUNK);
    loop {
        ours.clear();
        theirs.clear();
        one.by_ref().take(CHUNK as u64).read_to_end(&mut ours)?;
        other.by_ref().take(CHUNK as u64).read_to_end(&mut theirs)?;
        if ours != theirs || ours.len() < CHUNK {
            return Ok(ours == theirs);
        }
    }
}
