//! Decides whether a call runs, waits or is refused.

use super::applicant::{Applicant, STRIKES, has_failed_for};
use crate::store::{HealthState, Outage, Trial};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    Healthy,
    /// The skill is unhealthy, and this call may restore its health. Other calls wait for it.
    Trial,
    /// The same, for a call that neither waits nor is waited for: a tick, an undo or a forced call.
    SideTrial,
    /// Ask again once this trial has ended.
    Wait(Trial),
    Refused(Scope, Outage),
}

/// Which calls a wait applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Input,
    Caller,
    Everyone,
}

/// `waited_for` is the trial that the call has stopped waiting for, because it was lost or took too long.
pub fn admit(
    state: &mut HealthState,
    applicant: &Applicant,
    waited_for: Option<&Trial>,
    now: i64,
) -> Admission {
    let own = state.inputs.iter().find(|failed| applicant.owns(failed));
    let failures = own.map_or(0, |failed| failed.failures as usize);
    let is_never_refused = applicant.is_exempt || (applicant.is_tick && failures < STRIKES);
    if !is_never_refused && let Some((scope, outage)) = longest_wait(state, applicant, now) {
        return Admission::Refused(scope, outage.clone());
    }
    if state.outage.is_none() {
        return Admission::Healthy;
    }
    if applicant.is_exempt || applicant.is_tick {
        return Admission::SideTrial;
    }
    // Others do not wait for a caller for whom the skill has failed. A crash and then a call that hangs would hold them
    // up, as often as that caller liked.
    if let Some(trial) = &state.trial
        && Some(trial) != waited_for
        && (trial.caller == applicant.caller || !has_failed_for(state, &trial.caller))
    {
        return Admission::Wait(trial.clone());
    }
    state.trial = Some(Trial {
        lease: applicant.lease.clone(),
        caller: applicant.caller.clone(),
    });
    Admission::Trial
}

/// Of the waits that refuse the call at `now`, the one that ends last.
fn longest_wait<'a>(
    state: &'a HealthState,
    applicant: &Applicant,
    now: i64,
) -> Option<(Scope, &'a Outage)> {
    let inputs = state
        .inputs
        .iter()
        .filter(|failed| applicant.is_bound_by(failed))
        .map(|failed| (Scope::Input, &failed.outage));
    let callers = state
        .suspects
        .iter()
        .filter(|suspect| Some(&suspect.caller) == applicant.caller.as_ref())
        .map(|suspect| (Scope::Caller, &suspect.outage));
    let everyones = state.outage.iter().map(|outage| (Scope::Everyone, outage));
    inputs
        .chain(callers)
        .chain(everyones)
        .filter(|(_, outage)| outage.is_in_force(now))
        // Otherwise the dead devices that one skill polls could keep it from a device that has come back.
        .filter(|(scope, _)| *scope == Scope::Input || !applicant.is_tick)
        .max_by_key(|(_, outage)| outage.next_trial)
}
