//! A version that was promoted on trial: it is stable, and the one before it comes back if it proves worse. The trial is
//! in the store and is judged as each call ends, so no process has to stay alive for it.

use semver::Version;
use serde_json::json;

use super::canary;
use crate::result::Failure;
use crate::store::{Aliases, Canary, Kind, LatencySample, Record, Tx, VersionTrial, Withdrawn};

/// How many of a schedule's ticks may fail in a row, and how many ticks of all schedules may crash.
const STRIKES: u32 = 3;

/// One call of the version on trial.
pub struct Outcome<'a> {
    /// The caller's name, if the call belongs to a schedule.
    pub schedule: Option<&'a str>,
    pub sample: LatencySample,
    /// The code of its failure.
    pub code: Option<&'a str>,
    /// Whether the version would not load, or the call left it unhealthy.
    pub is_broken: bool,
    pub lacks_device: bool,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    GoOn,
    Passed,
    Failed(String),
}

/// Counts a call of `version`, if that is still on trial, and ends the trial if that is due.
pub fn observe(tx: &Tx, id: &str, version: &str, outcome: &Outcome) -> Result<(), Failure> {
    let aliases = tx.aliases(id)?;
    let Some(mut aliases) = aliases.filter(|aliases| aliases.stable.to_string() == version) else {
        return Ok(());
    };
    let Some(trial) = &mut aliases.trial else {
        return Ok(());
    };
    match judge(trial, outcome, tx.now()?.earliest) {
        Verdict::GoOn => {}
        Verdict::Passed => {
            aliases.trial = None;
            tx.append(Record::new(Kind::TrialPassed, Record::OURSELVES).about(id, version))?;
        }
        Verdict::Failed(reason) => {
            aliases.trial = None;
            go_back(tx, id, &mut aliases, Record::OURSELVES, reason)?;
        }
    }
    tx.set_aliases(id, &aliases)
}

/// Makes the last stable version that can still be used stable again. Returns the version that it replaces, or `None` if
/// there is none to go back to.
pub fn go_back(
    tx: &Tx,
    id: &str,
    aliases: &mut Aliases,
    caller: &str,
    reason: String,
) -> Result<Option<Version>, Failure> {
    while let Some(version) = aliases.former.pop() {
        if version == aliases.stable
            || tx
                .release(id, &version)?
                .is_none_or(|release| release.deprecated)
        {
            continue;
        }
        let undone = std::mem::replace(&mut aliases.stable, version.clone());
        let details = json!({"from": undone, "reason": reason});
        tx.append(
            Record::new(Kind::Rollback, caller)
                .about(id, &version)
                .with(details),
        )?;
        aliases.trial = None;
        aliases.withdrawn = Some(Withdrawn {
            version: undone.clone(),
            reason,
        });
        return Ok(Some(undone));
    }
    Ok(None)
}

fn judge(trial: &mut VersionTrial, outcome: &Outcome, now: i64) -> Verdict {
    let code = outcome.code.unwrap_or_default();
    match (outcome.schedule, outcome.code) {
        // Its device was dead under the old version too.
        (Some(name), Some(_)) if trial.failed_before.contains(name) => return Verdict::GoOn,
        // A device can be late after a boot. But the version may also name the wrong one.
        (_, Some(_)) if outcome.lacks_device && trial.has_succeeded => return Verdict::GoOn,
        (Some(name), Some(_)) => {
            let streak = trial.streaks.entry(name.into()).or_default();
            *streak += 1;
            trial.crashes += u32::from(outcome.is_broken);
            if *streak >= STRIKES {
                return Verdict::Failed(format!("{STRIKES} ticks of {name} failed in a row"));
            } else if trial.crashes >= STRIKES {
                return Verdict::Failed(format!(
                    "{STRIKES} ticks left it unhealthy, the last with {code}"
                ));
            }
        }
        (Some(name), None) => {
            trial.streaks.remove(name);
            trial.failed_before.remove(name);
        }
        (None, _) if outcome.is_broken => {
            return Verdict::Failed(format!("a call of it gave {code}"));
        }
        // The log has too few of the old version's ticks to compare with.
        (None, _) => Canary::add_sample(&mut trial.own, outcome.sample),
    }
    trial.has_succeeded |= outcome.code.is_none();
    if let Some(reason) = canary::why_clearly_worse(&trial.own, &trial.before) {
        Verdict::Failed(reason)
    } else if now >= trial.until && outcome.code.is_none() && trial.streaks.is_empty() {
        Verdict::Passed
    } else {
        Verdict::GoOn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a call: its schedule's letter or `-`, and then `+` for a success, `e` for an error, `c` for a crash
    /// or `u` for a device that is unavailable.
    /// The trial's time is over from the call with the index `until`. The schedule `d` failed before it began.
    fn verdict(calls: &str, until: i64) -> Option<(usize, bool)> {
        let mut trial = VersionTrial {
            until,
            failed_before: ["d".into()].into(),
            ..VersionTrial::default()
        };
        calls
            .split_whitespace()
            .enumerate()
            .find_map(|(index, call)| {
                let (schedule, end) = call.split_at(1);
                let outcome = Outcome {
                    schedule: (schedule != "-").then_some(schedule),
                    sample: (end == "+").then_some(5),
                    code: (end != "+").then_some("CODE"),
                    is_broken: end == "c",
                    lacks_device: end == "u",
                };
                let verdict = judge(&mut trial, &outcome, index as i64);
                (verdict != Verdict::GoOn).then_some((index, verdict == Verdict::Passed))
            })
    }

    #[test]
    fn a_version_fails_by_what_the_one_before_it_did_not_do() {
        assert_eq!(verdict("-+ -e -c", 99), Some((2, false)));
        assert_eq!(verdict("ae b+ ae b+ ae", 99), Some((4, false)));
        assert_eq!(verdict("ae ae a+ ae ae a+", 99), None);
        assert_eq!(verdict("ac a+ ac a+ ac", 99), Some((4, false)));
        assert_eq!(verdict(&"dc a+ ".repeat(40), 99), None);
        assert_eq!(verdict("dc d+ dc dc dc", 99), Some((4, false)));
        assert_eq!(verdict(&"ae a+ ".repeat(40), 99), None);
        assert_eq!(verdict("au au au", 99), Some((2, false)));
        assert_eq!(verdict("a+ au au au au", 99), None);
        assert_eq!(verdict(&"-e ".repeat(40), 99), Some((19, false)));
    }

    #[test]
    fn a_trial_is_passed_by_a_success_after_its_time_while_no_schedule_is_failing() {
        assert_eq!(verdict("a+ a+ a+", 2), Some((2, true)));
        assert_eq!(verdict("-e dc ae b+ a+", 0), Some((4, true)));
    }
}
