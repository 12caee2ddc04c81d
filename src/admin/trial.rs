//! Promoting a version on trial. `registry::trial` judges it from then on.

use std::collections::BTreeSet;
use std::time::Duration;

use semver::Version;

use super::session::AdminSession;
use super::versions::to_promote;
use crate::base::clock;
use crate::base::id::{SkillName, VersionSelector};
use crate::base::units::Unit;
use crate::manifest::Source;
use crate::policy::access::SCHEDULE;
use crate::result::{Code, Failure};
use crate::store::{Filter, Kind, Tx, VersionTrial};

const ACTION: &str = "promote a version";

impl AdminSession<'_> {
    /// Makes a version stable, on trial for `time`. First `probe` is given the version's exact name and its manifest, and
    /// if that fails nothing changes.
    pub fn promote_on_trial(
        &self,
        name: &SkillName,
        time: Duration,
        probe: impl FnOnce(&SkillName, &Source) -> Result<(), Failure>,
    ) -> Result<String, Failure> {
        self.require_admin(ACTION)?;
        let id = &name.id;
        let probed = self
            .store
            .read(|tx| to_promote(tx, name, &tx.require_aliases(id)?));
        let exact = probed.and_then(|release| {
            let exact = name.with_selector(VersionSelector::Exact(release.version.clone()));
            probe(&exact, &self.source(&release)?).map(|()| exact)
        });
        let exact = self.record_refusal(ACTION, Some(id.as_str()), exact)?;
        self.change_aliases(ACTION, id, |tx, aliases| {
            let release = to_promote(tx, &exact, aliases)?;
            if release.version == aliases.stable {
                return Err(Code::CHANGE_REFUSED.because(format!("{exact} is stable already")));
            }
            let message = self.make_stable(tx, aliases, &release)?;
            let before = aliases.former.last().unwrap_or(&release.version).clone();
            if tx
                .release(id.as_str(), &before)?
                .is_none_or(|before| before.deprecated)
            {
                return Err(Code::CHANGE_REFUSED.because(format!(
                    "a trial could not go back to {before}, which is deprecated"
                )));
            }
            aliases.trial = Some(VersionTrial {
                until: tx.now()?.latest + clock::millis(time),
                before: self.recent_samples(tx, id, &before)?,
                failed_before: self.failing_schedules(tx, id.as_str(), &before)?,
                ..VersionTrial::default()
            });
            let time = Unit::Time.show(time.as_millis() as u64);
            Ok(format!(
                "{message}. It is on trial for {time}: if it proves worse, {before} comes back"
            ))
        })
    }

    /// The schedules, as callers, whose last call of this version failed. Each change of a schedule's outcome has a record.
    fn failing_schedules(
        &self,
        tx: &Tx,
        id: &str,
        version: &Version,
    ) -> Result<BTreeSet<String>, Failure> {
        let mut failing = BTreeSet::new();
        for name in self.supervisor.host.config()?.schedules.keys() {
            let caller = format!("{SCHEDULE}{name}");
            let last = tx.records(&Filter {
                skill: Some(id.into()),
                version: Some(version.to_string()),
                caller: Some(caller.clone()),
                kind: Some(Kind::Call),
                limit: Some(1),
                ..Filter::default()
            })?;
            if last.iter().any(|record| record.code.is_some()) {
                failing.insert(caller);
            }
        }
        Ok(failing)
    }
}
