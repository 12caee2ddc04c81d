//! Checks each version's recent calls against its `[sla]`. A breach is recorded, and sends the version's calls to its
//! standby if the operator has named one.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use crate::base::id::SkillId;
use crate::base::sync::lock;
use crate::base::{clock, stats};
use crate::config::Config;
use crate::exec::Definition;
use crate::manifest::recovery::{Fraction, Sla};
use crate::pipeline::Supervisor;
use crate::result::{CallResult, Code, Failure};
use crate::store::{Kind, Record};

const DEFAULT_WINDOW: Duration = Duration::from_secs(300);
/// With fewer calls than this in its window, a version is not in breach.
const MIN_SAMPLES: usize = 10;
/// Only this many of a version's latest calls count.
const MAX_SAMPLES: usize = 4096;

/// By id and version. Each window has its own lock, so that a call that ends waits for one evaluation at most. Code
/// that takes both locks takes the map's first.
#[derive(Default)]
pub struct Slas(Mutex<HashMap<(SkillId, String), SharedWindow>>);

type SharedWindow = Arc<Mutex<Window>>;

#[derive(Default)]
struct Window {
    /// When each call ended, and how many milliseconds it took if the skill answered it.
    samples: VecDeque<(i64, Option<f32>)>,
    manifest_sla: Sla,
    /// The policy's cap on the length of the manifest's window.
    max_length: Duration,
    breach: Option<Breach>,
}

#[derive(Clone, Copy)]
struct Breach {
    since: i64,
    has_standby: bool,
}

/// A version's calls through this server, within its window.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Summary {
    pub calls: usize,
    /// The share of calls that the skill answered, with a payload or with an error of its own that is not transient.
    pub availability: Option<f64>,
    pub p50_ms: Option<f64>,
    pub p95_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub in_breach: bool,
}

impl Slas {
    pub fn observe(&self, skill: &Definition, result: &CallResult) {
        let is_skills_doing = result.effect.has_started()
            || result.is_any(&[
                Code::SKILL_UNHEALTHY,
                Code::START_FAILED,
                Code::DEVICE_UNAVAILABLE,
            ]);
        if !is_skills_doing || result.deduplicated || result.is_any(&[Code::CANCELLED]) {
            return;
        }
        let answered = result
            .error
            .as_ref()
            .is_none_or(Failure::is_skills_final_answer);
        let manifest = &skill.source.manifest;
        // The map stays locked, so that the window cannot be removed as unused before it has this sample.
        let mut windows = lock(&self.0);
        let key = (manifest.id.clone(), manifest.version.0.to_string());
        let mut window = lock(windows.entry(key).or_default());
        window.manifest_sla = manifest.sla.unwrap_or_default();
        window.max_length = skill.granted.recovery.max_window;
        if window.samples.len() == MAX_SAMPLES {
            window.samples.pop_front();
        }
        window
            .samples
            .push_back((clock::now(), answered.then_some(result.duration_ms as f32)));
    }

    pub fn summary(&self, id: &SkillId, version: String) -> Summary {
        let window = lock(&self.0).get(&(id.clone(), version)).cloned();
        window
            .map(|window| lock(&window).summary())
            .unwrap_or_default()
    }

    /// Records each breach that has begun or ended, and switches calls to or from the standby. This blocks.
    pub fn evaluate(&self, supervisor: &Supervisor, config: &Config) -> Result<(), Failure> {
        let now = clock::now();
        let windows = lock(&self.0).clone();
        let mut changes = Vec::new();
        for ((id, version), window) in windows {
            let given = config.skills.get(&id);
            let standby = given.and_then(|given| given.standby.clone());
            let configured = given.and_then(|given| given.sla);
            if let Some(breach) = lock(&window).evaluate(configured, standby.is_some(), now) {
                changes.push((id, version, breach, standby));
            }
        }
        lock(&self.0).retain(|_, window| lock(window).is_in_use());

        let store = supervisor.required_store()?.database();
        for (id, version, breach, standby) in changes {
            let is_stable = store
                .read(|tx| tx.aliases(id.as_str()))?
                .is_none_or(|aliases| aliases.stable.to_string() == version);
            let standby = if is_stable && breach.is_some() {
                standby
            } else {
                None
            };
            supervisor
                .registry
                .standbys
                .set(id.as_str(), &version, standby.clone());
            let kind = if breach.is_some() {
                Kind::SlaBreach
            } else {
                Kind::SlaRestored
            };
            let details =
                json!({"reason": breach, "standby": standby.map(|name| name.to_string())});
            store.write(|tx| {
                tx.append(
                    Record::new(kind, Record::OURSELVES)
                        .about(id.as_str(), &version)
                        .with(details),
                )
            })?;
        }
        Ok(())
    }
}

