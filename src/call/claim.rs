//! Duplicates. A call claims its key and its input before the skill starts, and a later one that
//! finds the claim gets its result. The same write says that the call has begun.

use std::time::Duration;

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

/// How often a duplicate looks whether the first call has ended.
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
    Ours,
    Running(String),
    Answered(Box<CallResult>),
}

impl Sandbox {
    /// Returns the first call's result, if this is a duplicate.
    pub(super) async fn claim(
        &self,
        skill: &Skill,
        call: &mut Call<'_>,
    ) -> Result<Option<CallResult>, Failure> {
        let Some(store) = self.store()? else {
            return without_store(skill, call);
        };
        let config = self.host.config()?;
        let ours = Claim {
            execution_id: call.result.execution_id.clone(),
            inputs: inputs(skill, call),
            idempotent: skill.source.manifest.idempotent,
        };
        let slots = || slots(skill, call, &ours.inputs, &config.results);
        let is_guarded = !slots()?.is_empty();
        if !is_guarded && config.audit.record == Recorded::Failures {
            return Ok(None);
        }
        store.check()?;
        store.check_room()?;
        let (lease, if_lost) = (store.lease(&ours.execution_id)?, if_lost(call));
        loop {
            let slots = slots()?;
            let take = |tx: &Tx| {
                let turn = if is_guarded {
                    take(tx, store, &slots, &ours)?
                } else {
                    Turn::Ours
                };
                if let Turn::Ours = turn {
                    tx.record_lost_calls()?;
                    tx.begin(&ours.execution_id, &if_lost)?;
                }
                Ok(turn)
            };
            match if is_guarded {
                store.write_durably(take)
            } else {
                store.write(take)
            }? {
                Turn::Ours => break,
                Turn::Answered(first) => return Ok(Some(*first)),
                Turn::Running(first) => {
                    if let Some(first) = call.unless_cancelled(wait_for(store, &first)).await? {
                        return Ok(Some(first));
                    }
                }
            }
        }
        call.lease = Some(lease);
        Ok(None)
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
fn inputs(skill: &Skill, call: &Call) -> Vec<String> {
    let request = call.request;
    let is_guarded = request.key.is_some() || skill.source.manifest.dedupe.is_some();
    let sent = (is_guarded && request.files.is_empty())
        .then(|| super::contract::parse_input(&request.input).ok());
    let mut hashes = Vec::from_iter(call.result.input_hash.clone());
    hashes.extend(sent.flatten().map(|sent| sent.hash()));
    hashes.dedup();
    hashes
}

/// The key's comes first. All versions of a published skill share them.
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
    let scope = (!shared).then_some((&call.caller.name, &call.caller.user));
    let slot = |is_key, word: &str, lasts| Slot {
        name: key(&(&owner, scope, is_key, word)),
        expires: clock::now() + clock::millis(lasts),
        is_key,
    };
    let mut slots = Vec::new();
    if let Some(key) = &call.request.key {
        access::check_name("an idempotency key", key)
            .map_err(|message| Code::INVALID_INPUT.because(message))?;
        slots.push(slot(true, key, results.key_age));
    }
    if let Some(window) = skill
        .source
        .manifest
        .dedupe
        .filter(|_| call.request.purpose != Purpose::Probe)
    {
        slots.extend(inputs.iter().map(|input| slot(false, input, window)));
    }
    Ok(slots)
}

/// A call writes its result before it lets go of its lease, and cannot write during `tx`. So one
/// that has neither will never have a result.
fn take(tx: &Tx, store: &Store, slots: &[Slot], ours: &Claim) -> Result<Turn, Failure> {
    tx.expire_claims(clock::now())?;
    for slot in slots {
        let Some(first) = tx.claim(&slot.name)? else {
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
        let turn = match tx.kept(id)? {
            Some((result, _)) => Turn::Answered(result),
            None if store.is_running(id)? => Turn::Running(id.clone()),
            None if first.idempotent && ours.idempotent => continue,
            None => return Err(unknown(id)),
        };
        // A new key for an input that has run stands for that run, after the window too.
        if slots[0].is_key && !slot.is_key {
            tx.set_claim(&slots[0].name, &first, slots[0].expires)?;
            tx.keep_longer(id, slots[0].expires)?;
        }
        return Ok(turn);
    }
    slots
        .iter()
        .try_for_each(|slot| tx.set_claim(&slot.name, ours, slot.expires))?;
    Ok(Turn::Ours)
}

async fn wait_for(store: &Store, first: &str) -> Result<Option<CallResult>, Failure> {
    while store.is_running(first)? {
        tokio::time::sleep(POLL).await;
    }
    Ok(store.read(|tx| tx.kept(first))?.map(|(result, _)| result))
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
    (result.version, result.isolation) = (first.version, first.isolation);
    (result.metadata, result.fallback, result.files) =
        (first.metadata, first.fallback, first.files);
    for file in &mut result.files {
        let content = file
            .base64
            .as_ref()
            .and_then(|content| BASE64_STANDARD.decode(content).ok());
        if let Some(Ok(path)) = input
            .out
            .as_ref()
            .zip(content)
            .map(|(out, content)| out.save(&file.name, &content, file.executable))
        {
            (file.base64, file.path) = (None, Some(path.to_string_lossy().into()));
        }
    }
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
    let stands = call.stood_in
        || (result.attempts > 0 && stands(result.error.as_ref(), skill.source.manifest.idempotent));
    let expires = expires.max(clock::now() + HANDOVER);
    if stands {
        return tx.keep(
            &result.execution_id,
            &storable(result, &call.mask),
            expires,
            results.max_size,
        );
    }
    tx.release_claims(&result.execution_id)?;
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
    match failure {
        None => true,
        Some(own) if own.source == Source::Skill => own.level != Level::Transient,
        Some(_) => !idempotent,
    }
}

/// No secret is written to the state folder, even in a payload.
fn storable(result: &CallResult, mask: &Mask) -> CallResult {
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
