//! All that one program gets, and what each kind of grant adds to that.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use sandbox_runner::{Access, Action, Level, Syscalls, can_interface};

use super::file::{HealthRules, Policy, RecoveryCaps};
use super::hosts::Hosts;
use super::packages::Packages;
use super::path::GrantedPath;
use super::protected::Protected;
use super::runtime::Runtime;
use super::settings::SkillSettings;
use crate::base::id::SkillId;
use crate::base::limits::Limits;
use crate::base::names::{ClientName, Variable};
use crate::manifest::grant::Grant;

/// The limits and grants that executors and the broker enforce.
#[derive(Debug)]
pub struct Granted {
    pub limits: Limits,
    pub memory_slack: u64,
    pub health: HealthRules,
    pub recovery: RecoveryCaps,
    pub min_level: Level,
    pub system: Vec<PathBuf>,
    pub packaged: bool,
    pub runtimes: Vec<Runtime>,
    pub packages: Option<Packages>,
    pub paths: Vec<GrantedPath>,
    pub protected: Protected,
    /// Absolute paths. Their symlinks are followed anew for each call.
    pub devices: BTreeSet<PathBuf>,
    pub env: BTreeSet<Variable>,
    pub hosts: Hosts,
    pub clients: BTreeSet<ClientName>,
    pub secrets: BTreeSet<Variable>,
    pub syscalls: Syscalls,
    pub skills: BTreeSet<SkillId>,
    pub state: bool,
    /// Whether the program has `$SKILL_API`.
    pub api: bool,
}

/// What a program's grants let it do beyond its own sandbox.
pub struct Reach {
    /// It can talk to something other than the host's files.
    pub is_open_world: bool,
    /// It can change files that outlast the call.
    pub can_write: bool,
}

impl Granted {
    /// What `policy` and `settings` give a program that asks for nothing, with `grants` in place of those in `settings`.
    pub fn new(
        policy: &Policy,
        settings: &SkillSettings,
        grants: &[Grant],
    ) -> Result<Self, String> {
        let weakest = if settings.allow_weak_isolation {
            Level::Weak
        } else {
            Level::Landlock
        };
        let mut granted = Self {
            limits: policy.limits.clone(),
            memory_slack: policy.memory_slack,
            health: policy.health,
            recovery: policy.recovery,
            min_level: policy.isolation.unwrap_or(weakest),
            system: policy.system.clone(),
            packaged: policy.packaged,
            runtimes: Vec::new(),
            packages: None,
            paths: Vec::new(),
            protected: protected(policy, settings)?,
            devices: BTreeSet::new(),
            env: BTreeSet::new(),
            hosts: Hosts::default(),
            clients: BTreeSet::new(),
            secrets: BTreeSet::new(),
            syscalls: policy.syscalls.clone(),
            skills: BTreeSet::new(),
            state: false,
            api: false,
        };
        granted.health.overlay(&settings.health);
        for grant in grants {
            granted.add(grant.clone())?;
        }
        for folder in &settings.runtime {
            let (runtime, paths) = Runtime::find(folder)?;
            granted.runtimes.push(runtime);
            let paths = paths.into_iter().filter(|path| !path.is_in(&policy.system));
            granted.paths.extend(paths.map(|path| GrantedPath {
                is_runtime: true,
                ..path
            }));
        }
        Ok(granted)
    }

    fn add(&mut self, grant: Grant) -> Result<(), String> {
        let resolve = |path: PathBuf, access| {
            GrantedPath::new(&path, access)
                .map_err(|error| format!("cannot grant {}: {error}", path.display()))
        };
        match grant {
            Grant::Read(path) => self.paths.push(resolve(path, Access::Read)?),
            Grant::Write(path) => self.paths.push(resolve(path, Access::Write)?),
            Grant::Device(name) if can_interface(&name).is_some() => _ = self.devices.insert(name),
            Grant::Device(path) => {
                let path = std::path::absolute(path)
                    .map_err(|error| format!("--allow-device: {error}"))?;
                self.devices.insert(path);
            }
            Grant::Env(name) => _ = self.env.insert(name),
            Grant::Host(rule) => _ = self.hosts.0.insert(rule),
            Grant::Client(name) => _ = self.clients.insert(name),
            Grant::Secret(name) => _ = self.secrets.insert(name),
            Grant::Syscall(name) => self.syscalls.set(&name.0, Action::Allow),
            Grant::Skill(id) => _ = self.skills.insert(id),
            Grant::State => self.state = true,
        }
        Ok(())
    }

