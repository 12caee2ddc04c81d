//! What all of a supervisor's calls share of this machine: the runner, the broker, the operator's folders and
//! configuration, and the cgroup.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use sandbox_runner::{Cgroup, Runner};

use crate::base::names::HostPath;
use crate::base::sync::lock;
use crate::broker::Broker;
use crate::config::home::Home;
use crate::config::{self, Config, secrets};
use crate::result::{Code, Failure};

pub struct Host {
    pub runner: Runner,
    pub broker: Broker,
    pub home: Option<Home>,
    config: Mutex<Option<Result<Arc<Config>, Failure>>>,
    cgroup: OnceLock<Result<Option<Arc<Cgroup>>, Failure>>,
}

impl Host {
    pub fn new(runner: Runner, home: Option<Home>) -> Self {
        Self {
            runner,
            broker: Broker::default(),
            home,
            config: Mutex::default(),
            cgroup: OnceLock::new(),
        }
    }

    pub fn config(&self) -> Result<Arc<Config>, Failure> {
        lock(&self.config)
            .get_or_insert_with(|| self.read_config())
            .clone()
    }

    /// Reads `config.toml` again. If that fails, the previous configuration stays in use.
    pub fn reload_config(&self) -> Result<(), Failure> {
        *lock(&self.config) = Some(Ok(self.read_config()?));
        Ok(())
    }

    fn read_config(&self) -> Result<Arc<Config>, Failure> {
        let config = self
            .home
            .as_ref()
            .map_or_else(|| Ok(Config::default()), |home| Config::read(&home.config));
        config
            .map(Arc::new)
            .map_err(|message| Code::INVALID_CONFIG.because(message))
    }

    /// The supervisor's own folders (state, configuration and credentials), which no grant may expose to a skill.
    pub fn private_folders(&self) -> Vec<PathBuf> {
        let home = self
            .home
            .iter()
            .flat_map(|home| [home.state.clone(), home.config.clone()]);
        home.chain(secrets::credentials_folder()).collect()
    }

    /// The cgroup that sandboxes run under. One that `config.toml` names must be usable. Otherwise this is the cgroup
    /// that systemd delegated, if there is one and it is usable.
    pub fn cgroup(&self) -> Result<Option<Arc<Cgroup>>, Failure> {
        let find = || match &self.config()?.cgroup {
            Some(HostPath(path)) => Cgroup::at(path).map(Some).map_err(|error| {
                let failure = Code::ISOLATION_UNAVAILABLE.because(error.to_string());
                failure.suggest(format!(
                    "Mend that, or take the key \"cgroup\" out of {}.",
                    config::FILE
                ))
            }),
            None => Ok(Cgroup::delegated().and_then(|path| Cgroup::at(&path).ok())),
        };
        self.cgroup
            .get_or_init(|| Ok(find()?.map(Arc::new)))
            .clone()
    }
}
