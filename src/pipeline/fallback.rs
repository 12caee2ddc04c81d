//! What a caller gets beside a failure: their last good result, another skill's answer, or the manifest's own template.

use std::time::Duration;

use serde_json::json;

use super::call::Call;
use super::report::Report;
use super::request::{Purpose, Request, Target};
use super::resolve::Resolved;
use super::{claim, contract, memory};
use crate::base::id::SkillName;
use crate::base::json::{self, Json};
use crate::base::{clock, text};
use crate::config::retention::Results;
use crate::exec::Definition;
use crate::manifest::json_template::{self, Absent};
use crate::manifest::template::Field;
use crate::result::{Code, Effect, Failure, Fallback, Level, Source};
use crate::store::{Tx, key_of};

#[derive(Default)]
pub struct FellBack {
    pub fallback: Option<Fallback>,
    /// Why the fallback skill gave nothing, or that it changed the workspace.
    pub warning: Option<String>,
    /// Whether the fallback skill may have done the call's work.
    pub must_not_repeat: bool,
}

/// Where a caller's last good payload for an input is kept.
pub struct CacheEntry {
    key: String,
    max_age: Duration,
}

/// Tries each tier that the manifest has, in order. `None` if no fallback follows this result.
pub async fn fall_back(call: &Call<'_>, resolved: &Resolved, report: &Report) -> Option<FellBack> {
    let skill = &resolved.skill.definition;
    let result = &report.result;
    let declared = skill.manifest().fallback.as_ref()?;
    let failure = result
        .error
        .as_ref()
        .filter(|failure| allows_fallback(failure))?;
    if call.request.purpose != Purpose::Ordinary || result.deduplicated || result.precheck.is_some()
    {
        return None;
    }
    let mut input = contract::parse_input(&call.request.input).unwrap_or_default();
    if let Some(schema) = &skill.input {
        let _ = schema.fill_defaults(&mut input);
    }
    let may_be_done = result.effect == Effect::Unknown && !skill.manifest().idempotent;

    let mut fell_back = FellBack {
        fallback: cached(call, skill, report).await,
        ..FellBack::default()
    };
    if let Some(name) = &declared.skill
        && fell_back.fallback.is_none()
        && !may_be_done
    {
        fell_back = match prepare_for_skill(call, resolved, report).await {
            Ok(()) => call_skill(call, skill, name, &input, failure).await,
            Err(why) => FellBack::failed(name, &why),
        };
    }

    let error = Json::new(json!({"error": failure}));
    let find = |field: &Field| {
        field
            .find(error.root())
            .or_else(|| field.find(input.root()))
    };
    let has_static_tier = declared.payload.is_some()
        || declared.user_message.is_some()
        || declared.next_actions.is_some();
    if fell_back.fallback.is_none() && has_static_tier {
        let template = declared.payload.as_ref();
        let filled = template.and_then(|payload| payload.get_ref().fill(&find, Absent::Blank).ok());
        let payload = filled
            .filter(|payload| check_schema(skill, payload).is_ok())
            .or_else(|| skill.blank_fallback.clone());
        fell_back.fallback = Some(tier(
            "static",
            payload,
            format!("{} could not answer.", skill.id()),
        ));
    }
    if let Some(fallback) = &mut fell_back.fallback {
        let template = declared.user_message.as_ref();
        let message =
            template.and_then(|message| json_template::text(message, &find, Absent::Blank).ok());
        fallback.user_message = text::shorten(
            message.as_ref().unwrap_or(&fallback.user_message),
            Fallback::MAX_MESSAGE_BYTES,
        )
        .into();
        fallback.next_actions = declared
            .next_actions
            .clone()
            .unwrap_or_else(|| vec![next_action(failure, may_be_done)]);
    }
    Some(fell_back)
}

async fn cached(call: &Call<'_>, skill: &Definition, report: &Report) -> Option<Fallback> {
    let CacheEntry { key, max_age } = cache_entry(skill, report)?;
    let store = call.supervisor.store_of(skill).ok()??;
    // The payload may be an earlier version's, which had a longer cache or another schema.
    let read = || {
        let key = key.clone();
        store.read(move |tx| tx.kept_if_fresh::<Json>(&key, max_age))
    };
    let read = memory::read_stored(&call.request.memory, read, |found| match found {
        Ok(Some((payload, _))) => memory::for_input(payload.as_text().len()),
        _ => 0,
    });
    let (payload, time) = read.await.ok()??;
    check_schema(skill, &payload).ok()?;
    let as_of = clock::timestamp(time);
    let message = format!(
        "{} could not answer, so this is its answer of {as_of}.",
        skill.id()
    );
    Some(Fallback {
        as_of: Some(as_of),
        ..tier("cache", Some(payload), message)
    })
}

