//! Checks each version's recent calls against its `[sla]`. A breach is recorded, and sends the version's calls to its
//! standby if the operator has named one.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use crate::base::id::{SkillId, SkillName};
use crate::base::stats;
use crate::base::sync::lock;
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
    samples: VecDeque<(Instant, Option<f32>)>,
    manifest_sla: Sla,
    /// The policy's cap on the length of the manifest's window.
    max_length: Duration,
    breach: Option<Breach>,
    /// Whether the audit log's last word on this version is that it is in breach.
    is_breach_recorded: bool,
}

struct Breach {
    since: Instant,
    reason: String,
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
        window.samples.push_back((
            Instant::now(),
            answered.then_some(result.duration_ms as f32),
        ));
    }

    pub fn summary(&self, id: &SkillId, version: String) -> Summary {
        let window = lock(&self.0).get(&(id.clone(), version)).cloned();
        window
            .map(|window| lock(&window).summary())
            .unwrap_or_default()
    }

    /// Switches calls to or from each standby, and records each breach that has begun or ended. What fails is done by a
    /// later evaluation. This blocks.
    pub fn evaluate(&self, supervisor: &Supervisor, config: &Config) -> Result<(), Failure> {
        let now = Instant::now();
        let windows = lock(&self.0).clone();
        let mut outcome = Ok(());
        for ((id, version), window) in windows {
            let given = config.skills.get(&id);
            let standby = given.and_then(|given| given.standby.clone());
            let configured = given.and_then(|given| given.sla);
            let reason = lock(&window).evaluate(configured, standby.is_some(), now);
            let subject = Subject {
                supervisor,
                id: id.as_str(),
                version: &version,
            };
            // This needs no store, so no error can leave a standby in place.
            if reason.is_none() || standby.is_none() {
                subject.set_standby(None);
            }
            // After an error, each further use of the store could wait as long.
            if outcome.is_ok() {
                outcome = subject.follow(&window, reason, standby);
            }
        }
        lock(&self.0).retain(|_, window| lock(window).is_in_use());
        outcome
    }
}

/// The version that is being evaluated.
struct Subject<'a> {
    supervisor: &'a Supervisor,
    id: &'a str,
    version: &'a str,
}

impl Subject<'_> {
    fn set_standby(&self, standby: Option<SkillName>) {
        let standbys = &self.supervisor.registry.standbys;
        standbys.set(self.id, self.version, standby);
    }

    /// Brings the standby and the audit log in line with `breach`, which is the reason for one if there is one.
    fn follow(
        &self,
        window: &SharedWindow,
        breach: Option<String>,
        configured_standby: Option<SkillName>,
    ) -> Result<(), Failure> {
        let store = self.supervisor.required_store()?.database();
        let mut standby = None;
        if breach.is_some() && configured_standby.is_some() {
            let aliases = store.read(|tx| tx.aliases(self.id))?;
            if aliases.is_none_or(|aliases| aliases.stable.to_string() == self.version) {
                standby = configured_standby;
            }
            self.set_standby(standby.clone());
        }
        if lock(window).is_breach_recorded == breach.is_some() {
            return Ok(());
        }
        let kind = if breach.is_some() {
            Kind::SlaBreach
        } else {
            Kind::SlaRestored
        };
        let details = json!({"reason": breach, "standby": standby.map(|name| name.to_string())});
        let record = Record::new(kind, Record::OURSELVES).about(self.id, self.version);
        store.write(|tx| tx.append(record.with(details)))?;
        lock(window).is_breach_recorded = breach.is_some();
        Ok(())
    }
}

impl Window {
    fn is_in_use(&self) -> bool {
        !self.samples.is_empty() || self.breach.is_some() || self.is_breach_recorded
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

    /// Returns the reason why the version is in breach, if it is. A version gets no samples while its calls go to the
    /// standby, so such a breach ends after one window. An SLA that the operator has `configured` replaces the
    /// manifest's.
    fn evaluate(
        &mut self,
        configured: Option<Sla>,
        has_standby: bool,
        now: Instant,
    ) -> Option<String> {
        let sla = configured.unwrap_or(self.manifest_sla);
        let mut length = sla.window.unwrap_or(DEFAULT_WINDOW);
        if configured.is_none() {
            length = length.min(self.max_length);
        }
        let is_past = |time: Instant| now.saturating_duration_since(time) >= length;
        self.samples
            .drain(..self.samples.partition_point(|(time, _)| is_past(*time)));
        let reason = if sla != Sla::default() && self.samples.len() >= MIN_SAMPLES {
            breach_reason(&sla, &self.summary())
        } else {
            None
        };
        match (&self.breach, reason) {
            (None, Some(reason)) => self.breach = Some(Breach { since: now, reason }),
            (Some(breach), None) if !has_standby || is_past(breach.since) => self.breach = None,
            _ => {}
        }
        self.breach.as_ref().map(|breach| breach.reason.clone())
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

    /// Whether a window with these samples is in breach at each of `seconds` after them, and why.
    fn breaches<const N: usize>(
        sla: &str,
        samples: impl IntoIterator<Item = Option<f32>>,
        has_standby: bool,
        seconds: [u64; N],
    ) -> [Option<String>; N] {
        let start = Instant::now();
        let mut window = Window {
            samples: samples.into_iter().map(|time| (start, time)).collect(),
            manifest_sla: toml::from_str(sla).unwrap(),
            max_length: DEFAULT_WINDOW,
            ..Window::default()
        };
        seconds.map(|later| window.evaluate(None, has_standby, start + Duration::from_secs(later)))
    }

    #[test]
    fn a_breach_takes_enough_calls_and_ends_with_them() {
        assert_eq!(
            breaches("p95 = '10ms'", [Some(99.0); 9], false, [0]),
            [None]
        );
        let with = |last| [Some(9.0); 19].into_iter().chain([last]);
        assert_eq!(
            breaches("p95 = '10ms'", with(Some(99.0)), false, [0]),
            [None]
        );
        let reason = Some("it answered 95.0% of 20 calls, and should 99.9%".to_owned());
        assert_eq!(
            breaches("availability = '99.9%'", with(None), false, [10, 299, 300]),
            [reason.clone(), reason, None]
        );
    }

    #[test]
    fn a_standby_keeps_the_calls_for_a_whole_window() {
        let sla = "p95 = '10ms'\nwindow = '1m'";
        let reasons = breaches(sla, [Some(99.0); 10], true, [50, 70, 110]);
        assert_eq!(reasons.map(|reason| reason.is_some()), [true, true, false]);
    }
}
