//! Waits for a call's turn under the limits on concurrency.

use std::time::Duration;

use super::call::Call;
use super::limiter::{Demand, Permit, ServerLimits, SkillDemand};
use super::resolve::Resolved;
use crate::registry::Choice;
use crate::result::{Code, Failure};

/// In a server, a skill that was resolved this long ago may have lost a grant since.
const STALE_AFTER: Duration = Duration::from_millis(500);

/// `choice` is how the skill was resolved, to tell whether that still holds after a wait.
pub async fn acquire<'a>(
    call: &'a Call<'_>,
    resolved: &Resolved,
    choice: &Choice,
) -> Result<Permit<'a>, Failure> {
    let skill = &resolved.skill;
    let supervisor = call.supervisor;
    let config = supervisor.host.config()?;
    let limits = match &supervisor.server {
        Some(server) => ServerLimits::new(&config.serve, &server.capacity),
        None => ServerLimits::NONE,
    };
    let demand = Demand {
        skill: SkillDemand::of(&skill.definition),
        caller: call.caller.name.clone(),
        limits,
        parent_permit: call.request.nesting.parent_permit,
        is_undo: call.request.nesting.is_undo,
        activity: call.footprint.activity.clone(),
    };
    let acquire = supervisor.limiter.acquire(demand);
    let permit = call.interrupt().guard(acquire).await?;
    // The call may have waited here, for the store, or for the call that it repeats.
    let has_waited =
        permit.waited || (supervisor.server.is_some() && resolved.at.elapsed() > STALE_AFTER);
    if has_waited {
        check_is_current(call, resolved, choice).await?;
    }
    Ok(permit)
}

/// Refuses a call whose skill was changed while it waited. A nested call is not checked, as a flow keeps the versions
/// that it began with.
pub async fn check_is_current(
    call: &Call<'_>,
    resolved: &Resolved,
    choice: &Choice,
) -> Result<(), Failure> {
    let skill = &resolved.skill;
    let supervisor = call.supervisor;
    if call.request.nesting.parent_permit.is_none()
        && !supervisor
            .registry
            .is_current(supervisor.store()?, skill, choice)
            .await?
    {
        return Err(Code::BUSY.because(format!(
            "{} was changed while the call waited for its turn",
            skill.id()
        )));
    }
    Ok(())
}
