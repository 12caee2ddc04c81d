//! What the operator is told of the calls, and what is done about it.

pub mod metrics;
mod otlp;
pub mod probes;
pub mod sla;
pub mod webhook;

use serde_json::json;

use super::log::Log;
use crate::call::{Call, Purpose};
use crate::config::Config;
use crate::failure::{Code, Failure};
use crate::skill::Skill;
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

    pub fn observe(&self, call: &Call, skill: Option<&Skill>) {
        let result = &call.result;
        let code = result.error.as_ref().map(|failure| &failure.code);
        let facts = json!({
            "execution_id": result.execution_id,
            "trace_id": result.trace_id,
            "skill_id": result.skill_id,
            "version": result.version,
            "caller": call.caller.name,
            "user_id": call.caller.user,
            "status": result.status,
            "code": code,
            "attempts": result.attempts,
            "duration_ms": result.duration_ms,
        "warnings": Some(&result.warnings).filter(|warnings| !warnings.is_empty()),
        });
        let tell = if code.is_some() { Log::warn } else { Log::info };
        tell(
            &self.log,
            &call.record.kind.name(),
            code.map_or("success", |code| code),
            facts,
        );
        if call.request.purpose != Purpose::Probe {
            self.metrics.observe(call, skill);
            skill
                .filter(|skill| !call.barred && !call.cut_short && !skill.is_part())
                .into_iter()
                .for_each(|skill| self.slas.observe(skill, result));
        }
        self.traces.iter().for_each(|traces| traces.add(call));
    }

    pub async fn flush(&self) {
        if let Some(traces) = &self.traces {
            traces.flush().await;
        }
    }
}
