//! What the operator grants, and how that settles what a manifest asks for.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use sandbox_runner::{Access, Action, Level, MAX_DEVICES, Pool, Spec, Stream, Syscalls, View};

use super::folder::Folder;
use super::hosts::Hosts;
use super::limits::{Limit, Limits};
use super::manifest::{HostPath, Needs, SyscallName, Variable};
use super::policy::{HealthRules, Policy};
use super::runtime::Runtime;
use crate::config::clients::ClientName;
use crate::failure::{Code, Failure};
use crate::host::Host;
use crate::text;

const MAX_CLIENTS: usize = 32;

/// What the operator gives a skill: a policy, and more beyond it. The same as the command line's
/// flags. Mistakes are reported when a skill is loaded, as `INVALID_CONFIG`.
#[derive(Clone, Debug, Default)]
pub struct Grants {
    policy: Option<PathBuf>,
    limits: Vec<(String, String)>,
    runtimes: Vec<PathBuf>,
    paths: Vec<(PathBuf, Access)>,
    env: Vec<String>,
    syscalls: Vec<String>,
    devices: Vec<PathBuf>,
    state: bool,
    weak_isolation: bool,
    hosts: Vec<String>,
    secrets: Vec<String>,
    clients: Vec<String>,
}

impl Grants {
    /// The default policy, and nothing more.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses `default`, `strict`, `edge`, or a file whose path holds a `/` or ends in `.toml`.
    pub fn policy(mut self, name_or_file: impl Into<PathBuf>) -> Self {
        self.policy = Some(name_or_file.into());
        self
    }

    /// Sets a limit, whatever the policy and the manifest say: `limit("memory", "128MiB")`.
    pub fn limit(mut self, key: impl Into<String>, amount: impl Into<String>) -> Self {
        self.limits.push((key.into(), amount.into()));
        self
    }

    /// Shows a venv, or a pyenv, uv, nvm or conda prefix, read-only and first on `PATH`. A venv's
    /// base interpreter comes with it.
    pub fn runtime(mut self, folder: impl Into<PathBuf>) -> Self {
        self.runtimes.push(folder.into());
        self
    }

    /// Shows a host file or folder, read-only, at its own path.
    pub fn allow_read(mut self, path: impl Into<PathBuf>) -> Self {
        self.paths.push((path.into(), Access::Read));
        self
    }

    /// Shows a host file or folder, writable, at its own path.
    pub fn allow_write(mut self, path: impl Into<PathBuf>) -> Self {
        self.paths.push((path.into(), Access::Write));
        self
    }

    /// Passes on one of this process's environment variables, if it is set.
    pub fn allow_env(mut self, name: impl Into<String>) -> Self {
        self.env.push(name.into());
        self
    }

    /// Allows a system call that the policy does not.
    pub fn allow_syscall(mut self, name: impl Into<String>) -> Self {
        self.syscalls.push(name.into());
        self
    }

    /// Gives a serial port or GPIO chip, at its own path. The path is resolved for each call, and
    /// calls take turns on the device.
    pub fn allow_device(mut self, path: impl Into<PathBuf>) -> Self {
        self.devices.push(path.into());
        self
    }

    /// Allows connections, through a proxy, to `name:port`, `*.suffix:port` or `address:port`.
    pub fn allow_host(mut self, rule: impl Into<String>) -> Self {
        self.hosts.push(rule.into());
        self
    }

    /// Hands over a secret, as a variable of its name. A client does without showing it.
    pub fn allow_secret(mut self, name: impl Into<String>) -> Self {
        self.secrets.push(name.into());
        self
    }

    /// Allows the use of one of the clients in `config.toml`.
    pub fn allow_client(mut self, name: impl Into<String>) -> Self {
        self.clients.push(name.into());
        self
    }

    /// Gives a private folder, `$SKILL_STATE`, that lasts between calls.
    pub fn allow_state(mut self) -> Self {
        self.state = true;
        self
    }