    /// Whether the program already has all that `need` would give it. This does not look at the host.
    fn has(&self, need: &Grant) -> bool {
        match need {
            Grant::Read(path) => self.covers(path, Access::Read),
            Grant::Write(path) => self.covers(path, Access::Write),
            Grant::Device(path) => self.devices.contains(path),
            Grant::Env(name) => self.env.contains(name),
            Grant::Host(rule) => self.hosts.cover(rule),
            Grant::Client(name) => self.clients.contains(name),
            Grant::Secret(name) => self.secrets.contains(name),
            Grant::Syscall(name) => self.syscalls.get(&name.0) == Action::Allow,
            Grant::Skill(id) => self.skills.contains(id),
            Grant::State => self.state,
        }
    }

    /// Grants what a manifest needs, if one of `offers` covers it. Returns whether the program now has it.
    pub fn request(&mut self, need: &Grant, offers: &[Grant]) -> bool {
        let is_allowed = match need {
            Grant::Read(path) => {
                return self.has(need) || self.request_path(path, Access::Read, offers);
            }
            Grant::Write(path) => {
                return self.has(need) || self.request_path(path, Access::Write, offers);
            }
            Grant::Host(rule) => {
                let covers =
                    |offer: &Grant| matches!(offer, Grant::Host(offer) if offer.covers(rule));
                self.has(need) || offers.iter().any(covers)
            }
            // For any other kind, an offer covers only the very same grant.
            _ => self.has(need) || offers.contains(need),
        };
        is_allowed && self.add(need.clone()).is_ok()
    }

    /// Grants `path` if it lies in an offered folder. A symlink must not lead out of that folder. Only the operator can
    /// open a protected path.
    fn request_path(&mut self, path: &Path, access: Access, offers: &[Grant]) -> bool {
        let mut folders = offers.iter().filter_map(|offer| match offer {
            Grant::Write(folder) => Some(folder),
            Grant::Read(folder) if access == Access::Read => Some(folder),
            _ => None,
        });
        let found = folders.find_map(|folder| {
            if !self.reaches(folder, path, access) {
                return None;
            }
            let path = GrantedPath::new(path, access).ok()?;
            self.reaches(&fs::canonicalize(folder).ok()?, &path.canonical, access)
                .then_some(path)
        });
        let Some(path) = found else { return false };
        self.paths.push(path);
        true
    }

    /// Whether `path` lies in a granted path. This does not look at the host.
    pub fn covers(&self, path: &Path, access: Access) -> bool {
        let enough = self
            .paths
            .iter()
            .filter(|grant| grant.access == access || grant.access == Access::Write);
        enough
            .flat_map(|grant| [&grant.named, &grant.canonical])
            .any(|root| self.reaches(root, path, access))
    }

    /// Whether a grant of `root` gives `access` to `path`.
    fn reaches(&self, root: &Path, path: &Path, access: Access) -> bool {
        path.starts_with(root)
            && !self.protected.hides(root, path)
            && !(access == Access::Write && self.protected.freezes(root, path))
    }

    pub fn has_proxy(&self) -> bool {
        !self.hosts.0.is_empty()
    }

    /// How many loopback ports lead from the program to the broker: first the proxy's, then one for each client, and last
    /// that of `$SKILL_API`.
    pub fn egress_ports(&self) -> u8 {
        u8::from(self.has_proxy()) + self.clients.len() as u8 + u8::from(self.api)
    }

    pub fn reach(&self) -> Reach {
        // Every field is named, so that a new one must be weighed here.
        let Self {
            min_level,
            paths,
            devices,
            hosts,
            clients,
            skills,
            state,
            limits: _,
            memory_slack: _,
            health: _,
            recovery: _,
            system: _,
            packaged: _,
            protected: _,
            runtimes: _,
            packages: _,
            env: _,
            secrets: _,
            syscalls: _,
            api: _,
        } = self;
        let is_closed =
            hosts.0.is_empty() && clients.is_empty() && devices.is_empty() && skills.is_empty();
        Reach {
            is_open_world: !is_closed || *min_level == Level::Weak,
            can_write: *state || paths.iter().any(|path| path.access == Access::Write),
        }
    }
}

/// What `policy` and `settings` withhold. Only the operator's own read grants make a part of a write grant read-only.
fn protected(policy: &Policy, settings: &SkillSettings) -> Result<Protected, String> {
    let denied = settings.deny.iter().map(|path| {
        fs::canonicalize(path).map_err(|error| format!("--deny {}: {error}", path.display()))
    });
    let mut readable = Vec::new();
    let mut writable = Vec::new();
    for grant in settings.grants()? {
        match grant {
            Grant::Read(path) => readable.extend(fs::canonicalize(path)),
            Grant::Write(path) => writable.extend(fs::canonicalize(path)),
            _ => {}
        }
    }
    readable.retain(|path| {
        !writable.contains(path) && writable.iter().any(|folder| path.starts_with(folder))
    });
    Ok(Protected {
        hidden: policy.hidden.clone(),
        frozen: policy.frozen.clone(),
        denied: denied.collect::<Result<_, _>>()?,
        read_only: readable,
    })
}
