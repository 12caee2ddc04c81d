//! `sandbox list` and `sandbox show`.

use clap::Args;
use semver::Version;
use serde_json::json;

use super::installing::print_needs;
use super::output::print_line;
use super::table::{self, or_dash};
use super::target::{self, TokenFlag};
use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::author::asks;
use crate::base::id::SkillName;
use crate::base::units::Unit;
use crate::base::{clock, text};
use crate::install::{Stored, address};
use crate::policy::Grants;
use crate::registry::open_release;
use crate::result::Failure;

#[derive(Args)]
#[command(after_help = "Examples:\n  sandbox list\n  sandbox list --all --json")]
pub struct List {
    /// With what is deprecated
    #[arg(long)]
    all: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    token: TokenFlag,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox show weather.forecast\n  sandbox show weather.forecast@1.2.0 --json"
)]
pub struct Show {
    /// A published ID, or ID@VERSION
    #[arg(value_parser = target::name)]
    skill: SkillName,
    /// Print a JSON object, with the schemas
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    token: TokenFlag,
}

impl List {
    pub fn main(self) -> Result<(), Failure> {
        let listings = self.token.with_session(|session| session.list(self.all))?;
        table::list(
            self.json,
            &listings,
            [
                "SKILL",
                "STABLE",
                "CANARY",
                "LATEST",
                "HEALTH",
                "DESCRIPTION",
            ],
            |listing| {
                let description = listing
                    .description
                    .as_deref()
                    .and_then(|words| words.lines().next());
                [
                    listing.skill_id.clone(),
                    version(listing),
                    or_dash(canary(listing)),
                    or_dash(listing.latest.as_ref()),
                    listing.health.name().into(),
                    or_dash(description.map(|words| text::shorten(words, 60))),
                ]
            },
        )
    }
}

impl Show {
    pub fn main(self) -> Result<(), Failure> {
        self.token.with_session(|session| self.print(session))
    }

    fn print(&self, session: &AdminSession) -> Result<(), Failure> {
        let details = session.details(&self.skill)?;
        let release = &session.release(&self.skill)?;
        let listing = &details.listing;
        let (source, grants) = open_release(
            &session.supervisor.host,
            session.store,
            release,
            &Grants::new(),
        )?;
        let scripts = session.scripts(listing)?;
        let scripts = Vec::from_iter(scripts.into_iter().map(|script| script.skill_id));
        // Only an admin may see what the skill can reach on the host, and where it came from.
        let added = if session.caller.is_admin() {
            listing.added()
        } else {
            None
        };
        let flags = session.caller.is_admin().then(|| grants.own_flags());
        let stored = added.map(|_| Stored::read(session, release)).transpose()?;
        if self.json {
            let mut all = json!(details);
            if let Some(flags) = flags {
                all["grants"] = json!(flags);
                all["audit_fields"] = json!(release.terms.audit_fields);
                all["share_duplicates"] = json!(release.terms.share_duplicates);
            }
            if listing.added().is_some() {
                all["scripts"] = json!(scripts);
            }
            if let Some(added) = added {
                all["source"] = json!(added.origin.source);
                all["commit"] = json!(added.commit);
            }
            return table::json(&all);
        }
        let joined = |items: Vec<String>, between| (!items.is_empty()).then(|| items.join(between));
        let versions =
            |versions: &[Version]| joined(versions.iter().map(Version::to_string).collect(), ", ");
        let rows = [
            (
                "Skill",
                Some(format!("{} {}", listing.skill_id, version(listing))),
            ),
            ("Description", listing.description.clone()),
            ("Health", Some(listing.health.name().into())),
            ("Published", Some(clock::timestamp(release.published))),
            (
                "Source",
                added.map(|added| address::arguments(&added.origin, &added.path)),
            ),
            ("Commit", added.and_then(|added| added.commit.clone())),
            (
                "Packages",
                stored
                    .as_ref()
                    .and_then(|stored| joined(stored.requirements.names(), ", ")),
            ),
            ("Scripts", joined(scripts, ", ")),
            ("Digest", Some(release.digest.clone())),
            (
                "Permissions",
                joined(release.permissions.iter().cloned().collect(), ", "),
            ),
            (
                "Audit fields",
                joined(release.terms.audit_fields.iter().cloned().collect(), ", "),
            ),
            (
                "Duplicates",
                release
                    .terms
                    .share_duplicates
                    .then(|| "shared among callers".into()),
            ),
            ("Grants", flags.and_then(|flags| joined(flags, " "))),
            (
                "Suggested timeout",
                details
                    .suggested_timeout_ms
                    .map(|time| format!("{}, from its recorded calls", Unit::Time.show(time))),
            ),
            (
                "Stable",
                Some(format!(
                    "{}{}",
                    listing.stable,
                    if listing.on_trial { ", on trial" } else { "" }
                )),
            ),
            ("Canary", canary(listing)),
            (
                "Withdrawn",
                listing
                    .withdrawn
                    .as_ref()
                    .map(|withdrawn| format!("{}, as {}", withdrawn.version, withdrawn.reason)),
            ),
            ("Versions", versions(&listing.versions)),
            ("Deprecated", versions(&listing.deprecated_versions)),
        ];
        table::print(
            rows.into_iter()
                .filter_map(|(name, value)| Some([name.into(), value?])),
        );
        if session.caller.is_admin() {
            print_line("");
            asks::describe(&source.manifest, &grants)?
                .iter()
                .for_each(|sentence| print_line(sentence));
        }
        if let Some(stored) = stored {
            print_needs(release, &stored.needs);
        }
        Ok(())
    }
}

fn version(listing: &Listing) -> String {
    format!(
        "{}{}",
        listing.version,
        if listing.deprecated {
            " (deprecated)"
        } else {
            ""
        }
    )
}

fn canary(listing: &Listing) -> Option<String> {
    listing.canary.as_ref().map(|canary| {
        format!(
            "{} at {}%{}",
            canary.version,
            canary.percent,
            if canary.ramp { ", ramping" } else { "" }
        )
    })
}