/// Checks that the fallback skill can be called safely. An error completes a sentence that begins with that skill's
/// name.
async fn prepare_for_skill(
    call: &Call<'_>,
    resolved: &Resolved,
    report: &Report,
) -> Result<(), String> {
    if !call.request.files.is_empty() {
        return Err("was not called, as it cannot be given the host's files".into());
    }
    if !claim::is_deduplicated(resolved.requested(), call.request) {
        return Ok(());
    }
    let Ok(Some(store)) = call.supervisor.store() else {
        return Ok(());
    };
    // The fallback skill's work counts as this call's. So this call needs a claim, which no duplicate may take over if
    // the call is lost.
    if report.lease.is_none() {
        return Err("was not called, as a duplicate could call it again".into());
    }
    let id = call.execution_id.clone();
    let written = store.on_writer(move |database| {
        database.write_durably(|tx| tx.change_claims(&id, |claim| claim.idempotent = false))
    });
    written
        .await
        .map_err(|failure| format!("was not called: {failure}"))
}

async fn call_skill(
    call: &Call<'_>,
    skill: &Definition,
    name: &SkillName,
    input: &Json,
    failure: &Failure,
) -> FellBack {
    let request = Request {
        key: call
            .request
            .key
            .as_ref()
            .map(|key| key_of(&(skill.id(), key))),
        purpose: Purpose::Fallback,
        input: format!(
            r#"{{"input":{input},"error":{}}}"#,
            json::to_string(failure)
        )
        .into(),
        ..call.child(skill, None)
    };
    let result = call
        .make(
            Target::name(name.to_string()),
            &request,
            call.cancel.clone(),
        )
        .await;
    let must_not_repeat = result.effect.has_started()
        && result
            .error
            .as_ref()
            .is_none_or(|failure| !failure.retryable);
    let changed = result.changes_warning();
    let payload = result.payload.unwrap_or_default();
    let usable = match result.error {
        Some(failure) => Err(format!("failed too: {failure}")),
        None => check_schema(skill, &payload).map_err(|problem| {
            format!("gave what does not meet this skill's output schema: {problem}")
        }),
    };
    if let Err(why) = usable {
        let why = changed.map_or(why.clone(), |changed| format!("{why}; {changed}"));
        return FellBack {
            must_not_repeat,
            ..FellBack::failed(name, &why)
        };
    }
    let message = format!("{} could not answer, so this is from {name}.", skill.id());
    FellBack {
        fallback: Some(Fallback {
            skill_id: result.skill_id,
            ..tier("skill", Some(payload), message)
        }),
        warning: changed,
        must_not_repeat,
    }
}

impl FellBack {
    fn failed(name: &SkillName, why: &str) -> Self {
        Self {
            warning: Some(format!("the fallback {name} {why}")),
            ..Self::default()
        }
    }
}

/// Keeps a successful call's payload, if the manifest has `fallback.cache`.
pub fn cache_payload(
    tx: &Tx,
    skill: &Definition,
    report: &Report,
    results: &Results,
) -> Result<(), Failure> {
    if report.result.effect.has_started()
        && let Some(entry) = cache_entry(skill, report)
        && let Some(payload) = report.result.payload.clone()
    {
        tx.keep(
            &entry.key,
            &payload,
            tx.now()?.latest + clock::millis(entry.max_age),
            results.max_size,
        )?;
    }
    Ok(())
}

pub fn cache_entry(skill: &Definition, report: &Report) -> Option<CacheEntry> {
    let max_age = skill.manifest().fallback.as_ref()?.cache?;
    Some(CacheEntry {
        key: key_of(&(
            skill.identity(),
            report.caller.key(),
            report.result.input_hash.as_ref()?,
        )),
        max_age: max_age.min(skill.granted.recovery.max_cache),
    })
}

fn allows_fallback(failure: &Failure) -> bool {
    let is_excluded = [
        Code::STORE_UNAVAILABLE,
        Code::INTERNAL,
        Code::CANCELLED,
        Code::WORKSPACE_CONFLICT,
        Code::WORKSPACE_UNAVAILABLE,
    ]
    .into_iter()
    .any(|code| failure.is(code));
    failure.level != Level::Unrecoverable && !is_excluded
}

fn check_schema(skill: &Definition, payload: &Json) -> Result<(), String> {
    skill
        .output
        .as_ref()
        .map_or(Ok(()), |schema| schema.check(payload))
        .map_err(|problems| problems[0].to_string())
}

fn tier(tier: &str, payload: Option<Json>, user_message: String) -> Fallback {
    Fallback {
        payload,
        ..Fallback::new(tier, user_message)
    }
}

fn next_action(failure: &Failure, may_be_done: bool) -> String {
    match (failure.level, &failure.suggestion) {
        _ if may_be_done => "Find out whether the work was done before you try again.".into(),
        (_, Some(own)) if failure.source == Source::Skill => own.clone(),
        (Level::Recoverable, _) => "Check the input, and try again.".into(),
        _ => "Try again later.".into(),
    }
}
