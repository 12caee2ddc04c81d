//! Runs a flow's plan. It is handed the means to call a skill, and to keep its journal.

mod journal;
pub mod mermaid;
mod report;
mod routing;
mod values;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::CallResult;
use crate::failure::{Code, Failure};
use crate::json::Json;
use crate::skill::plan::{Action, Index, Plan, Step};
use crate::skill::schema::Schema;
use crate::skill::units::Unit;
pub use journal::Journal;
use journal::{Ending, brief};
pub use report::{Report, StepResult};
use routing::{Routing, State};
use values::Values;

const MAX_PARALLEL: usize = 8;
/// The most that its steps' results may come to, as it holds them all.
const MAX_HELD: usize = 64 << 20;

/// A call that the flow wants made.
pub struct Order<'a> {
    pub step: &'a Step,
    pub action: &'a Action,
    pub input: Json,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub enum Role {
    Step,
    /// A step on the route of a failure.
    Handler,
    Undo,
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
    /// The steps that succeeded, in that order, with their inputs if they can be undone.
    finished: Vec<(Index, Option<Json>)>,
    lasting: Vec<Index>,
    undone: Vec<(Index, CallResult)>,
    held: usize,
    /// Why it ended, if not by a step's failure.
    stopped: Option<Failure>,
}

/// Goes on from `journal`, which is empty for a flow's first run.
pub async fn run<'a, Answered>(
    plan: &'a Plan,
    input: &'a Json,
    schema: Option<&Schema>,
    journal: Journal,
    means: Means<
        impl Fn(Order<'a>) -> Answered,
        impl Fn(&Journal) -> Result<(), Failure>,
        impl Fn() -> Option<Failure>,
    >,
) -> Report
where
    Answered: Future<Output = Answer>,
{
    let mut run = Run {
        plan,
        routing: Routing::new(plan),
        values: Values::new(plan, input),
        journal,
        finished: Vec::new(),
        lasting: Vec::new(),
        undone: Vec::new(),
        held: 0,
        stopped: None,
    };
    // A step that is running is never killed for another's failure: its outcome would be unknown.
    let mut running = FuturesUnordered::new();
    loop {
        while let Some(step) = run
            .next(&means.stop)
            .filter(|_| running.len() < MAX_PARALLEL)
        {
            match run.begin(step) {
                Ok(Some(order)) => {
                    let (input, answer) = (
                        order.step.undo.as_ref().map(|_| order.input.clone()),
                        (means.call)(order),
                    );
                    running.push(async move { (step, input, answer.await) });
                }
                Ok(None) => run.routing.skip(step),
                Err(failure) => run.end(
                    step,
                    None,
                    Answer {
                        lasts: failure.is_outcome_unknown(),
                        result: CallResult::of(failure),
                    },
                    &means.keep,
                ),
            }
        }
        let Some((step, input, answer)) = running.next().await else {
            break;
        };
        run.end(step, input, answer, &means.keep);
    }
    let answer = run.answer(schema);
    if let Err(failure) = &answer {
        run.undo(failure, &means.call, &means.keep).await;
    }
    run.report(answer)
}

impl<'a> Run<'a> {
    fn next(&mut self, stop: impl Fn() -> Option<Failure>) -> Option<Index> {
        let mut ready = self.routing.ready();
        // One that crashed while it undid its steps only looks up what they gave.
        if let Some(ending) = &self.journal.ending {
            return ready.find(|step| ending.begun.contains(&self.plan.steps[*step].id.value));
        }
        let step = ready.next().filter(|_| !self.routing.is_halted())?;
        self.stopped = self.stopped.take().or_else(stop);
        self.stopped.is_none().then_some(step)
    }

    /// `None` if it is skipped.
    fn begin(&mut self, index: Index) -> Result<Option<Order<'a>>, Failure> {
        self.routing.begin(index);
        let (step, cause) = (
            &self.plan.steps[index],
            self.routing
                .cause(index)
                .and_then(|failed| self.failure(failed)),
        );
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
        let role = cause.map_or(Role::Step, |_| Role::Handler);
        Ok(Some(Order {
            step,
            action: &step.action,
            input,
            role,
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

    fn end(
        &mut self,
        step: Index,
        input: Option<Json>,
        Answer { result, lasts }: Answer,
        keep: impl Fn(&Journal) -> Result<(), Failure>,
    ) {
        self.lasting.extend(lasts.then_some(step));
        self.held += values::size(&result);
        if self.held > MAX_HELD {
            let most = Unit::Size.show(MAX_HELD as u64);
            self.stopped.get_or_insert(Code::CALL_LIMIT.because(format!(
                "the results of the flow's steps are larger than {most} together"
            )));
        }
        match &result.error {
            None => {
                self.routing.succeed(step);
                self.finished.push((step, input));
            }
            Some(failure) => {
                self.routing.fail(step, failure);
                self.journal
                    .failures
                    .insert(self.plan.steps[step].id.value.clone(), brief(failure));
                self.stopped = self.stopped.take().or(keep(&self.journal).err());
            }
        }
        self.values.results[step] = Some(result);
    }

    fn failure(&self, step: Index) -> Option<&Failure> {
        self.values.results[step].as_ref()?.error.as_ref()
    }

    fn answer(&self, schema: Option<&Schema>) -> Result<Json, Failure> {
        let ended = self.journal.ending.as_ref().map(|ending| &ending.failure);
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
    async fn undo<Answered: Future<Output = Answer>>(
        &mut self,
        failure: &Failure,
        call: impl Fn(Order<'a>) -> Answered,
        keep: impl Fn(&Journal) -> Result<(), Failure>,
    ) {
        let steps = &self.plan.steps;
        let finished = self.finished.iter().rev().filter_map(|(index, input)| {
            Some((*index, steps[*index].undo.as_ref()?, input.as_ref()?))
        });
        let finished = Vec::from_iter(finished);
        if finished.is_empty() {
            return;
        }
        let begun = (0..steps.len()).filter(|step| self.routing.state(*step) != State::Waiting);
        self.journal.ending = Some(Ending {
            failure: brief(failure),
            begun: begun.map(|step| steps[step].id.value.clone()).collect(),
        });
        // Otherwise a later run could take a step that was undone for one that stands.
        let kept = keep(&self.journal);
        for (index, action, input) in finished {
            let both = || {
                let payload = self.values.results[index]
                    .as_ref()
                    .and_then(|result| result.payload.as_ref());
                let text = format!(
                    r#"{{"input":{input},"payload":{}}}"#,
                    crate::json::to_string(&payload)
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
                        role: Role::Undo,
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
