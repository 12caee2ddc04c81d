//! Releases, and the aliases that point to them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use semver::Version;
use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use super::row::{body, first};
use super::{Added, Kind, Record, Tx};
use crate::base::id::{SkillId, SkillName, VersionSelector};
use crate::base::{json, text};
use crate::manifest::search_metadata::SearchMetadata;
use crate::policy::Terms;
use crate::result::{Code, Failure};

/// One published version.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Release {
    #[serde(rename = "skill_id")]
    pub skill_id: String,
    #[serde(rename = "version")]
    pub version: Version,
    /// The digest of the release's folder.
    #[serde(rename = "digest")]
    pub digest: String,
    /// The manifest's file name in that folder.
    #[serde(rename = "manifest")]
    pub manifest: String,
    #[serde(rename = "description")]
    pub description: Option<String>,
    #[serde(rename = "blurb", default)]
    pub search_metadata: SearchMetadata,
    /// The permissions that its manifest and its terms require, together.
    #[serde(rename = "permissions")]
    pub permissions: BTreeSet<String>,
    /// Whether its manifest has a probe.
    #[serde(rename = "probed")]
    pub probed: bool,
    #[serde(rename = "published")]
    pub published: i64,
    #[serde(rename = "deprecated")]
    pub deprecated: bool,
    #[serde(rename = "terms")]
    pub terms: Terms,
    #[serde(rename = "added", default, skip_serializing_if = "Option::is_none")]
    pub added: Option<Added>,
}

/// Which releases of one skill id are the stable version and the canary.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Aliases {
    /// A random id, which changes if the skill is removed and published again, perhaps by another author.
    #[serde(rename = "lineage")]
    pub lineage: String,
    #[serde(rename = "stable")]
    pub stable: Version,
    /// The earlier stable versions, the most recent last.
    #[serde(rename = "former")]
    pub former: Vec<Version>,
    #[serde(rename = "canary")]
    pub canary: Option<Canary>,
    /// Present while the stable version is on trial.
    #[serde(rename = "trial", default, skip_serializing_if = "Option::is_none")]
    pub trial: Option<VersionTrial>,
    #[serde(rename = "withdrawn")]
    pub withdrawn: Option<Withdrawn>,
}

/// What is known so far of a version on trial. A schedule is named as a caller.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct VersionTrial {
    /// When its time is over, on the store's clock.
    #[serde(rename = "until")]
    pub until: i64,
    /// The version's most recent calls, and the last calls of the version before it. Neither has a schedule's.
    #[serde(rename = "own")]
    pub own: VecDeque<LatencySample>,
    #[serde(rename = "before")]
    pub before: VecDeque<LatencySample>,
    /// The schedules that were failing when it began, and have not succeeded since.
    #[serde(rename = "failed_before")]
    pub failed_before: BTreeSet<String>,
    /// How many ticks in a row have failed, for each schedule whose last tick did.
    #[serde(rename = "streaks")]
    pub streaks: BTreeMap<String, u32>,
    #[serde(rename = "has_succeeded")]
    pub has_succeeded: bool,
    /// How many ticks have left the version unhealthy.
    #[serde(rename = "crashes")]
    pub crashes: u32,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Canary {
    #[serde(rename = "version")]
    pub version: Version,
    #[serde(rename = "percent")]
    pub percent: u8,
    /// If `percent` is to grow automatically, the minimum time at each step, in milliseconds.
    #[serde(rename = "ramp")]
    pub ramp: Option<i64>,
    /// When the canary got this `percent`.
    #[serde(rename = "since")]
    pub since: i64,
    /// How many calls the canary has had since then.
    #[serde(rename = "calls")]
    pub calls: u32,
    /// The canary's most recent calls.
    #[serde(rename = "own")]
    pub own: VecDeque<LatencySample>,
    /// The stable version's most recent calls.
    #[serde(rename = "stable")]
    pub stable: VecDeque<LatencySample>,
}

/// How many milliseconds a call took to succeed, or `None` if it failed.
pub type LatencySample = Option<u32>;

/// The last canary, if it did not become `stable`, or the last version that was rolled back.
#[derive(Clone, Debug, Deserialize, Serialize, schemars::JsonSchema)]
pub struct Withdrawn {
    #[schemars(with = "String")]
    #[serde(rename = "version")]
    pub version: Version,
    #[serde(rename = "reason")]
    pub reason: String,
}

impl Aliases {
    pub fn in_use(&self) -> (Version, Option<Version>) {
        (
            self.stable.clone(),
            self.canary.as_ref().map(|canary| canary.version.clone()),
        )
    }

    pub fn is_canary(&self, version: &Version) -> bool {
        self.canary
            .as_ref()
            .is_some_and(|canary| canary.version == *version)
    }