    /// Runs even on a host with neither user namespaces nor Landlock, where a skill can open whatever
    /// its user can. A policy that demands a level still holds.
    pub fn allow_weak_isolation(mut self) -> Self {
        self.weak_isolation = true;
        self
    }
}

/// A host path that a program gets.
#[derive(Clone, Debug)]
pub struct GrantedPath {
    /// Absolute, as it was named.
    pub named: PathBuf,
    pub canonical: PathBuf,
    pub access: Access,
}

/// All that one program gets.
#[derive(Debug)]
pub struct Granted {
    pub limits: Limits,
    pub memory_slack: u64,
    pub health: HealthRules,
    pub system: Vec<PathBuf>,
    pub runtimes: Vec<Runtime>,
    pub paths: Vec<GrantedPath>,
    pub env: BTreeSet<Variable>,
    pub syscalls: Syscalls,
    /// Absolute, and not resolved.
    pub devices: BTreeSet<PathBuf>,
    pub state: bool,
    pub least: Level,
    pub hosts: Hosts,
    pub secrets: BTreeSet<Variable>,
    pub clients: BTreeSet<ClientName>,
}

impl Grants {
    /// Settles a manifest's requests. A request that nothing covers is `GRANT_REQUIRED`.
    pub(crate) fn settle(&self, asked: &Limits, needs: &Needs) -> Result<Granted, Failure> {
        let invalid = |message| Code::INVALID_CONFIG.because(message);
        let policy = Policy::load(self.policy.as_deref().unwrap_or(Path::new("default")))
            .map_err(invalid)?;
        let flags = self.limit_flags().map_err(invalid)?;
        let mut granted = self.outright(&policy).map_err(invalid)?;
        let mut missing = Vec::new();
        let mut want =
            |flag: &str, value: &str| missing.push(format!("--{flag} {}", text::shell_word(value)));

        for (limit, amount) in asked.iter() {
            if amount > policy.ceiling(limit) && flags.get(limit).is_none() {
                want(limit.flag(), &limit.unit().show(amount));
            }
        }
        granted.limits.overlay(asked);
        granted.limits.overlay(&flags);

        let paths = [
            (&needs.read, Access::Read, "allow-read"),
            (&needs.write, Access::Write, "allow-write"),
        ];
        for (paths, access, flag) in paths {
            for HostPath(path) in paths {
                if !granted.covers(path, access) {
                    match on_request(&policy, path, access) {
                        Some(path) => granted.paths.push(path),
                        None => want(flag, &path.to_string_lossy()),
                    }
                }
            }
        }
        let offered = &policy.on_request;
        for rule in &needs.hosts {
            if granted.hosts.cover(rule) || offered.hosts.iter().any(|offered| offered.covers(rule))
            {
                granted.hosts.0.insert(rule.clone());
            } else {
                want("allow-host", &rule.to_string());
            }
        }
        take(&needs.env, &offered.env, &mut granted.env)
            .for_each(|name| want("allow-env", &name.0));
        take(&needs.secrets, &offered.secrets, &mut granted.secrets)
            .for_each(|name| want("allow-secret", &name.0));
        take(&needs.clients, &offered.clients, &mut granted.clients)
            .for_each(|name| want("allow-client", &name.to_string()));
        for name in &needs.syscalls {
            if policy.on_request.syscalls.contains(name) {
                granted.syscalls.set(&name.0, Action::Allow);
            } else if granted.syscalls.get(&name.0) != Action::Allow {
                want("allow-syscall", &name.0);
            }
        }
        for HostPath(path) in &needs.devices {
            if granted.devices.contains(path)
                || policy
                    .on_request
                    .devices
                    .iter()
                    .any(|given| given.0 == *path)
            {
                granted.devices.insert(path.clone());
            } else {
                want("allow-device", &path.to_string_lossy());
            }
        }
        granted.state |= needs.state && policy.on_request.state == Some(true);
        missing.extend((needs.state && !granted.state).then(|| "--allow-state".into()));
        refuse_missing(needs, missing)?;
        if granted.devices.len() > MAX_DEVICES || granted.clients.len() > MAX_CLIENTS {
            return Err(invalid(format!(
                "a program can have at most {MAX_DEVICES} devices and {MAX_CLIENTS} clients"
            )));
        }
        if (granted.has_proxy() || !granted.clients.is_empty())
            && granted.syscalls.get("socket") != Action::Allow
        {
            return Err(invalid(
                "a granted host or client needs sockets, which the policy denies".into(),
            ));
        }
        Ok(granted)
    }

