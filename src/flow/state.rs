//! The state of one run of a flow, and how it changes as each step begins or ends.

use std::collections::BTreeSet;

use super::held::{self, Readers};
use super::hooks::{StepCall, StepOutcome};
use super::journal::{Journal, without_large_details};
use super::routing::Routing;
use super::values::Values;
use crate::base::json::Json;
use crate::base::units::Unit;
use crate::manifest::plan::{Action, Index, Plan, Step};
use crate::result::{CallResult, Code, Failure};
use crate::schema::Schema;

/// The most memory for what is kept of the steps' results, together with the inputs that undos will get.
pub const MAX_HELD_BYTES: usize = 64 << 20;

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
    /// The steps that succeeded and have an undo, in that order. Each has its input, if the undo gets that.
    pub undoable: Vec<(Index, &'a Action, Option<Json>)>,
    /// The steps whose work must not be done twice, and has not been undone.
    pub unrepeatable: Vec<Index>,
    pub undone: Vec<(Index, CallResult)>,
    /// The steps whose undo failed, and can be tried again in a later run.
    pub unfinished_undos: Vec<Index>,
    /// The journal's `unfinished` steps, as an earlier run left them.
    pub unfinished_earlier: BTreeSet<String>,
    readers: Readers,
    /// The bytes of memory that are held for each step.
    held_bytes: Vec<usize>,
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
            unfinished_earlier: journal.unfinished.clone(),
            journal,
            undoable: Vec::new(),
            unfinished_undos: Vec::new(),
            unrepeatable: Vec::new(),
            undone: Vec::new(),
            readers: Readers::new(plan),
            held_bytes: vec![0; plan.steps.len()],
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
        if let Some(failure) = self.journal.failures.get(&step.id.value) {
            return Err(failure.clone());
        }
        if let Some(when) = &step.when
            && !self.values.holds(&when.value, self.cause(index))
        {
            return Ok(None);
        }
        self.step_call(index).map(Some)
    }

    pub fn step_call(&self, index: Index) -> Result<StepCall<'a>, Failure> {
        let step = &self.plan.steps[index];
        let input = self.input(step, &step.action, self.cause(index))?;
        Ok(StepCall {
            step,
            action: &step.action,
            input: input.unwrap_or_else(|| Json::new(serde_json::json!({}))),
            is_undo: false,
        })
    }

    /// The failure whose route led to the step.
    fn cause(&self, step: Index) -> Option<&Failure> {
        self.failure(self.routing.cause(step)?)
    }

    pub fn input(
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
            is_unfinished,
        }: StepOutcome,
        save: impl Fn(&Journal) -> Saved,
    ) {
        if must_not_repeat {
            self.unrepeatable.push(step);
        }
        self.held_bytes[step] = held::result_size(&result) + input.as_ref().map_or(0, Json::size);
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
                if let Some(undo) = &self.plan.steps[step].undo {
                    self.undoable.push((step, undo, input));
                }
            }
            Some(failure) => {
                self.routing.fail(step, failure);
                if is_unfinished {
                    self.journal.unfinished.insert(id.clone());
                }
                let kept = without_large_details(failure);
                self.held_bytes[step] += held::failure_size(&kept);
                self.journal.failures.insert(id.clone(), kept);
                let saved = save(&self.journal).await;
                self.stopped = self.stopped.take().or(saved.err());
            }
        }
        self.values.results[step] = Some(result);
        self.limit_memory();
    }

    /// Drops the output that nothing can use any more, and stops the flow if the rest is too much.
    fn limit_memory(&mut self) {
        for (step, result) in self.values.results.iter_mut().enumerate() {
            if let Some(result) = result
                && result.payload.is_some()
                && self.readers.is_spent(step, &self.routing)
            {
                held::drop_output(result);
                self.held_bytes[step] = held::result_size(result);
            }
        }
        if self.held_bytes.iter().sum::<usize>() > MAX_HELD_BYTES {
            let limit = Unit::Size.show(MAX_HELD_BYTES as u64);
            self.stopped.get_or_insert(Code::CALL_LIMIT.because(format!(
                "the results that the flow must keep take more than {limit} of memory together"
            )));
        }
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
}
