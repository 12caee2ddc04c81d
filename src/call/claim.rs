//! Duplicates. A call claims its key and its input before the skill starts, and a later one that
//! finds the claim gets its result. The same write says that the call has begun.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::contract::Input;
use super::progress::{Call, key};
use super::{CallResult, Purpose, Sandbox};
use crate::config::keeping::{Recorded, Results};
use crate::failure::{Code, Failure, Level, Source};
use crate::json::{self, Json};
use crate::mask::Mask;
use crate::skill::Skill;
use crate::store::{Claim, Record, Store, Tx};
use crate::{access, clock};

/// How often a duplicate looks whether the first call has ended, at first.
const POLL: Duration = Duration::from_millis(5);
/// How long the duplicates that were waiting have, to read a result that no later call will get.
const HANDOVER: i64 = 60_000;

/// Something that one call at a time can claim.
struct Slot {
    name: String,
    expires: i64,
    is_key: bool,
}

enum Turn {
    /// With how far an earlier run of a flow came.
    Ours(Option<String>),
    Running(Claim),
    Answered(Claim, Box<CallResult>),
}

impl Sandbox {
    /// Returns the first call's result, if this is a duplicate.
    pub(super) async fn claim(
        &self,
        skill: &Skill,
        call: &mut Call<'_>,
    ) -> Result<Option<CallResult>, Failure> {
        // A standby's calls are duplicates of its primary's, and the other way round.
        let (idempotent, primary) = (
            skill.source.manifest.idempotent || skill.is_flow(),
            call.primary.clone(),
        );
        let is_flow = skill.is_flow();
        let skill = primary.as_deref().unwrap_or(skill);
        let Some(store) = self.store_of(skill)? else {
            return without_store(skill, call);
        };
        let (config, is_guarded) = (self.host.config()?, is_guarded(skill, call));
        if !is_guarded && config.audit.record == Recorded::Failures {
            return Ok(None);
        }
        if !store.is_shared() {
            store.check()?;
        }
        let (id, if_lost) = (&call.result.execution_id, if_lost(call));
        let lease = store.lease(id)?;
        if is_guarded {
            let ours = Claim {
                execution_id: id.clone(),
                inputs: inputs(call),
                idempotent,
                permissions: skill.permissions().into_iter().cloned().collect(),
                caller: call.caller.key(),
                identity: skill.identity(),
                is_flow,
                progress: None,
            };
            let slots = || slots(skill, call, &ours.inputs, &config.results);
            let mut progress = None;
            let first = call
                .unless_cancelled(contend(store, slots, &ours, &if_lost, &mut progress))
                .await?;
            call.progress = progress;
            if let Some((first, mut result)) = first {
                // The first call may have been another caller's, of another version.
                call.caller.require(
                    &first.permissions,
                    "have the result of the call that this one repeats",
                )?;
                result.fallback.take_if(|_| first.caller != ours.caller);
                return Ok(Some(result));
            }
        } else {
            store.write(|tx| tx.record_lost_calls().and_then(|()| tx.begin(id, &if_lost)))?;
        }
        call.lease = Some(lease);
        Ok(None)
    }
}

/// Whether a duplicate of it must not run.
pub fn is_guarded(skill: &Skill, call: &Call) -> bool {
    let skill = call.primary.as_deref().unwrap_or(skill);
    call.request.key.is_some()
        || (skill.source.manifest.dedupe.is_some() && call.request.purpose != Purpose::Probe)
}

/// Returns once the slots are ours, or with the call that has them and its result.
async fn contend(
    store: &Store,
    slots: impl Fn() -> Result<Vec<Slot>, Failure>,
    ours: &Claim,
    if_lost: &Record,
    progress: &mut Option<String>,
) -> Result<Option<(Claim, CallResult)>, Failure> {
    loop {
        let slots = slots()?;
        let first = match store.write_durably(|tx| take(tx, &slots, ours, if_lost))? {
            Turn::Ours(earlier) => {
                *progress = earlier;
                return Ok(None);
            }
            Turn::Answered(first, result) => return Ok(Some((first, *result))),
            Turn::Running(first) => first,
        };
        let began = Instant::now();
        while store.read(|tx| tx.is_running(&first.execution_id))? {
            tokio::time::sleep((began.elapsed() / 8).clamp(POLL, POLL * 20)).await;
        }
        if let Some((result, _)) = store
            .read(|tx| tx.kept(&first.execution_id))?
            .filter(|_| first.identity == ours.identity)
        {
            return Ok(Some((first, result)));
        }
    }
}