    /// Refuses a path that the skill in `folder` has redirected.
    pub(crate) fn check_paths(&self, folder: &Folder) -> Result<(), Failure> {
        let paths = self.paths.iter().map(|(path, _)| path);
        paths
            .chain(&self.runtimes)
            .chain(&self.devices)
            .try_for_each(|path| {
                folder.check_not_redirected(path).map_err(|reason| {
                    Code::INVALID_CONFIG
                        .because(format!("cannot grant {}: {reason}", path.display()))
                })
            })
    }

    /// What a program with no manifest gets.
    pub(crate) fn unasked(&self) -> Result<Granted, Failure> {
        self.settle(&Limits::default(), &Needs::default())
    }

    /// Whether a flag sets `limit`.
    pub(crate) fn sets(&self, limit: Limit) -> bool {
        self.limits.iter().any(|(key, _)| key == limit.key())
    }

    fn limit_flags(&self) -> Result<Limits, String> {
        let mut limits = Limits::default();
        for (key, written) in &self.limits {
            let unknown = || {
                format!(
                    "unknown limit {key:?}{}",
                    text::did_you_mean(key, Limit::ALL.map(Limit::key))
                )
            };
            let limit = Limit::ALL
                .into_iter()
                .find(|limit| limit.key() == key)
                .ok_or_else(unknown)?;
            let amount = limit
                .unit()
                .parse(written)
                .and_then(|amount| limit.check(amount));
            limits.set(
                limit,
                amount.map_err(|reason| format!("--{}: {reason}", limit.flag()))?,
            );
        }
        Ok(limits)
    }

    /// What a program gets without asking.
    fn outright(&self, policy: &Policy) -> Result<Granted, String> {
        let resolve = |(path, access): &(PathBuf, Access)| {
            GrantedPath::new(path, *access)
                .map_err(|error| format!("cannot grant {}: {error}", path.display()))
        };
        let device = |path: &PathBuf| {
            std::path::absolute(path).map_err(|error| format!("--allow-device: {error}"))
        };
        let mut syscalls = policy.syscalls.clone();
        for name in &self.syscalls {
            syscalls.set(&SyscallName::try_from(name.clone())?.0, Action::Allow);
        }
        let mut paths: Vec<_> = self.paths.iter().map(resolve).collect::<Result<_, _>>()?;
        let mut runtimes = Vec::new();
        for folder in &self.runtimes {
            let (runtime, needed) = Runtime::find(folder)?;
            runtimes.push(runtime);
            paths.extend(
                needed
                    .into_iter()
                    .filter(|path| !path.is_in(&policy.system)),
            );
        }
        Ok(Granted {
            limits: policy.limits.clone(),
            memory_slack: policy.memory_slack,
            health: policy.health,
            system: policy.system.clone(),
            runtimes,
            paths,
            env: parse_all(&self.env)?,
            hosts: Hosts(parse_all(&self.hosts)?),
            secrets: parse_all(&self.secrets)?,
            clients: parse_all(&self.clients)?,
            syscalls,
            devices: self.devices.iter().map(device).collect::<Result<_, _>>()?,
            state: self.state,
            least: policy.isolation.unwrap_or(if self.weak_isolation {
                Level::Weak
            } else {
                Level::Landlock
            }),
        })
    }
}

