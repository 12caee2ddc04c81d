//! The files of a skill that its callers may read: all of an added skill's, and any other's `SKILL.md`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::base::text;
use crate::manifest::folder::Folder;
use crate::policy::protected::Protected;
use crate::result::{Code, Failure};
use crate::store::Added;

pub const INSTRUCTIONS: &str = "SKILL.md";
pub const MAX_FILE_BYTES: u64 = 16 << 20;

/// Every method blocks.
pub struct SkillFiles {
    folder: Folder,
    /// For an added skill, what its policy hides. A folder that was added can hold its author's `.env`.
    protected: Option<Protected>,
}

/// A file that is open and not yet read, so that memory can be reserved for it.
pub struct Opened {
    file: File,
    pub size: u64,
}

/// The caller's listing of the skill `id`.
pub fn find(session: &AdminSession, id: &str) -> Result<Listing, Failure> {
    let name = id.to_owned().try_into();
    session.find(&name.map_err(|reason: String| Code::SKILL_NOT_FOUND.because(reason))?)
}

impl SkillFiles {
    pub fn of(session: &AdminSession, listing: &Listing) -> Result<Self, Failure> {
        let granted = listing.added().map(|_| session.granted(listing));
        Ok(Self {
            folder: session.folder(listing)?,
            protected: granted.transpose()?.map(|granted| granted.protected),
        })
    }

    fn is_shown(&self, path: &Path) -> bool {
        let top = &self.folder.path;
        match &self.protected {
            Some(protected) => {
                path.components()
                    .all(|part| matches!(part, Component::Normal(_)))
                    && !path.starts_with(Added::FOLDER)
                    && !protected.hides(top, &top.join(path))
            }
            None => path == Path::new(INSTRUCTIONS),
        }
    }

    /// Their paths, sorted.
    pub fn paths(&self) -> Vec<String> {
        let paths = self.folder.paths(|_| true).unwrap_or_default();
        let shown = paths.into_iter().filter(|path| self.is_shown(path));
        let names = shown.filter_map(|path| path.into_os_string().into_string().ok());
        names
            .filter(|name| !name.contains(text::is_control))
            .collect()
    }

    pub fn open(&self, path: &str) -> io::Result<Opened> {
        let path = PathBuf::from(path);
        if !self.is_shown(&path) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let file = match self.folder.file(&path) {
            Err(_) if path == Path::new(INSTRUCTIONS) => self.folder.file(Path::new("skill.md")),
            opened => opened,
        }?;
        let size = file.metadata()?.len();
        if size > MAX_FILE_BYTES {
            let limit = MAX_FILE_BYTES >> 20;
            return Err(io::Error::other(format!("it is larger than {limit} MiB")));
        }
        Ok(Opened { file, size })
    }
}

impl Opened {
    pub fn read(self) -> io::Result<Vec<u8>> {
        let mut content = Vec::with_capacity(self.size as usize);
        self.file.take(self.size).read_to_end(&mut content)?;
        Ok(content)
    }
}
