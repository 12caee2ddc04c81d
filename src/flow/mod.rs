//! Runs a flow's plan. It is handed the means to call a skill, and to keep its journal.

mod journal;
pub mod mermaid;
mod report;
mod routing;
mod running;
mod values;

use std::collections::BTreeSet;

use crate::base::json::Json;
use crate::base::units::Unit;
use crate::manifest::plan::{Action, Index, Plan, Step};
use crate::result::{CallResult, Code, Failure};
use crate::schema::Schema;
pub use journal::Journal;
use journal::brief;
pub use report::Report;
use routing::Routing;
use running::Running;
use values::Values;

const MAX_PARALLEL: usize = 8;
/// The most that its steps' results, and the inputs of those that can be undone, may come to.
const MAX_HELD: usize = 64 << 20;

/// The refusals that can come before a call finds out that it is a duplicate.
const BEFORE_THE_CLAIM: [Code; 8] = [
    Code::CANCELLED,
    Code::TIMEOUT,
    Code::STORE_UNAVAILABLE,
    Code::INTERNAL,
    Code::PERMISSION_DENIED,
    Code::CONFIRMATION_REQUIRED,
    Code::SKILL_NOT_FOUND,
    Code::CALL_LIMIT,
];

/// A call that the flow wants made.
pub struct Order<'a> {
    pub step: &'a Step,
    pub action: &'a Action,
    pub input: Json,
    pub undoes: bool,
}

/// What came of an order.
pub struct Answer {
    pub result: CallResult,
    /// Whether it did, or may have done, work that must not be done twice.
    pub lasts: bool,
}

pub struct Means<Call, Keep, Stop> {
    pub call: Call,
    pub keep: Keep,
    /// Why no further step may begin, if so.
    pub stop: Stop,
}

struct Run<'a> {
    plan: &'a Plan,
    routing: Routing<'a>,
    values: Values<'a>,
    journal: Journal,
    /// The steps that an earlier run began, and whose ends this one has yet to learn.
    unseen: BTreeSet<String>,
    /// Whether one of those could not be asked, so that nothing may be concluded from what is known.
    is_blind: bool,
    /// The steps that succeeded, in that order, with their inputs if they can be undone.
    finished: Vec<(Index, Option<Json>)>,
    lasting: Vec<Index>,
    undone: Vec<(Index, CallResult)>,
    held: usize,
    /// Why it ended, if not by a step's failure.
    stopped: Option<Failure>,
}

/// Goes on from `journal`, which is empty for a flow's first run.
pub async fn run<'a, Answered, Kept>(
    plan: &'a Plan,
    input: &'a Json,
    schema: Option<&Schema>,
    journal: Journal,
    means: Means<
        impl Fn(Order<'a>) -> Answered,
        impl Fn(&Journal) -> Kept,
        impl Fn() -> Option<Failure>,
    >,
) -> Report
where
    Answered: Future<Output = Answer>,
    Kept: Future<Output = Result<(), Failure>>,
{
    let mut run = Run {
        plan,
        routing: Routing::new(plan),
        values: Values::new(plan, input),
        unseen: journal.begun.clone(),
        is_blind: false,
        journal,
        finished: Vec::new(),
        lasting: Vec::new(),
        undone: Vec::new(),
        held: 0,
        stopped: None,
    };
    // A step that is running is never killed for another's failure: its outcome would be unknown.
    let mut running = Running::new();
    loop {
        while let Some(step) = run
            .next(&means.stop)
            .filter(|_| running.len() < MAX_PARALLEL)
        {
            match running.alongside(run.begin(step, &means.keep)).await {
                Ok(Some(order)) => {
                    let input = order.step.undo.as_ref().map(|_| order.input.clone());
                    let answer = (means.call)(order);
                    running.push(async move { (step, input, answer.await) });
                }
                Ok(None) => run.routing.skip(step),
                Err(failure) => {
                    let answer = Answer {
                        lasts: failure.is_outcome_unknown(),
                        result: CallResult::of(failure),
                    };
                    running
                        .alongside(run.end(step, None, answer, &means.keep))
                        .await;
                }
            }
        }
        let Some((step, input, answer)) = running.next().await else {
            break;
        };
        running
            .alongside(run.end(step, input, answer, &means.keep))
            .await;
    }
    let answer = run.answer(schema);
    if let (Err(failure), false) = (&answer, run.is_blind) {
        run.undo(failure, &means.call, &means.keep).await;
    }
    run.report(answer)
}

