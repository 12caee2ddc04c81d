//! Runs a skill through its executor, and again after a transient failure if the skill is idempotent. The attempt log
//! and output validation are here too, so that every kind of skill has them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::admission::Ticket;
use super::call::Call;
use super::report::Ran;
use super::request::Purpose;
use super::{api, contract};
use crate::base::clock;
use crate::base::json::Json;
use crate::base::limits::Limit;
use crate::base::sync::offload;
use crate::exec::{Attempt, Attempted, Context, Definition, Executor, Input, Observed};
use crate::manifest::recovery::{Backoff, Retry};
use crate::policy::file::RecoveryCaps;
use crate::result::{Code, Effect, Failure, Level, Status};
use crate::store;

/// How much longer each exponential backoff is than the last.
const BACKOFF_FACTOR: u32 = 3;
/// By what share a backoff may be shorter or longer, so that callers who failed together do not retry together.
const JITTER: f64 = 0.2;

/// What all of one call's attempts share.
pub struct Attempts<'a> {
    pub call: &'a Call<'a>,
    pub skill: &'a Arc<Definition>,
    pub executor: &'a Executor,
    pub input: &'a Input,
    pub input_hash: &'a str,
    /// What is left of the skill's timeout, if reading the input's files took a part of it.
    pub timeout_left: Option<Duration>,
    pub ticket: &'a Ticket<'a>,
}

/// Which of a call's attempts this is.
struct Position {
    /// From 1.
    number: u32,
    /// The backoff that came before it.
    waited: Duration,
}

/// An attempt whose output has been validated.
struct Validated {
    answer: Result<Json, Failure>,
    effect: Effect,
    observed: Observed,
}

impl Attempts<'_> {
    pub async fn run(&self) -> Ran {
        let mut ran = Ran::new(Ok(Json::default()));
        let mut waited = Duration::ZERO;
        for number in 1.. {
            let backoff = self.backoff_after(number);
            let position = Position { number, waited };
            let time = clock::now();
            let began = Instant::now();
            let attempt = self.once(&position).await;

            ran.attempts
                .push(log_entry(&position, time, began.elapsed(), &attempt));
            if attempt.effect.has_started() {
                ran.starts += 1;
                ran.effect = attempt.effect;
            }
            ran.observed.add_attempt(attempt.observed);
            ran.answer = attempt.answer;

            let failure = match &mut ran.answer {
                Err(failure) if failure.retryable => failure,
                _ => break,
            };
            let time_left = self.call.interrupt().time_left();
            let Some(backoff) =
                backoff.filter(|backoff| time_left.is_none_or(|left| *backoff < left))
            else {
                failure.retries_exhausted = number > 1;
                break;
            };
            if self
                .call
                .cancel
                .run_until_cancelled(tokio::time::sleep(backoff))
                .await
                .is_none()
            {
                *failure = Code::CANCELLED
                    .because("the call was cancelled while it waited to be tried again");
                break;
            }
            waited = backoff;
        }
        if ran.answer.is_err() {
            ran.observed.denied.append(&mut ran.observed.withheld);
        }
        ran
    }

    /// The wait after attempt `number`, if another may follow. A probe runs only once, as does a call that tries
    /// again what has already failed.
    fn backoff_after(&self, number: u32) -> Option<Duration> {
        let manifest = self.skill.manifest();
        let request = self.call.request;
        if !manifest.idempotent
            || self.ticket.has_failed_before()
            || request.purpose == Purpose::Probe
        {
            return None;
        }
        let retry = request.nesting.retry.or(manifest.retry).unwrap_or_default();
        let chance = getrandom::u32().map_or(0.5, |random| f64::from(random) / f64::from(u32::MAX));
        backoff(&retry, number, &self.skill.granted.recovery, chance)
    }

    async fn once(&self, position: &Position) -> Validated {
        let Attempted {
            mut effect,
            output,
            changes,
            mut observed,
        } = self.execute(position).await;
        let mut commit = None;
        let mut answer = match output {
            Ok(mut output) => {
                commit = output.commit.take();
                let checked =
                    contract::check_output(self.skill, output, observed.mask.clone()).await;
                observed.warnings.extend(checked.warnings);
                effect = Effect::of_started(checked.payload.as_ref().err());
                checked.payload
            }
            // Its work may have happened, so the caller is told not to repeat it.
            Err(failure) if effect == Effect::Unknown && !self.skill.manifest().idempotent => {
                Err(failure.with_unknown_outcome())
            }
            Err(failure) => Err(failure),
        };
        if let Some(changes) = changes {
            let has_succeeded = answer.is_ok();
            let concluded = offload(move || changes.conclude(has_succeeded)).await;
            observed.changes = concluded.changes;
            observed.warnings.extend(concluded.warnings);
            match concluded.failure {
                // What the skill did outside the workspace stays done, so this must not invite another call.
                Some(failure)
                    if failure.level == Level::Transient && !self.skill.manifest().idempotent =>
                {
                    answer = Err(failure.with_unknown_outcome())
                }
                Some(failure) => answer = Err(failure),
                None => {}
            }
        }
        if let Some(commit) = commit
            && answer.is_ok()
        {
            observed.warnings.extend(offload(commit).await);
        }
        Validated {
            answer,
            effect,
            observed,
        }
    }

    async fn execute(&self, position: &Position) -> Attempted {
        let Self { call, skill, .. } = *self;
        let request = call.request;
        // A parent call may hold the lock that this call would wait for, and be waiting for this call.
        let could_deadlock = skill.granted.api && request.nesting.parent_permit.is_some();
        let lock_timeout = if could_deadlock {
            Some(Duration::ZERO)
        } else {
            skill.granted.limits.time(Limit::Timeout)
        };
        let timeout_left = if position.number == 1 {
            self.timeout_left
        } else {
            None
        };
        let permit = self.ticket.permit_id();
        let answer_api = move |api_request, cancel| {
            api::answer(call, skill, permit, api_request, cancel).boxed()
        };
        let attempt = Attempt {
            skill,
            input: self.input,
            context: Context {
                execution_id: &call.execution_id,
                trace_id: &call.trace_id,
                session_id: request.session_id.as_deref(),
                user_id: call.caller.user.as_deref(),
                permissions: skill.permissions(),
                retry_count: position.number - 1,
                backoff_delay_ms: position.waited.as_millis() as u64,
                original_input_hash: self.input_hash,
                idempotency_key: request.key.as_ref().unwrap_or(&call.execution_id),
            },
            interrupt: call.interrupt(),
            step_timeout: request
                .nesting
                .timeout
                .into_iter()
                .chain(timeout_left)
                .min(),
            lock_timeout,
            state_folder: self.ticket.store().map(|store| store.folder()),
            workspace: request.program_workspace(),
            has_out_folder: request.out.is_some(),
            answer_api: &answer_api,
            footprint: &call.footprint,
            transcript: request.transcript.as_deref(),
        };
        self.executor.attempt(&call.supervisor.host, attempt).await
    }
}

