//! Lets a call in, or not, by the skill's health and how many calls it already has.

use std::sync::OnceLock;
use std::time::Duration;

use super::gate::{Bounds, Turn};
use super::health::{self, Admission, Sign};
use super::progress::Call;
use super::{CallResult, Health, Purpose, Sandbox};
use crate::clock;
use crate::failure::{Code, Failure};
use crate::skill::Skill;
use crate::skill::limits::Limit;
use crate::store::{HealthRecord, Outage, Standing, Store};

/// How long after its timeout a trial is taken to be lost.
const LEASE_MARGIN: Duration = Duration::from_secs(2);

/// A call that was let in.
pub struct Ticket<'a> {
    store: Option<&'a Store>,
    skill: &'a Skill,
    admitted: Admission,
    /// Who is blamed if it goes badly.
    caller: Option<String>,
    _turn: Turn<'a>,
    /// Reading the whole folder is slow, and only needed when there is something against the skill.
    digests: OnceLock<(String, String)>,
}

impl Sandbox {
    pub(super) async fn admit<'a>(
        &'a self,
        skill: &'a Skill,
        call: &mut Call<'_>,
    ) -> Result<Ticket<'a>, Failure> {
        let config = self.host.config()?;
        let bounds = self
            .service
            .get()
            .map(|service| Bounds::new(&config.serve, service.machine_memory));
        let turn = call
            .unless_cancelled(self.gate.enter(
                skill,
                &call.caller,
                bounds.unwrap_or(Bounds::NONE),
                call.request.nesting.lender,
            ))
            .await?;
        // A flow keeps the versions that it began with.
        if turn.waited && call.request.nesting.lender.is_none() && !self.is_current(skill, call)? {
            return Err(Code::BUSY.because(format!(
                "{} was changed while the call waited for its turn",
                skill.id()
            )));
        }
        // With no user, the operator is everybody.
        let caller = (call.caller.user.is_some() && call.request.purpose != Purpose::Probe)
            .then(|| call.caller.key());
        let number = turn.number;
        let mut ticket = Ticket {
            store: self.store_of(skill)?,
            skill,
            admitted: Admission::Healthy,
            caller,
            digests: OnceLock::new(),
            _turn: turn,
        };
        let (force, lease) = (
            call.request.force,
            skill
                .granted
                .limits
                .time(Limit::Timeout)
                .unwrap_or_default()
                + LEASE_MARGIN,
        );
        let admit = |standing: &mut Standing| match health::barred(
            standing,
            ticket.caller.as_deref(),
            clock::now(),
        ) {
            Some(own) if !force => (Admission::Refused(own.clone()), true),
            _ => (health::admit(standing, force, lease, clock::now()), false),
        };
        if let Some(admission) = ticket.update(&mut call.result, admit)? {
            (ticket.admitted, call.barred) = admission;
        }
        if let Admission::Refused(outage) = &ticket.admitted {
            return Err(unhealthy(skill, outage));
        }
        call.turn = Some(number);
        Ok(ticket)
    }
}

impl Ticket<'_> {
    pub fn is_trial(&self) -> bool {
        self.admitted != Admission::Healthy
    }

    /// The call has happened, so a store that fails now must not cost the caller its answer.
    pub fn record(
        self,
        failure: Option<&Failure>,
        Call {
            request,
            result,
            turn,
            cut_short,
            ..
        }: &mut Call,
    ) {
        *turn = None;
        // Each of a flow's steps has its own health, and its handlers must go on running.
        let sign = if self.skill.is_flow() {
            Sign::KeptContract
        } else if *cut_short {
            Sign::Nothing
        } else if request.purpose == Purpose::Probe {
            Sign::of_probe(failure)
        } else {
            Sign::of(failure)
        };
        if sign == Sign::KeptContract && self.digests.get().is_none() && !self.is_trial() {
            // There was nothing against it, and there is nothing new.
            return;
        }
        let rules = &self.skill.granted.health;
        let observe = |standing: &mut Standing| {
            let (before, now) = (standing.outage.clone(), clock::now());
            health::observe(standing, &self.admitted, &sign, rules, now);
            health::blame(
                standing,
                before.as_ref(),
                self.caller.as_deref(),
                &sign,
                rules,
                now,
            );
        };
        if let Err(failure) = self.update(result, observe) {
            result.health = None;
            result
                .warnings
                .push(format!("health was not recorded: {}", failure.message));
        }
    }

    /// Applies `change` to the skill's standing, and puts the health that follows in `result`.
    fn update<T>(
        &self,
        result: &mut CallResult,
        change: impl Fn(&mut Standing) -> T,
    ) -> Result<Option<T>, Failure> {
        let Some(store) = self.store else {
            return Ok(None);
        };
        let source = &self.skill.source;
        let digests = || {
            self.digests.get_or_init(|| {
                (
                    self.skill
                        .digest
                        .clone()
                        .unwrap_or_else(|| source.folder.digest(store.folder())),
                    self.skill.grants_digest(),
                )
            })
        };
        let (answer, health) = store.update_health(&self.skill.health_key(), |old| {
            let stands = |old: &&HealthRecord| {
                old.standing != Standing::default()
                    && (&old.content_digest, &old.grants_digest) == (&digests().0, &digests().1)
            };
            let mut standing = old
                .filter(stands)
                .map(|old| old.standing.clone())
                .unwrap_or_default();
            let answer = change(&mut standing);
            let health = if standing.outage.is_some() {
                Health::Unhealthy
            } else {
                Health::Healthy
            };
            let (content_digest, grants_digest) = if standing == Standing::default() {
                Default::default()
            } else {
                digests().clone()
            };
            let (skill_id, version) = (
                self.skill.id().to_owned(),
                source.manifest.version.0.to_string(),
            );
            (
                HealthRecord {
                    skill_id,
                    version,
                    content_digest,
                    grants_digest,
                    standing,
                },
                (answer, health),
            )
        })?;
        result.health = Some(health);
        Ok(Some(answer))
    }
}

fn unhealthy(skill: &Skill, outage: &Outage) -> Failure {
    let (cause, wait) = (
        outage.cause.as_str(),
        (outage.next_trial - clock::now()).max(0),
    );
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
