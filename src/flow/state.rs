//! The state of one run of a flow, and how it changes as each step begins, ends or is undone.

use std::collections::BTreeSet;

use super::hooks::{StepCall, StepOutcome};
use super::journal::{Journal, without_large_details};
use super::routing::Routing;
use super::values::{self, Values};
use crate::base::json::Json;
use crate::base::units::Unit;
use crate::manifest::plan::{Action, Index, Plan, Step};
use crate::result::{CallResult, Code, Failure};
use crate::schema::Schema;

/// The most memory for the steps' results, together with the inputs of the steps that can be undone.
const MAX_HELD_BYTES: usize = 64 << 20;

/// The refusals that can come before a call finds out that it is a duplicate.
const REFUSALS_BEFORE_CLAIM: [Code; 8] = [
    Code::CANCELLED,
    Code::TIMEOUT,
    Code::STORE_UNAVAILABLE,
    Code::INTERNAL,
    Code::PERMISSION_DENIED,
    Code::CONFIRMATION_REQUIRED,
    Code::SKILL_NOT_FOUND,
    Code::CALL_LIMIT,
];

pub struct RunState<'a> {
    pub plan: &'a Plan,
    pub routing: Routing<'a>,
    pub values: Values<'a>,
    pub journal: Journal,
    /// The steps that an earlier run began, and whose outcomes this run has yet to learn. It learns each by repeating
    /// the call, which finds the earlier call's claim.
    begun_earlier: BTreeSet<String>,
    /// Whether such a repeated call was refused before it reached the claim. The step's outcome is then unknown, so the
    /// flow must neither undo anything nor discard its journal.
    pub is_inconclusive: bool,
    /// The steps that succeeded, in that order, with their inputs if they can be undone.
    succeeded: Vec<(Index, Option<Json>)>,
    /// The steps whose work must not be done twice, and has not been undone.
    pub unrepeatable: Vec<Index>,
    pub undone: Vec<(Index, CallResult)>,
    held_bytes: usize,
    /// Why the flow stopped, if not because a step failed.
    stopped: Option<Failure>,
}

impl<'a> RunState<'a> {
    pub fn new(plan: &'a Plan, input: &'a Json, journal: Journal) -> Self {
        Self {
            plan,
            routing: Routing::new(plan),
            values: Values::new(plan, input),
            begun_earlier: journal.begun.clone(),
            is_inconclusive: false,
            journal,
            succeeded: Vec::new(),
            unrepeatable: Vec::new(),
            undone: Vec::new(),
            held_bytes: 0,
            stopped: None,
        }
    }

    /// The next step to begin. Steps that an earlier run began come first, and go ahead even if the flow has failed.
    pub fn next_step(&mut self, stop: impl Fn() -> Option<Failure>) -> Option<Index> {
        let was_begun = |step: &Index| {
            self.begun_earlier
                .contains(&self.plan.steps[*step].id.value)
        };
        if !self.is_inconclusive
            && let Some(step) = self.routing.ready().find(was_begun)
        {
            return Some(step);
        }
        if self.routing.is_halted() || self.journal.ending.is_some() {
            return None;
        }
        let step = self.routing.ready().next()?;
        self.stopped = self.stopped.take().or_else(stop);
        self.stopped.is_none().then_some(step)
    }

