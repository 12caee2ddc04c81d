//! What all of a supervisor's calls share of this machine: the runner, the operator's folders and
//! configuration, and the cgroup.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use sandbox_runner::{Cgroup, Runner};

use crate::config::{self, Config, secrets};
use crate::failure::{Code, Failure};
use crate::home::Home;
use crate::skill::manifest::HostPath;
use crate::store::{self, Store};
use crate::sync::lock;

pub struct Host {
    pub runner: Runner,
    pub home: Option<Home>,
    config: Mutex<Option<Result<Arc<Config>, Failure>>>,
    cgroup: OnceLock<Result<Option<Arc<Cgroup>>, Failure>>,
}

impl Host {
    pub fn new(runner: Runner, home: Option<Home>) -> Self {
        Self {
            runner,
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

    /// After an error, the one that there was stays.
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

    /// SQLite, unless a database is named. If the configuration cannot be read no call will run, and it is there that
    /// their refusals are recorded.
    pub fn store(&self) -> Result<Store, Failure> {
        let (folder, config) = (
            self.home
                .as_ref()
                .ok_or_else(store::homeless)?
                .state
                .clone(),
            self.config().unwrap_or_default(),
        );
        match config.setting("SANDBOX_STORE", config.store.as_ref())? {
            None => Ok(Store::sqlite(folder)),
            Some(url) => Store::postgres(
                folder,
                &url,
                config
                    .setting("SANDBOX_NODE", None)?
                    .or(config.node.clone()),
            ),
        }
    }

    /// The folders that no grant may show.
    pub fn private_folders(&self) -> Vec<PathBuf> {
        let home = self
            .home
            .iter()
            .flat_map(|home| [home.state.clone(), home.config.clone()]);
        home.chain(secrets::credentials_folder()).collect()
    }

    /// The configured cgroup, which must work, or else one that systemd delegated, if that does.
    pub fn cgroup(&self) -> Result<Option<Arc<Cgroup>>, Failure> {
        let find = || match &self.config()?.cgroup {
            Some(HostPath(path)) => Cgroup::at(path).map(Some).map_err(|fault| {
                let failure = Code::ISOLATION_UNAVAILABLE.because(fault.to_string());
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
