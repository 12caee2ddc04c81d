//! Deduplication. A call claims its idempotency key and its input before the skill starts, and a later call that finds
//! the claim gets the first call's result. The same transaction records that the call has begun.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::call::Call;
use super::contract;
use super::report::Report;
use super::request::{Purpose, Request};
use super::resolve::Resolved;
use crate::base::clock;
use crate::base::sync::offload_if_large;
use crate::config::retention::{Recorded, Results};
use crate::exec::Definition;
use crate::policy::access;
use crate::result::{CallResult, Code, Effect, Failure, Source};
use crate::store::{Claim, Database, Lease, Now, Record, Store, Tx, key_of};

/// The shortest interval at which a duplicate checks whether the first call has ended. The interval grows as it waits.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The minimum time that a result is stored, so that the duplicates that were waiting can read it even if later calls
/// will run again.
const MIN_RESULT_TTL_MS: i64 = 60_000;

pub enum Claimed {
    /// The call goes on, and the store does not know that it has begun.
    Unrecorded { warning: Option<String> },
    /// The call goes on. `flow_progress` says how far an earlier run of the same flow came.
    Ours {
        lease: Lease,
        flow_progress: Option<String>,
    },
    /// The call repeats the one that had this result.
    Duplicate(Box<CallResult>),
}

/// Something that one call at a time can claim: an idempotency key, or an input.
struct Key {
    name: String,
    lifetime: Duration,
    is_idempotency_key: bool,
}

impl Key {
    fn expires(&self, now: Now) -> i64 {
        now.latest + clock::millis(self.lifetime)
    }

    /// The claim on this key, unless it has expired. An idempotency key holds until its time has certainly passed. A
    /// dedupe window ends with an unconfirmed downtime too, or a laptop would answer each morning with yesterday's
    /// result. Where a repeat does no harm, the wall clock can end the window too, as not every downtime is counted.
    fn claim(&self, tx: &Tx) -> Result<Option<Claim>, Failure> {
        let now = tx.now()?;
        let time = if self.is_idempotency_key {
            now.earliest
        } else {
            now.latest
        };
        let Some(claim) = tx.claim(&self.name, time)? else {
            return Ok(None);
        };
        let is_stale = !self.is_idempotency_key
            && claim.idempotent
            && !claim.is_flow
            && claim.wall.is_some_and(|began| {
                !now.is_within(began..began + clock::millis(self.lifetime), i64::MAX)
            })
            && !tx.is_running(&claim.execution_id)?;
        Ok((!is_stale).then_some(claim))
    }
}

/// The outcome of one try to claim a call's keys.
enum ClaimOutcome {
    /// This call has the keys now. If it resumes a flow, this holds the earlier run's progress.
    Ours(Option<String>),
    /// Another call has a key, and is still running.
    Running(Claim),
    /// Another call has a key, and ended with this result.
    Answered(Claim, Box<CallResult>),
}

/// Claims the call's keys, or waits for the result of the call that has them. `if_lost` is the record to write for this
/// call if its supervisor dies.
pub async fn claim(
    call: &Call<'_>,
    resolved: &Resolved,
    input_hash: &str,
    if_lost: Record,
) -> Result<Claimed, Failure> {
    let skill = resolved.requested();
    let Some(store) = call.supervisor.store_of(skill)? else {
        return without_store(skill, call.request);
    };
    let config = call.supervisor.host.config()?;
    let id = call.execution_id.clone();
    if !is_deduplicated(skill, call.request) {
        if config.audit.record == Recorded::Failures || call.request.nesting.repeats.is_some() {
            return Ok(Claimed::Unrecorded { warning: None });
        }
        let begin = store.on_writer(move |database| {
            let lease = database.write_with_lease(&id, |tx| {
                tx.record_lost_calls()?;
                tx.mark_running(&id, &if_lost)
            })?;
            Ok(Claimed::Ours {
                lease,
                flow_progress: None,
            })
        });
        return begin.await;
    }

    let lease = store
        .on_writer(move |database| lease(database, &id))
        .await?;
    let running_skill = &resolved.skill.definition;
    let ours = Claim {
        execution_id: call.execution_id.clone(),
        inputs: input_hashes(call.request, input_hash).await,
        idempotent: running_skill.manifest().idempotent || running_skill.is_flow(),
        permissions: skill.permissions().into_iter().cloned().collect(),
        caller: call.caller.key(),
        identity: skill.identity().into(),
        is_flow: running_skill.is_flow(),
        progress: None,
        wall: None,
    };
    let (first, mut result) = loop {
        // The write itself is never interrupted: it may take over a flow's progress, which must not be dropped.
        call.interrupt().check()?;
        let keys = keys(skill, call, &ours.inputs, &config.results)?;
        let claim = ours.clone();
        let if_lost = if_lost.clone();
        let outcome = store.on_writer(move |database| {
            database.write_durably(|tx| try_claim(tx, &keys, &claim, &if_lost))
        });
        match outcome.await? {
            ClaimOutcome::Ours(flow_progress) => {
                return Ok(Claimed::Ours {
                    lease,
                    flow_progress,
                });
            }
            ClaimOutcome::Answered(first, result) => break (first, result),
            ClaimOutcome::Running(first) => {
                let ended = call
                    .interrupt()
                    .guard(result_when_ended(store, &first.execution_id))
                    .await?;
                if let Some(result) = ended
                    && first.identity == ours.identity
                {
                    break (first, result);
                }
            }
        }
    };
    // The first call may have been another caller's, of another version.
    call.caller.require(
        &first.permissions,
        "have the result of the call that this one repeats",
    )?;
    if first.caller != ours.caller {
        result.fallback = None;
    }
    Ok(Claimed::Duplicate(result))
}

