//! Runs a flow. It starts from its first step or resumes from the progress in its claim, and saves its progress there.

use std::collections::BTreeMap;
use std::sync::Arc;

use semver::Version;
use serde::{Deserialize, Serialize};

use super::admission::Ticket;
use super::call::Call;
use super::nesting::Pins;
use super::report::{Ran, Report};
use super::request::Request;
use super::resolve::Resolved;
use super::steps::{Steps, has_run};
use super::{authorize, claim, pins};
use crate::base::id::{SkillName, VersionSelector};
use crate::base::{clock, json};
use crate::exec::{Definition, Input};
use crate::flow::{self, Hooks, Journal};
use crate::policy::Grants;
use crate::registry::{Choice, Resolution, Skill, Work};
use crate::result::{Code, Effect, Failure, Source};
use crate::store::key_of;

/// How far a flow with a claim has come. It is stored in the claim.
#[derive(Clone, Deserialize, Serialize)]
struct Progress {
    /// The `execution_id` of the flow's first run. Its steps' idempotency keys are made from that.
    #[serde(rename = "run")]
    first_run: String,
    /// When the first run began, by [`store_time`].
    #[serde(rename = "began")]
    began: i64,
    #[serde(rename = "version")]
    version: Version,
    /// The digest of the flow's file.
    #[serde(rename = "digest")]
    digest: String,
    #[serde(rename = "pins")]
    pins: BTreeMap<String, Version>,
    #[serde(rename = "journal")]
    journal: Journal,
}

pub async fn run(
    call: &Call<'_>,
    resolved: &Resolved,
    input: &Input,
    ticket: &Ticket<'_>,
    report: &Report,
) -> Ran {
    let mut resumed = None;
    let ran = match Beginning::find(call, resolved, report, &mut resumed).await {
        Ok(start) => start.run(call, input, ticket).await,
        Err(failure) => Err(failure),
    };
    // A flow that cannot begin leaves its claim's progress as it was.
    let ran = ran.unwrap_or_else(|failure| Ran {
        flow_progress: report.flow_progress.clone(),
        ..Ran::new(Err(failure))
    });
    Ran { resumed, ..ran }
}

/// What a flow's run starts from.
struct Beginning {
    skill: Skill,
    pins: Arc<Pins>,
    /// `None` if the call has no claim.
    progress: Option<Progress>,
    is_first_run: bool,
}

impl Beginning {
    /// `resumed` is set if the flow began with another version than the one that was resolved now.
    async fn find(
        call: &Call<'_>,
        resolved: &Resolved,
        report: &Report,
        resumed: &mut Option<Choice>,
    ) -> Result<Self, Failure> {
        let earlier = report
            .flow_progress
            .as_deref()
            .map(serde_json::from_str::<Progress>);
        let earlier = earlier
            .transpose()
            .map_err(|error| Code::INTERNAL.because(error.to_string()))?;
        let skill = match &earlier {
            Some(earlier) => resume(call, &resolved.skill, earlier, resumed).await?,
            None => resolved.skill.clone(),
        };
        let pins = match (&earlier, &call.request.nesting.pins) {
            (Some(earlier), _) => pins::pin(call, &skill, &earlier.pins).await?.into(),
            (None, Some(parents)) => Arc::clone(parents),
            (None, None) => pins::pin(call, &skill, &BTreeMap::new()).await?.into(),
        };
        // Before any step, as a caller who then confirms makes the whole call again.
        if !call.request.confirm
            && let Some(step) = pins
                .values()
                .find(|step| step.definition.manifest().confirm)
        {
            return Err(authorize::unconfirmed(&format!(
                "{} has the step {}, and so",
                skill.id(),
                step.id()
            )));
        }
        let requested = &resolved.primary.as_ref().unwrap_or(&skill).definition;
        let has_claim = report.lease.is_some() && claim::is_deduplicated(requested, call.request);
        let is_first_run = earlier.is_none();
        let progress = match earlier {
            _ if !has_claim => None,
            Some(earlier) => Some(earlier),
            None => {
                let began = store_time(call).await?;
                Some(Progress::new(call, &skill.definition, &pins, began))
            }
        };
        Ok(Self {
            skill,
            pins,
            progress,
            is_first_run,
        })
    }

    async fn run(
        self,
        call: &Call<'_>,
        input: &Input,
        ticket: &Ticket<'_>,
    ) -> Result<Ran, Failure> {
        let skill = &self.skill.definition;
        let (Some(plan), Work::Flow(flow)) = (&skill.source.plan, &*self.skill.work) else {
            return Err(Code::INTERNAL.because(format!("{} is no flow", skill.id())));
        };
        let progress = self.progress.as_ref();
        let mut request = Request {
            confirm: call.request.confirm,
            ..call.child(skill, Some(ticket.permit_id()))
        };
        request.nesting.end_within(flow.deadline);
        request.nesting.end_within(call.request.nesting.timeout);
        request.nesting.pins = Some(Arc::clone(&self.pins));
        let steps = Steps::new(
            call,
            flow,
            &self.pins,
            request,
            progress.map(|progress| &*progress.first_run),
        );

        let hooks = Hooks {
            call: |order| steps.make(order),
            save_journal: |journal: &Journal| {
                let progress = progress.map(|progress| progress.to_json(journal));
                save(call, progress, journal.ending.is_some().then_some(&steps))
            },
            stop_reason: || steps.stop(),
        };
        let journal = progress
            .map(|progress| progress.journal.clone())
            .unwrap_or_default();
        let report = flow::run(plan, &input.document, skill.output.as_ref(), journal, hooks).await;

        let rest = progress
            .zip(report.resume_from.as_ref())
            .map(|(progress, rest)| progress.to_json(rest));
        let mut ran = summarize(report, progress.is_some());
        ran.observed.hit_inherited_limit = call.request.nesting.limits_time() && steps.is_overdue();
        if ran.effect.has_started() || !self.is_first_run {
            ran.flow_progress = rest;
        }
        Ok(ran)
    }
}