    /// Ends the canary, and returns the audit record to append.
    pub fn withdraw(&mut self, id: &str, caller: &str, reason: String) -> Record {
        let version = self
            .canary
            .take()
            .map_or_else(|| self.stable.clone(), |canary| canary.version);
        let record = Record::new(Kind::CanaryWithdrawn, caller)
            .about(id, &version)
            .with(json!({"reason": reason}));
        self.withdrawn = Some(Withdrawn { version, reason });
        record
    }
}

impl Canary {
    /// How many recent calls of the canary, and of the stable version, are compared.
    pub const WINDOW: usize = 200;

    pub fn new(version: Version, percent: u8, ramp: Option<i64>, now: i64) -> Self {
        Self {
            version,
            percent,
            ramp,
            since: now,
            calls: 0,
            own: VecDeque::new(),
            stable: VecDeque::new(),
        }
    }

    pub fn add_sample(samples: &mut VecDeque<LatencySample>, sample: LatencySample) {
        samples.push_back(sample);
        samples.drain(..samples.len().saturating_sub(Self::WINDOW));
    }
}

impl Release {
    /// `ID@VERSION`
    pub fn name(&self) -> String {
        format!("{}@{}", self.skill_id, self.version)
    }

    /// The id under which the registry keeps this release. A script's is that of its skill.
    pub fn owner(&self) -> &str {
        self.added
            .as_ref()
            .map_or(&self.skill_id, |added| &added.name)
    }

    /// Whether its manifest came with its files. One that `add` wrote prints the instructions, or runs a script.
    pub fn has_own_program(&self) -> bool {
        !Path::new(&self.manifest).starts_with(Added::FOLDER)
    }

    /// This release as the skill `id`, which is its own id or that of one of its scripts. A script is never stored.
    pub fn part(self, id: &str) -> Result<Self, Failure> {
        let Some(added) = self.added.as_ref().filter(|added| added.name != id) else {
            return Ok(self);
        };
        let script = id.rsplit('.').next().unwrap_or_default();
        let Some(manifest) = added.scripts.get(script).cloned() else {
            let hint = text::did_you_mean(script, added.scripts.keys().map(String::as_str));
            return Err(Code::SKILL_NOT_FOUND
                .because(format!("{} has no script {script:?}{hint}", self.name()))
                .suggest(format!("`sandbox show {}` lists its scripts.", added.name)));
        };
        Ok(Self {
            skill_id: id.into(),
            manifest,
            ..self
        })
    }

    /// The failure for files that are not those that were published. `files` says where they are.
    pub(super) fn damaged(&self, files: &str) -> Failure {
        let name = self.name();
        let restore = match &self.added {
            Some(added) => format!("`sandbox update {}`", added.name),
            None => "`sandbox publish` the same folder with the same grants".into(),
        };
        Code::INVALID_MANIFEST
            .because(format!(
                "{name} is damaged: {files} are missing, or have another digest"
            ))
            .suggest(format!(
                "To restore them, {restore}. Or `sandbox remove {}@{}`.",
                self.owner(),
                self.version
            ))
    }

    pub fn health_key(&self) -> PathBuf {
        self.name().into()
    }
}

