//! Lets a call in, or refuses it, by the limits on concurrency and by the skill's health. Afterwards it updates that
//! health.

use std::sync::Arc;

use super::call::Call;
use super::health::{self, Admission, Applicant, Scope, Signal};
use super::health_record::StoredHealth;
use super::limiter::{Permit, PermitId};
use super::permit;
use super::request::Purpose;
use super::resolve::Resolved;
use super::trial::{self, Checked};
use crate::base::clock;
use crate::exec::Definition;
use crate::registry::Choice;
use crate::result::{Code, Failure, Health};
use crate::store::{HealthState, Outage, Store, key_of};

/// A call that was let in. It counts against the limits on concurrency until this is dropped.
pub struct Ticket<'a> {
    permit: Permit<'a>,
    /// `None` where no health is kept.
    watched: Option<Watched<'a>>,
    has_failed_before: bool,
}

/// What it takes to update the skill's health when the call ends.
struct Watched<'a> {
    stored: StoredHealth<'a>,
    applicant: Arc<Applicant>,
    checked: Checked,
    /// Whether the call belongs to a schedule whose repeats are only counted.
    is_counted: bool,
}

pub struct Refusal {
    pub failure: Failure,
    /// The skill's health, if the call got as far as reading it.
    pub health: Option<Health>,
    /// Whether the call was refused for its own input or its own caller, while the skill serves others.
    pub is_callers_outage: bool,
}

/// `choice` is how the skill was resolved, to tell whether that still holds after a wait.
pub async fn admit<'a>(
    call: &'a Call<'_>,
    resolved: &Resolved,
    choice: &Choice,
    input_hash: &str,
) -> Result<Ticket<'a>, Refusal> {
    // A call keeps its permit while it waits for a trial, so the limits bound such calls too.
    let permit = permit::acquire(call, resolved, choice).await?;
    let skill = &resolved.skill.definition;
    let Some(store) = call.supervisor.store_of(skill)? else {
        return Ok(Ticket {
            permit,
            watched: None,
            has_failed_before: false,
        });
    };
    let applicant = Arc::new(applicant(call, skill, input_hash));
    let unsaved = Arc::clone(&call.supervisor.unsaved_health);
    let mut stored = StoredHealth::read(store, unsaved, Arc::clone(skill)).await?;
    let checked = trial::check(call, &mut stored, &applicant).await?;
    if let Admission::Refused(scope, outage) = &checked.admission {
        let health = stored.health();
        let serves_others = applicant.caller.is_some() || health == Health::Healthy;
        return Err(Refusal {
            failure: unhealthy(skill, *scope, outage),
            health: Some(health),
            is_callers_outage: *scope != Scope::Everyone && serves_others,
        });
    }
    if checked.has_waited {
        permit::check_is_current(call, resolved, choice).await?;
    }
    let mut failed_inputs = stored.state().into_iter().flat_map(|state| &state.inputs);
    let has_failed_before = checked.admission != Admission::Healthy
        && !call.request.nesting.is_undo
        && failed_inputs.any(|failed| failed.input_hash == input_hash && failed.failures > 0);
    Ok(Ticket {
        permit,
        watched: Some(Watched {
            stored,
            applicant,
            checked,
            is_counted: call.request.nesting.repeats.is_some(),
        }),
        has_failed_before,
    })
}

fn applicant(call: &Call, skill: &Definition, input_hash: &str) -> Applicant {
    let request = call.request;
    let is_probe = request.purpose == Purpose::Probe;
    let caller = if call.caller.user.is_some() && !is_probe {
        Some(call.caller.key())
    } else {
        // A skill chose this input, and is trusted no more than a user is.
        let skill = request.nesting.outermost_skill();
        skill.map(|skill| key_of(&("skill", skill)))
    };
    Applicant {
        lease: format!("trial {}", call.execution_id),
        input_hash: input_hash.into(),
        caller,
        is_exempt: request.force || request.nesting.is_undo || skill.manifest().is_callers_code,
        is_tick: request.nesting.is_tick,
        is_probe,
    }
}

impl Ticket<'_> {
    /// Whether the skill is unhealthy, and has already failed on this call's input.
    pub fn has_failed_before(&self) -> bool {
        self.has_failed_before
    }

    pub fn permit_id(&self) -> PermitId {
        self.permit.id
    }

    /// Where the skill's health and state are kept.
    pub fn store(&self) -> Option<&Store> {
        self.watched.as_ref().map(|watched| watched.stored.store)
    }

    /// Updates the skill's health with how the call went, and returns that health if it is kept.
    pub async fn record(
        self,
        failure: Option<&Failure>,
        hit_inherited_limit: bool,
    ) -> Result<Option<Health>, Failure> {
        let Some(Watched {
            mut stored,
            applicant,
            checked,
            is_counted,
        }) = self.watched
        else {
            return Ok(None);
        };
        let skill = stored.skill();
        // Each of a flow's steps has its own health, and the flow's handlers must go on running.
        let signal = if skill.is_flow() {
            Signal::KeptContract
        } else if hit_inherited_limit || skill.manifest().is_callers_code {
            Signal::Inconclusive
        } else if applicant.is_probe {
            Signal::of_probe(failure)
        } else {
            Signal::of(failure)
        };
        let is_good = signal == Signal::KeptContract;
        let rules = skill.granted.health;
        let admission = checked.admission;
        let observe = move |state: &mut HealthState| {
            health::observe(state, &applicant, &admission, &signal, &rules, clock::now());
        };
        if !is_good || stored.answer_if_unaffected(&observe).is_none() {
            stored.read_again().await?;
            if is_counted {
                stored.update_sparingly(observe).await?;
            } else {
                stored.update(observe).await?;
            }
        }
        // Only now may the calls that wait for a trial decide again.
        drop(checked.lease);
        Ok(Some(stored.health()))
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

fn unhealthy(skill: &Definition, scope: Scope, outage: &Outage) -> Failure {
    let cause = outage.cause.as_str();
    let wait = (outage.next_trial - clock::now()).max(0);
    let seconds = (wait + 999) / 1000;
    let (refused, whom, remedy) = match scope {
        Scope::Input => ("input", " for this input", "Change the input, wait"),
        Scope::Caller => ("caller", " for this caller", "Wait"),
        Scope::Everyone => ("everyone", "", "Wait"),
    };
    Code::SKILL_UNHEALTHY
        .because(format!(
            "{} is unhealthy{whom} after {cause}; its next trial is in {seconds}s",
            skill.id()
        ))
        .suggest(format!(
            "{remedy} for the trial, mend the skill, or pass --force to run it now."
        ))
        .detail("refused", refused)
        .detail("cause", cause)
        .detail("since", clock::timestamp(outage.since))
        .detail("next_trial", clock::timestamp(outage.next_trial))
        .detail("retry_after_ms", wait)
}
