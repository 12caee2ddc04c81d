//! Following edits of a skill's folder, of `config.toml` and of the policy files, for servers and for `exec --every`.

use std::path::Path;
use std::time::Instant;
use std::{fs, mem};

use super::resolve::Registry;
use super::skill::Skill;
use crate::config;
use crate::exec::Host;
use crate::manifest::folder::Folder;
use crate::manifest::{SkillLabel, Source};
use crate::policy::Grants;
use crate::policy::file::{self, Policy, PolicyFiles};
use crate::result::{Code, Failure};

/// A scan of large folders is slow, so the interval between scans is this many times as long as the last one took.
const SCAN_INTERVAL_FACTOR: u32 = 20;

/// The operator's files, as they were last read.
pub struct ConfigWatch {
    config_text: Option<Vec<u8>>,
    /// The policies that `config.toml` names.
    configured_policies: PolicyFiles,
    flag_policy: PolicyFiles,
}

/// A skill that is loaded from a path, and again when its folder changes.
pub struct WatchedSkill {
    /// The folder's stamp at the last load. `None` if it must be loaded again whatever its stamp.
    stamp: Option<u64>,
    /// `None` if its manifest has never been read.
    pub label: Option<SkillLabel>,
    /// The last version that loaded, or else the reason why there is none.
    pub skill: Result<Skill, Failure>,
}

/// Keeps the scans of folders to a small share of the time.
pub struct ScanTimer {
    next: Instant,
}

impl ConfigWatch {
    /// Call this before any skill is loaded, so that no edit goes unseen.
    pub fn new(host: &Host, flags: &Grants) -> Self {
        let config_text = read_config_text(host);
        // Whoever needs a configuration that does not load reports that.
        let _ = host.reload_config();
        let mut flag_policy = PolicyFiles::new();
        let _ = flags.load_policy(&mut flag_policy);
        Self {
            config_text,
            configured_policies: read_configured_policies(host),
            flag_policy,
        }
    }

    /// Takes in any change to the files, and returns whether there was one. It then has unloaded the published skills,
    /// and the caller must [invalidate](WatchedSkill::invalidate) its own. An edit that breaks `config.toml` or the
    /// policy in `flags` goes to `ignore`, and changes nothing.
    pub fn reload(
        &mut self,
        host: &Host,
        registry: &Registry,
        flags: &Grants,
        ignore: impl Fn(&Failure),
    ) -> bool {
        let mut has_changed = false;
        if replace(&mut self.config_text, read_config_text(host)) {
            has_changed |= host.reload_config().inspect_err(&ignore).is_ok();
        }
        has_changed |= replace(
            &mut self.configured_policies,
            read_configured_policies(host),
        );
        let mut files = PolicyFiles::new();
        let policy = flags.load_policy(&mut files);
        if replace(&mut self.flag_policy, files) {
            match policy {
                Ok(_) => has_changed = true,
                Err(message) => ignore(&Code::INVALID_CONFIG.because(message)),
            }
        }
        if has_changed {
            registry.unload_published();
            host.broker.clear_clients();
        }
        has_changed
    }
}

/// Returns whether `new` differs.
fn replace<T: PartialEq>(old: &mut T, new: T) -> bool {
    mem::replace(old, new) != *old
}

fn read_config_text(host: &Host) -> Option<Vec<u8>> {
    fs::read(host.home.as_ref()?.config.join(config::FILE)).ok()
}

/// The text of each file, whether or not it loads.
fn read_configured_policies(host: &Host) -> PolicyFiles {
    let mut files = PolicyFiles::new();
    let config = host.config().unwrap_or_default();
    for name in config
        .skills
        .values()
        .filter_map(|given| given.policy.as_deref())
        .filter(|name| file::is_file(name))
    {
        let _ = Policy::load(name, &mut files);
    }
    files
}

impl Default for WatchedSkill {
    fn default() -> Self {
        Self {
            stamp: None,
            label: None,
            skill: Err(not_loaded()),
        }
    }
}

impl WatchedSkill {
    /// A number that changes when anything in the folder of the skill at `path` does.
    pub fn stamp(path: &Path, host: &Host) -> u64 {
        let folder = match path.parent() {
            Some(parent) if !path.is_dir() => Path::new(".").join(parent),
            _ => path.into(),
        };
        let state = host.home.as_ref().map(|home| fs::canonicalize(&home.state));
        Folder::stamp(
            &fs::canonicalize(folder).unwrap_or_default(),
            &state.and_then(Result::ok).unwrap_or_default(),
        )
    }

    /// Whether the skill must be loaded again, now that its folder has this stamp. It says so once for each change.
    pub fn has_changed(&mut self, stamp: u64) -> bool {
        replace(&mut self.stamp, Some(stamp))
    }

    /// After a config reload, drops the loaded version: its grants may have changed. The skill keeps its id.
    pub fn invalidate(&mut self) {
        self.stamp = None;
        self.skill = Err(not_loaded());
    }

    /// Drops the loaded version and its id.
    pub fn forget(&mut self) {
        self.label = None;
        self.skill = Err(not_loaded());
    }

    /// Loads the version in `source`. If that fails, the last version that loaded stays in use.
    pub fn update(
        &mut self,
        source: Result<Source, Failure>,
        load: impl FnOnce(Source) -> Result<Skill, Failure>,
    ) -> Result<(), Failure> {
        let label = source.as_ref().ok().map(Source::label);
        let loaded = source.and_then(load);
        let outcome = loaded.as_ref().map(drop).map_err(Failure::clone);
        if loaded.is_ok() || self.skill.is_err() {
            self.label = label.or(self.label.take());
            self.skill = loaded;
        }
        outcome
    }
}

fn not_loaded() -> Failure {
    Code::INVALID_MANIFEST.because("the skill has not been loaded")
}

impl ScanTimer {
    pub fn new() -> Self {
        Self {
            next: Instant::now(),
        }
    }

    /// Makes the next scan due now.
    pub fn reset(&mut self) {
        *self = Self::new();
    }

    pub fn run_if_due<T>(&mut self, scan: impl FnOnce() -> T) -> Option<T> {
        let began = Instant::now();
        if began < self.next {
            return None;
        }
        let found = scan();
        self.next = began + began.elapsed() * SCAN_INTERVAL_FACTOR;
        Some(found)
    }
}
