//! The operator's rules. They count a skill's errors as each is recorded, so they act alike on the calls
//! of every process that shares the store.

use serde_json::json;

use super::contract::Input;
use super::progress::{Call, key};
use super::{Purpose, Request, Sandbox, Target};
use crate::clock::{self, millis};
use crate::config::{self, rules::Rule};
use crate::failure::{Code, Failure};
use crate::skill::units::Unit;
use crate::skill::{Grants, Skill};
use crate::store::{Kind, Record, Streak, Tx};

impl Sandbox {
    /// Makes the call of each skill that a rule has put in front of `skill`. Its failure is the call's.
    pub(super) async fn precheck(
        &self,
        skill: &Skill,
        input: &Input,
        call: &mut Call<'_>,
    ) -> Result<(), Failure> {
        let (config, primary) = (self.host.config()?, call.primary.clone());
        let guarded = primary.as_deref().unwrap_or(skill);
        for rule in config.rules.iter().filter(|rule| {
            rule.skill.as_str() == guarded.id() && call.request.purpose != Purpose::Probe
        }) {
            let (Some(name), Some(store)) = (&rule.precheck, self.store_of(guarded)?) else {
                continue;
            };
            if !holds(
                rule,
                &store.read(|tx| tx.streak(&streak_key(rule, guarded)))?,
                clock::now(),
            ) {
                continue;
            }
            // A file field holds a path by now, which would mean nothing in another sandbox.
            let input = if skill.source.manifest.input.files.is_empty() {
                input.document.to_string().into()
            } else {
                call.request.input.clone()
            };
            let (request, name, flags) = (
                Request {
                    input,
                    ..call.child(guarded)
                },
                name.to_string(),
                Grants::new(),
            );
            let checked = self
                .nested(
                    Target::Published(&name, &flags),
                    Call::new(&request, call.cancel.clone()),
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
                call.result.precheck = Some(name);
                return Err(failure);
            }
        }
        Ok(())
    }
}

/// Counts the call's error, and records each rule that it fires.
pub fn observe(
    tx: &Tx,
    skill: &Skill,
    Call { result, .. }: &Call,
    rules: &[Rule],
) -> Result<(), Failure> {
    let Some(failure) = result
        .error
        .as_ref()
        .filter(|_| !result.deduplicated && result.precheck.is_none())
    else {
        return Ok(());
    };
    for rule in rules
        .iter()
        .filter(|rule| rule.skill.as_str() == skill.id() && rule.code == failure.code)
    {
        let (key, now) = (streak_key(rule, skill), clock::now());
        let mut streak = tx.streak(&key)?;
        if fires(rule, &mut streak, now) {
            let reason = format!(
                "{} {} times within {}",
                rule.code,
                rule.count,
                Unit::Time.show(millis(rule.within) as u64)
            );
            let details = json!({"reason": reason, "precheck": rule.precheck.as_ref().map(ToString::to_string), "until": clock::timestamp(now + lasts(rule))});
            let record = Record::new(Kind::Rule, Record::OURSELVES)
                .about(skill.id(), &skill.source.manifest.version.0);
            tx.append(Record {
                code: Some(rule.code.clone()),
                trace_id: Some(result.trace_id.clone()),
                ..record.with(details)
            })?;
        }
        tx.set_streak(&key, &streak)?;
    }
    Ok(())
}

/// A skill that only borrows the id has a streak of its own.
fn streak_key(rule: &Rule, skill: &Skill) -> String {
    key(&(
        skill.identity(),
        &rule.code,
        rule.count,
        millis(rule.within),
        rule.precheck.as_ref().map(ToString::to_string),
    ))
}

fn lasts(rule: &Rule) -> i64 {
    millis(rule.lasts.unwrap_or(rule.within))
}

fn holds(rule: &Rule, streak: &Streak, now: i64) -> bool {
    streak
        .fired
        .is_some_and(|fired| (now - fired).abs() < lasts(rule))
}

/// Takes in one more error. While the rule holds it counts none.
fn fires(rule: &Rule, streak: &mut Streak, now: i64) -> bool {
    if holds(rule, streak, now) {
        return false;
    }
    streak
        .times
        .retain(|time| (0..millis(rule.within)).contains(&(now - time)));
    streak.times.push_back(now);
    let is_full = streak.times.len() >= rule.count.get().into();
    if is_full {
        *streak = Streak {
            fired: Some(now),
            ..Streak::default()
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
        let mut streak = Streak::default();
        let times = [0, 60, 100, 159, 160, 161, 162, 1159, 1160, 1161];
        let fired = Vec::from_iter(
            times
                .into_iter()
                .filter(|now| fires(&rule, &mut streak, *now)),
        );
        assert_eq!(fired, [159, 1161]);
        assert_eq!(
            [2160, 2161].map(|now| holds(&rule, &streak, now)),
            [true, false]
        );
    }
}
