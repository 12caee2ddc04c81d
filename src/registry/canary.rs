//! Decides which calls go to a canary, and whether to withdraw the canary or raise its share.

use std::collections::VecDeque;

use semver::Version;
use serde_json::json;
use uuid::Uuid;

use crate::base::digest::sha256;
use crate::base::stats;
use crate::result::Failure;
use crate::store::{Canary, Kind, LatencySample, Record, Tx};

/// A canary is not judged on fewer calls than this. Half as many are enough for a p95, or for `stable` to be compared
/// with.
const MIN_SAMPLES: usize = 20;
/// How many calls a canary needs at each share before the share is raised.
const RAMP_CALLS: u32 = 40;
/// A canary that is worse than `stable` by this many standard errors is withdrawn. Chance alone gives such a difference
/// about once in a thousand comparisons.
const WITHDRAW_SCORE: f64 = 3.0;
/// A canary that is worse by this many standard errors keeps its share, but gets no more.
const HOLD_SCORE: f64 = 1.0;
/// A call is slow if it takes longer than twice the p95 of `stable` plus this margin for the host's noise.
const NOISE_MS: u32 = 25;

/// Whether this call goes to the canary. Each user falls in one of 100 buckets, fixed for each canary, so a larger
/// share only adds users. A call with no user gets a random bucket.
pub fn takes_call(canary: &Canary, id: &str, user: Option<&str>) -> bool {
    let user = user.map_or_else(|| Uuid::new_v4().to_string(), String::from);
    let digest = sha256(format!("{id}@{} {user}", canary.version));
    let number = u32::from_str_radix(&digest[..8], 16).expect("a digest is hex");
    number % 100 < canary.percent.into()
}

/// Adds a call of `version` to the comparison. The canary is then withdrawn, or given a larger share, if that is due.
pub fn add_sample(
    tx: &Tx,
    id: &str,
    version: &Version,
    sample: LatencySample,
) -> Result<(), Failure> {
    let Some(mut aliases) = tx.aliases(id)? else {
        return Ok(());
    };
    let Some(canary) = &mut aliases.canary else {
        return Ok(());
    };

    if *version == canary.version {
        Canary::add_sample(&mut canary.own, sample);
        canary.calls = canary.calls.saturating_add(1);
    } else if *version == aliases.stable {
        Canary::add_sample(&mut canary.stable, sample);
    }
    let now = tx.now()?;
    match judge(canary, now.earliest) {
        Verdict::Stay => {}
        Verdict::Withdraw(reason) => return withdraw(tx, id, &canary.version, reason),
        Verdict::Grow(percent) => {
            canary.percent = percent;
            canary.since = now.latest;
            canary.calls = 0;
            let record =
                Record::new(Kind::CanaryRamped, Record::OURSELVES).about(id, &canary.version);
            tx.append(record.with(json!({"percent": percent})))?;
        }
    }
    tx.set_aliases(id, &aliases)
}

/// Withdraws `version`, if it is the current canary.
pub fn withdraw(tx: &Tx, id: &str, version: &Version, reason: String) -> Result<(), Failure> {
    let Some(mut aliases) = tx.aliases(id)?.filter(|aliases| aliases.is_canary(version)) else {
        return Ok(());
    };
    tx.append(aliases.withdraw(id, Record::OURSELVES, reason))?;
    tx.set_aliases(id, &aliases)
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Stay,
    Withdraw(String),
    Grow(u8),
}

fn judge(canary: &Canary, now: i64) -> Verdict {
    let Some((score, reason)) = compare(&canary.own, &canary.stable) else {
        return Verdict::Stay;
    };
    let is_due = canary.calls >= RAMP_CALLS
        && canary
            .ramp
            .is_some_and(|interval| now - canary.since >= interval);
    match score {
        WITHDRAW_SCORE.. => Verdict::Withdraw(reason),
        ..HOLD_SCORE if is_due && canary.percent < 100 => {
            Verdict::Grow((canary.percent * 2).clamp(1, 100))
        }
        _ => Verdict::Stay,
    }
}

/// Why a version whose calls were `own` is clearly worse than one whose calls were `stable`, if it is.
pub(super) fn why_clearly_worse(
    own: &VecDeque<LatencySample>,
    stable: &VecDeque<LatencySample>,
) -> Option<String> {
    let (score, reason) = compare(own, stable)?;
    (score >= WITHDRAW_SCORE).then_some(reason)
}

/// The worse of the two scores below. `None` while `own` has too few calls.
fn compare(
    own: &VecDeque<LatencySample>,
    stable: &VecDeque<LatencySample>,
) -> Option<(f64, String)> {
    if own.len() < MIN_SAMPLES {
        return None;
    }
    let errors = error_score(own, stable);
    let slowness = slowness_score(own, stable);
    Some(if errors.0 >= slowness.0 {
        errors
    } else {
        slowness
    })
}

