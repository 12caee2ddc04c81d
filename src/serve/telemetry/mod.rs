//! Watching a server's calls: the log, metrics, traces and SLAs, and the probes and alerts that go with them.

pub mod alerts;
mod metrics;
mod otlp;
pub mod probes;
pub mod sla;

use serde_json::json;
use tracing::Level;

use crate::config::Config;
use crate::exec::Definition;
use crate::pipeline::Report;
use crate::result::{Code, Failure, Source};
use crate::store::Kind;
use metrics::Metrics;
use otlp::Exporter;
use sla::Slas;

pub struct Telemetry {
    pub metrics: Metrics,
    pub slas: Slas,
    traces: Option<Exporter>,
}

impl Telemetry {
    pub fn new(config: &Config) -> Result<Self, Failure> {
        let metrics = Metrics::new().map_err(|error| Code::INTERNAL.because(error.to_string()))?;
        Ok(Self {
            metrics,
            slas: Slas::default(),
            traces: Exporter::start(config)?,
        })
    }

    /// The pipeline calls this at the end of every call, on an async thread, so it must be quick.
    pub fn observe(&self, report: &Report, skill: Option<&Definition>) {
        let is_command = skill.is_some_and(|skill| skill.manifest().is_callers_code);
        if !report.is_repeat {
            log_call(report, is_command);
        }
        if report.kind != Kind::Probe {
            self.metrics.observe(report, skill);
            if let Some(skill) = skill
                && !report.is_callers_outage
                && !report.hit_inherited_limit
                && !skill.is_own_skill()
                && !is_command
            {
                self.slas.observe(skill, &report.result);
            }
        }
        if let Some(traces) = &self.traces {
            traces.add(report);
        }
    }

    pub async fn flush(&self) {
        if let Some(traces) = &self.traces {
            traces.flush().await;
        }
    }
}

/// A caller's own command that exits with an error is no cause for a warning: a linter does that when it finds something.
fn log_call(report: &Report, is_command: bool) {
    let result = &report.result;
    let code = result.error.as_ref().map(|failure| failure.code.as_str());
    let warnings = (!result.warnings.is_empty()).then(|| json!(result.warnings).to_string());
    // An event's level must be a constant.
    macro_rules! log {
        ($level:expr, $message:expr) => {
            tracing::event!(
                $level,
                event = report.kind.name(),
                execution_id = result.execution_id,
                trace_id = result.trace_id,
                skill_id = result.skill_id,
                version = result.version,
                caller = report.caller.name,
                user_id = report.caller.user,
                status = result.status.name(),
                code,
                attempts = result.attempts,
                duration_ms = result.duration_ms,
                warnings.json = warnings.as_ref().map(tracing::field::display),
                "{}",
                $message
            )
        };
    }
    let source = result.error.as_ref().map(|failure| failure.source);
    match code {
        Some(code) if is_command && source == Some(Source::Skill) => log!(Level::INFO, code),
        Some(code) => log!(Level::WARN, code),
        None => log!(Level::INFO, "success"),
    }
}