/// Whether a duplicate of this request must not run.
pub fn is_deduplicated(skill: &Definition, request: &Request) -> bool {
    request.key.is_some()
        || (skill.manifest().dedupe.is_some() && request.purpose != Purpose::Probe)
}

fn lease(database: &Database, execution_id: &str) -> Result<Lease, Failure> {
    // SQLite's leases are in the state folder, which opening the store creates.
    if !database.is_shared() {
        database.check()?;
    }
    database.lease(execution_id)
}

/// Waits for another call to end. `None` if it left no result.
async fn result_when_ended(
    store: &Store,
    execution_id: &str,
) -> Result<Option<Box<CallResult>>, Failure> {
    let began = Instant::now();
    loop {
        let id = execution_id.to_owned();
        if !store.read(move |tx| tx.is_running(&id)).await? {
            break;
        }
        tokio::time::sleep((began.elapsed() / 8).clamp(MIN_POLL_INTERVAL, MIN_POLL_INTERVAL * 20))
            .await;
    }
    // In a later transaction, which sees what the call wrote before it released its lease.
    let id = execution_id.to_owned();
    store.read(move |tx| tx.kept(&id)).await
}

fn without_store(skill: &Definition, request: &Request) -> Result<Claimed, Failure> {
    if request.key.is_some() {
        return Err(Code::INVALID_CONFIG.because("an idempotency key needs a state folder"));
    }
    let dedupe = skill.manifest().dedupe;
    let warning = dedupe.map(|_| "with no state folder, the manifest's dedupe does nothing".into());
    Ok(Claimed::Unrecorded { warning })
}

/// The input's hash, and also its hash before defaults were filled in, which stays the same if a new version changes
/// them.
async fn input_hashes(request: &Request, input_hash: &str) -> Vec<String> {
    let mut hashes = vec![input_hash.to_owned()];
    if request.files.is_empty() {
        let sent = request.input.clone();
        let as_sent = offload_if_large(sent.len(), move || {
            contract::parse_input(&sent).map(|sent| sent.hash())
        });
        hashes.extend(as_sent.await);
    }
    hashes.dedup();
    // The same input does other work in another workspace, or in a dry run.
    if let Some(workspace) = request.program_workspace() {
        let place = (workspace.path().as_os_str(), workspace.is_dry_run());
        for hash in &mut hashes {
            *hash = key_of(&(&*hash, place));
        }
    }
    hashes
}

/// The keys that the call must claim, with those for its idempotency key first. All versions of a published skill share
/// their keys, so the keys scoped to the caller are claimed even if this version shares duplicates among callers.
fn keys(
    skill: &Definition,
    call: &Call,
    input_hashes: &[String],
    results: &Results,
) -> Result<Vec<Key>, Failure> {
    let mut scopes = vec![call.caller.key()];
    let owner = match &skill.published {
        Some(published) => {
            if published.terms.share_duplicates {
                // The empty scope is shared by all callers.
                scopes.push(String::new());
            }
            format!("{}@", skill.id())
        }
        None => skill.identity().into(),
    };
    let mut keys = Vec::new();
    let mut add = |is_idempotency_key: bool, value: &String, lifetime: Duration| {
        keys.extend(scopes.iter().map(|scope| Key {
            name: key_of(&(&owner, scope, is_idempotency_key, value)),
            lifetime,
            is_idempotency_key,
        }));
    };
    if let Some(key) = &call.request.key {
        access::check_name("an idempotency key", key)
            .map_err(|message| Code::INVALID_INPUT.because(message))?;
        add(true, key, results.key_age);
    }
    if let Some(window) = skill.manifest().dedupe {
        for hash in input_hashes {
            add(false, hash, window);
        }
    }
    Ok(keys)
}

