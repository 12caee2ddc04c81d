//! Prometheus metrics. Each label's value is the id of a skill that exists, a name in `config.toml`, or one of a fixed
//! set, so no caller can make the number of series grow.

use std::collections::HashSet;

use prometheus::core::Collector;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounterVec, IntGaugeVec, Opts, Registry, Result, TextEncoder,
    exponential_buckets,
};
use sandbox_runner::StartKind;

use crate::admin::catalog::Listing;
use crate::base::names::Label;
use crate::exec::Definition;
use crate::pipeline::Report;
use crate::result::Health;

const SKILL_LABEL: &str = "skill_id";

pub struct Metrics {
    calls: IntCounterVec,
    duration: HistogramVec,
    retries: IntCounterVec,
    fallbacks: IntCounterVec,
    pool: IntCounterVec,
    refusals: IntCounterVec,
    ticks: IntCounterVec,
    dropped: IntCounterVec,
    outbox: IntGaugeVec,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let counter =
            |name, help, labels: &[&str]| IntCounterVec::new(Opts::new(name, help), labels);
        let duration = HistogramOpts::new(
            "sandbox_call_duration_seconds",
            "How long the calls that ran took.",
        );
        Ok(Self {
            calls: counter(
                "sandbox_calls_total",
                "Calls, by how they ended.",
                &[SKILL_LABEL, "status"],
            )?,
            duration: HistogramVec::new(
                duration.buckets(exponential_buckets(0.001, 2.0, 17)?),
                &[SKILL_LABEL],
            )?,
            retries: counter(
                "sandbox_retries_total",
                "Attempts after the first, by their number.",
                &[SKILL_LABEL, "attempt"],
            )?,
            fallbacks: counter(
                "sandbox_fallbacks_total",
                "Fallbacks, by tier.",
                &[SKILL_LABEL, "tier"],
            )?,
            pool: counter(
                "sandbox_pool_starts_total",
                "Starts, by what the warm pool had: miss, hit or prestarted.",
                &[SKILL_LABEL, "pool"],
            )?,
            refusals: counter(
                "sandbox_refusals_total",
                "Calls that were refused before they had a skill.",
                &["code"],
            )?,
            ticks: counter(
                "sandbox_schedule_ticks_total",
                "A schedule's ticks, by whether they ran or were skipped.",
                &["schedule", "outcome"],
            )?,
            dropped: counter(
                "sandbox_output_dropped_total",
                "Messages that an output will never get.",
                &["output"],
            )?,
            outbox: IntGaugeVec::new(
                Opts::new(
                    "sandbox_outbox_bytes",
                    "What waits for an output in the store.",
                ),
                &["output"],
            )?,
        })
    }

    pub fn add_ticks(&self, schedule: &Label, ran: u64, skipped: u64) {
        for (outcome, count) in [("ran", ran), ("skipped", skipped)] {
            self.ticks
                .with_label_values(&[schedule.as_str(), outcome])
                .inc_by(count);
        }
    }

    pub fn add_dropped(&self, output: &Label, messages: usize) {
        self.dropped
            .with_label_values(&[output.as_str()])
            .inc_by(messages as u64);
    }

    pub fn set_outbox_size(&self, output: &Label, bytes: u64) {
        self.outbox
            .with_label_values(&[output.as_str()])
            .set(bytes as i64);
    }

    pub fn observe(&self, report: &Report, skill: Option<&Definition>) {
        let result = &report.result;
        let Some(id) = skill.map(Definition::id) else {
            if let Some(failure) = &result.error {
                self.refusals.with_label_values(&[&failure.code]).inc();
            }
            return;
        };
        self.calls
            .with_label_values(&[id, result.status.name()])
            .inc();
        if result.effect.has_started() {
            self.duration
                .with_label_values(&[id])
                .observe(result.duration_ms / 1000.0);
        }
        for retry in report.attempts.iter().skip(1) {
            self.retries
                .with_label_values(&[id, &retry.attempt.to_string()])
                .inc();
        }
        if !result.deduplicated
            && let Some(fallback) = &result.fallback
        {
            self.fallbacks
                .with_label_values(&[id, &fallback.tier])
                .inc();
        }
        for kind in &report.start_kinds {
            let pool = match kind {
                StartKind::Cold => "miss",
                StartKind::Warm => "hit",
                StartKind::Prestarted => "prestarted",
            };
            self.pool.with_label_values(&[id, pool]).inc();
        }
    }

    /// The metrics of `skills`, in Prometheus's text format. `load` is how many calls are running and waiting. Only if
    /// it is given are the metrics of the whole server included.
    pub fn encode(&self, skills: &[Listing], load: Option<(usize, usize)>) -> Result<String> {
        let healthy = IntGaugeVec::new(
            Opts::new("sandbox_skill_healthy", "Whether the skill takes calls."),
            &[SKILL_LABEL],
        )?;
        for skill in skills {
            healthy
                .with_label_values(&[&skill.skill_id])
                .set((skill.health == Health::Healthy).into());
        }
        let in_progress = IntGaugeVec::new(
            Opts::new(
                "sandbox_calls_in_progress",
                "Calls that are running, or waiting for their turn.",
            ),
            &["state"],
        )?;
        if let Some((running, waiting)) = load {
            in_progress
                .with_label_values(&["running"])
                .set(running as i64);
            in_progress
                .with_label_values(&["waiting"])
                .set(waiting as i64);
        }
        let counters = [
            &self.calls,
            &self.retries,
            &self.fallbacks,
            &self.pool,
            &self.refusals,
            &self.ticks,
            &self.dropped,
        ]
        .map(|counter| Box::new(counter.clone()) as Box<dyn Collector>);
        let others: [Box<dyn Collector>; 4] = [
            Box::new(self.outbox.clone()),
            Box::new(self.duration.clone()),
            Box::new(healthy),
            Box::new(in_progress),
        ];
        let registry = Registry::new();
        counters
            .into_iter()
            .chain(others)
            .try_for_each(|collector| registry.register(collector))?;

        let mut families = registry.gather();
        let ids = HashSet::<&str>::from_iter(skills.iter().map(|skill| &*skill.skill_id));
        families.retain_mut(|family| {
            family.mut_metric().retain(|metric| {
                match metric
                    .get_label()
                    .iter()
                    .find(|label| label.name() == SKILL_LABEL)
                {
                    Some(label) => ids.contains(label.value()),
                    None => load.is_some(),
                }
            });
            !family.get_metric().is_empty()
        });
        TextEncoder::new().encode_to_string(&families)
    }
}
