//! The pipeline that every call goes through, whatever its door.

mod admission;
mod api;
mod attempt;
mod canary;
mod claim;
pub(crate) mod command;
pub(crate) mod contract;
pub(crate) mod dispatch;
mod fallback;
mod files;
mod gate;
mod head_start;
mod health;
mod hints;
mod invocation;
#[cfg(feature = "redis")]
pub(crate) mod job;
mod nesting;
mod pins;
mod progress;
mod record;
mod request;
mod resolve;
mod result;
mod retry;
mod rules;
mod service;
mod steps;
mod supervisor;
pub(crate) mod verdict;

use std::pin::Pin;

use crate::config::roles::ADMIN;
use crate::failure::{Code, Failure};
use crate::json::Json;
use crate::skill::{Skill, Work};
use contract::Input;
pub(crate) use progress::Call;
pub(crate) use request::Purpose;
pub use request::Request;
use resolve::Resolved;
pub(crate) use resolve::Target;
pub use result::{CallResult, Denied, Fallback, Health, Isolation, OutputFile, Status, Usage};
pub(crate) use service::Service;
pub use supervisor::Sandbox;

impl Sandbox {
    async fn pipeline(&self, target: Target<'_>, mut call: Call<'_>) -> CallResult {
        let skill = match self.resolve(target, &mut call) {
            Ok(skill) => skill,
            Err(refusal) => {
                call.result.conclude(Err(refusal));
                return self.record(None, call);
            }
        };
        let answer = self.answer(&skill, &mut call).await;
        call.result.conclude(answer);
        if let Resolved::Shared(skill) = &skill {
            self.prestart(skill, &call);
        }
        self.fall_back(&skill, &mut call).await;
        self.record(Some(&skill), call)
    }

    async fn answer(&self, skill: &Skill, call: &mut Call<'_>) -> Result<Json, Failure> {
        call.request.nesting.check(skill)?;
        call.primary
            .as_deref()
            .into_iter()
            .chain([skill])
            .try_for_each(|skill| authorize(skill, call))?;
        let mut input = Input::check(skill, call).await?;
        // Before admission: what has happened stays so, whatever the skill's health is now.
        if let Some(first) = self.claim(skill, call).await? {
            return claim::share(first, &input, &mut call.result);
        }
        self.precheck(skill, &input, call).await?;
        let ticket = self.admit(skill, call).await?;
        let answer = match &skill.work {
            Work::Program(program) => {
                self.run_with_retries(skill, program, &mut input, ticket.is_trial(), call)
                    .await
            }
            Work::Flow(_) => Box::pin(self.run_flow(skill, &input, call)).await,
        };
        ticket.record(answer.as_ref().err(), call);
        answer
    }

    /// A call that another call makes. Those past the limit leave no record, or a skill could fill the log.
    fn nested<'a>(
        &'a self,
        target: Target<'a>,
        call: Call<'a>,
    ) -> Pin<Box<dyn Future<Output = CallResult> + Send + 'a>> {
        match call.request.nesting.count() {
            Ok(()) => Box::pin(self.pipeline(target, call)),
            Err(refusal) => Box::pin(std::future::ready(CallResult::of(refusal))),
        }
    }
}

fn authorize(
    skill: &Skill,
    Call {
        caller, request, ..
    }: &Call,
) -> Result<(), Failure> {
    caller.require(skill.permissions(), &format!("call {}", skill.id()))?;
    caller.require(request.force.then_some(ADMIN), "force a call")?;
    if skill.source.manifest.confirm && !request.confirm {
        return Err(unconfirmed(skill.id()));
    }
    Ok(())
}

fn unconfirmed(subject: &str) -> Failure {
    let failure =
        Code::CONFIRMATION_REQUIRED.because(format!("{subject} must be confirmed for each call"));
    failure.suggest("If this call is what the user wants, repeat it with --confirm.")
}
