//! What the operator gives a skill, by flags, at `publish` or in `config.toml`.

use std::ffi::OsString;
use std::path::{self, Component, Path, PathBuf};

use super::file::{Policy, PolicyFiles};
use super::packages::Packages;
use super::settings::{SkillSettings, Terms};
use super::share::Share;
use crate::base::id::SkillId;
use crate::base::limits::{Key, Limit, Limits};
use crate::manifest::folder::Folder;
use crate::manifest::grant::GrantKind;
use crate::result::{Code, Failure};

/// What the operator gives a skill: a policy, and more beyond it. The same as the command line's
/// flags. Mistakes are reported when a skill is loaded, as `INVALID_CONFIG`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grants {
    pub(crate) settings: SkillSettings,
    /// Each limit's key, with its amount as it was written.
    pub(crate) limit_flags: Vec<(String, String)>,
    pub(crate) policy_files: PolicyFiles,
    /// Set if these are a server's flags, which are for many skills.
    pub(crate) share: Option<Share>,
    /// Set for an added skill: its id, as `sandbox grant` takes it.
    pub(crate) added: Option<SkillId>,
    /// Whether the policy is for other skills too, so that the credentials under its `[on_request]` are not meant for this one.
    pub(crate) has_shared_policy: bool,
    /// Only an added skill has these.
    pub(crate) packages: Option<Packages>,
}

impl Grants {
    /// The default policy, and nothing more.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses `default`, `strict`, `edge`, `agent`, or a file whose path holds a `/` or ends in `.toml`.
    pub fn policy(mut self, name_or_file: impl Into<PathBuf>) -> Self {
        self.settings.policy = Some(name_or_file.into());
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
        self.settings.runtime.push(folder.into());
        self
    }

    /// Shows a host file or folder, read-only, at its own path.
    pub fn allow_read(self, path: impl Into<PathBuf>) -> Self {
        self.allow(GrantKind::Read, path.into())
    }

    /// Shows a host file or folder, writable, at its own path.
    pub fn allow_write(self, path: impl Into<PathBuf>) -> Self {
        self.allow(GrantKind::Write, path.into())
    }

    /// Hides a host file or folder, wherever a grant would show it.
    pub fn deny(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.deny.push(path.into());
        self
    }

    /// Passes on one of this process's environment variables, if it is set.
    pub fn allow_env(self, name: impl Into<String>) -> Self {
        self.allow(GrantKind::Env, name.into())
    }

    /// Allows a system call that the policy does not.
    pub fn allow_syscall(self, name: impl Into<String>) -> Self {
        self.allow(GrantKind::Syscall, name.into())
    }

    /// Gives a device file at its own path, or a CAN interface as `can:NAME`. The path is resolved for each call, and
    /// calls take turns on the file.
    pub fn allow_device(self, path: impl Into<PathBuf>) -> Self {
        self.allow(GrantKind::Device, path.into())
    }

    /// Allows connections, through a proxy, to `name:port`, `*.suffix:port` or `address:port`.
    pub fn allow_host(self, rule: impl Into<String>) -> Self {
        self.allow(GrantKind::Host, rule.into())
    }

    /// Hands over a secret, as a variable of its name. A client does without showing it.
    pub fn allow_secret(self, name: impl Into<String>) -> Self {
        self.allow(GrantKind::Secret, name.into())
    }

    /// Allows the use of one of the clients in `config.toml`.
    pub fn allow_client(self, name: impl Into<String>) -> Self {
        self.allow(GrantKind::Client, name.into())
    }

    /// Lets it call a published skill: as its fallback, as a step of its flow, or through `$SKILL_API`.
    pub fn allow_skill(self, id: impl Into<String>) -> Self {
        self.allow(GrantKind::Skill, id.into())
    }

    /// Gives a private folder, `$SKILL_STATE`, that lasts between calls.
    pub fn allow_state(self) -> Self {
        self.allow(GrantKind::State, "")
    }

    /// Runs even on a host with neither user namespaces nor Landlock, where a skill can open whatever
    /// its user can. A policy that demands a level still holds.
    pub fn allow_weak_isolation(mut self) -> Self {
        self.settings.allow_weak_isolation = true;
        self
    }

