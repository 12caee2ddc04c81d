//! What the operator gives a skill, by flags, at `publish` or in `config.toml`.

use std::collections::BTreeSet;
use std::path::{self, Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::file::{self, HealthLayer, Policy, PolicyFiles};
use crate::base::id::SkillName;
use crate::base::limits::{Key, Limit, Limits};
use crate::base::text;
use crate::manifest::recovery::{Share, Sla};

/// What the operator gives a skill: a policy, and more beyond it. The same as the command line's
/// flags. Mistakes are reported when a skill is loaded, as `INVALID_CONFIG`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grants {
    pub(crate) given: Given,
    /// Each by its key, as it was written.
    pub(crate) limit_flags: Vec<(String, String)>,
    pub(crate) policy_files: PolicyFiles,
    /// Whether they reach only a skill that asks for them, as when they are for many.
    pub(crate) on_request: bool,
}

/// Grants as `config.toml` spells them, and as they are stored.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Given {
    pub policy: Option<PathBuf>,
    pub runtime: Vec<PathBuf>,
    pub allow_read: Vec<PathBuf>,
    pub allow_write: Vec<PathBuf>,
    pub allow_device: Vec<PathBuf>,
    pub allow_env: Vec<String>,
    pub allow_host: Vec<String>,
    pub allow_client: Vec<String>,
    pub allow_secret: Vec<String>,
    pub allow_syscall: Vec<String>,
    pub allow_skill: Vec<String>,
    pub allow_state: bool,
    pub allow_weak_isolation: bool,
    pub limits: Limits,
    /// No flag sets these.
    #[serde(skip_serializing)]
    pub health: HealthLayer,
    #[serde(skip_serializing)]
    pub sla: Option<Sla>,
    #[serde(skip_serializing)]
    pub standby: Option<SkillName>,
    /// What its score in a search is multiplied by.
    #[serde(skip_serializing)]
    pub weight: Option<Share>,
}

/// The operator's word on one published version.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Terms {
    pub grants: Given,
    /// As they were then.
    pub policy_files: PolicyFiles,
    /// What a caller must hold, beside what the manifest lists.
    pub permissions: BTreeSet<String>,
    /// The fields of the input that go into the audit log.
    pub audit_fields: BTreeSet<String>,
    /// Whether one caller's call can be a duplicate of another's.
    pub share_duplicates: bool,
}

impl Grants {
    /// The default policy, and nothing more.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses `default`, `strict`, `edge`, or a file whose path holds a `/` or ends in `.toml`.
    pub fn file(mut self, name_or_file: impl Into<PathBuf>) -> Self {
        self.given.policy = Some(name_or_file.into());
        self
    }

    /// Sets a limit, whatever the policy and the manifest say: `limit("memory", "128MiB")`.
    pub fn limit(mut self, key: impl Into<String>, amount: impl Into<String>) -> Self {
        self.limit_flags.push((key.into(), amount.into()));
        self
    }

    /// Shows a venv, or a pyenv, uv, nvm or conda prefix, read-only and first on `PATH`. A venv's
    /// base interpreter comes with it.
    pub fn runtime(mut self, folder: impl Into<PathBuf>) -> Self {
        self.given.runtime.push(folder.into());
        self
    }

    /// Shows a host file or folder, read-only, at its own path.
    pub fn allow_read(mut self, path: impl Into<PathBuf>) -> Self {
        self.given.allow_read.push(path.into());
        self
    }

    /// Shows a host file or folder, writable, at its own path.
    pub fn allow_write(mut self, path: impl Into<PathBuf>) -> Self {
        self.given.allow_write.push(path.into());
        self
    }

    /// Passes on one of this process's environment variables, if it is set.
    pub fn allow_env(mut self, name: impl Into<String>) -> Self {
        self.given.allow_env.push(name.into());
        self
    }

    /// Allows a system call that the policy does not.
    pub fn allow_syscall(mut self, name: impl Into<String>) -> Self {
        self.given.allow_syscall.push(name.into());
        self
    }

    /// Gives a serial port or GPIO chip, at its own path. The path is resolved for each call, and
    /// calls take turns on the device.
    pub fn allow_device(mut self, path: impl Into<PathBuf>) -> Self {
        self.given.allow_device.push(path.into());
        self
    }

    /// Allows connections, through a proxy, to `name:port`, `*.suffix:port` or `address:port`.
    pub fn allow_host(mut self, rule: impl Into<String>) -> Self {
        self.given.allow_host.push(rule.into());
        self
    }

    /// Hands over a secret, as a variable of its name. A client does without showing it.
    pub fn allow_secret(mut self, name: impl Into<String>) -> Self {
        self.given.allow_secret.push(name.into());
        self
    }

    /// Allows the use of one of the clients in `config.toml`.
    pub fn allow_client(mut self, name: impl Into<String>) -> Self {
        self.given.allow_client.push(name.into());
        self
    }

    /// Lets it call a published skill: as its fallback, as a step of its flow, or through `$SKILL_API`.
    pub fn allow_skill(mut self, id: impl Into<String>) -> Self {
        self.given.allow_skill.push(id.into());
        self
    }

    /// Gives a private folder, `$SKILL_STATE`, that lasts between calls.
    pub fn allow_state(mut self) -> Self {
        self.given.allow_state = true;
        self
    }

