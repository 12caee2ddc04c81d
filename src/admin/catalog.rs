//! The skills that a caller may call: the published ones, and those in a server's folders.

use std::collections::BTreeSet;
use std::path::Path;

use schemars::JsonSchema;
use semver::Version;
use serde::Serialize;

use super::session::AdminSession;
use crate::base::id::SkillName;
use crate::base::{clock, stats};
use crate::manifest::Source;
use crate::manifest::folder::Folder;
use crate::manifest::search_metadata::SearchMetadata;
use crate::policy::Grants;
use crate::policy::granted::Granted;
use crate::registry::Skill;
use crate::registry::card::Card;
use crate::registry::{open_release, read_release};
use crate::result::{Code, Failure, Health};
use crate::store::{Added, Aliases, Filter, Kind, Release, Tx, Withdrawn};

/// One skill. `version`, and the fields that depend on it, are the stable version's unless another was named.
#[derive(Serialize, JsonSchema)]
pub struct Listing {
    pub skill_id: String,
    #[schemars(with = "String")]
    pub version: Version,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub health: Health,
    pub permissions: BTreeSet<String>,
    pub deprecated: bool,
    #[schemars(with = "String")]
    pub stable: Version,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub latest: Option<Version>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<CanaryShare>,
    /// Whether the stable version is on trial.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub on_trial: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub withdrawn: Option<Withdrawn>,
    #[schemars(with = "Vec<String>")]
    pub versions: Vec<Version>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Option<Vec<String>>")]
    pub deprecated_versions: Vec<Version>,
    /// Whether calls are refused now: the version is unhealthy, and its trial is not due.
    #[serde(skip)]
    pub is_refusing: bool,
    #[serde(skip)]
    pub origin: Origin,
}

pub enum Origin {
    Published(Box<Release>),
    Served(Skill),
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Share")]
pub struct CanaryShare {
    #[schemars(with = "String")]
    pub version: Version,
    pub percent: u8,
    pub ramp: bool,
}

/// Everything that is known about one version.
#[derive(Serialize, JsonSchema)]
pub struct Details {
    #[serde(flatten)]
    pub listing: Listing,
    #[serde(flatten)]
    pub card: Card,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub published: Option<String>,
    /// A timeout that suits the version's recorded calls, once there are enough of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suggested_timeout_ms: Option<u64>,
}

impl AdminSession<'_> {
    /// The skills that the caller may call, ordered by id. A published skill hides a served folder with its id.
    pub fn list(&self, with_deprecated: bool) -> Result<Vec<Listing>, Failure> {
        self.store.read_or_empty(|tx| {
            let mut listings = Vec::new();
            for skill in self.supervisor.registry.served.all() {
                if tx.aliases(skill.id())?.is_none() {
                    listings.push(served_listing(tx, skill)?);
                }
            }
            for (id, aliases) in tx.all_aliases()? {
                if let Some(stable) = tx.release(&id, &aliases.stable)?
                    && (with_deprecated || !stable.deprecated)
                {
                    listings.push(published_listing(tx, aliases, stable, with_deprecated)?);
                }
            }
            listings.retain(|listing| {
                listing
                    .permissions
                    .iter()
                    .all(|name| self.caller.holds(name))
            });
            listings.sort_by(|one, other| one.skill_id.cmp(&other.skill_id));
            Ok(listings)
        })
    }

    pub fn find(&self, name: &SkillName) -> Result<Listing, Failure> {
        let served = self
            .supervisor
            .registry
            .served
            .get(name.id.as_str())
            .and_then(Result::ok)
            .filter(|skill| {
                name.selector
                    .matches(&skill.definition.source.manifest.version.0)
            });
        let listing = self.store.read_or_empty(|tx| {
            if let (Some(skill), None) = (served, tx.aliases(name.id.as_str())?) {
                return served_listing(tx, skill);
            }
            let part = name.id.as_str();
            let name = &tx.owner_of(name)?;
            let aliases = if self.caller.is_admin() {
                tx.require_aliases(&name.id)?
            } else {
                tx.require_aliases_without_hint(&name.id)?
            };
            // A skill is still shown when its stable version is deprecated, which `Tx::find_release` would refuse.
            let stable = if name.is_unversioned() {
                tx.release(name.id.as_str(), &aliases.stable)?
            } else {
                None
            };
            let release = match stable {
                Some(stable) => stable,
                None => tx.find_release(name, &aliases)?,
            };
            published_listing(tx, aliases, release.part(part)?, true)
        })?;
        let listing = self.with_own_manifest(listing)?;
        self.caller
            .require(&listing.permissions, &format!("see {}", name.id))?;
        Ok(listing)
    }

