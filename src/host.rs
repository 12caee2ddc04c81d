//! What all of a supervisor's calls share of this machine: the runner, the operator's folders and
//! the cgroup.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use sandbox_runner::{Cgroup, Runner};
use serde::Deserialize;

use crate::failure::{Code, Failure};
use crate::home::Home;
use crate::skill::document::{Document, read_small};
use crate::skill::manifest::HostPath;

const CONFIG: &str = "config.toml";

pub struct Host {
    pub runner: Runner,
    pub home: Option<Home>,
    cgroup: OnceLock<Result<Option<Arc<Cgroup>>, Failure>>,
}

/// `config.toml`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cgroup: Option<HostPath>,
}

impl Host {
    pub fn new(runner: Runner, home: Option<Home>) -> Self {
        Self {
            runner,
            home,
            cgroup: OnceLock::new(),
        }
    }

    /// The configured cgroup, which must work, or else one that systemd delegated, if that does.
    pub fn cgroup(&self) -> Result<Option<Arc<Cgroup>>, Failure> {
        let find = || match self.config()?.cgroup {
            Some(HostPath(path)) => Cgroup::at(&path).map(Some).map_err(|fault| {
                let failure = Code::ISOLATION_UNAVAILABLE.because(fault.to_string());
                failure.suggest(format!(
                    "Mend that, or take the key \"cgroup\" out of {CONFIG}."
                ))
            }),
            None => Ok(Cgroup::delegated().and_then(|path| Cgroup::at(&path).ok())),
        };
        self.cgroup
            .get_or_init(|| Ok(find()?.map(Arc::new)))
            .clone()
    }

    fn config(&self) -> Result<Config, Failure> {
        let path = self.home.as_ref().map(|home| home.config.join(CONFIG));
        let read = |path: PathBuf| {
            let bytes = File::open(&path).and_then(read_small);
            let bytes =
                bytes.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
            Document::new(path.to_string_lossy(), &bytes)?.parse()
        };
        let config = path
            .filter(|path| path.symlink_metadata().is_ok())
            .map(read)
            .transpose();
        Ok(config
            .map_err(|message| Code::INVALID_CONFIG.because(message))?
            .unwrap_or_default())
    }
}