impl GrantedPath {
    pub fn new(path: &Path, access: Access) -> std::io::Result<Self> {
        let named = std::path::absolute(path)?.components().collect();
        Ok(Self {
            named,
            canonical: fs::canonicalize(path)?,
            access,
        })
    }

    /// Whether `folders` show it under both its names.
    pub fn is_in(&self, folders: &[PathBuf]) -> bool {
        [&self.named, &self.canonical]
            .iter()
            .all(|path| folders.iter().any(|folder| path.starts_with(folder)))
    }
}

impl Granted {
    /// If so, that is its first door, and its clients follow.
    pub fn has_proxy(&self) -> bool {
        !self.hosts.0.is_empty()
    }

    /// Whether `path` lies in a granted one. This does not look at the host.
    pub fn covers(&self, path: &Path, access: Access) -> bool {
        let enough = self
            .paths
            .iter()
            .filter(|grant| grant.access == access || grant.access == Access::Write);
        enough
            .flat_map(|grant| [&grant.named, &grant.canonical])
            .any(|root| path.starts_with(root))
    }

    pub fn pool(&self, host: &Host, view: View, stdio: [Stream; 3]) -> Result<Pool, Failure> {
        let limits = sandbox_runner::Limits {
            cpu: self.limits.time(Limit::Cpu),
            memory: self.limits.amount(Limit::Memory),
            memory_slack: self.memory_slack,
            disk: self.limits.amount(Limit::Disk),
            open_files: self.limits.amount(Limit::OpenFiles),
            processes: self.limits.amount(Limit::Processes),
        };
        let spec = Spec {
            view,
            syscalls: self.syscalls.clone(),
            limits,
            stdio,
            devices: self.devices.iter().cloned().collect(),
            doors: u8::from(self.has_proxy()) + self.clients.len() as u8,
            least: self.least,
            cgroup: host.cgroup()?,
        };
        Ok(Pool::new(host.runner.clone(), spec))
    }
}

fn parse_all<T: TryFrom<String, Error = String> + Ord>(
    written: &[String],
) -> Result<BTreeSet<T>, String> {
    written.iter().cloned().map(T::try_from).collect()
}

/// Grants what is both asked and offered, and returns what is then still missing.
fn take<'a, T: Clone + Ord>(
    asked: &'a [T],
    offered: &[T],
    granted: &'a mut BTreeSet<T>,
) -> impl Iterator<Item = &'a T> {
    granted.extend(asked.iter().filter(|item| offered.contains(item)).cloned());
    asked.iter().filter(|item| !granted.contains(item))
}

/// `path`, if the policy gives it to whoever asks. A symlink must not lead out of the policy's folder.
fn on_request(policy: &Policy, path: &Path, access: Access) -> Option<GrantedPath> {
    let readable = policy
        .on_request
        .read
        .iter()
        .filter(|_| access == Access::Read);
    let mut roots = policy
        .on_request
        .write
        .iter()
        .chain(readable)
        .filter(|root| path.starts_with(&root.0));
    roots.find_map(|HostPath(root)| {
        let granted = GrantedPath::new(path, access).ok()?;
        granted
            .canonical
            .starts_with(fs::canonicalize(root).ok()?)
            .then_some(granted)
    })
}

fn refuse_missing(needs: &Needs, flags: Vec<String>) -> Result<(), Failure> {
    if !needs.skills.is_empty() {
        return Err(Code::GRANT_REQUIRED
            .because("the skill asks for needs.skills, which this version cannot grant"));
    }
    if flags.is_empty() {
        return Ok(());
    }
    let all = flags.join(" ");
    let failure = Code::GRANT_REQUIRED.because(format!(
        "the skill asks for more than it was granted: {all}"
    ));
    Err(failure
        .suggest(format!("If you trust it with that, add: {all}"))
        .detail("flags", flags))
}
