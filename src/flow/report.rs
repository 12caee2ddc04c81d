//! Sums up a flow's run.

use super::routing::State;
use super::{Journal, Run};
use crate::base::json::Json;
use crate::base::text;
use crate::result::StepResult;
use crate::result::{CallResult, Failure, Fallback};

pub struct Report {
    pub answer: Result<Json, Failure>,
    pub steps: Vec<StepResult>,
    pub fallback: Option<Fallback>,
    pub warnings: Vec<String>,
    /// Each call's result. That of the step which speaks for the flow is last.
    pub results: Vec<CallResult>,
    /// Whether work stands that must not be done twice.
    pub lasts: bool,
    /// What a later run could go on from. There is none once a step was undone, an outcome is unknown, or
    /// lasting work was done for a failure.
    pub rest: Option<Journal>,
}

impl Run<'_> {
    pub(super) fn report(mut self, answer: Result<Json, Failure>) -> Report {
        let mut steps = Vec::new();
        let mut warnings = Vec::new();
        let culprit = self.routing.culprit();
        let mut is_unknown = false;
        for &index in &self.plan.order {
            let id = &self.plan.steps[index].id.value;
            let state = self.routing.state(index);
            let Some(result) = &self.values.results[index] else {
                steps.extend((state == State::Skipped).then(|| StepResult {
                    id: id.clone(),
                    status: "skipped".into(),
                    ..StepResult::default()
                }));
                continue;
            };
            warnings.extend(
                result
                    .warnings
                    .iter()
                    .map(|warning| format!("in the step {id}: {warning}")),
            );
            if let (Some(failure), State::Failed(_)) = (&result.error, state) {
                warnings.extend(
                    (culprit != Some(index))
                        .then(|| format!("the step {id} failed too: {}", short(failure))),
                );
                is_unknown |= failure.is_outcome_unknown();
                if !self.is_blind {
                    self.journal.failures.remove(id);
                    self.journal.begun.remove(id);
                }
            }
            let undo = self
                .undone
                .iter()
                .find(|(undone, _)| *undone == index)
                .map(|(_, result)| result);
            warnings.extend(
                undo.and_then(|undo| undo.error.as_ref())
                    .map(|failure| format!("the step {id} was not undone: {}", short(failure))),
            );
            steps.push(StepResult {
                undo: undo.map(|undo| Box::new(StepResult::new(id, undo))),
                ..StepResult::new(id, result)
            });
        }
        // Another run could take another way, beside what was done on this one.
        let is_committed = self.lasting.iter().any(|step| {
            self.routing
                .open(self.routing.cause(*step))
                .next()
                .is_some()
        });
        let is_over =
            !self.is_blind && (self.journal.ending.is_some() || is_unknown || is_committed);
        let handler = culprit
            .and_then(|failed| self.values.results[self.routing.last(Some(failed))?].as_ref());
        let fallback = handler
            .zip(answer.as_ref().err())
            .map(|(handler, failure)| fallback(handler, failure));
        let speaker = culprit
            .or(self.routing.last(None))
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
                    failure.unknown()
                } else {
                    failure
                }
            }),
            steps,
            fallback,
            warnings,
            results: others.chain(speaker).collect(),
            lasts: !self.lasting.is_empty(),
            rest: (!is_over).then_some(self.journal),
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
        }
    }
}

fn fallback(handler: &CallResult, failure: &Failure) -> Fallback {
    let own = handler.payload.as_ref().and_then(|payload| {
        ["user_message", "message"]
            .iter()
            .find_map(|key| payload.get(key)?.as_str())
    });
    Fallback {
        payload: handler.payload.clone(),
        skill_id: handler.skill_id.clone(),
        next_actions: Vec::from_iter(failure.suggestion.clone()),
        ..Fallback::new(
            Fallback::HANDLER,
            text::shorten(own.unwrap_or(&failure.message), Fallback::MAX_WORDS).into(),
        )
    }
}

fn short(failure: &Failure) -> String {
    text::shorten(&failure.to_string(), 300).into()
}
