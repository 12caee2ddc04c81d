//! A call's last step: all that it leaves in the store, in one transaction, before the answer.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde_json::json;

use super::progress::Call;
use super::result::millis;
use super::{CallResult, Fallback, Health, Sandbox, Status, canary, claim, fallback, rules};
use crate::clock;
use crate::config::Config;
use crate::config::keeping::Recorded;
use crate::failure::{Code, Failure, Source};
use crate::json::Json;
use crate::skill::Skill;
use crate::store::{Alert, Filter, Kind, Store, Tx};
use crate::sync::lock;

/// For each skill and version, since when successes have gone unrecorded here, and how many.
#[derive(Default)]
pub struct Tallies(Mutex<BTreeMap<(String, String), (i64, u32)>>);

impl Sandbox {
    pub(super) fn record(&self, skill: Option<&Skill>, mut call: Call) -> CallResult {
        call.result.duration_ms = millis(call.began.elapsed());
        // A mistake in the configuration must not get a record removed, or left out.
        let config = self.host.config().ok();
        let config = config.as_deref();
        let counted = call.result.status == Status::Success
            && config.is_some_and(|config| config.audit.record == Recorded::Failures);
        let kept = skill.filter(|skill| matches!(self.store_of(skill), Ok(Some(_))));
        let written = match self.store() {
            Ok(None) => Ok(None),
            Ok(Some(store)) => self.write(store, kept.zip(config), config, counted, &call),
            Err(homeless) => Err(homeless),
        };
        let result = &mut call.result;
        match written {
            Ok(alert) => {
                if let Some(fallback) = result.fallback.as_mut().filter(|_| call.caller.is_admin())
                {
                    fallback.alert = alert.map(|alert| Json::new(json!(alert)));
                }
            }
            Err(_) if result.is_any(&[Code::STORE_UNAVAILABLE]) => {}
            // Nothing has happened, so nothing is given that the log would not show.
            Err(failure)
                if !counted
                    && call.lease.is_none()
                    && (result.payload.is_some() || result.fallback.is_some()) =>
            {
                (result.fallback, result.files, result.metadata) = Default::default();
                result.conclude(Err(failure));
            }
            // It has happened, and its beginning is on record. The caller must not lose the answer.
            Err(failure) => result
                .warnings
                .push(format!("the result was not recorded: {}", failure.message)),
        }
        if let Some(service) = self.service.get() {
            (service.observer)(&call, skill);
        }
        // A program that did not mean to end may have said anything.
        if !call.caller.is_admin()
            && call
                .result
                .error
                .as_ref()
                .is_some_and(|failure| failure.source == Source::Sandbox)
        {
            call.result.stderr.clear();
        }
        call.result
    }

    fn write(
        &self,
        store: &Store,
        resolved: Option<(&Skill, &Config)>,
        config: Option<&Config>,
        counted: bool,
        call: &Call,
    ) -> Result<Option<Alert>, Failure> {
        if let Some((skill, config)) = resolved.filter(|_| counted) {
            if self.tallies.add(&call.result) >= clock::millis(config.audit.count_every) {
                self.save_tallies();
            }
            if call.lease.is_none()
                && call.request.job.is_none()
                && call.compared.is_none()
                && fallback::cache(skill, call).is_none()
            {
                return Ok(None);
            }
        }
        let write = |with_result: bool| {
            store.write(|tx| {
                let mut record = call.as_record();
                record.alert = alert(tx, &call.result)?;
                tx.end(&call.result.execution_id)?;
                if !counted && !call.is_waiting_job() {
                    tx.append_call(record.clone(), &call.attempts)?;
                }
                #[cfg(feature = "redis")]
                config
                    .filter(|_| with_result)
                    .map_or(Ok(()), |config| super::job::end(tx, call, &config.results))?;
                if let Some((skill, config)) = resolved.filter(|_| with_result) {
                    rules::observe(tx, skill, call, &config.rules)?;
                    claim::settle(tx, skill, call, &config.results)?;
                    fallback::remember(tx, skill, call, &config.results)?;
                    skill
                        .published
                        .as_ref()
                        .map_or(Ok(()), |_| canary::observe(tx, skill, call))?;
                }
                config.map_or(Ok(()), |config| tx.prune(&config.audit))?;
                Ok(record.alert)
            })
        };
        // There may be room for the record, and none for a large result. Its claim then stands.
        let write = || write(true).or_else(|_| write(false));
        #[cfg(feature = "redis")]
        let write = || super::job::insist(call, write);
        write()
    }

    /// Adds this process's counts to the store's. If that fails they are lost.
    pub(crate) fn save_tallies(&self) {
        let tallies = std::mem::take(&mut *lock(&self.tallies.0));
        if let (false, Ok(Some(store)), Ok(config)) =
            (tallies.is_empty(), self.store(), self.host.config())
        {
            let _ = store.write(|tx| {
                tallies
                    .iter()
                    .try_for_each(|((id, version), (since, count))| {
                        tx.tally(id, version, *since, *count)
                    })?;
                tx.record_tallies(&config.audit)?;
                tx.prune(&config.audit)
            });
        }
    }
}

impl Call<'_> {
    /// Whether it is a job that found no room. It will be tried again, and only that is recorded.
    pub(super) fn is_waiting_job(&self) -> bool {
        let result = &self.result;
        self.request.job.is_some()
            && result.attempts == 0
            && !result.deduplicated
            && !self.stands
            && result.is_any(&[Code::BUSY])
    }
}

impl Tallies {
    /// Returns for how long that version's have been counted.
    fn add(&self, result: &CallResult) -> i64 {
        let (mut all, now) = (lock(&self.0), clock::now());
        let key = (
            result.skill_id.clone().unwrap_or_default(),
            result.version.clone().unwrap_or_default(),
        );
        let (since, count) = all.entry(key).or_insert((now, 0));
        *count += 1;
        now - *since
    }
}

/// For a call that fell back, or that left its skill unhealthy.
fn alert(tx: &Tx, result: &CallResult) -> Result<Option<Alert>, Failure> {
    /// How many calls to look through for two that got as far as a hash.
    const RECENT: u32 = 10;
    let sickened = result.health == Some(Health::Unhealthy) && result.attempts > 0;
    // A flow's handler is part of its plan.
    let fell_back = result
        .fallback
        .as_ref()
        .is_some_and(|fallback| fallback.tier != Fallback::HANDLER);
    if result.deduplicated || !(sickened || fell_back) {
        return Ok(None);
    }
    let earlier = tx.records(&Filter {
        skill: result.skill_id.clone(),
        kind: Some(Kind::Call),
        limit: Some(RECENT),
        ..Filter::default()
    })?;
    let hashes = earlier
        .into_iter()
        .filter_map(|record| record.input_hash)
        .chain(result.input_hash.clone());
    let mut input_hashes: Vec<_> = hashes.rev().take(3).collect();
    input_hashes.reverse();
    Ok(Some(Alert {
        trace_id: result.trace_id.clone(),
        input_hashes,
    }))
}