fn without_store(skill: &Skill, call: &mut Call) -> Result<Option<CallResult>, Failure> {
    if call.request.key.is_some() {
        return Err(Code::INVALID_CONFIG.because("an idempotency key needs a state folder"));
    }
    let warning = "with no state folder, the manifest's dedupe does nothing";
    call.result
        .warnings
        .extend(skill.source.manifest.dedupe.map(|_| warning.into()));
    Ok(None)
}

/// The input's hash, and its hash as it was sent, which a new version's defaults do not change.
fn inputs(call: &Call) -> Vec<String> {
    let sent = call
        .request
        .files
        .is_empty()
        .then(|| super::contract::parse_input(&call.request.input).ok());
    let mut hashes = Vec::from_iter(call.result.input_hash.clone());
    hashes.extend(sent.flatten().map(|sent| sent.hash()));
    hashes.dedup();
    hashes
}

/// The key's come first. All versions of a published skill share them, so a caller's own are claimed
/// whether or not this version shares duplicates among callers.
fn slots(
    skill: &Skill,
    call: &Call,
    inputs: &[String],
    results: &Results,
) -> Result<Vec<Slot>, Failure> {
    let (owner, shared) = match &skill.published {
        Some(published) => (format!("{}@", skill.id()), published.terms.share_duplicates),
        None => (skill.identity(), false),
    };
    let mut words = Vec::new();
    if let Some(key) = &call.request.key {
        access::check_name("an idempotency key", key)
            .map_err(|message| Code::INVALID_INPUT.because(message))?;
        words.push((true, key, results.key_age));
    }
    if let Some(window) = skill.source.manifest.dedupe {
        words.extend(inputs.iter().map(|input| (false, input, window)));
    }
    let scopes = Vec::from_iter(
        [call.caller.key()]
            .into_iter()
            .chain(shared.then(String::new)),
    );
    let slots = words.into_iter().flat_map(|(is_key, word, lasts)| {
        let (owner, expires) = (&owner, clock::now() + clock::millis(lasts));
        scopes.iter().map(move |scope| Slot {
            name: key(&(owner, scope, is_key, word)),
            expires,
            is_key,
        })
    });
    Ok(slots.collect())
}

/// A call writes its result before it lets go of its lease. So one that is seen to have no lease,
/// and then no result, will never have one.
fn take(tx: &Tx, slots: &[Slot], ours: &Claim, if_lost: &Record) -> Result<Turn, Failure> {
    tx.record_lost_calls()?;
    // In one order, so that two nodes cannot each have one that the other waits for.
    BTreeSet::from_iter(slots.iter().map(|slot| &slot.name))
        .into_iter()
        .try_for_each(|name| tx.lock("claim", name))?;
    let mut ours = ours.clone();
    for (index, slot) in slots.iter().enumerate() {
        let Some(found) = tx
            .claim(&slot.name)?
            .filter(|found| found.execution_id != ours.execution_id)
        else {
            continue;
        };
        // On another node it may have ended, and changed its claim, since that was read.
        let is_running = tx.is_running(&found.execution_id)?;
        let Some(first) = (if is_running {
            Some(found)
        } else {
            tx.claim(&slot.name)?
        }) else {
            continue;
        };
        let id = &first.execution_id;
        if slot.is_key && !first.inputs.iter().any(|input| ours.inputs.contains(input)) {
            let failure = Code::IDEMPOTENCY_CONFLICT
                .because("this idempotency key was used with another input");
            return Err(failure
                .suggest("Use a new key for a new input.")
                .detail("first_execution_id", &**id));
        }
        // The id may have been removed since, and published by somebody else.
        let is_same = first.identity == ours.identity;
        let turn = match tx.kept(id)?.filter(|_| is_same && first.progress.is_none()) {
            Some((result, _)) => Turn::Answered(first.clone(), result),
            None if is_running => Turn::Running(first.clone()),
            None if first.progress.is_none() && first.idempotent && ours.idempotent => continue,
            // The claims of a flow's steps are one caller's.
            None if first.progress.is_some()
                && ours.is_flow
                && is_same
                && first.caller == ours.caller =>
            {
                ours.progress = ours.progress.or(first.progress);
                tx.change_claims(id, |claim| *claim = ours.clone())?;
                continue;
            }
            None => return Err(unknown(id)),
        };
        // A new key for an input that has run stands for that run, after the window too.
        for key in slots[..index].iter().filter(|earlier| earlier.is_key) {
            tx.set_claim(&key.name, &first, key.expires)?;
            tx.keep_longer(id, key.expires)?;
        }
        return Ok(turn);
    }
    slots
        .iter()
        .try_for_each(|slot| tx.set_claim(&slot.name, &ours, slot.expires))?;
    tx.begin(&ours.execution_id, if_lost)?;
    tx.expire_claims()?;
    Ok(Turn::Ours(ours.progress))
}