impl Progress {
    fn new(call: &Call, flow: &Definition, pins: &Pins, began: i64) -> Self {
        Self {
            first_run: call.execution_id.clone(),
            began,
            version: flow.version().clone(),
            digest: key_of(&flow.source.document.text),
            pins: pins::versions(pins),
            journal: Journal::default(),
        }
    }

    fn to_json(&self, journal: &Journal) -> String {
        json::to_string(&Self {
            journal: journal.clone(),
            ..self.clone()
        })
    }
}

/// The time by which the claims of a flow's steps expire. No jump of the wall clock changes it.
async fn store_time(call: &Call<'_>) -> Result<i64, Failure> {
    let store = call.supervisor.required_store()?;
    Ok(store.read(|tx| tx.now()).await?.earliest)
}

/// Saves the flow's progress in its claim, without an fsync. The next step's claim is written durably, which flushes
/// this write too. `undoing` is given if the flow's undos depend on this write.
async fn save(
    call: &Call<'_>,
    progress: Option<String>,
    undoing: Option<&Steps<'_>>,
) -> Result<(), Failure> {
    let (Some(progress), Some(store)) = (progress, call.supervisor.store()?) else {
        return Ok(());
    };
    let write = || {
        let id = call.execution_id.clone();
        let progress = progress.clone();
        store.write(move |tx| tx.change_claims(&id, |claim| claim.progress = Some(progress)))
    };
    match undoing {
        Some(steps) => steps.undo_time.persist(write, Result::is_err).await,
        None => write().await,
    }
}

/// The version of the flow that the earlier run began with, if that can go on.
async fn resume(
    call: &Call<'_>,
    resolved: &Skill,
    earlier: &Progress,
    resumed: &mut Option<Choice>,
) -> Result<Skill, Failure> {
    let cannot_resume = |why: &str| {
        Code::OUTCOME_UNKNOWN
            .because(format!(
                "this flow was begun before and cannot go on, as {why}"
            ))
            .suggest(format!(
                "`sandbox logs {}` says when. To run it again from its start, use a new key.",
                earlier.first_run
            ))
            .with_unknown_outcome()
    };
    let supervisor = call.supervisor;
    let key_age = clock::millis(supervisor.host.config()?.results.key_age);
    if store_time(call).await? > earlier.began + key_age - key_age / 16 {
        return Err(cannot_resume("its steps' results are no longer kept"));
    }
    let mut flow = resolved.clone();
    if flow.definition.published.is_some() && earlier.version != *flow.definition.version() {
        let name = SkillName::try_from(flow.id().to_owned())
            .map_err(|reason| Code::INTERNAL.because(reason))?;
        let lookup = call.lookup(
            name.with_selector(VersionSelector::Exact(earlier.version.clone())),
            Grants::new(),
        );
        let Resolution { choice, skill } = supervisor
            .registry
            .resolve(supervisor.store()?, lookup)
            .await;
        if choice.version.is_some() {
            *resumed = Some(choice);
        }
        flow = skill.map_err(|failure| {
            cannot_resume(&format!(
                "its version {} does not load: {}",
                earlier.version, failure.code
            ))
        })?;
    }
    authorize::one(call, &flow.definition)?;
    if key_of(&flow.definition.source.document.text) != earlier.digest {
        return Err(cannot_resume("its file has been edited since"));
    }
    Ok(flow)
}

fn summarize(mut report: flow::Report, has_claim: bool) -> Ran {
    // With a claim, a repeat goes on where this run stopped. Without one, it would begin again.
    let can_repeat = if has_claim {
        report.resume_from.is_some() && !report.is_unfinished
    } else {
        !report.must_not_repeat
    };
    let answer = report.answer.map_err(|failure| Failure {
        retryable: failure.retryable && can_repeat,
        ..failure
    });
    let mut ran = Ran::new(answer);
    let failure = ran.answer.as_ref().err();
    let is_final = !can_repeat || failure.is_none_or(Failure::is_skills_final_answer);
    ran.must_not_repeat = is_final && !report.is_unfinished;
    // A skill's error shows that one has run, even if it was a step's precheck, or a step of an earlier run. The error
    // must not pass for a refusal of ours.
    if report.results.iter().any(has_run)
        || failure.is_some_and(|failure| failure.source == Source::Skill)
    {
        ran.effect = Effect::of_started(failure);
        ran.starts = 1;
    }
    for step in &mut report.results {
        ran.observed.add_step(step);
    }
    // The last result is that of the step whose answer is the flow's.
    if let Some(step) = report.results.pop() {
        ran.observed.files = step.files;
        ran.observed.stderr = step.stderr;
        ran.observed.metadata = step.metadata;
    }
    ran.observed.warnings = report.warnings;
    ran.steps = report.steps;
    ran.handler = report.fallback;
    ran
}
