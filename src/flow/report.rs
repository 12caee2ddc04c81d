//! Sums up a flow's run.

use super::journal::Journal;
use super::routing::StepState;
use super::state::RunState;
use crate::base::json::Json;
use crate::base::text;
use crate::result::{CallResult, Failure, Fallback, StepResult};

pub struct Report {
    pub answer: Result<Json, Failure>,
    pub steps: Vec<StepResult>,
    pub fallback: Option<Fallback>,
    pub warnings: Vec<String>,
    /// Each call's result. The last is that of the step whose failure is the flow's, or else of the last that
    /// succeeded.
    pub results: Vec<CallResult>,
    /// Whether the flow did work that must not be done twice, and did not undo it.
    pub must_not_repeat: bool,
    /// The journal from which a later run could resume. There is none once a step was undone, an outcome is unknown, or
    /// a failure's route did work that must not be repeated, unless the flow is unfinished.
    pub resume_from: Option<Journal>,
    /// Whether the flow has failed for good, and a later run could finish undoing it.
    pub is_unfinished: bool,
}

impl RunState<'_> {
    pub(super) fn report(mut self, answer: Result<Json, Failure>) -> Report {
        let mut steps = Vec::new();
        let mut warnings = Vec::new();
        let root_failure = self.routing.root_failure();
        let mut is_unknown = false;
        let is_unfinished = answer.is_err()
            && !(self.unfinished_undos.is_empty() && self.journal.unfinished.is_empty());
        // A later run must then take the same routes, so it keeps every failure.
        let must_replay = self.is_inconclusive || is_unfinished;
        for &index in &self.plan.order {
            let id = &self.plan.steps[index].id.value;
            let state = self.routing.state(index);
            let Some(result) = &self.values.results[index] else {
                if state == StepState::Skipped {
                    steps.push(StepResult {
                        id: id.clone(),
                        status: "skipped".into(),
                        ..StepResult::default()
                    });
                }
                continue;
            };
            warnings.extend(
                result
                    .warnings
                    .iter()
                    .map(|warning| format!("in the step {id}: {warning}")),
            );
            if let (Some(failure), StepState::Failed(_)) = (&result.error, state) {
                if root_failure != Some(index) {
                    warnings.push(format!("the step {id} failed too: {}", short(failure)));
                }
                is_unknown |= failure.is_outcome_unknown();
                if failure.is_outcome_unknown() && self.plan.steps[index].undo.is_some() {
                    warnings.push(format!(
                        "the step {id} may have done its work, and was not undone"
                    ));
                }
                if !must_replay {
                    self.journal.failures.remove(id);
                    self.journal.begun.remove(id);
                }
            }
            let undo = self
                .undone
                .iter()
                .find(|(undone, _)| *undone == index)
                .map(|(_, result)| result);
            if let Some(failure) = undo.and_then(|undo| undo.error.as_ref()) {
                warnings.push(format!("the step {id} was not undone: {}", short(failure)));
            }
            steps.push(StepResult {
                undo: undo.map(|undo| Box::new(StepResult::new(id, undo))),
                unfinished: is_unfinished
                    && (self.unfinished_undos.contains(&index)
                        || self.journal.unfinished.contains(id)),
                ..StepResult::new(id, result)
            });
        }
        // If a failure's route did such work, another run could take a different route, and the work of both would
        // stand.
        let is_committed = self.unrepeatable.iter().any(|step| {
            self.routing
                .unrecovered_chain(self.routing.cause(*step))
                .next()
                .is_some()
        });
        if is_unfinished {
            warnings.push("to finish undoing, make the same call again".into());
        }
        let is_over = !must_replay && (self.journal.ending.is_some() || is_unknown || is_committed);
        let handler = root_failure.and_then(|failed| {
            self.values.results[self.routing.last_success(Some(failed))?].as_ref()
        });
        let fallback = handler
            .zip(answer.as_ref().err())
            .map(|(handler, failure)| fallback(handler, failure));
        let deciding_result = root_failure
            .or(self.routing.last_success(None))
            .and_then(|step| self.values.results[step].take());
        let others = self
            .values
            .results
            .into_iter()
            .flatten()
            .chain(self.undone.into_iter().map(|(_, result)| result));
        Report {
            answer: answer.map_err(|failure| {
                if is_unknown {
                    failure.with_unknown_outcome()
                } else {
                    failure
                }
            }),
            steps,
            fallback,
            warnings,
            results: others.chain(deciding_result).collect(),
            must_not_repeat: !self.unrepeatable.is_empty(),
            resume_from: (!is_over).then_some(self.journal),
            is_unfinished,
        }
    }
}

impl StepResult {
    fn new(id: &str, result: &CallResult) -> Self {
        Self {
            id: id.into(),
            status: result.status.name().into(),
            attempts: result.attempts,
            duration_ms: result.duration_ms,
            code: result.error.as_ref().map(|failure| failure.code.clone()),
            execution_id: result
                .skill_id
                .as_ref()
                .map(|_| result.execution_id.clone()),
            deduplicated: result.deduplicated,
            undo: None,
            unfinished: false,
        }
    }
}

fn fallback(handler: &CallResult, failure: &Failure) -> Fallback {
    let handler_message = handler.payload.as_ref().and_then(|payload| {
        ["user_message", "message"]
            .iter()
            .find_map(|key| payload.root().get(key)?.as_str())
    });
    Fallback {
        payload: handler.payload.clone(),
        skill_id: handler.skill_id.clone(),
        next_actions: Vec::from_iter(failure.suggestion.clone()),
        ..Fallback::new(
            Fallback::HANDLER,
            text::shorten(
                handler_message.as_deref().unwrap_or(&failure.message),
                Fallback::MAX_MESSAGE_BYTES,
            )
            .into(),
        )
    }
}

fn short(failure: &Failure) -> String {
    text::shorten(&failure.to_string(), 300).into()
}
