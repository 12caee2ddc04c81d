//! Changing what a published skill is granted.

use serde_json::json;

use super::session::AdminSession;
use super::versions::named_releases;
use crate::base::id::SkillName;
use crate::exec::process::view::Layout;
use crate::policy::{Grants, Terms};
use crate::result::{Code, Failure};
use crate::store::{Kind, Release, Tx};

pub enum GrantChange {
    Give(Terms),
    Revoke(Terms),
    RevokeAll,
}

impl AdminSession<'_> {
    /// `grants` as they are stored, if a skill can be given them.
    pub fn checked_terms(&self, grants: &Grants) -> Result<Terms, Failure> {
        let host = &self.supervisor.host;
        let granted = grants.decide_without_manifest()?;
        Layout::new(&granted, None, host)?;
        let config = host.config()?;
        let mut clients = granted.clients.iter();
        if let Some(client) = clients.find(|client| !config.clients.contains_key(client)) {
            return Err(Code::INVALID_CONFIG
                .because(format!("there is no client called {client}"))
                .suggest(format!("Define it first: sandbox client add {client} URL")));
        }
        let terms = grants.to_terms();
        terms.map_err(|message| Code::INVALID_CONFIG.because(message))
    }

    /// Changes the versions that `name` means, and returns the last of them. For an added skill that is every version, so
    /// that a rollback brings back no grant that was revoked.
    pub fn grant(&self, name: &SkillName, change: &GrantChange) -> Result<Release, Failure> {
        self.change("change a skill's grants", Some(name.id.as_str()), |tx| {
            let releases = releases_to_change(tx, name)?;
            if let GrantChange::Revoke(less) = change {
                check_is_granted(&releases, less)?;
            }
            let mut changed = Vec::new();
            for mut release in releases {
                let before = release.terms.clone();
                match change {
                    GrantChange::Give(more) => release.terms.grant(more),
                    GrantChange::Revoke(less) => release.terms.revoke(less),
                    GrantChange::RevokeAll => release.terms.revoke(&before),
                }
                if release.terms != before {
                    tx.set_release(&release)?;
                    let record = self.record(Kind::Grant);
                    let record = record.about(&release.skill_id, &release.version);
                    tx.append(record.with(json!({"grants": release.terms.grants.flags()})))?;
                }
                changed.push(release);
            }
            let none = || Code::SKILL_NOT_FOUND.because(format!("there is no {name}"));
            changed.pop().ok_or_else(none)
        })
    }
}

fn releases_to_change(tx: &Tx, name: &SkillName) -> Result<Vec<Release>, Failure> {
    let owner = tx.owner_of(name)?.id;
    if owner != name.id {
        return Err(Code::CHANGE_REFUSED
            .because(format!("the scripts of {owner} share its grants"))
            .suggest(format!("Name the skill: sandbox grant {owner}")));
    }
    let named = named_releases(tx, name, &tx.require_aliases(&name.id)?)?;
    if named.iter().any(|release| release.added.is_some()) {
        return tx.releases(name.id.as_str());
    }
    Ok(named)
}

/// A misspelt flag must not look like a grant that was taken away.
fn check_is_granted(releases: &[Release], less: &Terms) -> Result<(), Failure> {
    let mut absent = less.grants.clone();
    for release in releases {
        absent.remove(&release.terms.grants);
    }
    match (releases.last(), absent.flags()) {
        (Some(release), flags) if !flags.is_empty() => {
            let id = &release.skill_id;
            Err(Code::CHANGE_REFUSED
                .because(format!("{id} was not granted {}", flags.join(" ")))
                .suggest(format!("`sandbox grant {id}` lists its grants.")))
        }
        _ => Ok(()),
    }
}