    /// Begins a step, and returns the call to make, or `None` if the step is skipped.
    pub async fn begin<Saved: Future<Output = Result<(), Failure>>>(
        &mut self,
        index: Index,
        save: impl Fn(&Journal) -> Saved,
    ) -> Result<Option<StepCall<'a>>, Failure> {
        self.routing.begin(index);
        if self
            .journal
            .begun
            .insert(self.plan.steps[index].id.value.clone())
        {
            save(&self.journal).await?;
        }
        let step = &self.plan.steps[index];
        let cause = self
            .routing
            .cause(index)
            .and_then(|failed| self.failure(failed));
        if let Some(failure) = self.journal.failures.get(&step.id.value) {
            return Err(failure.clone());
        } else if step
            .when
            .as_ref()
            .is_some_and(|when| !self.values.holds(&when.value, cause))
        {
            return Ok(None);
        }
        let input = self
            .input(step, &step.action, cause)?
            .unwrap_or_else(|| Json::new(serde_json::json!({})));
        Ok(Some(StepCall {
            step,
            action: &step.action,
            input,
            is_undo: false,
        }))
    }

    fn input(
        &self,
        step: &Step,
        action: &Action,
        cause: Option<&Failure>,
    ) -> Result<Option<Json>, Failure> {
        let filled = action
            .input
            .as_ref()
            .map(|input| self.values.fill(&input.value, cause));
        filled.transpose().map_err(|reason| {
            let failure = Code::INVALID_INPUT
                .because(format!("the input of the step {} {reason}", step.id.value));
            failure.suggest("A placeholder that may have no value ends in ?, as in {{.note?}}.")
        })
    }

    pub async fn end<Saved: Future<Output = Result<(), Failure>>>(
        &mut self,
        step: Index,
        input: Option<Json>,
        StepOutcome {
            result,
            must_not_repeat,
        }: StepOutcome,
        save: impl Fn(&Journal) -> Saved,
    ) {
        if must_not_repeat {
            self.unrepeatable.push(step);
        }
        self.held_bytes += values::size(&result) + input.as_ref().map_or(0, values::size);
        if self.held_bytes > MAX_HELD_BYTES {
            let limit = Unit::Size.show(MAX_HELD_BYTES as u64);
            self.stopped.get_or_insert(Code::CALL_LIMIT.because(format!(
                "the results of the flow's steps are larger than {limit} together"
            )));
        }
        let id = &self.plan.steps[step].id.value;
        let is_replay = self.begun_earlier.remove(id) && !self.journal.failures.contains_key(id);
        match &result.error {
            Some(refusal)
                if is_replay
                    && !result.effect.has_started()
                    && !result.deduplicated
                    && result.is_any(&REFUSALS_BEFORE_CLAIM) =>
            {
                self.is_inconclusive = true;
                self.stopped = Some(refusal.clone());
            }
            None => {
                self.routing.succeed(step);
                self.succeeded.push((step, input));
            }
            Some(failure) => {
                self.routing.fail(step, failure);
                self.journal
                    .failures
                    .insert(id.clone(), without_large_details(failure));
                let saved = save(&self.journal).await;
                self.stopped = self.stopped.take().or(saved.err());
            }
        }
        self.values.results[step] = Some(result);
    }

    fn failure(&self, step: Index) -> Option<&Failure> {
        self.values.results[step].as_ref()?.error.as_ref()
    }

    pub fn answer(&self, schema: Option<&Schema>) -> Result<Json, Failure> {
        if self.is_inconclusive
            && let Some(failure) = &self.stopped
        {
            return Err(failure.clone());
        }
        if let Some(failure) = self
            .journal
            .ending
            .as_ref()
            .or(self
                .routing
                .root_failure()
                .and_then(|step| self.failure(step)))
            .or(self.stopped.as_ref())
        {
            return Err(failure.clone());
        }
        let invalid =
            |reason: String| Code::INVALID_OUTPUT.because(format!("the flow's output {reason}"));
        let payload = match &self.plan.output {
            Some(output) => self.values.fill(&output.value, None).map_err(invalid)?,
            None => self
                .routing
                .last_success(None)
                .and_then(|step| self.values.results[step].as_ref()?.payload.clone())
                .unwrap_or_default(),
        };
        let checked = schema.map_or(Ok(()), |schema| schema.check(&payload));
        checked.map_err(|problems| invalid(format!("is not valid: {}", problems[0])))?;
        Ok(payload)
    }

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
        let succeeded = self.succeeded.iter().rev().filter_map(|(index, input)| {
            Some((*index, steps[*index].undo.as_ref()?, input.as_ref()?))
        });
        let succeeded = Vec::from_iter(succeeded);
        if succeeded.is_empty() {
            return;
        }
        self.journal.ending = Some(without_large_details(failure));
        // The journal is saved first. Otherwise a later run could take an undone step for one whose work still stands.
        let saved = save(&self.journal).await;
        for (index, action, input) in succeeded {
            let default_input = || {
                let payload = self.values.results[index]
                    .as_ref()
                    .and_then(|result| result.payload.as_ref());
                let text = format!(
                    r#"{{"input":{input},"payload":{}}}"#,
                    crate::base::json::to_string(&payload)
                );
                Json::parse(text.as_bytes(), usize::MAX)
                    .map_err(|reason| Code::INVALID_INPUT.because(format!("the input {reason}")))
            };
            let input = saved.clone().and_then(|()| {
                self.input(&steps[index], action, Some(failure))?
                    .map_or_else(default_input, Ok)
            });
            let result = match input {
                Ok(input) => {
                    call(StepCall {
                        step: &steps[index],
                        action,
                        input,
                        is_undo: true,
                    })
                    .await
                    .result
                }
                Err(failure) => CallResult::from_failure(failure),
            };
            self.unrepeatable
                .retain(|step| *step != index || result.error.is_some());
            self.undone.push((index, result));
        }
    }
}