fn log_entry(
    position: &Position,
    time: i64,
    duration: Duration,
    attempt: &Validated,
) -> store::Attempt {
    let failure = attempt.answer.as_ref().err();
    let denied = attempt.observed.denied.iter();
    store::Attempt {
        attempt: position.number,
        time: clock::timestamp(time),
        backoff_delay_ms: position.waited.as_millis() as u64,
        duration_ms: clock::precise_millis(duration),
        status: Status::of(failure).name().into(),
        code: failure.map(|failure| failure.code.clone()),
        denied: denied
            .map(|denied| format!("{} {}", denied.kind, denied.name))
            .collect(),
        stderr: attempt.observed.stderr.clone(),
    }
}

/// The wait before the next attempt, if there may be one. `chance` is a random number from 0 to 1.
fn backoff(
    retry: &Retry,
    attempts_made: u32,
    caps: &RecoveryCaps,
    chance: f64,
) -> Option<Duration> {
    let factor = match retry.backoff {
        Backoff::Exponential => BACKOFF_FACTOR.saturating_pow(attempts_made - 1),
        Backoff::Fixed => 1,
    };
    let wait = retry.delay.saturating_mul(factor).min(caps.max_delay);
    let wait = wait
        .mul_f64(1.0 + JITTER * (2.0 * chance - 1.0))
        .min(caps.max_delay);
    (attempts_made < retry.max_attempts.get().min(caps.max_attempts)).then_some(wait)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waits(retry: &str, chance: f64) -> Vec<u128> {
        let retry: Retry = toml::from_str(retry).unwrap();
        let waits = (1..).map_while(|attempts_made| {
            backoff(&retry, attempts_made, &RecoveryCaps::default(), chance)
        });
        waits.map(|wait| wait.as_millis()).collect()
    }

    #[test]
    fn the_waits_triple_with_jitter_within_the_policys_caps() {
        assert_eq!(waits("", 0.5), [100, 300, 900]);
        assert_eq!(
            [waits("", 0.0), waits("", 1.0)],
            [[80, 240, 720], [120, 360, 1080]]
        );
        assert_eq!(
            waits("max_attempts = 3\nbackoff = 'fixed'", 0.5),
            [100, 100]
        );
        assert_eq!(
            waits("max_attempts = 99\ndelay = '2s'", 1.0),
            [2400, 7200, 10_000, 10_000, 10_000]
        );
    }
}
