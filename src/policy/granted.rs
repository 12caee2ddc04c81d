//! How what the operator gives settles what a manifest asks for.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use sandbox_runner::{Access, Action, Level, MAX_DEVICES, Syscalls};
use sha2::{Digest, Sha256};

use super::file::{HealthRules, OnRequest, Policy, RecoveryCaps};
use super::grants::{Given, Grants};
use super::runtime::Runtime;
use crate::base::id::SkillId;
use crate::base::limits::Limits;
use crate::base::names::{ClientName, HostPath, SyscallName, Variable};
use crate::base::text;
use crate::base::units::Rate;
use crate::manifest::folder::Folder;
use crate::manifest::hosts::Hosts;
use crate::manifest::skill_toml::Needs;
use crate::result::{Code, Failure};

const MAX_CLIENTS: usize = 32;
/// An error would otherwise suggest granting them.
const OUR_KEYS: [&str; 3] = ["SANDBOX_STORE", "SANDBOX_REDIS", "SANDBOX_TOKEN"];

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
    pub recovery: RecoveryCaps,
    pub system: Vec<PathBuf>,
    pub runtimes: Vec<Runtime>,
    pub paths: Vec<GrantedPath>,
    pub env: BTreeSet<Variable>,
    pub syscalls: Syscalls,
    /// Absolute, and not resolved.
    pub devices: BTreeSet<PathBuf>,
    pub state: bool,
    pub min_level: Level,
    pub hosts: Hosts,
    pub secrets: BTreeSet<Variable>,
    pub clients: BTreeSet<ClientName>,
    pub skills: BTreeSet<SkillId>,
    /// Whether it has `$SKILL_API`, which is its last door.
    pub api: bool,
}

impl Grants {
    /// Settles a manifest's requests. A request that nothing covers is `GRANT_REQUIRED`.
    pub(crate) fn settle(&self, asked: &Limits, needs: &Needs) -> Result<Granted, Failure> {
        let invalid = |message| Code::INVALID_CONFIG.because(message);
        let mut policy = self
            .load_policy(&mut self.policy_files.clone())
            .map_err(invalid)?;
        let mut flags = self.limits().map_err(invalid)?;
        let mut granted = self.outright(&policy).map_err(invalid)?;
        if self.on_request {
            self.offer(granted, &mut policy.on_request);
            granted = self.without_needs().outright(&policy).map_err(invalid)?;
            for (limit, most) in flags.clone().iter() {
                flags.set(
                    limit,
                    most.min(asked.get(limit).unwrap_or(granted.limits.amount(limit))),
                );
            }
        }
        if let Some(name) = needs
            .env
            .iter()
            .chain(&needs.secrets)
            .find(|name| OUR_KEYS.contains(&&*name.0))
        {
            return Err(Code::INVALID_MANIFEST.because(format!(
                "a skill cannot ask for {}, which opens the sandbox's own store",
                name.0
            )));
        }
        let mut missing = Vec::new();
        let mut want =
            |flag: &str, value: &str| missing.push(format!("--{flag} {}", text::shell_word(value)));

        for (limit, amount) in asked.iter() {
            if amount > policy.ceiling(limit) && flags.get(limit).is_none() {
                want(limit.flag(), &limit.unit().show(amount));
            }
        }
        granted.limits.overlay(asked);
        granted.limits.rate = asked
            .rate
            .into_iter()
            .chain(policy.limits.rate)
            .reduce(Rate::slower);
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
        let skills = Vec::from_iter(needs.all_skills().into_iter().cloned());
        take(&skills, &offered.skills, &mut granted.skills)
            .for_each(|id| want("allow-skill", id.as_str()));
        granted.api = !needs.skills.is_empty();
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
        refuse_missing(missing)?;
        if granted.devices.len() > MAX_DEVICES || granted.clients.len() > MAX_CLIENTS {
            return Err(invalid(format!(
                "a program can have at most {MAX_DEVICES} devices and {MAX_CLIENTS} clients"
            )));
        }
        if granted.egress_ports() > 0 && granted.syscalls.get("socket") != Action::Allow {
            return Err(invalid(
                "a granted host, client or $SKILL_API needs sockets, which the policy denies"
                    .into(),
            ));
        }
        Ok(granted)
    }

