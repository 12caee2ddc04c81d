//! The operator's settings for one skill, as `config.toml` spells them and as a release stores them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::de::{MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::file::{self, HealthLayer, PolicyFiles};
use crate::base::id::SkillName;
use crate::base::limits::Limits;
use crate::manifest::grant::{Grant, GrantKind, ValueType, flag};
use crate::manifest::needs::KeyIndex;
use crate::manifest::recovery::{Fraction, Sla};

/// One `[skills."ID"]` table of `config.toml`, or the same from flags.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SkillSettings {
    pub policy: Option<PathBuf>,
    pub runtime: Vec<PathBuf>,
    /// Host paths to hide.
    pub deny: Vec<PathBuf>,
    /// Each kind's values as they were written. They are checked when a skill is loaded. No list is empty.
    allowed: BTreeMap<GrantKind, Vec<OsString>>,
    pub allow_weak_isolation: bool,
    pub limits: Limits,

    // Only `config.toml` sets the rest, and no release stores them.
    /// The folder or manifest of the one skill, beside a published one, that these settings are for.
    pub path: Option<PathBuf>,
    pub health: HealthLayer,
    pub sla: Option<Sla>,
    pub standby: Option<SkillName>,
    /// What the skill's score in a search is multiplied by.
    pub weight: Option<Fraction>,
}

/// All that the operator set when publishing one version. It is stored.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Terms {
    #[serde(rename = "grants")]
    pub grants: SkillSettings,
    /// The text that the policy's files had at publishing.
    #[serde(rename = "policy_files")]
    pub policy_files: PolicyFiles,
    /// What a caller must hold, beside what the manifest lists.
    #[serde(rename = "permissions")]
    pub permissions: BTreeSet<String>,
    /// The fields of the input that go into the audit log.
    #[serde(rename = "audit_fields")]
    pub audit_fields: BTreeSet<String>,
    /// Whether one caller's call can be a duplicate of another's.
    #[serde(rename = "share_duplicates")]
    pub share_duplicates: bool,
}

impl Terms {
    /// Adds the grants of `more`, each once.
    pub fn grant(&mut self, more: &Self) {
        self.revoke(more);
        self.grants.add(&more.grants);
        self.policy_files.extend(more.policy_files.clone());
    }

    pub fn revoke(&mut self, less: &Self) {
        self.grants.remove(&less.grants);
        if self.grants.policy.is_none() {
            self.policy_files.clear();
        }
    }
}

impl SkillSettings {
    /// Adds a grant. The value of a switch is empty.
    pub fn allow(&mut self, kind: GrantKind, value: impl Into<OsString>) {
        let values = self.allowed.entry(kind).or_default();
        if values.is_empty() || kind.syntax().value != ValueType::Switch {
            values.push(value.into());
        }
    }

    /// Removes the grants of one kind, and returns their values as they were written.
    pub fn take(&mut self, kind: GrantKind) -> Vec<OsString> {
        self.allowed.remove(&kind).unwrap_or_default()
    }

    /// The same, with nothing allowed.
    pub fn without_grants(&self) -> Self {
        Self {
            allowed: BTreeMap::new(),
            ..self.clone()
        }
    }

    pub fn grants(&self) -> Result<Vec<Grant>, String> {
        self.written()
            .map(|(kind, value)| kind.parse(value))
            .collect()
    }

    /// The flags that would give these settings.
    pub fn flags(&self) -> Vec<String> {
        let mut flags = Vec::new();
        for (key, paths) in [
            ("policy", self.policy.as_slice()),
            ("runtime", &self.runtime),
            ("deny", &self.deny),
        ] {
            flags.extend(paths.iter().map(|path| flag(key, &path.to_string_lossy())));
        }
        let mut switches = Vec::new();
        for (kind, value) in self.written() {
            let list = match kind.syntax().value {
                ValueType::Switch => &mut switches,
                ValueType::Path | ValueType::Name(_) => &mut flags,
            };
            list.push(kind.flag(&value.to_string_lossy()));
        }
        flags.extend(
            self.limits
                .written()
                .map(|(key, amount)| flag(key, &amount)),
        );
        flags.extend(switches);
        if self.allow_weak_isolation {
            flags.push("--allow-weak-isolation".into());
        }
        flags
    }

    /// Every host path that the skill is given.
    pub fn granted_paths(&self) -> impl Iterator<Item = &Path> {
        let paths = self.written().filter(|(kind, value)| kind.is_path(value));
        let runtimes = self.runtime.iter().map(PathBuf::as_path);
        runtimes.chain(paths.map(|(_, path)| Path::new(path)))
    }

    /// The first path that would be taken from the current folder.
    pub fn relative_path(&self) -> Option<&Path> {
        let policy_file = self.policy.as_deref().filter(|name| file::is_file(name));
        self.granted_paths()
            .chain(self.deny.iter().map(PathBuf::as_path))
            .chain(policy_file)
            .chain(self.path.as_deref())
            .find(|path| path.is_relative())
    }

    /// Replaces every path, the policy file's too.
    pub fn change_paths(
        &mut self,
        change: impl Fn(&Path) -> Result<PathBuf, String>,
    ) -> Result<(), String> {
        let policy_file = self.policy.as_mut().filter(|name| file::is_file(name));
        for path in self
            .runtime
            .iter_mut()
            .chain(&mut self.deny)
            .chain(policy_file)
        {
            *path = change(path)?;
        }
        for (kind, values) in &mut self.allowed {
            for path in values.iter_mut().filter(|value| kind.is_path(value)) {
                *path = change(Path::new(path))?.into();
            }
        }
        Ok(())
    }