/// By how many standard errors the canary fails more often than `stable`, and the reason to give if it is withdrawn for
/// that.
fn error_score(own: &VecDeque<LatencySample>, stable: &VecDeque<LatencySample>) -> (f64, String) {
    let [(failed, calls), (stable_failed, stable_calls)] = [own, stable].map(|samples| {
        (
            samples.iter().filter(|sample| sample.is_none()).count() as f64,
            samples.len() as f64,
        )
    });
    let reason = format!(
        "{failed} of its last {calls} calls failed, and {stable_failed} of stable's {stable_calls}"
    );
    if stable.len() < MIN_SAMPLES / 2 {
        // With too few calls of `stable` to compare with, the canary is withdrawn only if at least half of its calls
        // fail.
        return (failed / calls * 2.0 * WITHDRAW_SCORE, reason);
    }
    // Pooled as if each had failed once more and succeeded once more, so that one failure is never enough.
    let pooled = (failed + stable_failed + 2.0) / (calls + stable_calls + 4.0);
    let standard_error = (pooled * (1.0 - pooled) * (1.0 / calls + 1.0 / stable_calls)).sqrt();
    let correction = (1.0 / calls + 1.0 / stable_calls) / 2.0;
    (
        (failed / calls - stable_failed / stable_calls - correction) / standard_error,
        reason,
    )
}

/// By how many standard errors the canary's share of slow calls exceeds 5%, and the reason to give if it is withdrawn
/// for that.
fn slowness_score(
    own: &VecDeque<LatencySample>,
    stable: &VecDeque<LatencySample>,
) -> (f64, String) {
    let (Some(canary_p95), Some(stable_p95)) = (p95(own), p95(stable)) else {
        return (f64::MIN, String::new());
    };
    let times = own.iter().flatten();
    let slow = times
        .clone()
        .filter(|time| **time > stable_p95.saturating_mul(2).saturating_add(NOISE_MS))
        .count() as f64;
    let expected = times.count() as f64 * 0.05;
    (
        (slow - expected - 0.5) / (expected * 0.95).sqrt(),
        format!("its p95 was {canary_p95} ms, and stable's {stable_p95} ms"),
    )
}

fn p95(samples: &VecDeque<LatencySample>) -> Option<u32> {
    let times = samples.iter().flatten().map(|time| f64::from(*time));
    if times.clone().count() < MIN_SAMPLES / 2 {
        return None;
    }
    stats::percentile(times, 95).map(|time| time as u32)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{RngAlgorithm, TestRng};

    use super::*;

    fn canary(percent: u8) -> Canary {
        Canary::new(Version::new(1, 1, 0), percent, None, 0)
    }

    /// Of 40 seeded canaries, how many are withdrawn within 120 calls. Each side has a share of
    /// errors, and a time that varies by half.
    fn withdrawn(own: (f64, f64), stable: (f64, f64)) -> usize {
        let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        let mut draw = |(errors, time): (f64, f64)| {
            (!random.random_bool(errors)).then(|| (time * random.random_range(1.0..1.5)) as u32)
        };
        let mut trial = || {
            let mut canary = canary(50);
            (0..120).any(|_| {
                Canary::add_sample(&mut canary.own, draw(own));
                Canary::add_sample(&mut canary.stable, draw(stable));
                matches!(judge(&canary, 0), Verdict::Withdraw(_))
            })
        };
        (0..40).filter(|_| trial()).count()
    }

    #[test]
    fn a_worse_canary_is_withdrawn_and_an_equal_one_seldom() {
        assert_eq!(withdrawn((0.3, 50.0), (0.01, 50.0)), 40);
        assert_eq!(withdrawn((0.0, 200.0), (0.0, 50.0)), 40);
        assert_eq!(withdrawn((0.0, 15.0), (0.0, 5.0)), 0);
        for errors in [0.0, 0.02, 0.3] {
            assert!(withdrawn((errors, 50.0), (errors, 50.0)) <= 1, "{errors}");
        }
    }

    #[test]
    fn a_ramp_waits_for_calls_and_time_and_for_no_doubt() {
        let mut canary = Canary {
            ramp: Some(1000),
            calls: RAMP_CALLS,
            own: [Some(5); 40].into(),
            stable: [Some(5); 40].into(),
            ..canary(60)
        };
        assert_eq!(
            [judge(&canary, 999), judge(&canary, 1000)],
            [Verdict::Stay, Verdict::Grow(100)]
        );
        assert_eq!(
            judge(
                &Canary {
                    calls: 1,
                    ..canary.clone()
                },
                1000
            ),
            Verdict::Stay
        );
        canary.own.extend([None; 5]);
        assert_eq!(judge(&canary, 1000), Verdict::Stay);
    }

    #[test]
    fn a_share_is_that_many_users_and_a_larger_one_keeps_them() {
        let users = |percent| {
            (0..2000)
                .filter(|user| takes_call(&canary(percent), "a", Some(&user.to_string())))
                .collect::<Vec<_>>()
        };
        let few = users(10);
        let more = users(50);
        assert!((160..240).contains(&few.len()) && few.iter().all(|user| more.contains(user)));
        assert_eq!([users(0).len(), users(100).len()], [0, 2000]);
    }
}
