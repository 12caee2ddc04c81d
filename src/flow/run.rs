//! A flow's main loop: begin the steps that are ready, wait for one to end, and undo them if the flow fails.

use super::held::has_default_undo;
use super::hooks::{Hooks, StepCall, StepOutcome};
use super::journal::Journal;
use super::report::Report;
use super::running::Running;
use super::state::RunState;
use crate::base::json::Json;
use crate::manifest::plan::Plan;
use crate::result::{CallResult, Failure};
use crate::schema::Schema;

const MAX_PARALLEL: usize = 8;

/// Runs the flow, resuming from `journal`, which is empty on a first run. `schema` is that of the flow's output.
pub async fn run<'a, Called, Saved>(
    plan: &'a Plan,
    input: &'a Json,
    schema: Option<&Schema>,
    journal: Journal,
    hooks: Hooks<
        impl Fn(StepCall<'a>) -> Called,
        impl Fn(&Journal) -> Saved,
        impl Fn() -> Option<Failure>,
    >,
) -> Report
where
    Called: Future<Output = StepOutcome>,
    Saved: Future<Output = Result<(), Failure>>,
{
    let mut state = RunState::new(plan, input, journal);
    // A step that is running is never killed for another's failure: its outcome would be unknown.
    let mut running = Running::new();
    loop {
        while let Some(step) = state.next_step(&hooks.stop_reason)
            && running.len() < MAX_PARALLEL
        {
            match running
                .alongside(state.begin(step, &hooks.save_journal))
                .await
            {
                Ok(Some(call)) => {
                    let input = has_default_undo(call.step).then(|| call.input.clone());
                    let outcome = (hooks.call)(call);
                    running.push(async move { (step, input, outcome.await) });
                }
                Ok(None) => state.routing.skip(step),
                Err(failure) => {
                    let outcome = StepOutcome {
                        must_not_repeat: failure.is_outcome_unknown(),
                        is_unfinished: false,
                        result: CallResult::from_failure(failure),
                    };
                    running
                        .alongside(state.end(step, None, outcome, &hooks.save_journal))
                        .await;
                }
            }
        }
        let Some((step, input, outcome)) = running.next().await else {
            break;
        };
        running
            .alongside(state.end(step, input, outcome, &hooks.save_journal))
            .await;
    }
    let answer = state.answer(schema);
    if let Err(failure) = &answer
        && !state.is_inconclusive
    {
        state.undo(failure, &hooks.call, &hooks.save_journal).await;
    }
    state.report(answer)
}
