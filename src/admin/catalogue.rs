//! What is published, as far as the caller may call it.

use semver::Version;
use serde::Serialize;

use super::Desk;
use crate::call::Health;
use crate::failure::Failure;
use crate::skill::id::SkillName;
use crate::store::{Aliases, Release, Tx, Withdrawn};

/// One skill. Its `version`, and what follows from that, is `stable` unless another was named.
#[derive(Serialize)]
pub struct Listing {
    pub skill_id: String,
    pub version: Version,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub health: Health,
    pub deprecated: bool,
    pub stable: Version,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latest: Option<Version>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<Share>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub withdrawn: Option<Withdrawn>,
    pub versions: Vec<Version>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deprecated_versions: Vec<Version>,
    #[serde(skip)]
    pub release: Release,
}

#[derive(Serialize)]
pub struct Share {
    pub version: Version,
    pub percent: u8,
    pub ramp: bool,
}

impl Desk<'_> {
    pub fn list(&self, with_deprecated: bool) -> Result<Vec<Listing>, Failure> {
        self.store.look(|tx| {
            let mut listings = Vec::new();
            for (id, aliases) in tx.all_aliases()? {
                let stable = tx.release(&id, &aliases.stable)?.filter(|stable| {
                    stable
                        .permissions
                        .iter()
                        .all(|name| self.caller.holds(name))
                });
                let listing = stable
                    .map(|stable| listing(tx, aliases, stable, with_deprecated))
                    .transpose()?;
                listings.extend(listing.filter(|listing| with_deprecated || !listing.deprecated));
            }
            Ok(listings)
        })
    }

    pub fn show(&self, name: &SkillName) -> Result<Listing, Failure> {
        self.store.look(|tx| {
            let aliases = if self.caller.is_admin() {
                tx.known(&name.id)?
            } else {
                tx.known_quietly(&name.id)?
            };
            // A skill whose stable version is deprecated can still be looked at.
            let stable = name
                .is_bare()
                .then(|| tx.release(name.id.as_str(), &aliases.stable))
                .transpose()?
                .flatten();
            let release = stable.map_or_else(|| tx.find(name, &aliases), Ok)?;
            self.caller
                .require(&release.permissions, &format!("see {}", name.id))?;
            listing(tx, aliases, release, true)
        })
    }
}

fn listing(
    tx: &Tx,
    aliases: Aliases,
    release: Release,
    with_deprecated: bool,
) -> Result<Listing, Failure> {
    let all = tx.releases(&release.skill_id)?;
    let versions = |deprecated| {
        all.iter()
            .filter(move |other| other.deprecated == deprecated)
            .map(|other| other.version.clone())
    };
    let is_out = tx
        .health(&release.health_key())?
        .is_some_and(|health| health.standing.outage.is_some());
    Ok(Listing {
        skill_id: release.skill_id.clone(),
        version: release.version.clone(),
        description: release.description.clone(),
        health: if is_out {
            Health::Unhealthy
        } else {
            Health::Healthy
        },
        deprecated: release.deprecated,
        stable: aliases.stable,
        latest: versions(false).next_back(),
        canary: aliases.canary.map(|canary| Share {
            version: canary.version,
            percent: canary.percent,
            ramp: canary.ramp.is_some(),
        }),
        withdrawn: aliases.withdrawn,
        versions: versions(false).collect(),
        deprecated_versions: versions(true).filter(|_| with_deprecated).collect(),
        release,
    })
}
