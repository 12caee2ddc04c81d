//! Policy files: what any skill gets, and what a manifest may ask for.

use std::collections::BTreeMap;
use std::fs::File;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandbox_runner::{Action, Level, Syscalls};
use serde::Deserialize;
use toml::Spanned;

use super::protected::{Pattern, Patterns};
use crate::base::document::{Document, read_small};
use crate::base::limits::{DEFAULT_DISK_GROWTH, Limit, Limits};
use crate::base::names::{HostPath, SyscallName};
use crate::base::text;
use crate::base::units::{size, time};
use crate::manifest::grant::Grant;
use crate::manifest::needs::GrantTable;

const BUILT_IN: [(&str, &str); 4] = [
    ("default", include_str!("../../policies/default.toml")),
    ("strict", include_str!("../../policies/strict.toml")),
    ("edge", include_str!("../../policies/edge.toml")),
    ("agent", include_str!("../../policies/agent.toml")),
];
const MAX_EXTENDS: usize = 8;

#[derive(Debug, Default)]
pub struct Policy {
    /// What a skill gets if it asks for nothing. Every limit is set.
    pub limits: Limits,
    ceiling: Limits,
    /// The weakest level that the policy accepts, whatever the flags say.
    pub isolation: Option<Level>,
    pub memory_slack: u64,
    pub health: HealthRules,
    pub recovery: RecoveryCaps,
    /// What a manifest gets by asking, with no flag.
    pub on_request: Vec<Grant>,
    /// Host paths that every program sees, read-only. The last component may end in `*`.
    pub system: Vec<PathBuf>,
    /// Whether programs also see what the distribution's programs keep in `/etc` and `/var/lib`.
    pub packaged: bool,
    pub hidden: Patterns,
    pub frozen: Patterns,
    pub syscalls: Syscalls,
}

#[derive(Clone, Copy, Debug)]
pub struct HealthRules {
    /// This many timeouts in a row make a skill unhealthy.
    pub timeouts: u32,
    /// This many failed probes in a row make a skill unhealthy.
    pub probes: u32,
    /// The wait for the first trial, which doubles after each one that fails.
    pub wait: Duration,
    pub max_wait: Duration,
}

impl Default for HealthRules {
    fn default() -> Self {
        Self {
            timeouts: 3,
            probes: 3,
            wait: Duration::from_secs(30),
            max_wait: Duration::from_secs(600),
        }
    }
}

impl HealthRules {
    pub fn overlay(&mut self, layer: &HealthLayer) {
        *self = Self {
            timeouts: layer.timeouts.map_or(self.timeouts, u32::from),
            probes: layer.probes.map_or(self.probes, u32::from),
            wait: layer.wait.unwrap_or(self.wait),
            max_wait: layer.max_wait.unwrap_or(self.max_wait),
        };
    }
}

/// The bounds on a manifest's `[retry]`, `[fallback]`, `[health]` and `[sla]`.
#[derive(Clone, Copy, Debug)]
pub struct RecoveryCaps {
    pub max_attempts: u32,
    pub max_delay: Duration,
    pub max_cache: Duration,
    pub min_probe_every: Duration,
    pub max_window: Duration,
}

impl Default for RecoveryCaps {
    fn default() -> Self {
        Self {
            max_attempts: 6,
            max_delay: Duration::from_secs(10),
            max_cache: Duration::from_secs(7 * 86_400),
            min_probe_every: Duration::from_secs(5),
            max_window: Duration::from_secs(3600),
        }
    }
}

/// The text of policy files, by their paths.
pub type PolicyFiles = BTreeMap<PathBuf, String>;

/// One file. Its amounts replace those of the policy that it extends, and its lists add to them.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Layer {
    extends: Option<Spanned<PathBuf>>,
    isolation: Option<DemandedLevel>,
    limits: Limits,
    ceiling: Limits,
    memory: MemoryLayer,
    health: HealthLayer,
    recovery: RecoveryLayer,
    on_request: GrantTable,
    filesystem: FilesystemLayer,
    syscalls: SyscallLayer,
}

