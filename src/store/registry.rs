//! Published versions, and the names that lead to them.

use std::collections::{BTreeSet, VecDeque};
use std::path::PathBuf;

use semver::Version;
use serde::{Deserialize, Serialize};

use serde_json::json;

use super::tx::first;
use super::{Kind, Record, Tx, body};
use crate::base::id::{SkillId, SkillName, Which};
use crate::base::{json, text};
use crate::manifest::blurb::Blurb;
use crate::policy::Terms;
use crate::result::{Code, Failure};

/// One published version.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Release {
    pub skill_id: String,
    pub version: Version,
    /// Of its folder.
    pub digest: String,
    /// The name of its manifest there.
    pub manifest: String,
    pub description: Option<String>,
    #[serde(default)]
    pub blurb: Blurb,
    /// Those of its manifest and its terms together.
    pub permissions: BTreeSet<String>,
    /// Whether its manifest has a probe.
    pub probed: bool,
    pub published: i64,
    pub deprecated: bool,
    pub terms: Terms,
}

/// What there is for each id.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Aliases {
    /// It changes if the id is removed and published again, perhaps by another author.
    pub lineage: String,
    pub stable: Version,
    /// What `stable` was before, the most recent last.
    pub former: Vec<Version>,
    pub canary: Option<Canary>,
    pub withdrawn: Option<Withdrawn>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Canary {
    pub version: Version,
    pub percent: u8,
    /// The least time at each share, if it is to gain more by itself.
    pub ramp: Option<i64>,
    /// When it got this share, and its calls since.
    pub since: i64,
    pub calls: u32,
    /// Its last calls, and those of `stable`.
    pub own: VecDeque<Sample>,
    pub stable: VecDeque<Sample>,
}

/// How many milliseconds a call took to succeed, or `None` if it failed.
pub type Sample = Option<u32>;

/// The last canary, if it did not become `stable`.
#[derive(Clone, Debug, Deserialize, Serialize, schemars::JsonSchema)]
pub struct Withdrawn {
    #[schemars(with = "String")]
    pub version: Version,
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

    /// Ends the canary, and returns the record of that.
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
    /// How many calls of each side are compared.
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

    pub fn add(side: &mut VecDeque<Sample>, sample: Sample) {
        side.push_back(sample);
        side.drain(..side.len().saturating_sub(Self::WINDOW));
    }
}

impl Release {
    /// `ID@VERSION`
    pub fn name(&self) -> String {
        format!("{}@{}", self.skill_id, self.version)
    }

    pub fn health_key(&self) -> PathBuf {
        self.name().into()
    }
}

impl Tx<'_> {
    /// The version that `name` means, leaving aside a canary's share of `stable`.
    pub fn find(&self, name: &SkillName, aliases: &Aliases) -> Result<Release, Failure> {
        let id = name.id.as_str();
        let found = match &name.which {
            Which::Exact(version) => self.release(id, version)?,
            Which::Stable => self.release(id, &aliases.stable)?,
            Which::Canary => aliases
                .canary
                .as_ref()
                .map_or(Ok(None), |canary| self.release(id, &canary.version))?,
            Which::Highest(series) => self.releases(id)?.into_iter().rfind(|release| {
                !release.deprecated
                    && series
                        .as_ref()
                        .is_none_or(|series| series.matches(&release.version))
            }),
        };
        let message = match found {
            Some(release) if !release.deprecated || matches!(name.which, Which::Exact(_)) => {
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

    /// As `aliases`, for an id that must be there. The error may name another skill.
    pub fn known(&self, id: &SkillId) -> Result<Aliases, Failure> {
        if let Some(aliases) = self.aliases(id.as_str())? {
            return Ok(aliases);
        }
        let ids: Vec<String> = self.all("SELECT skill_id FROM aliases", &[], first)?;
        Err(unknown(
            id,
            &text::did_you_mean(id.as_str(), ids.iter().map(String::as_str)),
        ))
    }

    /// The same for a caller who may not know of every skill.
    pub fn known_quietly(&self, id: &SkillId) -> Result<Aliases, Failure> {
        self.aliases(id.as_str())?.ok_or_else(|| unknown(id, ""))
    }

    /// In the order of their ids.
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

    /// Lowest first.
    pub fn releases(&self, id: &str) -> Result<Vec<Release>, Failure> {
        let mut releases: Vec<Release> =
            self.all("SELECT body FROM releases WHERE skill_id = ?", &[&id], body)?;
        releases.sort_by(|one, other| one.version.cmp(&other.version));
        Ok(releases)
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
        self.forget_health(&release.health_key())
    }

    /// A number that changes when the stable versions may have.
    pub fn edition(&self) -> Result<i64, Failure> {
        Ok(self
            .one("SELECT number FROM edition", &[], first)?
            .unwrap_or_default())
    }

    pub(super) fn next_edition(&self) -> Result<(), Failure> {
        self.run("UPDATE edition SET number = number + 1", &[])
            .map(drop)
    }

    /// Whether any version has these files. A folder may hold several manifests.
    pub fn uses(&self, digest: &str) -> Result<bool, Failure> {
        Ok(self
            .one(
                "SELECT 1 FROM releases WHERE digest = ? LIMIT 1",
                &[&digest],
                |_| Ok(()),
            )?
            .is_some())
    }
}

fn unknown(id: &SkillId, hint: &str) -> Failure {
    let failure =
        Code::SKILL_NOT_FOUND.because(format!("no published skill has the id \"{id}\"{hint}"));
    failure.suggest(format!("For a folder, write its path with a slash: ./{id}"))
}