    /// A script's listing begins as that of its skill. This gives it what its own manifest says.
    fn with_own_manifest(&self, mut listing: Listing) -> Result<Listing, Failure> {
        if let Some(script) = listing
            .release()
            .filter(|release| release.owner() != release.skill_id)
        {
            let manifest = self.source(script)?.manifest;
            listing.description = manifest.description.map(|text| text.trim_end().into());
            listing.permissions.extend(manifest.permissions);
        }
        Ok(listing)
    }

    /// The scripts of an added skill that the caller may call. Each one's description has its usage.
    pub fn scripts(&self, listing: &Listing) -> Result<Vec<Listing>, Failure> {
        let mut scripts = Vec::new();
        for id in listing.added().into_iter().flat_map(Added::script_ids) {
            let name = format!("{id}@{}", listing.version).try_into();
            match self.find(&name.map_err(|reason| Code::INTERNAL.because(reason))?) {
                // A published skill may have taken the script's id.
                Ok(script) if script.added().is_some() => scripts.push(script),
                Err(failure) if failure.is(Code::STORE_UNAVAILABLE) => return Err(failure),
                Ok(_) | Err(_) => {}
            }
        }
        Ok(scripts)
    }

    /// Like `find`, for a skill that must be published.
    pub fn release(&self, name: &SkillName) -> Result<Release, Failure> {
        match self.find(name)?.origin {
            Origin::Published(release) => Ok(*release),
            Origin::Served(_) => {
                Err(Code::SKILL_NOT_FOUND.because(format!("{name} is not published")))
            }
        }
    }

    pub fn source(&self, release: &Release) -> Result<Source, Failure> {
        self.store.check_files(release)?;
        read_release(&self.store.release_folder(release), release)
    }

    pub fn details(&self, name: &SkillName) -> Result<Details, Failure> {
        let listing = self.find(name)?;
        let release = listing.release();
        Ok(Details {
            card: self.card(&listing)?,
            digest: release.map(|release| release.digest.clone()),
            published: release.map(|release| clock::timestamp(release.published)),
            suggested_timeout_ms: self
                .store
                .read_or_empty(|tx| suggest_timeout(tx, &listing))?,
            listing,
        })
    }

    pub fn card(&self, listing: &Listing) -> Result<Card, Failure> {
        match &listing.origin {
            Origin::Served(skill) => Ok(Card::of_loaded(&skill.definition)),
            Origin::Published(release) => {
                let (source, grants) =
                    open_release(&self.supervisor.host, self.store, release, &Grants::new())?;
                let granted = grants.decide(&source.manifest.limits, &source.manifest.needs);
                Ok(Card::of_source(&source, granted.ok().as_ref()))
            }
        }
    }

    /// The skill's files.
    pub fn folder(&self, listing: &Listing) -> Result<Folder, Failure> {
        let path = match &listing.origin {
            Origin::Served(skill) => skill.definition.source.folder.path.clone(),
            Origin::Published(release) => self.source(release)?.folder.path,
        };
        Ok(Folder { path })
    }

    /// What the operator has granted the skill, whatever its manifest asks for.
    pub fn granted(&self, listing: &Listing) -> Result<Granted, Failure> {
        let release = listing.release().ok_or_else(|| {
            Code::SKILL_NOT_FOUND.because(format!("{} is not published", listing.skill_id))
        })?;
        let grants = self
            .supervisor
            .registry
            .grants_of(release, &Grants::new())?;
        grants.decide_without_manifest()
    }

    /// The text of the `SKILL.md` beside the skill's manifest.
    pub fn instructions(&self, listing: &Listing) -> Option<String> {
        let bytes = self.folder(listing).ok()?.read(Path::new("SKILL.md")).ok();
        crate::base::text::decode(&bytes?).ok().map(String::from)
    }
}

