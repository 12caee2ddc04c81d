//! Makes the calls that a running flow asks for. Each goes through the whole pipeline.

use tokio_util::sync::CancellationToken;

use super::call::Call;
use super::memory;
use super::nesting::Pins;
use super::request::{Request, Target};
use super::undo_time::UndoTime;
use crate::base::limits::Limit;
use crate::flow::{StepCall, StepOutcome};
use crate::manifest::plan::{self, Action, Callee, Step};
use crate::registry::{Flow, Skill};
use crate::result::{CallResult, Code, Failure};
use crate::store::key_of;

/// What the steps of one run share.
pub struct Steps<'a> {
    call: &'a Call<'a>,
    flow: &'a Flow,
    pins: &'a Pins,
    /// What each step's request begins as.
    request: Request,
    /// The `execution_id` of the flow's first run, if the flow has a claim.
    first_run: Option<&'a str>,
    pub undo_time: UndoTime,
}

impl<'a> Steps<'a> {
    pub fn new(
        call: &'a Call<'a>,
        flow: &'a Flow,
        pins: &'a Pins,
        request: Request,
        first_run: Option<&'a str>,
    ) -> Self {
        Self {
            call,
            flow,
            pins,
            request,
            first_run,
            undo_time: UndoTime::default(),
        }
    }

    pub fn is_overdue(&self) -> bool {
        self.request.nesting.is_overdue()
    }

    /// Why no further step may begin, if so.
    pub fn stop(&self) -> Option<Failure> {
        if self.call.cancel.is_cancelled() {
            Some(Code::CANCELLED.because("the flow was cancelled"))
        } else if self.is_overdue() {
            Some(Code::TIMEOUT.because("the flow's deadline passed"))
        } else {
            None
        }
    }

    pub async fn make(
        &self,
        StepCall {
            step,
            action,
            input,
            is_undo,
        }: StepCall<'_>,
    ) -> StepOutcome {
        let skill = self.check_undo(step).and_then(|()| self.skill(action));
        let is_idempotent = skill
            .as_ref()
            .is_ok_and(|skill| skill.definition.manifest().idempotent);
        let timeout = skill
            .as_ref()
            .ok()
            .and_then(|skill| skill.definition.granted.limits.time(Limit::Timeout));
        let target = match skill {
            // Resolve it by name again, so that it runs with its current grants.
            Ok(skill) if skill.definition.published.is_some() => {
                Target::name(action.skill.value.to_string())
            }
            Ok(skill) => Target::Loaded(skill.clone()),
            Err(refusal) => Target::Refused(None, refusal),
        };
        let mut request = self.request.clone();
        // In a later run, a handler may serve another failure. Only an idempotent step may then run with another input.
        request.key = self.first_run.map(|run| {
            key_of(&(
                run,
                &step.id.value,
                is_undo,
                is_idempotent.then(|| input.hash()),
            ))
        });
        request.input = input.to_string().into();
        let nesting = &mut request.nesting;
        nesting.step = Some(step.id.value.clone());
        nesting.timeout = action.timeout;
        nesting.retry = action.retry.as_ref().map(|retry| retry.value);
        let result = if is_undo {
            nesting.is_undo = true;
            nesting.deadline = Some(self.undo_time.deadline(timeout.unwrap_or_default()));
            self.undo(target, &request).await
        } else {
            let cancel = self.call.cancel.clone();
            self.call.make(target, &request, cancel).await
        };
        memory::count_step(&self.request.memory, &result);
        let mut outcome = answer(result, is_idempotent);
        outcome.is_unfinished |=
            is_undo && self.first_run.is_some() && can_be_tried_again(&outcome);
        outcome
    }

    /// An undo runs even if the flow was cancelled, and waits out a refusal that will pass.
    async fn undo(&self, target: Target, request: &Request) -> CallResult {
        let make = || {
            self.call
                .make(target.clone(), request, CancellationToken::new())
        };
        let was_refused = |result: &CallResult| {
            !has_run(result)
                && result.fallback.is_none()
                && result.is_any(&[Code::BUSY, Code::STORE_UNAVAILABLE])
        };
        self.undo_time.persist(make, was_refused).await
    }

    fn skill(&self, action: &Action) -> Result<&Skill, Failure> {
        let found = match &action.skill.value {
            Callee::Published(name) => self.pins.get(&name.to_string()),
            Callee::Own(path) => self.flow.own_skills.get(path),
        };
        found.ok_or_else(|| {
            Code::SKILL_NOT_FOUND.because(format!(
                "{} was not there when the flow began",
                action.skill.value
            ))
        })
    }

    /// Refuses a step whose undo could not be made.
    fn check_undo(&self, step: &Step) -> Result<(), Failure> {
        let Some(undo) = &step.undo else {
            return Ok(());
        };
        let skill = self.skill(&step.action)?;
        let undo = self.skill(undo)?;
        let id = &step.id.value;
        if skill.definition.manifest().dedupe.is_some() {
            return Err(
                Code::INVALID_MANIFEST.because(format!("the step {id} {}", plan::UNDO_WITH_DEDUPE))
            );
        }
        let what = format!("call {}, which undoes the step {id}", undo.id());
        self.call
            .caller
            .require(undo.definition.permissions(), &what)
    }
}

/// Whether the step's skill ran, in this call or in the one that it repeats.
pub fn has_run(step: &CallResult) -> bool {
    step.effect.has_started() || step.deduplicated
}

/// Whether the call failed, and making it again is safe and may help.
fn can_be_tried_again(outcome: &StepOutcome) -> bool {
    let Some(failure) = &outcome.result.error else {
        return false;
    };
    let is_final = has_run(&outcome.result) && failure.is_skills_final_answer();
    !outcome.must_not_repeat && !is_final
}

/// Works out whether a step's call left work that must not be done twice.
fn answer(mut result: CallResult, is_idempotent: bool) -> StepOutcome {
    // For a step that is itself a flow: whether one of its own steps succeeded and was not undone.
    let has_lasting_steps = result.steps.iter().any(|step| {
        step.status == "success" && step.undo.as_ref().is_none_or(|undo| undo.code.is_some())
    });
    // The step did its work, and only its output was refused.
    let is_in_doubt = if result.steps.is_empty() {
        result.is_any(&[Code::INVALID_OUTPUT])
    } else {
        has_lasting_steps && result.steps.iter().all(|step| step.code.is_none())
    };
    if is_in_doubt && !is_idempotent {
        result.error = result.error.map(Failure::with_unknown_outcome);
    }
    let has_worked = has_lasting_steps
        || result
            .error
            .as_ref()
            .is_none_or(Failure::is_outcome_unknown);
    let has_fallback_skill = result
        .fallback
        .as_ref()
        .is_some_and(|fallback| fallback.skill_id.is_some());
    StepOutcome {
        must_not_repeat: (has_worked && !is_idempotent) || has_fallback_skill,
        is_unfinished: result.steps.iter().any(|step| step.unfinished),
        result,
    }
}