impl Tx<'_> {
    /// The release that `name` refers to. It ignores a canary's share of the calls to `stable`.
    pub fn find_release(&self, name: &SkillName, aliases: &Aliases) -> Result<Release, Failure> {
        let id = name.id.as_str();
        let found = match &name.selector {
            VersionSelector::Exact(version) => self.release(id, version)?,
            VersionSelector::Stable => self.release(id, &aliases.stable)?,
            VersionSelector::Canary => aliases
                .canary
                .as_ref()
                .map_or(Ok(None), |canary| self.release(id, &canary.version))?,
            VersionSelector::Highest(series) => self.releases(id)?.into_iter().rfind(|release| {
                !release.deprecated
                    && series
                        .as_ref()
                        .is_none_or(|series| series.matches(&release.version))
            }),
        };
        let message = match found {
            Some(release)
                if !release.deprecated || matches!(name.selector, VersionSelector::Exact(_)) =>
            {
                return Ok(release);
            }
            Some(release) => format!(
                "{name} would be {}, which is deprecated, and so is called only by that version",
                release.version
            ),
            None => format!("there is no {name}"),
        };
        Err(Code::SKILL_NOT_FOUND
            .because(message)
            .suggest(format!("`sandbox show {id}` lists its versions.")))
    }

    pub fn aliases(&self, id: &str) -> Result<Option<Aliases>, Failure> {
        self.lock("aliases", id)?;
        self.one("SELECT body FROM aliases WHERE skill_id = ?", &[&id], body)
    }

    /// The added skill that `name` would be a script of, with the same choice of version. If there is none, or a skill is
    /// published under that very id, it is `name` itself.
    pub fn owner_of(&self, name: &SkillName) -> Result<SkillName, Failure> {
        if let Some(parent) = name.parent()
            && self.aliases(name.id.as_str())?.is_none()
            && self
                .stable_release(parent.id.as_str())?
                .is_some_and(|stable| stable.added.is_some())
        {
            return Ok(parent);
        }
        Ok(name.clone())
    }

    pub fn stable_release(&self, id: &str) -> Result<Option<Release>, Failure> {
        match self.aliases(id)? {
            Some(aliases) => self.release(id, &aliases.stable),
            None => Ok(None),
        }
    }

    /// Like [`Self::aliases`], but an unknown id is an error, which may suggest another skill's id.
    pub fn require_aliases(&self, id: &SkillId) -> Result<Aliases, Failure> {
        if let Some(aliases) = self.aliases(id.as_str())? {
            return Ok(aliases);
        }
        let ids: Vec<String> = self.all("SELECT skill_id FROM aliases", &[], first)?;
        Err(not_found(
            id,
            &text::did_you_mean(id.as_str(), ids.iter().map(String::as_str)),
        ))
    }

    /// Like [`Self::require_aliases`], but suggests no other id. It is for a caller who may not see every skill.
    pub fn require_aliases_without_hint(&self, id: &SkillId) -> Result<Aliases, Failure> {
        self.aliases(id.as_str())?.ok_or_else(|| not_found(id, ""))
    }

    /// Every skill's id and aliases, ordered by id.
    pub fn all_aliases(&self) -> Result<Vec<(String, Aliases)>, Failure> {
        self.all(
            "SELECT body, skill_id FROM aliases ORDER BY skill_id",
            &[],
            |row| Ok((row.get(1)?, body(row)?)),
        )
    }

    pub fn set_aliases(&self, id: &str, aliases: &Aliases) -> Result<(), Failure> {
        self.run(
            "INSERT INTO aliases VALUES (?, ?) ON CONFLICT (skill_id) DO UPDATE SET body = excluded.body",
            &[&id, &json::to_string(aliases)],
        )
        .map(drop)
    }

    pub fn remove_aliases(&self, id: &str) -> Result<(), Failure> {
        self.run("DELETE FROM aliases WHERE skill_id = ?", &[&id])
            .map(drop)
    }

    pub fn release(&self, id: &str, version: &Version) -> Result<Option<Release>, Failure> {
        self.one(
            "SELECT body FROM releases WHERE skill_id = ? AND version = ?",
            &[&id, &version.to_string()],
            body,
        )
    }

    /// A skill's releases, lowest version first.
    pub fn releases(&self, id: &str) -> Result<Vec<Release>, Failure> {
        let mut releases: Vec<Release> =
            self.all("SELECT body FROM releases WHERE skill_id = ?", &[&id], body)?;
        releases.sort_by(|one, other| one.version.cmp(&other.version));
        Ok(releases)
    }

    pub fn all_releases(&self) -> Result<Vec<Release>, Failure> {
        let mut all = Vec::new();
        for (id, _) in self.all_aliases()? {
            all.extend(self.releases(&id)?);
        }
        Ok(all)
    }

    pub fn set_release(&self, release: &Release) -> Result<(), Failure> {
        let sql = "INSERT INTO releases VALUES (?, ?, ?, ?) ON CONFLICT (skill_id, version) DO UPDATE SET digest = excluded.digest, body = excluded.body";
        self.run(
            sql,
            &[
                &release.skill_id,
                &release.version.to_string(),
                &release.digest,
                &json::to_string(release),
            ],
        )
        .map(drop)
    }

    pub fn remove_release(&self, release: &Release) -> Result<(), Failure> {
        self.run(
            "DELETE FROM releases WHERE skill_id = ? AND version = ?",
            &[&release.skill_id, &release.version.to_string()],
        )?;
        for script in release.added.iter().flat_map(Added::script_ids) {
            self.remove_health(&release.clone().part(&script)?.health_key())?;
        }
        self.remove_health(&release.health_key())
    }

    /// A number that changes whenever the stable versions may have. It is random, so that another store, or this one
    /// after a restore, does not come to the same number with other skills.
    pub fn catalog_revision(&self) -> Result<i64, Failure> {
        Ok(self
            .one("SELECT number FROM edition", &[], first)?
            .unwrap_or_default())
    }

    pub(super) fn bump_catalog_revision(&self) -> Result<(), Failure> {
        let number = Uuid::new_v4().as_u64_pair().1 as i64;
        self.run("UPDATE edition SET number = ?", &[&number])
            .map(drop)
    }

    /// Whether any release has this folder. Several can, because a folder may hold several manifests.
    pub fn is_digest_used(&self, digest: &str) -> Result<bool, Failure> {
        Ok(self
            .one(
                "SELECT 1 FROM releases WHERE digest = ? LIMIT 1",
                &[&digest],
                |_| Ok(()),
            )?
            .is_some())
    }
}

fn not_found(id: &SkillId, hint: &str) -> Failure {
    let failure =
        Code::SKILL_NOT_FOUND.because(format!("no published skill has the id \"{id}\"{hint}"));
    failure.suggest(format!("For a folder, write its path with a slash: ./{id}"))
}