impl Listing {
    pub fn search_metadata(&self) -> SearchMetadata {
        match &self.origin {
            Origin::Published(release) => release.search_metadata.clone(),
            Origin::Served(skill) => SearchMetadata::of(&skill.definition.source.manifest),
        }
    }

    /// Set for an added skill, and for each of its scripts.
    pub fn added(&self) -> Option<&Added> {
        self.release()?.added.as_ref()
    }

    pub fn release(&self) -> Option<&Release> {
        match &self.origin {
            Origin::Published(release) => Some(release),
            Origin::Served(_) => None,
        }
    }
}

fn published_listing(
    tx: &Tx,
    aliases: Aliases,
    release: Release,
    with_deprecated: bool,
) -> Result<Listing, Failure> {
    let all = tx.releases(release.owner())?;
    let versions = |deprecated| {
        all.iter()
            .filter(move |other| other.deprecated == deprecated)
            .map(|other| other.version.clone())
    };
    let (health, is_refusing) = health(tx, &release.health_key(), Some(&release.digest))?;
    Ok(Listing {
        skill_id: release.skill_id.clone(),
        version: release.version.clone(),
        description: release.description.clone(),
        health,
        is_refusing,
        permissions: release.permissions.clone(),
        deprecated: release.deprecated,
        stable: aliases.stable,
        latest: versions(false).next_back(),
        canary: aliases.canary.map(|canary| CanaryShare {
            version: canary.version,
            percent: canary.percent,
            ramp: canary.ramp.is_some(),
        }),
        on_trial: aliases.trial.is_some(),
        withdrawn: aliases.withdrawn,
        versions: versions(false).collect(),
        deprecated_versions: if with_deprecated {
            versions(true).collect()
        } else {
            Vec::new()
        },
        origin: Origin::Published(Box::new(release)),
    })
}

fn served_listing(tx: &Tx, skill: Skill) -> Result<Listing, Failure> {
    let manifest = &skill.definition.source.manifest;
    let version = &skill.definition.source.manifest.version.0;
    let (health, is_refusing) = health(
        tx,
        skill.definition.health_key(),
        skill.definition.digest.as_ref(),
    )?;
    Ok(Listing {
        skill_id: skill.id().into(),
        version: version.clone(),
        description: SearchMetadata::description(manifest),
        health,
        is_refusing,
        permissions: manifest.permissions.iter().cloned().collect(),
        deprecated: false,
        stable: version.clone(),
        latest: Some(version.clone()),
        canary: None,
        on_trial: false,
        withdrawn: None,
        versions: vec![version.clone()],
        deprecated_versions: Vec::new(),
        origin: Origin::Served(skill),
    })
}

/// A version's health, and whether its calls are refused now. A health record for other content is ignored.
fn health(tx: &Tx, key: &Path, digest: Option<&String>) -> Result<(Health, bool), Failure> {
    let record = tx
        .health(key)?
        .filter(|record| Some(&record.content_digest) == digest);
    Ok(record
        .and_then(|record| record.state.outage)
        .map_or((Health::Healthy, false), |outage| {
            (Health::Unhealthy, outage.is_in_force(clock::now()))
        }))
}

/// Three times the p99 duration of the version's latest successes, in milliseconds, rounded up to whole seconds.
fn suggest_timeout(tx: &Tx, listing: &Listing) -> Result<Option<u64>, Failure> {
    const MIN_CALLS: usize = 20;
    let filter = Filter {
        skill: Some(listing.skill_id.clone()),
        version: Some(listing.version.to_string()),
        kind: Some(Kind::Call),
        status: Some("success".into()),
        limit: Some(1000),
        ..Filter::default()
    };
    let calls = tx
        .records(&filter)?
        .into_iter()
        .filter(|record| record.attempts == Some(1));
    let times: Vec<_> = calls.filter_map(|record| record.duration_ms).collect();
    if times.len() < MIN_CALLS {
        return Ok(None);
    }
    let p99 = stats::percentile(times, 99);
    Ok(p99.map(|p99| (p99 * 3.0 / 1000.0).ceil() as u64 * 1000))
}
