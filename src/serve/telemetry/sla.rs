//! Each version's recent calls, held against its `[sla]`. A breach is recorded, and sends the calls to
//! the standby if the operator has named one.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use crate::base::id::SkillId;
use crate::base::sync::lock;
use crate::base::{clock, stats};
use crate::config::Config;
use crate::exec::Definition;
use crate::manifest::recovery::{Share, Sla};
use crate::result::{CallResult, Code, Failure};
use crate::serve::Gateway;
use crate::store::{Kind, Record};

const USUAL_WINDOW: Duration = Duration::from_secs(300);
/// Fewer calls than this breach nothing.
const ENOUGH: usize = 10;
/// Of a busy skill, only so many of the last calls count.
const MAX_SAMPLES: usize = 4096;

/// By id and version.
#[derive(Default)]
pub struct Slas(Mutex<HashMap<(SkillId, String), Window>>);

#[derive(Default)]
struct Window {
    /// When each call ended, and its milliseconds if the skill was there for it.
    samples: VecDeque<(i64, Option<f32>)>,
    promised: Sla,
    longest: Duration,
    /// Since when it is in breach, and whether its calls go to the standby.
    breach: Option<(i64, bool)>,
}

/// A version's calls through this server, within its window.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Summary {
    pub calls: usize,
    /// The share that the skill answered, with a payload or a lasting error of its own.
    pub availability: Option<f64>,
    pub p50_ms: Option<f64>,
    pub p95_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub in_breach: bool,
}

impl Slas {
    pub fn observe(&self, skill: &Definition, result: &CallResult) {
        let is_its_own = result.effect.has_started()
            || result.is_any(&[
                Code::SKILL_UNHEALTHY,
                Code::START_FAILED,
                Code::DEVICE_UNAVAILABLE,
            ]);
        if !is_its_own || result.deduplicated || result.is_any(&[Code::CANCELLED]) {
            return;
        }
        let answered = result
            .error
            .as_ref()
            .is_none_or(Failure::is_skills_final_answer);
        let manifest = &skill.source.manifest;
        let mut all = lock(&self.0);
        let window = all
            .entry((manifest.id.clone(), manifest.version.0.to_string()))
            .or_default();
        (window.promised, window.longest) = (
            manifest.sla.unwrap_or_default(),
            skill.granted.recovery.max_window,
        );
        if window.samples.len() == MAX_SAMPLES {
            window.samples.pop_front();
        }
        window
            .samples
            .push_back((clock::now(), answered.then_some(result.duration_ms as f32)));
    }

    pub fn summary(&self, id: &SkillId, version: String) -> Summary {
        lock(&self.0)
            .get(&(id.clone(), version))
            .map(Window::summary)
            .unwrap_or_default()
    }

    pub fn judge(&self, gateway: &Gateway, config: &Config) -> Result<(), Failure> {
        let mut news = Vec::new();
        let now = clock::now();
        lock(&self.0).retain(|(id, version), window| {
            let given = config.skills.get(id);
            let standby = given.and_then(|given| given.standby.clone());
            news.extend(
                window
                    .judge(given.and_then(|given| given.sla), standby.is_some(), now)
                    .map(|reason| (id.clone(), version.clone(), reason, standby)),
            );
            !window.samples.is_empty() || window.breach.is_some()
        });
        let store = gateway.supervisor.required_store()?.database();
        for (id, version, breach, standby) in news {
            let is_stable = store
                .read(|tx| tx.aliases(id.as_str()))?
                .is_none_or(|aliases| aliases.stable.to_string() == version);
            let standby = if is_stable && breach.is_some() {
                standby
            } else {
                None
            };
            gateway
                .supervisor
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

    /// If a breach begins or ends, its reason or `None`. While its calls go elsewhere it can show
    /// nothing, so it gets them back after one window.
    fn judge(
        &mut self,
        configured: Option<Sla>,
        has_standby: bool,
        now: i64,
    ) -> Option<Option<String>> {
        let sla = configured.unwrap_or(self.promised);
        let length = sla.window.unwrap_or(USUAL_WINDOW);
        let start = now
            - clock::millis(if configured.is_some() {
                length
            } else {
                length.min(self.longest)
            });
        self.samples
            .drain(..self.samples.partition_point(|(time, _)| *time <= start));
        let reason = (sla != Sla::default() && self.samples.len() >= ENOUGH)
            .then(|| shortfall(&sla, &self.summary()))
            .flatten();
        match (self.breach, reason) {
            (None, Some(reason)) => {
                self.breach = Some((now, has_standby));
                Some(Some(reason))
            }
            (Some((since, switched)), None) if !switched || since <= start => {
                self.breach.take().map(|_| None)
            }
            _ => None,
        }
    }
}

fn shortfall(sla: &Sla, seen: &Summary) -> Option<String> {
    let low = sla
        .availability
        .zip(seen.availability)
        .filter(|(Share(least), share)| share < least);
    let low = low.map(|(Share(least), share)| {
        format!(
            "it answered {:.1}% of {} calls, and should {}%",
            share * 100.0,
            seen.calls,
            (least * 1e5).round() / 1e3
        )
    });
    let slow = sla
        .p95
        .zip(seen.p95_ms)
        .filter(|(most, p95)| *p95 > most.as_millis() as f64);
    low.or(slow.map(|(most, p95)| {
        format!(
            "the p95 of {} calls was {p95:.0} ms, and should be {} ms",
            seen.calls,
            most.as_millis()
        )
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(sla: &str, samples: impl IntoIterator<Item = Option<f32>>) -> Window {
        Window {
            samples: samples.into_iter().map(|time| (1000, time)).collect(),
            promised: toml::from_str(sla).unwrap(),
            longest: USUAL_WINDOW,
            breach: None,
        }
    }

    #[test]
    fn a_breach_takes_enough_calls_and_is_told_once() {
        assert_eq!(
            window("p95 = '10ms'", [Some(99.0); 9]).judge(None, false, 1000),
            None
        );
        assert_eq!(
            window(
                "p95 = '10ms'",
                [Some(9.0); 19].into_iter().chain([Some(99.0)])
            )
            .judge(None, false, 1000),
            None
        );
        let mut failing = window(
            "availability = '99.9%'",
            [Some(9.0); 19].into_iter().chain([None]),
        );
        assert_eq!(
            failing.judge(None, false, 1000),
            Some(Some(
                "it answered 95.0% of 20 calls, and should 99.9%".into()
            ))
        );
        assert_eq!(
            [2000, 301_000, 302_000].map(|now| failing.judge(None, false, now)),
            [None, Some(None), None]
        );
    }

    #[test]
    fn a_standby_keeps_the_calls_for_a_whole_window() {
        let mut slow = window("p95 = '10ms'\nwindow = '1m'", [Some(99.0); 10]);
        assert!(slow.judge(None, true, 50_000).unwrap().is_some());
        assert_eq!(
            [70_000, 110_000].map(|now| slow.judge(None, true, now)),
            [None, Some(None)]
        );
    }
}
