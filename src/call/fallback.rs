//! What a caller gets beside a failure: their last good result, another skill's answer, or the
//! manifest's own template.

use serde_json::json;

use super::progress::{Call, key};
use super::{Fallback, Purpose, Request, Sandbox, Target, claim, contract};
use crate::clock;
use crate::config::keeping::Results;
use crate::failure::{Code, Failure, Level, Source};
use crate::json::{self, Json};
use crate::skill::id::SkillName;
use crate::skill::stencil::Absent;
use crate::skill::template::Field;
use crate::skill::{Grants, Skill, stencil};
use crate::store::Tx;
use crate::text;

impl Sandbox {
    pub(super) async fn fall_back(&self, skill: &Skill, call: &mut Call<'_>) {
        let wanted = call.request.purpose == Purpose::Ordinary
            && !call.result.deduplicated
            && call.result.precheck.is_none();
        let (Some(plan), Some(failure)) = (
            &skill.source.manifest.fallback,
            call.result.error.clone().filter(follows),
        ) else {
            return;
        };
        if !wanted {
            return;
        }
        let mut input = contract::parse_input(&call.request.input).unwrap_or_default();
        let _ = skill
            .input
            .as_ref()
            .map(|schema| schema.fill_defaults(&mut input));
        let error = Json::new(json!({"error": failure}));
        let find = |field: &Field| {
            field
                .find(error.part())
                .or_else(|| field.find(input.part()))
        };
        // It ran and did not say that it failed, so its work may be done.
        let may_be_done = !skill.source.manifest.idempotent
            && call.result.attempts > 0
            && failure.source == Source::Sandbox;

        let mut found = self.cached(skill, call);
        if let Some(name) = plan
            .skill
            .as_ref()
            .filter(|_| found.is_none() && !may_be_done)
        {
            let stood_in = self.stand_in(skill, name, &input, &failure, call).await;
            found = stood_in
                .inspect_err(|why| {
                    call.result
                        .warnings
                        .push(format!("the fallback {name} {why}"))
                })
                .ok();
        }
        let has_words =
            plan.payload.is_some() || plan.user_message.is_some() || plan.next_actions.is_some();
        let written = || {
            let filled = plan
                .payload
                .as_ref()
                .and_then(|payload| payload.get_ref().fill(&find, Absent::Blank).ok());
            let payload = filled
                .filter(|payload| fits(skill, payload).is_ok())
                .or_else(|| skill.blank.clone());
            tier(
                "static",
                payload,
                format!("{} could not answer.", skill.id()),
            )
        };
        call.result.fallback = found.or_else(|| has_words.then(written)).map(|fallback| {
            let words = plan
                .user_message
                .as_ref()
                .and_then(|words| stencil::text(words, &find, Absent::Blank).ok());
            Fallback {
                user_message: text::shorten(
                    words.as_ref().unwrap_or(&fallback.user_message),
                    Fallback::MAX_WORDS,
                )
                .into(),
                next_actions: plan
                    .next_actions
                    .clone()
                    .unwrap_or_else(|| vec![next_action(&failure, may_be_done)]),
                ..fallback
            }
        });
    }

    fn cached(&self, skill: &Skill, call: &Call) -> Option<Fallback> {
        let (key, lasts) = cache(skill, call)?;
        let (payload, time): (Json, _) = self
            .store_of(skill)
            .ok()??
            .read(|tx| tx.kept(&key))
            .ok()??;
        // It may be an earlier version's.
        (clock::now() < time + lasts && fits(skill, &payload).is_ok()).then(|| {
            let as_of = clock::timestamp(time);
            let words = format!(
                "{} could not answer, so this is its answer of {as_of}.",
                skill.id()
            );
            Fallback {
                as_of: Some(as_of),
                ..tier("cache", Some(payload), words)
            }
        })
    }

    /// An error completes a sentence that begins with the stand-in's name.
    async fn stand_in(
        &self,
        skill: &Skill,
        name: &SkillName,
        input: &Json,
        failure: &Failure,
        call: &mut Call<'_>,
    ) -> Result<Fallback, String> {
        if !call.request.files.is_empty() {
            return Err("was not called, as it cannot be given the host's files".into());
        } else if let (true, Ok(Some(store))) = (claim::is_guarded(skill, call), self.store()) {
            // Its work counts as this call's, so it needs this call's claim.
            call.lease
                .as_ref()
                .ok_or("was not called, as a duplicate could call it again")?;
            let hardened = store.write_durably(|tx| {
                tx.change_claims(&call.result.execution_id, |claim| claim.idempotent = false)
            });
            hardened.map_err(|failure| format!("was not called: {failure}"))?;
        }
        let request = Request {
            key: call.request.key.as_ref().map(|own| key(&(skill.id(), own))),
            purpose: Purpose::StandIn,
            input: format!(
                r#"{{"input":{input},"error":{}}}"#,
                json::to_string(failure)
            )
            .into(),
            ..call.child(skill)
        };
        let (name, flags) = (name.to_string(), Grants::new());
        let result = self
            .nested(
                Target::Published(&name, &flags),
                Call::new(&request, call.cancel.clone()),
            )
            .await;
        call.stands = result.attempts > 0
            && result
                .error
                .as_ref()
                .is_none_or(|failure| !failure.retryable);
        let payload = result
            .error
            .map_or(Ok(result.payload.unwrap_or_default()), |failure| {
                Err(format!("failed too: {failure}"))
            })?;
        fits(skill, &payload).map_err(|problem| {
            format!("gave what does not meet this skill's output schema: {problem}")
        })?;
        let words = format!("{} could not answer, so this is from {name}.", skill.id());
        Ok(Fallback {
            skill_id: result.skill_id,
            ..tier("skill", Some(payload), words)
        })
    }
}

/// Keeps a payload, if the manifest has a use for it.
pub fn remember(tx: &Tx, skill: &Skill, call: &Call, results: &Results) -> Result<(), Failure> {
    let Some(((key, lasts), payload)) = cache(skill, call)
        .zip(call.result.payload.as_ref())
        .filter(|_| call.result.attempts > 0)
    else {
        return Ok(());
    };
    tx.keep(
        &key,
        &claim::masked(payload.clone(), &call.mask),
        clock::now() + lasts,
        results.max_size,
    )
}

/// Where this caller's result for this input is kept, and for how long.
pub fn cache(skill: &Skill, Call { caller, result, .. }: &Call) -> Option<(String, i64)> {
    let lasts = skill
        .source
        .manifest
        .fallback
        .as_ref()?
        .cache?
        .min(skill.granted.recovery.max_cache);
    Some((
        key(&(skill.identity(), caller.key(), result.input_hash.as_ref()?)),
        clock::millis(lasts),
    ))
}

/// Whether a fallback follows `failure`.
fn follows(failure: &Failure) -> bool {
    let is_ours_alone = [Code::STORE_UNAVAILABLE, Code::INTERNAL, Code::CANCELLED]
        .into_iter()
        .any(|code| failure.is(code));
    failure.level != Level::Unrecoverable && !is_ours_alone
}

fn fits(skill: &Skill, payload: &Json) -> Result<(), String> {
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
