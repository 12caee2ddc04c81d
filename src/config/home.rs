//! Where the operator's state and configuration live.

use std::env;
use std::path::{self, PathBuf};

#[derive(Clone, Debug)]
pub struct Home {
    pub state: PathBuf,
    pub config: PathBuf,
}

impl Home {
    pub fn at(folder: PathBuf) -> Self {
        let folder = path::absolute(&folder).unwrap_or(folder);
        Self {
            state: folder.clone(),
            config: folder,
        }
    }

    /// `$SANDBOX_HOME`, or else the XDG folders. `None` if the user has no home folder.
    pub fn find() -> Option<Self> {
        if let Some(folder) = env::var_os("SANDBOX_HOME").filter(|folder| !folder.is_empty()) {
            return Some(Self::at(folder.into()));
        }
        // A relative path would be taken from the current folder, which may be a skill's.
        let xdg = |variable, default| {
            let set = env::var_os(variable)
                .map(PathBuf::from)
                .filter(|path| path.is_absolute());
            let default = || {
                Some(
                    env::home_dir()
                        .filter(|home| home.is_absolute())?
                        .join(default),
                )
            };
            Some(set.or_else(default)?.join("sandbox"))
        };
        Some(Self {
            state: xdg("XDG_STATE_HOME", ".local/state")?,
            config: xdg("XDG_CONFIG_HOME", ".config")?,
        })
    }
}