    /// Makes what these grants would give outright an offer.
    fn offer(&self, outright: Granted, offered: &mut OnRequest) {
        for path in outright.paths {
            let roots = if path.access == Access::Write {
                &mut offered.write
            } else {
                &mut offered.read
            };
            roots.extend([path.named, path.canonical].map(HostPath));
        }
        offered.env.extend(outright.env);
        offered.hosts.extend(outright.hosts.0);
        offered.secrets.extend(outright.secrets);
        offered.clients.extend(outright.clients);
        offered.skills.extend(outright.skills);
        offered
            .devices
            .extend(outright.devices.into_iter().map(HostPath));
        offered
            .syscalls
            .extend(self.given.allow_syscall.iter().cloned().map(SyscallName));
        offered.state = offered.state.max(Some(outright.state));
    }

    /// Those for which a manifest has no way to ask.
    fn without_needs(&self) -> Self {
        let Given {
            runtime,
            allow_weak_isolation,
            ..
        } = self.given.clone();
        Self {
            given: Given {
                runtime,
                allow_weak_isolation,
                ..Given::default()
            },
            ..Self::new()
        }
    }

    /// Refuses a path that the skill in `folder` has redirected.
    pub(crate) fn check_paths(&self, folder: &Folder) -> Result<(), Failure> {
        let given = &self.given;
        [
            &given.allow_read,
            &given.allow_write,
            &given.runtime,
            &given.allow_device,
        ]
        .into_iter()
        .flatten()
        .try_for_each(|path| {
            folder.check_not_redirected(path).map_err(|reason| {
                Code::INVALID_CONFIG.because(format!("cannot grant {}: {reason}", path.display()))
            })
        })
    }

    /// What a program with no manifest gets.
    pub(crate) fn unasked(&self) -> Result<Granted, Failure> {
        self.settle(&Limits::default(), &Needs::default())
    }

    /// What a program gets without asking.
    fn outright(&self, policy: &Policy) -> Result<Granted, String> {
        let given = &self.given;
        let resolve = |(path, access): (&PathBuf, Access)| {
            GrantedPath::new(path, access)
                .map_err(|error| format!("cannot grant {}: {error}", path.display()))
        };
        let device = |path: &PathBuf| {
            std::path::absolute(path).map_err(|error| format!("--allow-device: {error}"))
        };
        let mut syscalls = policy.syscalls.clone();
        for name in &given.allow_syscall {
            syscalls.set(&SyscallName::try_from(name.clone())?.0, Action::Allow);
        }
        let read = given.allow_read.iter().map(|path| (path, Access::Read));
        let written = given.allow_write.iter().map(|path| (path, Access::Write));
        let mut paths: Vec<_> = read.chain(written).map(resolve).collect::<Result<_, _>>()?;
        let mut runtimes = Vec::new();
        for folder in &given.runtime {
            let (runtime, needed) = Runtime::find(folder)?;
            runtimes.push(runtime);
            paths.extend(
                needed
                    .into_iter()
                    .filter(|path| !path.is_in(&policy.system)),
            );
        }
        let mut health = policy.health;
        health.overlay(&given.health);
        Ok(Granted {
            limits: policy.limits.clone(),
            memory_slack: policy.memory_slack,
            health,
            recovery: policy.recovery,
            system: policy.system.clone(),
            runtimes,
            paths,
            env: parse_all(&given.allow_env)?,
            hosts: Hosts(parse_all(&given.allow_host)?),
            secrets: parse_all(&given.allow_secret)?,
            clients: parse_all(&given.allow_client)?,
            skills: parse_all(&given.allow_skill)?,
            api: false,
            syscalls,
            devices: given
                .allow_device
                .iter()
                .map(device)
                .collect::<Result<_, _>>()?,
            state: given.allow_state,
            min_level: policy.isolation.unwrap_or(if given.allow_weak_isolation {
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

    /// A digest that changes with its limits and grants.
    pub fn digest(&self) -> String {
        let Self {
            limits,
            memory_slack,
            system,
            runtimes,
            paths,
            env,
            syscalls,
            devices,
            state,
            hosts,
            secrets,
            clients,
            min_level: _,
            health: _,
            recovery: _,
            skills: _,
            api: _,
        } = self;
        let mut paths: Vec<_> = paths
            .iter()
            .map(|path| format!("{:?} {:?}", path.canonical, path.access))
            .collect();
        paths.sort();
        hex::encode(Sha256::digest(format!(
            "{:?}",
            (
                limits,
                memory_slack,
                system,
                runtimes,
                paths,
                env,
                syscalls,
                devices,
                state,
                (hosts, secrets, clients)
            )
        )))
    }

    /// How many loopback ports lead from the program to the broker.
    pub fn egress_ports(&self) -> u8 {
        u8::from(self.has_proxy()) + self.clients.len() as u8 + u8::from(self.api)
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

fn refuse_missing(flags: Vec<String>) -> Result<(), Failure> {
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
