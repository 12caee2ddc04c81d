//! The record of a transaction: one byte for its phase, and then its steps.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::step::Step;

// Stored, so its fields and their order must not change.
#[derive(Deserialize, Serialize)]
pub struct Journal {
    pub execution_id: String,
    pub is_undo: bool,
    /// Only those that had something to do.
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// The workspace may have staged files, and no step is in effect.
    Staging = 0,
    /// Every file has been staged, so one that is missing under its staged name has been put in place.
    Placing = 1,
}

impl Journal {
    /// `None` if there is none, or it was not written to its end.
    pub fn read(path: &Path) -> io::Result<Option<(Self, Phase)>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let (phase, rest) = match bytes.split_first() {
            Some((0, rest)) => (Phase::Staging, rest),
            Some((1, rest)) => (Phase::Placing, rest),
            _ => return Ok(None),
        };
        Ok(postcard::from_bytes(rest)
            .ok()
            .map(|journal| (journal, phase)))
    }

    /// Writes it in the phase `Staging`.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let bytes =
            postcard::to_extend(self, vec![Phase::Staging as u8]).map_err(io::Error::other)?;
        let mut file = File::create(path)?;
        file.write_all(&bytes)?;
        file.sync_all()?;
        sync_folder_of(path)
    }
}

pub fn set_phase(path: &Path, phase: Phase) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    file.write_all_at(&[phase as u8], 0)?;
    // `undo` goes by this time, and the file system's own is too coarse to order two transactions.
    file.set_modified(SystemTime::now())?;
    file.sync_all()
}

pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?.sync_all()
}
