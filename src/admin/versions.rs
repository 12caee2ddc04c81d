//! Moving the `stable` alias and the canary, and retiring versions. Each method returns a sentence that says what it
//! did.

use std::collections::VecDeque;
use std::time::Duration;

use semver::Version;
use serde_json::json;

use super::session::AdminSession;
use crate::base::clock;
use crate::base::id::{SkillId, SkillName, VersionSelector};
use crate::config::retention::Recorded;
use crate::policy::access::SCHEDULE;
use crate::registry::trial;
use crate::result::{Code, Failure};
use crate::store::{Aliases, Canary, Filter, Kind, LatencySample, Record, Release, Tx};

/// How many steps back `rollback` can go.
const MAX_FORMER: usize = 50;

impl AdminSession<'_> {
    /// Makes a version stable. An id with no version means the canary, or else the latest version.
    pub fn promote(&self, name: &SkillName) -> Result<String, Failure> {
        self.change_aliases("promote a version", &name.id, |tx, aliases| {
            let release = to_promote(tx, name, aliases)?;
            self.make_stable(tx, aliases, &release)
        })
    }

    pub(super) fn make_stable(
        &self,
        tx: &Tx,
        aliases: &mut Aliases,
        release: &Release,
    ) -> Result<String, Failure> {
        let was_on_trial = aliases.trial.take().is_some();
        if aliases.stable == release.version && was_on_trial {
            tx.append(
                self.record(Kind::TrialPassed)
                    .about(&release.skill_id, &release.version),
            )?;
            return Ok(format!(
                "{} is stable, and no longer on trial",
                release.name()
            ));
        } else if aliases.stable == release.version {
            return Ok(format!("{} is stable already", release.name()));
        }
        require_not_deprecated(release)?;
        let former = std::mem::replace(&mut aliases.stable, release.version.clone());
        tx.append(
            self.record(Kind::Promote)
                .about(&release.skill_id, &release.version)
                .with(json!({"from": former})),
        )?;
        // A version that has not passed its trial is none to go back to.
        if !was_on_trial {
            aliases.former.push(former.clone());
        }
        aliases
            .former
            .drain(..aliases.former.len().saturating_sub(MAX_FORMER));
        aliases
            .canary
            .take_if(|canary| canary.version == release.version);
        if aliases.canary.is_some() {
            tx.append(aliases.withdraw(
                &release.skill_id,
                &self.caller.name,
                "another version was promoted".into(),
            ))?;
        }
        aliases
            .withdrawn
            .take_if(|withdrawn| withdrawn.version == release.version);
        Ok(format!(
            "{} is stable, in place of {former}",
            release.name()
        ))
    }

    /// Undoes the last step: the canary if there is one, or else the last promotion.
    pub fn rollback(&self, id: &SkillId) -> Result<String, Failure> {
        self.change_aliases("roll back", id, |tx, aliases| {
            if let Some(version) = aliases.canary.as_ref().map(|canary| canary.version.clone()) {
                tx.append(aliases.withdraw(
                    id.as_str(),
                    &self.caller.name,
                    "it was rolled back".into(),
                ))?;
                return Ok(format!(
                    "the canary {id}@{version} is withdrawn; {} is still stable",
                    aliases.stable
                ));
            }
            let reason = "it was rolled back".into();
            if let Some(undone) =
                trial::go_back(tx, id.as_str(), aliases, &self.caller.name, reason)?
            {
                return Ok(format!(
                    "{id}@{} is stable again, in place of {undone}",
                    aliases.stable
                ));
            }
            let failure = Code::CHANGE_REFUSED
                .because(format!("{id} has no earlier stable version to go back to"));
            Err(failure.suggest(format!(
                "Any version can be made stable: sandbox promote {id} VERSION"
            )))
        })
    }

    /// With `ramp`, the canary's share grows, and stays at each step for at least that long.
    pub fn start_canary(
        &self,
        name: &SkillName,
        percent: u8,
        ramp: Option<Duration>,
    ) -> Result<String, Failure> {
        self.change_aliases("start a canary", &name.id, |tx, aliases| {
            let release = tx.find_release(name, aliases)?;
            let refuse = |why: &str| {
                Err(Code::CHANGE_REFUSED.because(format!(
                    "{} cannot be a canary: it is {why}",
                    release.name()
                )))
            };
            require_not_deprecated(&release)?;
            if release.version == aliases.stable {
                return refuse("stable");
            } else if release.added.is_some() {
                return refuse("an added skill, which `update` and `rollback` move as a whole");
            } else if tx
                .health(&release.health_key())?
                .is_some_and(|health| health.state.outage.is_some())
            {
                return refuse("unhealthy").map_err(|failure| {
                    failure.suggest(format!(
                        "Mend that, then: sandbox health reset {}",
                        release.name()
                    ))
                });
            }
            let mut canary = Canary::new(
                release.version.clone(),
                percent,
                ramp.map(clock::millis),
                tx.now()?.latest,
            );
            match aliases
                .canary
                .take_if(|same| same.version == release.version)
            {
                Some(same) => {
                    canary.own = same.own;
                    canary.stable = same.stable;
                }
                None => canary.stable = self.recent_samples(tx, &name.id, &aliases.stable)?,
            }
            if aliases.canary.is_some() {
                tx.append(aliases.withdraw(
                    name.id.as_str(),
                    &self.caller.name,
                    "another canary took its place".into(),
                ))?;
            }
            aliases.canary = Some(canary);
            aliases.withdrawn = None;
            tx.append(
                self.record(Kind::Canary)
                    .about(name.id.as_str(), &release.version)
                    .with(json!({"percent": percent, "ramp": ramp.is_some()})),
            )?;
            Ok(format!(
                "{} gets {percent}% of the calls to {}, whose stable version is {}",
                release.name(),
                name.id,
                aliases.stable
            ))
        })
    }

    /// An id with no version means every version.
    pub fn deprecate(&self, name: &SkillName, deprecated: bool) -> Result<String, Failure> {
        self.change_aliases("deprecate a version", &name.id, |tx, aliases| {
            let mut message = format!(
                "{name} is {}deprecated",
                if deprecated { "" } else { "no longer " }
            );
            for release in named_releases(tx, name, aliases)?
                .into_iter()
                .filter(|release| release.deprecated != deprecated)
            {
                if deprecated && !name.is_unversioned() {
                    require_not_way_back(aliases, &release)?;
                }
                if aliases.is_canary(&release.version) {
                    tx.append(aliases.withdraw(
                        name.id.as_str(),
                        &self.caller.name,
                        "it was deprecated".into(),
                    ))?;
                } else if deprecated && release.version == aliases.stable {
                    message += &format!("; calls to {} fail until a version is promoted", name.id);
                }
                tx.append(
                    self.record(Kind::Deprecate)
                        .about(name.id.as_str(), &release.version)
                        .with(json!({"deprecated": deprecated})),
                )?;
                tx.set_release(&Release {
                    deprecated,
                    ..release
                })?;
            }
            Ok(message)
        })
    }

    /// An id with no version means every version. New calls are refused at once, and the files are deleted when the
    /// running calls have ended. `on_wait` is called if there are any.
    pub fn remove(&self, name: &SkillName, on_wait: impl FnOnce()) -> Result<String, Failure> {
        let id = name.id.as_str();
        let action = "remove a version";
        let unused = self.change(action, Some(id), |tx| {
            let mut aliases = tx.require_aliases(&name.id)?;
            let removed = named_releases(tx, name, &aliases)?;
            let mut unused = Vec::new();
            for release in &removed {
                if aliases.is_canary(&release.version) {
                    tx.append(aliases.withdraw(id, &self.caller.name, "it was removed".into()))?;
                }
                if !name.is_unversioned() {
                    require_not_way_back(&aliases, release)?;
                }
                aliases.former.retain(|former| *former != release.version);
                aliases
                    .withdrawn
                    .take_if(|withdrawn| withdrawn.version == release.version);
                tx.remove_release(release)?;
                tx.append(self.record(Kind::Remove).about(id, &release.version))?;
                if !tx.is_digest_used(&release.digest)? {
                    unused.push(release.digest.clone());
                }
            }
            if tx.releases(id)?.is_empty() {
                tx.remove_aliases(id)?;
            } else if removed
                .iter()
                .any(|release| release.version == aliases.stable)
            {
                return Err(Code::CHANGE_REFUSED
                    .because(format!("{id}@{} is stable", aliases.stable))
                    .suggest("Promote another version first."));
            } else {
                tx.set_aliases(id, &aliases)?;
            }
            unused
                .iter()
                .try_for_each(|digest| tx.remove_uploaded_folder(digest))?;
            Ok(unused)
        })?;
        self.delete_files(&unused, on_wait)?;
        Ok(format!("{name} is removed"))
    }

    fn delete_files(&self, digests: &[String], on_wait: impl FnOnce()) -> Result<(), Failure> {
        const POLL_INTERVAL: Duration = Duration::from_millis(50);
        let is_running = || self.store.read(|tx| tx.is_any_running(digests));
        if is_running()? {
            on_wait();
            while is_running()? {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        let release_folders = self.store.lock_release_folders()?;
        for digest in digests {
            // The same files may have been published again meanwhile.
            if !self.store.read(|tx| tx.is_digest_used(digest))? {
                release_folders.remove(digest)?;
            }
        }
        Ok(())
    }

    /// Samples of a version's latest calls, from the audit log. They give a canary or a trial a baseline. Where only some
    /// calls are recorded they would make the version look worse than it is, so those are left out.
    pub(super) fn recent_samples(
        &self,
        tx: &Tx,
        id: &SkillId,
        version: &Version,
    ) -> Result<VecDeque<LatencySample>, Failure> {
        if self.supervisor.host.config()?.audit.record == Recorded::Failures {
            return Ok(VecDeque::new());
        }
        let filter = Filter {
            skill: Some(id.to_string()),
            version: Some(version.to_string()),
            kind: Some(Kind::Call),
            limit: Some(Canary::WINDOW as u32),
            ..Filter::default()
        };
        let mut records = tx.records(&filter)?;
        records.retain(|record| {
            record.digest.is_some()
                && record.attempts > Some(0)
                && !record.caller.starts_with(SCHEDULE)
        });
        let sample = |record: Record| match record.code {
            None => record.duration_ms.map(|millis| millis as u32),
            Some(_) => None,
        };
        Ok(records.into_iter().map(sample).collect())
    }

    pub(super) fn change_aliases(
        &self,
        action: &str,
        id: &SkillId,
        work: impl FnOnce(&Tx, &mut Aliases) -> Result<String, Failure>,
    ) -> Result<String, Failure> {
        self.change(action, Some(id.as_str()), |tx| {
            let mut aliases = tx.require_aliases(id)?;
            let message = work(tx, &mut aliases)?;
            tx.set_aliases(id.as_str(), &aliases)?;
            Ok(message)
        })
    }
}

/// The version that `promote` makes stable for `name`.
pub(super) fn to_promote(tx: &Tx, name: &SkillName, aliases: &Aliases) -> Result<Release, Failure> {
    let which = match &aliases.canary {
        _ if !name.is_unversioned() => name.selector.clone(),
        Some(_) => VersionSelector::Canary,
        None => VersionSelector::Highest(None),
    };
    let release = tx.find_release(&name.with_selector(which), aliases)?;
    match &aliases.withdrawn {
        Some(withdrawn) if name.is_unversioned() && withdrawn.version == release.version => {
            let failure = Code::CHANGE_REFUSED.because(format!(
                "{} was withdrawn, as {}",
                release.name(),
                withdrawn.reason
            ));
            Err(failure.suggest(format!(
                "To promote it all the same: sandbox promote {} {}",
                name.id, release.version
            )))
        }
        _ => Ok(release),
    }
}

pub(super) fn named_releases(
    tx: &Tx,
    name: &SkillName,
    aliases: &Aliases,
) -> Result<Vec<Release>, Failure> {
    if name.is_unversioned() {
        tx.releases(name.id.as_str())
    } else {
        Ok(vec![tx.find_release(name, aliases)?])
    }
}

fn require_not_deprecated(release: &Release) -> Result<(), Failure> {
    if release.deprecated {
        let failure = Code::CHANGE_REFUSED.because(format!("{} is deprecated", release.name()));
        return Err(failure.suggest(format!(
            "To take that back: sandbox deprecate --undo {}",
            release.name()
        )));
    }
    Ok(())
}

fn require_not_way_back(aliases: &Aliases, release: &Release) -> Result<(), Failure> {
    if aliases.trial.is_some() && aliases.former.last() == Some(&release.version) {
        return Err(Code::CHANGE_REFUSED
            .because(format!(
                "{} is what the version on trial would go back to",
                release.name()
            ))
            .suggest(format!(
                "To end the trial: sandbox promote {} {}",
                release.skill_id, aliases.stable
            )));
    }
    Ok(())
}