    /// Runs even on a host with neither user namespaces nor Landlock, where a skill can open whatever
    /// its user can. A policy that demands a level still holds.
    pub fn allow_weak_isolation(mut self) -> Self {
        self.given.allow_weak_isolation = true;
        self
    }

    /// Whether a flag sets `limit`.
    pub(crate) fn sets(&self, limit: Limit) -> bool {
        self.limit_flags.iter().any(|(key, _)| key == limit.key())
    }

    /// Every limit that is set.
    pub(crate) fn limits(&self) -> Result<Limits, String> {
        let mut limits = self.given.limits.clone();
        for (key, written) in &self.limit_flags {
            let Key(Some(limit)) = Key::try_from(key.clone())? else {
                limits.rate = Some(
                    written
                        .clone()
                        .try_into()
                        .map_err(|reason| format!("--rate: {reason}"))?,
                );
                continue;
            };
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

    pub(crate) fn load_policy(&self, files: &mut PolicyFiles) -> Result<Policy, String> {
        Policy::load(
            self.given.policy.as_deref().unwrap_or(Path::new("default")),
            files,
        )
    }

    /// These grants as terms, which mean the same from any folder and after the policy's file has gone.
    pub(crate) fn pin(&self) -> Result<Terms, String> {
        let mut pinned = self.clone();
        for path in pinned.given.paths_mut() {
            let climbs = path.components().any(|part| part == Component::ParentDir);
            let absolute = if climbs {
                path.canonicalize()
            } else {
                path::absolute(&path)
            };
            let absolute =
                absolute.map_err(|error| format!("cannot grant {}: {error}", path.display()))?;
            *path = absolute
                .to_str()
                .ok_or_else(|| format!("{absolute:?} cannot be stored, as it is not UTF-8"))?
                .into();
        }
        let mut policy_files = PolicyFiles::new();
        pinned.load_policy(&mut policy_files)?;
        Ok(Terms {
            grants: Given {
                limits: self.limits()?,
                ..pinned.given
            },
            policy_files,
            ..Terms::default()
        })
    }

    /// What a published version gets: its terms, then `config.toml`, then these flags.
    pub(crate) fn over(&self, terms: &Terms, configured: Option<&Given>) -> Self {
        let mut all = Self {
            given: terms.grants.clone(),
            limit_flags: self.limit_flags.clone(),
            policy_files: terms.policy_files.clone(),
            on_request: false,
        };
        for given in configured.into_iter().chain([&self.given]) {
            if given.policy.is_some() {
                all.policy_files.clear();
            }
            all.given.add(given.clone());
        }
        all.given.health = configured
            .map(|given| given.health.clone())
            .unwrap_or_default();
        all
    }
}

impl Given {
    /// The flags that would give it.
    pub fn flags(&self) -> Vec<String> {
        let paths = |paths: &[PathBuf]| {
            paths
                .iter()
                .map(|path| path.to_string_lossy().into())
                .collect()
        };
        let lists = [
            ("policy", paths(self.policy.as_slice())),
            ("runtime", paths(&self.runtime)),
            ("allow-read", paths(&self.allow_read)),
            ("allow-write", paths(&self.allow_write)),
            ("allow-device", paths(&self.allow_device)),
            ("allow-env", self.allow_env.clone()),
            ("allow-host", self.allow_host.clone()),
            ("allow-client", self.allow_client.clone()),
            ("allow-secret", self.allow_secret.clone()),
            ("allow-syscall", self.allow_syscall.clone()),
            ("allow-skill", self.allow_skill.clone()),
        ];
        let limits = self
            .limits
            .written()
            .map(|(key, amount)| (key, vec![amount]));
        let valued = lists.into_iter().chain(limits).flat_map(|(flag, values)| {
            values.into_iter().map(move |value| {
                format!("--{} {}", flag.replace('_', "-"), text::shell_word(&value))
            })
        });
        let switches = [
            (self.allow_state, "--allow-state"),
            (self.allow_weak_isolation, "--allow-weak-isolation"),
        ];
        valued
            .chain(
                switches
                    .into_iter()
                    .filter(|(on, _)| *on)
                    .map(|(_, flag)| flag.into()),
            )
            .collect()
    }

    pub fn relative_path(&self) -> Option<PathBuf> {
        self.clone()
            .paths_mut()
            .find(|path| path.is_relative())
            .cloned()
    }

    fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let lists = [
            &mut self.runtime,
            &mut self.allow_read,
            &mut self.allow_write,
            &mut self.allow_device,
        ];
        lists
            .into_iter()
            .flatten()
            .chain(self.policy.as_mut().filter(|name| file::is_file(name)))
    }

    fn add(&mut self, more: Self) {
        self.policy = more.policy.or(self.policy.take());
        self.runtime.splice(..0, more.runtime);
        self.allow_read.extend(more.allow_read);
        self.allow_write.extend(more.allow_write);
        self.allow_device.extend(more.allow_device);
        self.allow_env.extend(more.allow_env);
        self.allow_host.extend(more.allow_host);
        self.allow_client.extend(more.allow_client);
        self.allow_secret.extend(more.allow_secret);
        self.allow_syscall.extend(more.allow_syscall);
        self.allow_skill.extend(more.allow_skill);
        self.allow_state |= more.allow_state;
        self.allow_weak_isolation |= more.allow_weak_isolation;
        self.limits.overlay(&more.limits);
    }
}