fn unknown(first: &str) -> Failure {
    Code::OUTCOME_UNKNOWN
        .because("this call was begun before and left no result, so it may have done its work")
        .suggest(format!("Find out whether it did; `sandbox logs {first}` may say. To run it again, use a new key or wait out the dedupe window."))
        .detail("outcome", "unknown")
        .detail("first_execution_id", first)
}

fn if_lost(call: &Call) -> Record {
    Record {
        status: Some(super::Status::PermFailure.name().into()),
        code: Some(Code::OUTCOME_UNKNOWN.name.into()),
        source: Some(Source::Sandbox),
        attempts: None,
        duration_ms: None,
        ..call.as_record()
    }
}

/// Makes `result` the first call's, under its own ids.
pub fn share(first: CallResult, input: &Input, result: &mut CallResult) -> Result<Json, Failure> {
    result.deduplicated = true;
    result.duplicate_of = Some(first.execution_id);
    (result.skill_id, result.version, result.standby_for) =
        (first.skill_id, first.version, first.standby_for);
    result.isolation = first.isolation;
    (result.metadata, result.fallback, result.files) =
        (first.metadata, first.fallback, first.files);
    result.steps = first.steps;
    input.save_files(result);
    first
        .error
        .map_or(Ok(first.payload.unwrap_or_default()), Err)
}

/// Leaves the result for duplicates, and gives up the claims if the call may be made again.
pub fn settle(tx: &Tx, skill: &Skill, call: &Call, results: &Results) -> Result<(), Failure> {
    let result = &call.result;
    let Some(expires) = tx.claimed_until(&result.execution_id)? else {
        return Ok(());
    };
    let has_run = result.attempts > 0 && !skill.is_flow();
    let stands =
        call.stands || (has_run && stands(result.error.as_ref(), skill.source.manifest.idempotent));
    let (expires, progress) = (
        expires.max(clock::now() + HANDOVER),
        call.progress.as_deref().filter(|_| !stands),
    );
    if skill.is_flow() {
        tx.change_claims(&result.execution_id, |claim| {
            (claim.progress, claim.idempotent) = (progress.map(String::from), false)
        })?;
    }
    if stands {
        return tx.keep(
            &result.execution_id,
            &storable(result, &call.mask),
            expires,
            results.max_size,
        );
    }
    if progress.is_none() {
        tx.release_claims(&result.execution_id)?;
    }
    if result.attempts == 0 || result.is_any(&[Code::CANCELLED]) {
        return Ok(());
    }
    tx.keep(
        &result.execution_id,
        &storable(result, &call.mask),
        clock::now() + HANDOVER,
        results.max_size,
    )
}

/// Whether a skill that ran and ended so must not run again.
fn stands(failure: Option<&Failure>, idempotent: bool) -> bool {
    failure.is_none_or(|failure| {
        is_final(failure) || (failure.source == Source::Sandbox && !idempotent)
    })
}

/// Whether it is a skill's own last word.
pub fn is_final(failure: &Failure) -> bool {
    failure.source == Source::Skill && failure.level != Level::Transient
}

/// No secret is written to the state folder, even in a payload.
pub fn storable(result: &CallResult, mask: &Mask) -> CallResult {
    let mut result = CallResult {
        stderr: String::new(),
        warnings: Vec::new(),
        ..result.clone()
    };
    result.payload = result.payload.map(|payload| masked(payload, mask));
    for content in result
        .files
        .iter_mut()
        .filter_map(|file| file.base64.as_mut())
        .filter(|_| mask.longest() > 0)
    {
        *content = BASE64_STANDARD
            .encode(mask.bytes(&BASE64_STANDARD.decode(&content).unwrap_or_default()));
    }
    result
}

pub fn masked(payload: Json, mask: &Mask) -> Json {
    if mask.longest() == 0 {
        return payload;
    }
    Json::parse(
        &mask.document(json::to_string(&payload).as_bytes()),
        usize::MAX,
    )
    .unwrap_or_default()
}
