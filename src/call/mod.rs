//! The pipeline that every call goes through, whatever its door.

mod admission;
mod attempt;
mod canary;
mod claim;
pub(crate) mod command;
pub(crate) mod contract;
mod fallback;
mod files;
mod gate;
mod health;
mod hints;
mod invocation;
mod progress;
mod record;
mod request;
mod resolve;
mod result;
mod retry;
mod service;
mod supervisor;
pub(crate) mod verdict;

use std::pin::Pin;

use crate::config::roles::ADMIN;
use crate::failure::{Code, Failure};
use crate::json::Json;
use crate::skill::Skill;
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
        let ticket = self.admit(skill, call).await?;
        let answer = self
            .run_with_retries(skill, &mut input, ticket.is_trial(), call)
            .await;
        ticket.record(answer.as_ref().err(), call);
        answer
    }

    /// A call that another call makes.
    fn nested<'a>(
        &'a self,
        target: Target<'a>,
        call: Call<'a>,
    ) -> Pin<Box<dyn Future<Output = CallResult> + Send + 'a>> {
        Box::pin(self.pipeline(target, call))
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
        let failure = Code::CONFIRMATION_REQUIRED
            .because(format!("{} must be confirmed for each call", skill.id()));
        return Err(
            failure.suggest("If this call is what the user wants, repeat it with --confirm.")
        );
    }
    Ok(())
}
