//! Runs a skill, and again after a transient failure if it is idempotent.

use std::time::{Duration, Instant};

use super::api::Api;
use super::attempt::Attempt;
use super::contract::{self, Input};
use super::files::state::State;
use super::progress::Call;
use super::result::millis;
use super::{Purpose, Request, Sandbox, Status};
use crate::failure::{Code, Failure};
use crate::json::Json;
use crate::skill::limits::Limit;
use crate::skill::{Program, Skill, view};
use crate::{clock, store};

impl Sandbox {
    /// A trial is not retried: it is one call's worth of trust.
    pub(super) async fn run_with_retries(
        &self,
        skill: &Skill,
        program: &Program,
        input: &mut Input,
        is_trial: bool,
        call: &mut Call<'_>,
    ) -> Result<Json, Failure> {
        let manifest = &skill.source.manifest;
        let retries = manifest.idempotent && !is_trial && call.request.purpose != Purpose::Probe;
        let nesting = &call.request.nesting;
        let retry = nesting.retry.or(manifest.retry).unwrap_or_default();
        let is_in_time = |wait: &Duration| {
            nesting
                .deadline
                .is_none_or(|deadline| Instant::now() + *wait < deadline.into_std())
        };
        let (mut made, mut waited) = (0, Duration::ZERO);
        loop {
            made += 1;
            let wait = retries
                .then(|| retry.wait(made, &skill.granted.recovery, chance()))
                .flatten();
            let (time, began) = (clock::timestamp(clock::now()), Instant::now());
            let answer = self
                .run_once(
                    skill,
                    program,
                    input,
                    Turn {
                        retry_count: made - 1,
                        waited,
                        is_last: wait.is_none(),
                    },
                    call,
                )
                .await;
            let failure = answer.as_ref().err();
            call.attempts.push(store::Attempt {
                attempt: made,
                time,
                backoff_delay_ms: waited.as_millis() as u64,
                duration_ms: millis(began.elapsed()),
                status: Status::of(failure).name().into(),
                code: failure.map(|failure| failure.code.clone()),
                denied: call
                    .result
                    .denied
                    .iter()
                    .map(|denied| format!("{} {}", denied.kind, denied.name))
                    .collect(),
                stderr: call.result.stderr.clone(),
            });
            waited = match (answer, wait.filter(is_in_time)) {
                (Err(failure), Some(wait)) if failure.retryable => wait,
                (Err(failure), None) if failure.retryable => {
                    return Err(Failure {
                        retries_exhausted: made > 1,
                        ..failure
                    });
                }
                (answer, _) => return answer,
            };
            if call
                .cancel
                .run_until_cancelled(tokio::time::sleep(waited))
                .await
                .is_none()
            {
                return Err(Code::CANCELLED
                    .because("the call was cancelled while it waited to be tried again"));
            }
            (call.result.stderr, call.result.denied, call.result.metadata) = Default::default();
        }
    }

    async fn run_once(
        &self,
        skill: &Skill,
        program: &Program,
        input: &mut Input,
        turn: Turn,
        call: &mut Call<'_>,
    ) -> Result<Json, Failure> {
        let mut provision =
            self.broker
                .provide(&*self.host.config()?, &skill.granted, &skill.identity())?;
        call.mask = provision.mask.clone();
        call.env = provision.env.clone();
        // As at the gate: the call that has its state or its device may be waiting for ours.
        let could_deadlock = skill.granted.api && call.request.nesting.lender.is_some();
        let patience = if could_deadlock {
            Some(Duration::ZERO)
        } else {
            skill.granted.limits.time(Limit::Timeout)
        };
        let state = call
            .unless_cancelled(self.take_state(skill, input, patience))
            .await?;
        let api = provision.questions.take().map(|questions| {
            let request = Request {
                confirm: call.request.confirm,
                ..call.child(skill)
            };
            (
                Api {
                    sandbox: self,
                    skill,
                    request,
                },
                questions,
            )
        });
        let exit = Attempt {
            skill,
            program,
            input,
            state,
            provision: &provision,
            api,
            patience,
            turn,
        }
        .run(call)
        .await?;
        contract::output(skill, &exit, &provision.mask, &mut call.result.warnings)
    }

    /// Adds the skill's kept files to its input. Without a store, it starts with none and keeps none.
    async fn take_state(
        &self,
        skill: &Skill,
        input: &mut Input,
        patience: Option<Duration>,
    ) -> Result<Option<State>, Failure> {
        let Some(store) = self.store_of(skill)?.filter(|_| skill.granted.state) else {
            return Ok(None);
        };
        let (state, kept) = State::take(store.folder(), skill, patience).await?;
        input
            .files
            .inline
            .retain(|file| !file.path.starts_with(view::STATE));
        input.files.inline.extend(kept);
        Ok(Some(state))
    }
}

/// Which of a call's attempts this is.
#[derive(Clone, Copy)]
pub struct Turn {
    pub retry_count: u32,
    pub waited: Duration,
    pub is_last: bool,
}

/// From 0 to 1.
fn chance() -> f64 {
    getrandom::u32().map_or(0.5, |number| f64::from(number) / f64::from(u32::MAX))
}
