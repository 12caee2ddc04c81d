//! The secrets that `sandbox secret set` keeps: a file for each, in the configuration's folder, which no grant shows.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::base::folders::create_private;
use crate::base::names::Variable;
use crate::base::text::did_you_mean;

#[derive(Clone)]
pub struct StoredSecrets {
    folder: PathBuf,
}

impl StoredSecrets {
    pub fn new(config_folder: &Path) -> Self {
        Self {
            folder: config_folder.join("secrets"),
        }
    }

    pub fn path(&self, name: &Variable) -> PathBuf {
        self.folder.join(&name.0)
    }

    /// A call that runs meanwhile reads the old value or the new one.
    pub fn set(&self, name: &Variable, value: &str) -> Result<(), String> {
        let write = || -> io::Result<()> {
            create_private(&self.folder)?;
            // Its mode is 0600, and its name begins with a dot, as no secret's does.
            let mut draft = NamedTempFile::new_in(&self.folder)?;
            draft.write_all(value.as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist(self.path(name))?;
            File::open(&self.folder)?.sync_all()
        };
        write().map_err(|error| format!("cannot write {}: {error}", self.path(name).display()))
    }

    pub fn remove(&self, name: &Variable) -> Result<(), String> {
        match fs::remove_file(self.path(name)) {
            Ok(()) => Ok(()),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let known = self.names()?;
                let hint = did_you_mean(&name.0, known.iter().map(|known| known.0.as_str()));
                Err(format!("no secret {} is stored{hint}", name.0))
            }
            Err(error) => Err(format!(
                "cannot remove {}: {error}",
                self.path(name).display()
            )),
        }
    }

    /// In order.
    pub fn names(&self) -> Result<Vec<Variable>, String> {
        let entries = match fs::read_dir(&self.folder).and_then(io::Result::<Vec<_>>::from_iter) {
            Ok(entries) => entries,
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            Err(error) => return Err(format!("cannot read {}: {error}", self.folder.display())),
        };
        let names = entries
            .iter()
            .filter_map(|entry| entry.file_name().into_string().ok()?.try_into().ok());
        let mut names = Vec::from_iter(names);
        names.sort();
        Ok(names)
    }
}
