//! What the operator is told of the calls, and what is done about it.

pub mod metrics;
mod otlp;
pub mod probes;
pub mod sla;
pub mod webhook;

use serde_json::json;

use super::log::Log;
use crate::config::Config;
use crate::exec::Definition;
use crate::pipeline::Report;
use crate::result::{Code, Failure};
use crate::store::Kind;
use metrics::Metrics;
use otlp::Exporter;
use sla::Slas;

pub struct Watch {
    pub metrics: Metrics,
    pub slas: Slas,
    traces: Option<Exporter>,
    log: Log,
}

impl Watch {
    pub fn new(config: &Config, log: Log) -> Result<Self, Failure> {
        let metrics = Metrics::new().map_err(|error| Code::INTERNAL.because(error.to_string()))?;
        Ok(Self {
            metrics,
            slas: Slas::default(),
            traces: Exporter::start(config, &log)?,
            log,
        })
    }

    pub fn observe(&self, report: &Report, skill: Option<&Definition>) {
        let result = &report.result;
        let code = result.error.as_ref().map(|failure| &failure.code);
        let facts = json!({
            "execution_id": result.execution_id,
            "trace_id": result.trace_id,
            "skill_id": result.skill_id,
            "version": result.version,
            "caller": report.caller.name,
            "user_id": report.caller.user,
            "status": result.status,
            "code": code,
            "attempts": result.attempts,
            "duration_ms": result.duration_ms,
        "warnings": Some(&result.warnings).filter(|warnings| !warnings.is_empty()),
        });
        let tell = if code.is_some() { Log::warn } else { Log::info };
        tell(
            &self.log,
            &report.kind.name(),
            code.map_or("success", |code| code),
            facts,
        );
        if report.kind != Kind::Probe {
            self.metrics.observe(report, skill);
            skill
                .filter(|skill| {
                    !report.is_callers_outage && !report.hit_inherited_limit && !skill.is_part()
                })
                .into_iter()
                .for_each(|skill| self.slas.observe(skill, result));
        }
        self.traces.iter().for_each(|traces| traces.add(report));
    }

    pub async fn flush(&self) {
        if let Some(traces) = &self.traces {
            traces.flush().await;
        }
    }
}