/// Claims all of `keys`, unless another call has one. A call writes its result before it releases its lease, so a call
/// that is seen to have no lease, and then no result, will never have a result.
fn try_claim(
    tx: &Tx,
    keys: &[Key],
    ours: &Claim,
    if_lost: &Record,
) -> Result<ClaimOutcome, Failure> {
    tx.record_lost_calls()?;
    // Lock in sorted order, so that two nodes cannot deadlock.
    for name in BTreeSet::from_iter(keys.iter().map(|key| &key.name)) {
        tx.lock("claim", name)?;
    }
    let now = tx.now()?;
    let mut ours = Claim {
        wall: Some(now.wall),
        ..ours.clone()
    };
    for (index, key) in keys.iter().enumerate() {
        let Some(found) = key
            .claim(tx)?
            .filter(|found| found.execution_id != ours.execution_id)
        else {
            continue;
        };
        // The other call may have ended on another node and changed its claim since the read above, so read the claim
        // again.
        let is_running = tx.is_running(&found.execution_id)?;
        let first = if is_running {
            Some(found)
        } else {
            key.claim(tx)?
        };
        let Some(first) = first else { continue };
        let id = &first.execution_id;
        if key.is_idempotency_key && !first.inputs.iter().any(|input| ours.inputs.contains(input)) {
            let failure = Code::IDEMPOTENCY_CONFLICT
                .because("this idempotency key was used with another input");
            return Err(failure
                .suggest("Use a new key for a new input.")
                .detail("first_execution_id", &**id));
        }
        // The skill may have been removed since, and its id published again by somebody else.
        let is_same_skill = first.identity == ours.identity;
        let outcome = match tx.kept(id)? {
            Some(result) if is_same_skill && first.progress.is_none() => {
                ClaimOutcome::Answered(first.clone(), result)
            }
            _ if is_running => ClaimOutcome::Running(first.clone()),
            _ if first.progress.is_none() && first.idempotent && ours.idempotent => continue,
            // Only the same caller can resume a flow, because the claims of its steps are scoped to that caller.
            _ if first.progress.is_some()
                && ours.is_flow
                && is_same_skill
                && first.caller == ours.caller =>
            {
                ours.progress = ours.progress.or(first.progress);
                tx.change_claims(id, |claim| *claim = ours.clone())?;
                continue;
            }
            _ => return Err(outcome_unknown(id)),
        };
        // A new idempotency key for an input that has already run refers to that run, even after the dedupe window.
        for earlier in keys[..index]
            .iter()
            .filter(|earlier| earlier.is_idempotency_key)
        {
            tx.set_claim(&earlier.name, &first, earlier.expires(now))?;
            tx.keep_longer(id, earlier.expires(now))?;
        }
        return Ok(outcome);
    }
    for key in keys {
        tx.set_claim(&key.name, &ours, key.expires(now))?;
    }
    tx.mark_running(&ours.execution_id, if_lost)?;
    tx.expire_claims()?;
    Ok(ClaimOutcome::Ours(ours.progress))
}

fn outcome_unknown(first: &str) -> Failure {
    Code::OUTCOME_UNKNOWN
        .because("this call was begun before and left no result, so it may have done its work")
        .suggest(format!("Find out whether it did; `sandbox logs {first}` may say. To run it again, use a new key or wait out the dedupe window."))
        .detail("outcome", "unknown")
        .detail("first_execution_id", first)
}

/// Keeps an ended call's result for its duplicates, and releases its claims if the call may be made again.
pub fn settle(
    tx: &Tx,
    skill: &Definition,
    report: &Report,
    results: &Results,
) -> Result<(), Failure> {
    let result = &report.result;
    let id = &result.execution_id;
    let Some(expires) = tx.claimed_until(id)? else {
        return Ok(());
    };
    let is_final = report.must_not_repeat || (!skill.is_flow() && must_not_repeat(skill, result));
    let progress = if is_final {
        None
    } else {
        report.flow_progress.clone()
    };
    let can_resume = progress.is_some();
    if skill.is_flow() {
        tx.change_claims(id, |claim| {
            claim.progress = progress;
            claim.idempotent = false;
        })?;
    }
    let min_expiry = tx.now()?.latest + MIN_RESULT_TTL_MS;
    if is_final {
        return tx.keep(
            id,
            &report.storable_result(),
            expires.max(min_expiry),
            results.max_size,
        );
    }
    if !can_resume {
        tx.release_claims(id)?;
    }
    if !result.effect.has_started() || result.is_any(&[Code::CANCELLED]) {
        return Ok(());
    }
    tx.keep(id, &report.storable_result(), min_expiry, results.max_size)
}

/// Whether a skill that ended with this result must not run again for a duplicate.
fn must_not_repeat(skill: &Definition, result: &CallResult) -> bool {
    match result.effect {
        Effect::NotStarted => false,
        Effect::Unknown => !skill.manifest().idempotent,
        // Its changes were not applied, and only what it did elsewhere would be repeated.
        Effect::Answered
            if result.changes.is_some()
                && result
                    .error
                    .as_ref()
                    .is_some_and(|failure| failure.source == Source::Sandbox) =>
        {
            !skill.manifest().idempotent
        }
        Effect::Answered => result
            .error
            .as_ref()
            .is_none_or(Failure::is_skills_final_answer),
    }
}

#[cfg(test)]
mod tests;