    /// Adds what `more` grants. Its policy and limits win, and its runtimes come first on `PATH`.
    pub fn add(&mut self, more: &Self) {
        self.policy = more.policy.clone().or(self.policy.take());
        self.runtime.splice(..0, more.runtime.iter().cloned());
        self.deny.extend(more.deny.iter().cloned());
        for (kind, value) in more.written() {
            self.allow(kind, value);
        }
        self.allow_weak_isolation |= more.allow_weak_isolation;
        self.limits.overlay(&more.limits);
    }

    /// Takes out what `less` gives. A limit or a policy goes whatever its value is.
    pub fn remove(&mut self, less: &Self) {
        if less.policy.is_some() {
            self.policy = None;
        }
        self.runtime.retain(|path| !less.runtime.contains(path));
        self.deny.retain(|path| !less.deny.contains(path));
        for (kind, value) in less.written() {
            if let Some(values) = self.allowed.get_mut(&kind) {
                values.retain(|own| kind.parse(own) != kind.parse(value));
            }
        }
        self.allowed.retain(|_, values| !values.is_empty());
        self.allow_weak_isolation &= !less.allow_weak_isolation;
        for (limit, _) in less.limits.iter() {
            self.limits.remove(limit);
        }
        if less.limits.rate.is_some() {
            self.limits.rate = None;
        }
    }

    fn written(&self) -> impl Iterator<Item = (GrantKind, &OsStr)> {
        let lists = self.allowed.iter();
        lists.flat_map(|(kind, values)| values.iter().map(|value| (*kind, value.as_os_str())))
    }
}

impl Serialize for SkillSettings {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut table = to.serialize_map(None)?;
        table.serialize_entry("policy", &self.policy)?;
        table.serialize_entry("runtime", &self.runtime)?;
        for kind in GrantKind::ALL {
            let syntax = kind.syntax();
            let values = self.allowed.get(kind).into_iter().flatten();
            let values: Vec<_> = values.map(Path::new).collect();
            if syntax.value == ValueType::Switch {
                table.serialize_entry(syntax.setting, &!values.is_empty())?;
            } else {
                table.serialize_entry(syntax.setting, &values)?;
            }
        }
        if !self.deny.is_empty() {
            table.serialize_entry("deny", &self.deny)?;
        }
        table.serialize_entry("allow_weak_isolation", &self.allow_weak_isolation)?;
        table.serialize_entry("limits", &self.limits)?;
        table.end()
    }
}

impl<'de> Deserialize<'de> for SkillSettings {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for SkillSettings {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut table: A) -> Result<Self, A::Error> {
        // The grants come first, so that a grant's key has its kind's index.
        static KEYS: LazyLock<Vec<&str>> = LazyLock::new(|| {
            let grants = GrantKind::ALL.iter().map(|kind| kind.syntax().setting);
            let others = [
                "allow_weak_isolation",
                "policy",
                "runtime",
                "deny",
                "limits",
                "path",
                "health",
                "sla",
                "standby",
                "weight",
            ];
            grants.chain(others).collect()
        });
        while let Some(index) = table.next_key_seed(KeyIndex(&KEYS))? {
            match KEYS[index] {
                "allow_weak_isolation" => self.allow_weak_isolation = table.next_value()?,
                "policy" => self.policy = table.next_value()?,
                "runtime" => self.runtime = table.next_value()?,
                "deny" => self.deny = table.next_value()?,
                "limits" => self.limits = table.next_value()?,
                "path" => self.path = table.next_value()?,
                "health" => self.health = table.next_value()?,
                "sla" => self.sla = table.next_value()?,
                "standby" => self.standby = table.next_value()?,
                "weight" => self.weight = table.next_value()?,
                _ => {
                    let kind = GrantKind::ALL[index];
                    if kind.syntax().value != ValueType::Switch {
                        for value in table.next_value::<Vec<String>>()? {
                            self.allow(kind, value);
                        }
                    } else if table.next_value()? {
                        self.allow(kind, "");
                    }
                }
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::document::Document;
    use crate::manifest::needs::Needs;

    /// A value that every kind with values accepts, as TOML.
    fn sample(kind: GrantKind) -> &'static str {
        match kind.syntax().value {
            ValueType::Path => "['/srv/a b']",
            ValueType::Name("HOST:PORT") => "['a.example:1']",
            ValueType::Name(_) => "['ptrace']",
            ValueType::Switch => "true",
        }
    }

    fn parse<T: serde::de::DeserializeOwned>(key: &str, kind: GrantKind) -> T {
        let text = format!("{key} = {}", sample(kind));
        Document::new("file", text.as_bytes())
            .unwrap()
            .parse()
            .unwrap()
    }

    #[test]
    fn each_kind_is_asked_for_given_and_stored_alike() {
        for &kind in GrantKind::ALL {
            let asked = parse::<Needs>(kind.syntax().need, kind).all();
            let settings: SkillSettings = parse(kind.syntax().setting, kind);
            assert_eq!(Vec::from_iter(asked.iter().map(Grant::kind)), [kind]);
            assert_eq!(settings.grants().unwrap(), asked);
            assert_eq!(settings.flags(), [kind.flag(&asked[0].value())]);

            let stored = serde_json::to_string(&settings).unwrap();
            assert_eq!(
                serde_json::from_str::<SkillSettings>(&stored).unwrap(),
                settings
            );
        }
    }
}