    fn allow(mut self, kind: GrantKind, value: impl Into<OsString>) -> Self {
        self.settings.allow(kind, value);
        self
    }

    /// Whether the operator has set `limit`.
    pub(crate) fn sets(&self, limit: Limit) -> bool {
        self.limits().is_ok_and(|set| set.get(limit).is_some())
    }

    /// Every limit that is set.
    pub(crate) fn limits(&self) -> Result<Limits, String> {
        let mut limits = self.settings.limits.clone();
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
            self.settings
                .policy
                .as_deref()
                .unwrap_or(Path::new("default")),
            files,
        )
    }

    /// These grants as terms, which mean the same from any folder and after the policy's file has gone.
    pub(crate) fn to_terms(&self) -> Result<Terms, String> {
        let mut pinned = self.clone();
        pinned.settings.change_paths(storable_path)?;
        pinned.settings.limits = self.limits()?;
        let mut policy_files = PolicyFiles::new();
        pinned.load_policy(&mut policy_files)?;
        Ok(Terms {
            grants: pinned.settings,
            policy_files,
            ..Terms::default()
        })
    }

    /// What a published version gets: its terms, then `config.toml`, then these flags.
    pub(crate) fn for_release(&self, terms: &Terms, configured: Option<&SkillSettings>) -> Self {
        let mut all = Self {
            settings: terms.grants.clone(),
            limit_flags: self.limit_flags.clone(),
            policy_files: terms.policy_files.clone(),
            ..Self::default()
        };
        for settings in configured.into_iter().chain([&self.settings]) {
            if settings.policy.is_some() {
                all.policy_files.clear();
            }
            all.settings.add(settings);
        }
        all.settings.health = configured
            .map(|settings| settings.health.clone())
            .unwrap_or_default();
        all
    }

    /// What the added skill `id` gets, if these are its own grants. A server's flags give it limits, runtimes and a
    /// policy, where it has none of its own, but nothing of the host's.
    pub(crate) fn for_added(mut self, id: SkillId, server: &Self) -> Self {
        let mut settings = server.settings.without_grants();
        settings.limits = server.limits().unwrap_or_default();
        settings.policy.get_or_insert_with(|| "agent".into());
        settings.add(&self.settings);
        settings.health = self.settings.health.clone();
        self.has_shared_policy = self.settings.policy.is_none();
        self.settings = settings;
        self.added = Some(id);
        self
    }

    /// The flags for these grants, without the policy that every added skill has.
    pub(crate) fn own_flags(&self) -> Vec<String> {
        let mut settings = self.settings.clone();
        if self.has_shared_policy {
            settings.policy = None;
        }
        settings.flags()
    }

    /// What a skill in a folder gets, if `config.toml` has these settings for it. Flags for that skill alone win over
    /// the settings, and the settings win over flags that are shared.
    pub(crate) fn with_configured(&self, configured: &SkillSettings) -> Self {
        let mut all = self.clone();
        let Some(share) = &mut all.share else {
            return self.for_release(&Terms::default(), Some(configured));
        };
        share.own.add(configured);
        all.has_shared_policy &= configured.policy.is_none();
        all.settings.add(configured);
        all.settings.health = configured.health.clone();
        all
    }

    /// Refuses a granted path that goes through a symlink of the skill in `folder`.
    pub(crate) fn check_paths(&self, folder: &Folder) -> Result<(), Failure> {
        self.settings.granted_paths().try_for_each(|path| {
            folder.check_not_redirected(path).map_err(|reason| {
                Code::INVALID_CONFIG.because(format!("cannot grant {}: {reason}", path.display()))
            })
        })
    }
}

/// `path` as absolute UTF-8, with no `..`.
fn storable_path(path: &Path) -> Result<PathBuf, String> {
    let absolute = if path.components().any(|part| part == Component::ParentDir) {
        path.canonicalize()
    } else {
        path::absolute(path)
    };
    let absolute = absolute.map_err(|error| format!("cannot grant {}: {error}", path.display()))?;
    if absolute.to_str().is_none() {
        return Err(format!("{absolute:?} cannot be stored, as it is not UTF-8"));
    }
    Ok(absolute)
}
