//! Undoes the steps of a flow that has failed.

use super::held;
use super::hooks::{StepCall, StepOutcome};
use super::journal::{Journal, without_large_details};
use super::state::RunState;
use crate::base::json::{self, Json};
use crate::manifest::plan::{Action, Index};
use crate::result::{CallResult, Code, Failure};

impl<'a> RunState<'a> {
    /// Undoes the steps that succeeded, the last first. An undo that fails does not keep the others from being tried.
    pub async fn undo<
        Called: Future<Output = StepOutcome>,
        Saved: Future<Output = Result<(), Failure>>,
    >(
        &mut self,
        failure: &Failure,
        call: impl Fn(StepCall<'a>) -> Called,
        save: impl Fn(&Journal) -> Saved,
    ) {
        let steps = &self.plan.steps;
        let succeeded = std::mem::take(&mut self.undoable);
        if succeeded.is_empty() && self.journal.unfinished.is_empty() {
            return;
        }
        // As the journal holds it, so that a later run gives each undo the same input.
        let failure = without_large_details(failure);
        self.journal.ending = Some(failure.clone());
        // The journal is saved first. Otherwise a later run could take an undone step for one whose work still stands.
        let saved = save(&self.journal).await;
        self.finish_inner_flows(&call).await;
        for (index, action, input) in succeeded.into_iter().rev() {
            let step = &steps[index];
            let input = saved
                .clone()
                .and_then(|()| self.undo_input(index, action, input, &failure));
            let (mut result, is_unfinished) = match input {
                Ok(input) => {
                    let outcome = call(StepCall {
                        step,
                        action,
                        input,
                        is_undo: true,
                    })
                    .await;
                    (outcome.result, outcome.is_unfinished)
                }
                Err(failure) => (CallResult::from_failure(failure), saved.is_err()),
            };
            if result.error.is_none() {
                self.unrepeatable.retain(|step| *step != index);
            }
            if is_unfinished {
                self.unfinished_undos.push(index);
            }
            held::drop_output(&mut result);
            self.undone.push((index, result));
        }
    }

    /// Calls each step again that, in an earlier run, was a flow that failed before all of its own steps were undone.
    /// Such a flow only goes on undoing.
    async fn finish_inner_flows<Called: Future<Output = StepOutcome>>(
        &mut self,
        call: &impl Fn(StepCall<'a>) -> Called,
    ) {
        let plan = self.plan;
        for &index in plan.order.iter().rev() {
            let step = &plan.steps[index];
            if !self.unfinished_earlier.contains(&step.id.value) {
                continue;
            }
            let Ok(step_call) = self.step_call(index) else {
                continue;
            };
            let StepOutcome {
                result,
                is_unfinished,
                ..
            } = call(step_call).await;
            if !is_unfinished && !result.steps.is_empty() {
                self.journal.unfinished.remove(&step.id.value);
            }
            if let Some(replayed) = &mut self.values.results[index] {
                replayed.warnings = result.warnings;
            }
        }
    }

    /// `step_input` is the input that the step had, which an undo with no template gets.
    fn undo_input(
        &self,
        index: Index,
        undo: &Action,
        step_input: Option<Json>,
        failure: &Failure,
    ) -> Result<Json, Failure> {
        if let Some(filled) = self.input(&self.plan.steps[index], undo, Some(failure))? {
            return Ok(filled);
        }
        let result = self.values.results[index].as_ref();
        let payload = result.and_then(|result| result.payload.as_ref());
        let text = format!(
            r#"{{"input":{},"payload":{}}}"#,
            json::to_string(&step_input),
            json::to_string(&payload)
        );
        Json::parse(text.as_bytes(), usize::MAX)
            .map_err(|reason| Code::INVALID_INPUT.because(format!("the input {reason}")))
    }
}