/// The levels that a policy may demand. Only `--allow-weak-isolation` accepts `weak`.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum DemandedLevel {
    Full,
    Landlock,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct MemoryLayer {
    #[serde(deserialize_with = "size")]
    slack: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RecoveryLayer {
    max_attempts: Option<NonZeroU32>,
    #[serde(deserialize_with = "time")]
    max_delay: Option<Duration>,
    #[serde(deserialize_with = "time")]
    max_cache: Option<Duration>,
    #[serde(deserialize_with = "time")]
    min_probe_every: Option<Duration>,
    #[serde(deserialize_with = "time")]
    max_window: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HealthLayer {
    timeouts: Option<NonZeroU32>,
    probes: Option<NonZeroU32>,
    #[serde(deserialize_with = "time")]
    wait: Option<Duration>,
    #[serde(deserialize_with = "time")]
    max_wait: Option<Duration>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FilesystemLayer {
    system: Vec<HostPath>,
    packaged: Option<bool>,
    hidden: Vec<Pattern>,
    frozen: Vec<Pattern>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SyscallLayer {
    allow: Vec<Spanned<SyscallName>>,
    absent: Vec<Spanned<SyscallName>>,
    deny: Vec<Spanned<SyscallName>>,
    kill: Vec<Spanned<SyscallName>>,
}

impl Policy {
    /// A built-in policy by its name, or the operator's by a path that holds a `/` or ends in `.toml`.
    /// A file that `files` lacks is read from the host, and added.
    pub fn load(name: &Path, files: &mut PolicyFiles) -> Result<Self, String> {
        let mut policy = Self::layered(name, Path::new(""), MAX_EXTENDS, files)?;
        // A policy that is stored with a published version may have no such key.
        if policy.limits.get(Limit::DiskGrowth).is_none() {
            policy.limits.set(Limit::DiskGrowth, DEFAULT_DISK_GROWTH);
        }
        let hint = "begin it with extends = \"default\"";
        if let Some(limit) = Limit::ALL
            .into_iter()
            .find(|limit| policy.limits.get(*limit).is_none())
        {
            return Err(format!(
                "{} sets no limits.{}; set it, or {hint}",
                name.display(),
                limit.key()
            ));
        }
        if let Some(call) = policy.syscalls.missing_essential() {
            return Err(format!(
                "{} does not allow {call}, without which no program starts",
                name.display()
            ));
        }
        Ok(policy)
    }

    /// The most that a manifest may ask for.
    pub fn ceiling(&self, limit: Limit) -> u64 {
        self.limits.amount(limit).max(self.ceiling.amount(limit))
    }

    fn layered(
        name: &Path,
        base: &Path,
        depth: usize,
        files: &mut PolicyFiles,
    ) -> Result<Self, String> {
        let path = base.join(name);
        let document = read(name, &path, files)?;
        let layer: Layer = document.parse()?;
        let mut policy = match &layer.extends {
            None => Self::default(),
            Some(parent) if depth == 0 => {
                let message = format!(
                    "policies extend each other in a loop, or more than {MAX_EXTENDS} deep"
                );
                return Err(document.at(parent.span(), &message));
            }
            Some(parent) => Self::layered(
                parent.get_ref(),
                path.parent().unwrap_or(base),
                depth - 1,
                files,
            )?,
        };
        policy.add(layer, &document)?;
        Ok(policy)
    }

    fn add(&mut self, layer: Layer, document: &Document) -> Result<(), String> {
        self.limits.overlay(&layer.limits);
        self.ceiling.overlay(&layer.ceiling);
        // Whoever lowers a ceiling does not mean an inherited limit to stay above it.
        for (limit, max) in layer.ceiling.iter() {
            if self.limits.amount(limit) > max {
                self.limits.set(limit, max);
            }
        }
        self.isolation = match layer.isolation {
            Some(DemandedLevel::Full) => Some(Level::Full),
            Some(DemandedLevel::Landlock) => Some(Level::Landlock),
            None => self.isolation,
        };
        self.memory_slack = layer.memory.slack.unwrap_or(self.memory_slack);
        self.health.overlay(&layer.health);
        self.recovery = RecoveryCaps {
            max_attempts: layer
                .recovery
                .max_attempts
                .map_or(self.recovery.max_attempts, u32::from),
            max_delay: layer.recovery.max_delay.unwrap_or(self.recovery.max_delay),
            max_cache: layer.recovery.max_cache.unwrap_or(self.recovery.max_cache),
            min_probe_every: layer
                .recovery
                .min_probe_every
                .unwrap_or(self.recovery.min_probe_every),
            max_window: layer
                .recovery
                .max_window
                .unwrap_or(self.recovery.max_window),
        };
        let GrantTable {
            grants,
            switched_off,
        } = layer.on_request;
        self.on_request
            .retain(|offer| !switched_off.contains(&offer.kind()));
        self.on_request.extend(grants);
        self.system
            .extend(layer.filesystem.system.into_iter().map(|path| path.0));
        self.packaged = layer.filesystem.packaged.unwrap_or(self.packaged);
        self.hidden.0.extend(layer.filesystem.hidden);
        self.frozen.0.extend(layer.filesystem.frozen);

        let SyscallLayer {
            allow,
            absent,
            deny,
            kill,
        } = &layer.syscalls;
        let lists = [
            (allow, Action::Allow),
            (absent, Action::Absent),
            (deny, Action::Deny),
            (kill, Action::Kill),
        ];
        let mut listed = std::collections::HashMap::new();
        for (names, action) in lists {
            for name in names {
                let SyscallName(call) = name.get_ref();
                if listed
                    .insert(call, action)
                    .is_some_and(|before| before != action)
                {
                    return Err(document.at(name.span(), &format!("{call} is in two lists")));
                }
                self.syscalls.set(call, action);
            }
        }
        Ok(())
    }
}

/// Whether a policy's name is a file's path. Any other name is built in, and is never looked for in the current folder,
/// which may be a skill's.
pub fn is_file(name: &Path) -> bool {
    name.to_string_lossy().contains('/') || text::has_extension(name, &["toml"])
}

fn read(name: &Path, path: &Path, files: &mut PolicyFiles) -> Result<Document, String> {
    if is_file(name) {
        if let Some(text) = files.get(path) {
            return Document::new(path.to_string_lossy(), text.as_bytes());
        }
        let bytes = File::open(path).and_then(read_small);
        let bytes =
            bytes.map_err(|error| format!("cannot read the policy {}: {error}", path.display()))?;
        let document = Document::new(path.to_string_lossy(), &bytes)?;
        files.insert(path.into(), document.text.clone());
        return Ok(document);
    }
    let written = name.to_string_lossy();
    match BUILT_IN.iter().find(|(known, _)| *known == written) {
        Some((name, text)) => Document::new(*name, text.as_bytes()),
        None => Err(format!(
            "unknown policy {written:?}: it can be default, strict, edge, agent or the path of a .toml file{}",
            text::did_you_mean(&written, BUILT_IN.map(|(name, _)| name)),
        )),
    }
}
