//! `$SKILL_STATE`. A call works on a copy in its scratch space, so the `disk` limit applies and the skill never touches
//! the state folder. If the skill answers, the copy replaces the stored files atomically.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use sandbox_runner::{Entry, Input, Scratch};
use walkdir::WalkDir;

use super::view;
use crate::base::folders;
use crate::base::limits::Limit;
use crate::base::sync::offload;
use crate::exec::definition::Definition;
use crate::result::{Code, Failure};

/// The folder in the state folder that has a subfolder for each skill.
const SKILLS_FOLDER: &str = "skills";
const MAX_PATH: usize = 1024;
/// Each entry costs an fsync, which the call's timeout does not cover.
const MAX_ENTRIES: usize = 256;
/// How often a waiting call tries the lock again.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// One skill's stored files, locked against other calls until this is dropped.
pub struct State {
    /// Contains the folder `files`, and also `next` while a new version is being written.
    folder: PathBuf,
    /// The stored files, with the paths that the program sees.
    pub files: Vec<Input>,
    _lock: File,
}

impl State {
    /// Waits until no other call has the skill's state, and reads its files.
    pub async fn lock(
        state_folder: &Path,
        skill: &Definition,
        timeout: Option<Duration>,
    ) -> Result<Self, Failure> {
        let folder = state_folder.join(SKILLS_FOLDER).join(skill.identity());
        let unavailable = |error: io::Error| {
            Code::STORE_UNAVAILABLE.because(format!(
                "cannot use the skill's state in {}: {error}",
                folder.display()
            ))
        };
        let created = folders::create_private(folder.join("files"));
        let lock = created
            .and_then(|()| File::open(&folder))
            .map_err(unavailable)?;
        let began = Instant::now();
        let limits = &skill.granted.limits;
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(unavailable(error)),
                Err(_) if timeout.is_some_and(|timeout| began.elapsed() > timeout) => {
                    return Err(Code::BUSY.because(
                        "another call kept the skill's state for as long as this one could wait",
                    ));
                }
                Err(_) => tokio::time::sleep(LOCK_POLL_INTERVAL).await,
            }
        }
        let stored = folder.join("files");
        let files = offload(move || load(&stored)).await.map_err(unavailable)?;
        if size(&files) > limits.amount(Limit::Disk) {
            let failure = Code::START_FAILED.because(format!(
                "the skill's state is larger than its disk limit of {}",
                limits.show(Limit::Disk)
            ));
            return Err(failure.suggest(format!(
                "Raise that with --disk, or delete {}.",
                folder.display()
            )));
        }
        Ok(Self {
            folder,
            files,
            _lock: lock,
        })
    }

    /// Reads the files that the program left. `None` if they are unchanged.
    pub fn changed(
        &self,
        scratch: &Scratch,
        max_bytes: u64,
        warnings: &mut Vec<String>,
    ) -> io::Result<Option<Vec<Input>>> {
        let mut scan = Scan {
            scratch,
            files: Vec::new(),
            bytes_left: max_bytes,
            left_out: 0,
        };
        scan.walk(view::STATE.as_ref())?;
        if scan.left_out > 0 {
            warnings.push(format!(
                "$SKILL_STATE keeps only regular files and folders, so {} entries were left out",
                scan.left_out
            ));
        }
        Ok((scan.files != self.files).then_some(scan.files))
    }

    /// Replaces the stored files. After an error the old files remain.
    pub fn save(self, new_files: &[Input]) -> io::Result<()> {
        let files = self.folder.join("files");
        let next = self.folder.join("next");
        if next.exists() {
            fs::remove_dir_all(&next)?;
        }
        store(&next, new_files)?;
        renameat_with(CWD, &next, CWD, &files, RenameFlags::EXCHANGE)?;
        File::open(&self.folder)?.sync_all()?;
        // If this fails, the next save removes the folder.
        let _ = fs::remove_dir_all(next);
        Ok(())
    }
}

fn size(files: &[Input]) -> u64 {
    files
        .iter()
        .flat_map(|file| &file.content)
        .map(|content| content.len() as u64)
        .sum()
}

fn folder_at(path: PathBuf) -> Input {
    Input {
        path,
        content: None,
        executable: false,
        modified: None,
    }
}

fn file_at(path: PathBuf, mut file: File) -> io::Result<Input> {
    let metadata = file.metadata()?;
    let mut content = Vec::new();
    file.read_to_end(&mut content)?;
    Ok(Input {
        path,
        content: Some(content),
        executable: metadata.mode() & 0o100 != 0,
        modified: Some(metadata.modified()?),
    })
}

fn load(folder: &Path) -> io::Result<Vec<Input>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(folder).min_depth(1).sort_by_file_name() {
        let entry = entry?;
        let path = Path::new(view::STATE).join(
            entry
                .path()
                .strip_prefix(folder)
                .map_err(io::Error::other)?,
        );
        if entry.file_type().is_dir() {
            files.push(folder_at(path));
        } else if entry.file_type().is_file() {
            files.push(file_at(path, File::open(entry.path())?)?);
        }
    }
    Ok(files)
}

/// Everything is synced to disk when this returns, because an edge device can lose power at any moment.
fn store(folder: &Path, files: &[Input]) -> io::Result<()> {
    fs::create_dir(folder)?;
    let mut folders = vec![folder.to_owned()];
    for Input {
        path,
        content,
        executable,
        modified,
    } in files
    {
        let path = folder.join(path.strip_prefix(view::STATE).map_err(io::Error::other)?);
        let Some(content) = content else {
            fs::create_dir(&path)?;
            folders.push(path);
            continue;
        };
        let mode = if *executable { 0o700 } else { 0o600 };
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(path)?;
        file.write_all(content)?;
        if let Some(time) = modified {
            file.set_modified(*time)?;
        }
        file.sync_all()?;
    }
    folders
        .iter()
        .try_for_each(|folder| File::open(folder)?.sync_all())
}

/// Reads the files that the program left in `$SKILL_STATE`, within the limits.
struct Scan<'a> {
    scratch: &'a Scratch,
    files: Vec<Input>,
    /// Counted by file length. For a sparse or hard-linked file, the length is more than the scratch space it used.
    bytes_left: u64,
    left_out: usize,
}

impl Scan<'_> {
    fn walk(&mut self, folder: &Path) -> io::Result<()> {
        for (name, kind) in self.scratch.list(folder)? {
            let path = folder.join(name);
            match kind {
                _ if path.as_os_str().len() > MAX_PATH => {
                    return Err(io::Error::other(format!(
                        "it has a path of more than {MAX_PATH} bytes"
                    )));
                }
                _ if self.files.len() == MAX_ENTRIES => {
                    return Err(io::Error::other(format!(
                        "it has more than {MAX_ENTRIES} files and folders"
                    )));
                }
                Entry::Link | Entry::Special => self.left_out += 1,
                Entry::Folder => {
                    self.files.push(folder_at(path.clone()));
                    self.walk(&path)?;
                }
                Entry::File => {
                    let file = self.scratch.open(&path)?;
                    self.bytes_left = self
                        .bytes_left
                        .checked_sub(file.metadata()?.len())
                        .ok_or(io::ErrorKind::FileTooLarge)?;
                    self.files.push(file_at(path, file)?);
                }
            }
        }
        Ok(())
    }
}
