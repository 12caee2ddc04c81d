//! Lets a call in, or refuses it, by the limits on concurrency and by the skill's health. Afterwards it updates that
//! health.

use std::sync::Arc;
use std::time::Duration;

use super::call::Call;
use super::health::{self, Admission, Signal};
use super::health_record::StoredHealth;
use super::limiter::{Permit, PermitId};
use super::permit;
use super::request::Purpose;
use super::resolve::Resolved;
use crate::base::clock;
use crate::base::limits::Limit;
use crate::exec::Definition;
use crate::registry::Choice;
use crate::result::{Code, Failure, Health};
use crate::store::{HealthState, Outage, Store};

/// A trial that has not ended this long after the skill's timeout is assumed to be lost.
const TRIAL_MARGIN: Duration = Duration::from_secs(2);

/// A call that was let in. It counts against the limits on concurrency until this is dropped.
pub struct Ticket<'a> {
    permit: Permit<'a>,
    admission: Admission,
    /// `None` where no health is kept.
    stored: Option<StoredHealth<'a>>,
}

pub struct Refusal {
    pub failure: Failure,
    /// The skill's health, if the call got as far as reading it.
    pub health: Option<Health>,
    /// Whether the call was refused for its own caller's crashes, while the skill serves other callers.
    pub is_callers_outage: bool,
}

/// `choice` is how the skill was resolved, to tell whether that still holds after a wait.
pub async fn admit<'a>(
    call: &'a Call<'_>,
    resolved: &Resolved,
    choice: &Choice,
) -> Result<Ticket<'a>, Refusal> {
    let permit = permit::acquire(call, resolved, choice).await?;
    let skill = &resolved.skill.definition;
    let Some(store) = call.supervisor.store_of(skill)? else {
        return Ok(Ticket {
            permit,
            admission: Admission::Healthy,
            stored: None,
        });
    };
    let mut stored = StoredHealth::new(store, Arc::clone(skill));
    let caller = caller_to_blame(call);
    let force = call.request.force;
    let trial_timeout = skill
        .granted
        .limits
        .time(Limit::Timeout)
        .unwrap_or_default()
        + TRIAL_MARGIN;
    let decide = move |state: &mut HealthState| match health::callers_outage(
        state,
        caller.as_deref(),
        clock::now(),
    ) {
        Some(outage) if !force => (Admission::Refused(outage.clone()), true),
        _ => (
            health::admit(state, force, trial_timeout, clock::now()),
            false,
        ),
    };
    match stored.update(decide).await? {
        (Admission::Refused(outage), is_callers_outage) => Err(Refusal {
            failure: unhealthy(skill, &outage),
            health: Some(stored.health),
            is_callers_outage,
        }),
        (admission, _) => Ok(Ticket {
            permit,
            admission,
            stored: Some(stored),
        }),
    }
}

/// The caller who gets a separate outage if this call crashes the skill. A probe has none. Nor does a call with no
/// user, because the operator may be calling for anyone.
fn caller_to_blame(call: &Call) -> Option<String> {
    (call.caller.user.is_some() && call.request.purpose != Purpose::Probe)
        .then(|| call.caller.key())
}

impl Ticket<'_> {
    pub fn is_trial(&self) -> bool {
        self.admission != Admission::Healthy
    }

    pub fn permit_id(&self) -> PermitId {
        self.permit.id
    }

    /// Where the skill's health and state are kept.
    pub fn store(&self) -> Option<&Store> {
        self.stored.as_ref().map(|stored| stored.store)
    }

    /// Updates the skill's health with how the call went, and returns that health if it is kept.
    pub async fn record(
        mut self,
        call: &Call<'_>,
        failure: Option<&Failure>,
        hit_inherited_limit: bool,
    ) -> Result<Option<Health>, Failure> {
        let is_trial = self.is_trial();
        let Some(stored) = &mut self.stored else {
            return Ok(None);
        };
        let skill = stored.skill();
        // Each of a flow's steps has its own health, and the flow's handlers must go on running.
        let signal = if skill.is_flow() {
            Signal::KeptContract
        } else if hit_inherited_limit {
            Signal::Inconclusive
        } else if call.request.purpose == Purpose::Probe {
            Signal::of_probe(failure)
        } else {
            Signal::of(failure)
        };
        if signal == Signal::KeptContract && stored.was_clean() && !is_trial {
            return Ok(Some(stored.health));
        }
        let rules = skill.granted.health;
        let caller = caller_to_blame(call);
        let admission = self.admission.clone();
        let observe = move |state: &mut HealthState| {
            let before = state.outage.clone();
            let now = clock::now();
            health::observe(state, &admission, &signal, &rules, now);
            health::blame(
                state,
                before.as_ref(),
                caller.as_deref(),
                &signal,
                &rules,
                now,
            );
        };
        stored.update(observe).await?;
        Ok(Some(stored.health))
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self {
            failure,
            health: None,
            is_callers_outage: false,
        }
    }
}

fn unhealthy(skill: &Definition, outage: &Outage) -> Failure {
    let cause = outage.cause.as_str();
    let wait = (outage.next_trial - clock::now()).max(0);
    let seconds = (wait + 999) / 1000;
    Code::SKILL_UNHEALTHY
        .because(format!(
            "{} is unhealthy after {cause}; its next trial is in {seconds}s",
            skill.id()
        ))
        .suggest("Wait for the trial, mend the skill, or pass --force to run it now.")
        .detail("cause", cause)
        .detail("since", clock::timestamp(outage.since))
        .detail("next_trial", clock::timestamp(outage.next_trial))
        .detail("retry_after_ms", wait)
}