impl Window {
    fn is_in_use(&self) -> bool {
        !self.samples.is_empty() || self.breach.is_some()
    }

    fn summary(&self) -> Summary {
        let times = self
            .samples
            .iter()
            .filter_map(|(_, time)| time.map(f64::from));
        let calls = self.samples.len();
        let [p50_ms, p95_ms, p99_ms] = [50, 95, 99].map(|percent| {
            stats::percentile(times.clone(), percent).map(|time| (time * 100.0).round() / 100.0)
        });
        Summary {
            calls,
            availability: (calls > 0).then(|| times.count() as f64 / calls as f64),
            p50_ms,
            p95_ms,
            p99_ms,
            in_breach: self.breach.is_some(),
        }
    }

    /// Returns `Some(Some(reason))` if a breach begins, and `Some(None)` if one ends. A version gets no samples while
    /// its calls go to the standby, so such a breach ends after one window. An SLA that the operator has `configured`
    /// replaces the manifest's.
    fn evaluate(
        &mut self,
        configured: Option<Sla>,
        has_standby: bool,
        now: i64,
    ) -> Option<Option<String>> {
        let sla = configured.unwrap_or(self.manifest_sla);
        let mut length = sla.window.unwrap_or(DEFAULT_WINDOW);
        if configured.is_none() {
            length = length.min(self.max_length);
        }
        let start = now - clock::millis(length);
        self.samples
            .drain(..self.samples.partition_point(|(time, _)| *time <= start));
        let reason = if sla != Sla::default() && self.samples.len() >= MIN_SAMPLES {
            breach_reason(&sla, &self.summary())
        } else {
            None
        };
        match (self.breach, reason) {
            (None, Some(reason)) => {
                self.breach = Some(Breach {
                    since: now,
                    has_standby,
                });
                Some(Some(reason))
            }
            (Some(breach), None) if !breach.has_standby || breach.since <= start => {
                self.breach = None;
                Some(None)
            }
            _ => None,
        }
    }
}

fn breach_reason(sla: &Sla, summary: &Summary) -> Option<String> {
    let calls = summary.calls;
    if let (Some(Fraction(min_share)), Some(share)) = (sla.availability, summary.availability)
        && share < min_share
    {
        return Some(format!(
            "it answered {:.1}% of {calls} calls, and should {}%",
            share * 100.0,
            (min_share * 1e5).round() / 1e3
        ));
    }
    if let (Some(max_p95), Some(p95)) = (sla.p95, summary.p95_ms)
        && p95 > max_p95.as_millis() as f64
    {
        return Some(format!(
            "the p95 of {calls} calls was {p95:.0} ms, and should be {} ms",
            max_p95.as_millis()
        ));
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(sla: &str, samples: impl IntoIterator<Item = Option<f32>>) -> Window {
        Window {
            samples: samples.into_iter().map(|time| (1000, time)).collect(),
            manifest_sla: toml::from_str(sla).unwrap(),
            max_length: DEFAULT_WINDOW,
            breach: None,
        }
    }

    #[test]
    fn a_breach_takes_enough_calls_and_is_told_once() {
        assert_eq!(
            window("p95 = '10ms'", [Some(99.0); 9]).evaluate(None, false, 1000),
            None
        );
        assert_eq!(
            window(
                "p95 = '10ms'",
                [Some(9.0); 19].into_iter().chain([Some(99.0)])
            )
            .evaluate(None, false, 1000),
            None
        );
        let mut failing = window(
            "availability = '99.9%'",
            [Some(9.0); 19].into_iter().chain([None]),
        );
        assert_eq!(
            failing.evaluate(None, false, 1000),
            Some(Some(
                "it answered 95.0% of 20 calls, and should 99.9%".into()
            ))
        );
        assert_eq!(
            [2000, 301_000, 302_000].map(|now| failing.evaluate(None, false, now)),
            [None, Some(None), None]
        );
    }

    #[test]
    fn a_standby_keeps_the_calls_for_a_whole_window() {
        let mut slow = window("p95 = '10ms'\nwindow = '1m'", [Some(99.0); 10]);
        assert!(slow.evaluate(None, true, 50_000).unwrap().is_some());
        assert_eq!(
            [70_000, 110_000].map(|now| slow.evaluate(None, true, now)),
            [None, Some(None)]
        );
    }
}