impl<'a> Run<'a> {
    fn next(&mut self, stop: impl Fn() -> Option<Failure>) -> Option<Index> {
        let was_begun = |step: &Index| self.unseen.contains(&self.plan.steps[*step].id.value);
        if let Some(step) = self
            .routing
            .ready()
            .find(was_begun)
            .filter(|_| !self.is_blind)
        {
            return Some(step);
        }
        let step = self
            .routing
            .ready()
            .next()
            .filter(|_| !self.routing.is_halted() && self.journal.ending.is_none())?;
        self.stopped = self.stopped.take().or_else(stop);
        self.stopped.is_none().then_some(step)
    }

    /// `None` if it is skipped.
    async fn begin<Kept: Future<Output = Result<(), Failure>>>(
        &mut self,
        index: Index,
        keep: impl Fn(&Journal) -> Kept,
    ) -> Result<Option<Order<'a>>, Failure> {
        self.routing.begin(index);
        if self
            .journal
            .begun
            .insert(self.plan.steps[index].id.value.clone())
        {
            keep(&self.journal).await?;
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
        Ok(Some(Order {
            step,
            action: &step.action,
            input,
            undoes: false,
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

    async fn end<Kept: Future<Output = Result<(), Failure>>>(
        &mut self,
        step: Index,
        input: Option<Json>,
        Answer { result, lasts }: Answer,
        keep: impl Fn(&Journal) -> Kept,
    ) {
        self.lasting.extend(lasts.then_some(step));
        self.held += values::size(&result) + input.as_ref().map_or(0, values::size);
        if self.held > MAX_HELD {
            let most = Unit::Size.show(MAX_HELD as u64);
            self.stopped.get_or_insert(Code::CALL_LIMIT.because(format!(
                "the results of the flow's steps are larger than {most} together"
            )));
        }
        let id = &self.plan.steps[step].id.value;
        let was_asked = self.unseen.remove(id) && !self.journal.failures.contains_key(id);
        match &result.error {
            Some(refusal)
                if was_asked
                    && !result.effect.has_started()
                    && !result.deduplicated
                    && result.is_any(&BEFORE_THE_CLAIM) =>
            {
                (self.is_blind, self.stopped) = (true, Some(refusal.clone()));
            }
            None => {
                self.routing.succeed(step);
                self.finished.push((step, input));
            }
            Some(failure) => {
                self.routing.fail(step, failure);
                self.journal.failures.insert(id.clone(), brief(failure));
                let kept = keep(&self.journal).await;
                self.stopped = self.stopped.take().or(kept.err());
            }
        }
        self.values.results[step] = Some(result);
    }

    fn failure(&self, step: Index) -> Option<&Failure> {
        self.values.results[step].as_ref()?.error.as_ref()
    }

    fn answer(&self, schema: Option<&Schema>) -> Result<Json, Failure> {
        let ended = self
            .stopped
            .as_ref()
            .filter(|_| self.is_blind)
            .or(self.journal.ending.as_ref());
        if let Some(failure) = ended
            .or(self.routing.culprit().and_then(|step| self.failure(step)))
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
                .last(None)
                .and_then(|step| self.values.results[step].as_ref()?.payload.clone())
                .unwrap_or_default(),
        };
        let checked = schema.map_or(Ok(()), |schema| schema.check(&payload));
        checked.map_err(|problems| invalid(format!("is not valid: {}", problems[0])))?;
        Ok(payload)
    }

    /// One that fails does not keep the others from being tried.
    async fn undo<Answered: Future<Output = Answer>, Kept: Future<Output = Result<(), Failure>>>(
        &mut self,
        failure: &Failure,
        call: impl Fn(Order<'a>) -> Answered,
        keep: impl Fn(&Journal) -> Kept,
    ) {
        let steps = &self.plan.steps;
        let finished = self.finished.iter().rev().filter_map(|(index, input)| {
            Some((*index, steps[*index].undo.as_ref()?, input.as_ref()?))
        });
        let finished = Vec::from_iter(finished);
        if finished.is_empty() {
            return;
        }
        self.journal.ending = Some(brief(failure));
        // Otherwise a later run could take a step that was undone for one that stands.
        let kept = keep(&self.journal).await;
        for (index, action, input) in finished {
            let both = || {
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
            let input = kept.clone().and_then(|()| {
                self.input(&steps[index], action, Some(failure))?
                    .map_or_else(both, Ok)
            });
            let result = match input {
                Ok(input) => {
                    call(Order {
                        step: &steps[index],
                        action,
                        input,
                        undoes: true,
                    })
                    .await
                    .result
                }
                Err(failure) => CallResult::of(failure),
            };
            self.lasting
                .retain(|step| *step != index || result.error.is_some());
            self.undone.push((index, result));
        }
    }
}
