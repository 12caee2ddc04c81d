//! The operator's rules in `config.toml`. A skill's errors are counted in the store as each is recorded, so a rule
//! applies to the calls of every process that shares the store.

use serde_json::json;

use super::call::Call;
use super::request::{Purpose, Request, Target};
use super::resolve::Resolved;
use crate::base::clock::{self, millis};
use crate::base::units::Unit;
use crate::config;
use crate::config::rules::Rule;
use crate::exec::{Definition, Input};
use crate::result::{CallResult, Code, Failure};
use crate::store::{Kind, Record, RuleState, Tx, key_of};

/// A precheck skill that failed. A rule had it called before the requested skill.
pub struct FailedPrecheck {
    pub skill: String,
    pub failure: Failure,
}

/// Calls the precheck of each rule that has fired for the skill, until one fails.
pub async fn precheck(
    call: &Call<'_>,
    resolved: &Resolved,
    input: &Input,
) -> Result<Option<FailedPrecheck>, Failure> {
    let config = call.supervisor.host.config()?;
    let requested = resolved.requested();
    if call.request.purpose == Purpose::Probe {
        return Ok(None);
    }
    for rule in &config.rules {
        if rule.skill.as_str() != requested.id() {
            continue;
        }
        let (Some(name), Some(store)) = (&rule.precheck, call.supervisor.store_of(requested)?)
        else {
            continue;
        };
        let key = streak_key(rule, requested);
        let read = store.read(move |tx| Ok((tx.rule_state(&key)?, tx.now()?)));
        let (streak, now) = read.await?;
        if !is_active(rule, &streak, now.latest) {
            continue;
        }
        // A file field holds a path by now, which would mean nothing in another sandbox.
        let input = if resolved.skill.definition.manifest().input.files.is_empty() {
            input.document.to_string().into()
        } else {
            call.request.input.clone()
        };
        let mut request = Request {
            input,
            ..call.child(requested, None)
        };
        // A precheck only judges the input.
        request.nesting.workspace = None;
        let checked = call
            .make(
                Target::name(name.to_string()),
                &request,
                call.cancel.clone(),
            )
            .await;
        if let Some(mut failure) = checked.error {
            if failure.is(Code::SKILL_NOT_FOUND) {
                failure = failure.suggest(format!(
                    "A rule in {} has it as the precheck of {}.",
                    config::FILE,
                    rule.skill
                ));
            }
            return Ok(Some(FailedPrecheck {
                skill: name.to_string(),
                failure,
            }));
        }
    }
    Ok(None)
}

/// Whether `rule` counts this result.
pub fn applies(rule: &Rule, skill: &Definition, result: &CallResult) -> bool {
    let has_code = |failure: &Failure| failure.code == rule.code;
    rule.skill.as_str() == skill.id()
        && result.error.as_ref().is_some_and(has_code)
        && !result.deduplicated
        && result.precheck.is_none()
}

/// Counts the call's error, and records each rule that it fires.
pub fn count_error(
    tx: &Tx,
    skill: &Definition,
    result: &CallResult,
    rules: &[Rule],
) -> Result<(), Failure> {
    for rule in rules.iter().filter(|rule| applies(rule, skill, result)) {
        let key = streak_key(rule, skill);
        let now = tx.now()?;
        let mut streak = tx.rule_state(&key)?;
        if add_error(rule, &mut streak, now.latest) {
            let reason = format!(
                "{} {} times within {}",
                rule.code,
                rule.count,
                Unit::Time.show(millis(rule.within) as u64)
            );
            let details = json!({
                "reason": reason,
                "precheck": rule.precheck.as_ref().map(ToString::to_string),
                "until": clock::timestamp(now.wall + active_ms(rule)),
            });
            let record =
                Record::new(Kind::Rule, Record::OURSELVES).about(skill.id(), skill.version());
            tx.append(Record {
                code: Some(rule.code.clone()),
                trace_id: Some(result.trace_id.clone()),
                ..record.with(details)
            })?;
        }
        tx.set_rule_state(&key, &streak)?;
    }
    Ok(())
}

/// The key includes the skill's identity, so another skill that claims the same id has a separate streak.
fn streak_key(rule: &Rule, skill: &Definition) -> String {
    key_of(&(
        skill.identity(),
        &rule.code,
        rule.count,
        millis(rule.within),
        rule.precheck.as_ref().map(ToString::to_string),
    ))
}

/// How long a rule stays active after it fires.
fn active_ms(rule: &Rule) -> i64 {
    millis(rule.duration.unwrap_or(rule.within))
}

fn is_active(rule: &Rule, streak: &RuleState, now: i64) -> bool {
    streak
        .fired
        .is_some_and(|fired| (now - fired).abs() < active_ms(rule))
}

/// Adds one error to the streak, and returns whether the rule fires. No errors are counted while the rule is active.
fn add_error(rule: &Rule, streak: &mut RuleState, now: i64) -> bool {
    if is_active(rule, streak, now) {
        return false;
    }
    streak
        .times
        .retain(|time| (0..millis(rule.within)).contains(&(now - time)));
    streak.times.push_back(now);
    let is_full = streak.times.len() >= rule.count.get().into();
    if is_full {
        *streak = RuleState {
            fired: Some(now),
            ..RuleState::default()
        };
    }
    is_full
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_fires_on_enough_errors_in_its_window_and_then_rests() {
        let rule: Rule =
            toml::from_str("skill = 'a'\ncode = 'X'\ncount = 3\nwithin = '100ms'\nfor = '1s'")
                .unwrap();
        let mut streak = RuleState::default();
        let times = [0, 60, 100, 159, 160, 161, 162, 1159, 1160, 1161];
        let fired = Vec::from_iter(
            times
                .into_iter()
                .filter(|now| add_error(&rule, &mut streak, *now)),
        );
        assert_eq!(fired, [159, 1161]);
        assert_eq!(
            [2160, 2161].map(|now| is_active(&rule, &streak, now)),
            [true, false]
        );
    }
}
