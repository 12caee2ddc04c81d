//! A call of a flow: each of its steps goes through the pipeline, and its progress into its claim.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use semver::Version;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::contract::Input;
use super::pins::Pins;
use super::progress::{Call, key};
use super::{CallResult, Request, Sandbox, Target, claim};
use crate::failure::{Code, Failure};
use crate::flow::{self, Answer, Journal, Means, Order, Report};
use crate::json::Json;
use crate::skill::id::{SkillName, Which};
use crate::skill::plan::{self, Action, Callee, Step};
use crate::skill::{Flow, Grants, Skill, Work};
use crate::{clock, json};

/// How long a flow has to undo its steps, past any deadline.
const UNDO_TIME: Duration = Duration::from_secs(60);

/// How far a flow with a claim has come. It is stored.
#[derive(Clone, Deserialize, Serialize)]
struct Progress {
    /// The `execution_id` of its first run, from which its steps' keys are made, and when that began.
    run: String,
    began: i64,
    version: Version,
    /// Of its file.
    digest: String,
    pins: BTreeMap<String, Version>,
    journal: Journal,
}

/// What the steps of one run share.
struct Steps<'a> {
    sandbox: &'a Sandbox,
    flow: &'a Flow,
    pins: Arc<Pins>,
    cancel: CancellationToken,
    call: &'a Call<'a>,
    /// What each step's request begins as.
    request: Request,
    /// If it has a claim.
    run: Option<&'a str>,
    undo_by: OnceLock<Instant>,
}

impl Sandbox {
    pub(super) async fn run_flow(
        &self,
        skill: &Skill,
        input: &Input,
        call: &mut Call<'_>,
    ) -> Result<Json, Failure> {
        let earlier: Option<Progress> = call
            .progress
            .as_deref()
            .map(serde_json::from_str)
            .transpose()
            .map_err(|error| Code::INTERNAL.because(error.to_string()))?;
        let former = earlier
            .as_ref()
            .map(|earlier| self.resume(skill, earlier, call))
            .transpose()?
            .flatten();
        let skill = former.as_deref().unwrap_or(skill);
        let (Some(plan), Work::Flow(flow)) = (&skill.source.plan, &skill.work) else {
            return Err(Code::INTERNAL.because(format!("{} is no flow", skill.id())));
        };
        let pins = match (&earlier, &call.request.nesting.pins) {
            (None, Some(pins)) if former.is_none() => Arc::clone(pins),
            _ => Arc::new(
                self.pin(
                    skill,
                    call,
                    &earlier
                        .as_ref()
                        .map(|earlier| earlier.pins.clone())
                        .unwrap_or_default(),
                )?,
            ),
        };
        // Now, as a caller who confirms makes the whole call again.
        if let Some(id) = pins.to_confirm().filter(|_| !call.request.confirm) {
            return Err(super::unconfirmed(&format!(
                "{} has the step {id}, and so",
                skill.id()
            )));
        }
        let is_claimed = call.lease.is_some() && claim::is_guarded(skill, call);
        let is_first = earlier.is_none();
        let progress = is_claimed.then(|| {
            earlier.unwrap_or_else(|| Progress {
                run: call.result.execution_id.clone(),
                began: clock::now(),
                version: skill.source.manifest.version.0.clone(),
                digest: key(&skill.source.document.text),
                pins: pins.versions(),
                journal: Journal::default(),
            })
        });
        let written = |journal: &Journal| {
            progress.as_ref().map(|progress| {
                json::to_string(&Progress {
                    journal: journal.clone(),
                    ..progress.clone()
                })
            })
        };
        // The next step's claim waits for the disk, and takes this with it.
        let keep = |journal: &Journal| match (written(journal), self.store()?) {
            (Some(progress), Some(store)) => store.write(|tx| {
                tx.change_claims(&call.result.execution_id, |claim| {
                    claim.progress = Some(progress)
                })
            }),
            _ => Ok(()),
        };
        let journal = progress
            .as_ref()
            .map(|progress| progress.journal.clone())
            .unwrap_or_default();

        let mut request = Request {
            confirm: call.request.confirm,
            ..call.child(skill)
        };
        request.nesting.end_within(
            flow.deadline
                .into_iter()
                .chain(call.request.nesting.timeout)
                .min(),
        );
        let steps = Steps {
            sandbox: self,
            flow,
            pins,
            cancel: call.cancel.clone(),
            call,
            request,
            undo_by: OnceLock::new(),
            run: progress.as_ref().map(|progress| progress.run.as_str()),
        };
        let means = Means {
            call: |order| steps.make(order),
            keep,
            stop: || steps.stop(),
        };
        let report = flow::run(plan, &input.document, skill.output.as_ref(), journal, means).await;
        call.cut_short =
            call.request.nesting.time_left().is_some() && steps.request.nesting.is_overdue();
        let has_run = report
            .results
            .iter()
            .any(|result| result.attempts > 0 || result.deduplicated);
        call.progress = report
            .rest
            .as_ref()
            .filter(|_| has_run || !is_first)
            .and_then(written);
        call.result.attempts = has_run.into();
        conclude(report, is_claimed, input, call)
    }

    /// The version that the run began with, if that is not `skill`.
    fn resume(
        &self,
        skill: &Skill,
        earlier: &Progress,
        call: &mut Call,
    ) -> Result<Option<Arc<Skill>>, Failure> {
        let cannot = |why: &str| {
            let failure = Code::OUTCOME_UNKNOWN.because(format!(
                "this flow was begun before and cannot go on, as {why}"
            ));
            failure
                .suggest(format!(
                    "`sandbox logs {}` says when. To run it again from its start, use a new key.",
                    earlier.run
                ))
                .unknown()
        };
        let lasts = clock::millis(self.host.config()?.results.key_age);
        if clock::now() > earlier.began + lasts - lasts / 16 {
            return Err(cannot("its steps' results are no longer kept"));
        }
        let mut former = None;
        if skill.published.is_some() && earlier.version != skill.source.manifest.version.0 {
            let name = SkillName::try_from(skill.id().to_owned())
                .map_err(|reason| Code::INTERNAL.because(reason))?;
            let found = self.named(
                &name.with(Which::Exact(earlier.version.clone())),
                &Grants::new(),
                call,
            );
            former = Some(found.map_err(|failure| {
                cannot(&format!(
                    "its version {} does not load: {}",
                    earlier.version, failure.code
                ))
            })?);
        }
        let skill = former.as_deref().unwrap_or(skill);
        super::authorize(skill, call)?;
        if key(&skill.source.document.text) != earlier.digest {
            return Err(cannot("its file has been edited since"));
        }
        Ok(former)
    }
}

impl Steps<'_> {
    fn stop(&self) -> Option<Failure> {
        let cancelled = self
            .cancel
            .is_cancelled()
            .then(|| Code::CANCELLED.because("the flow was cancelled"));
        cancelled.or_else(|| {
            self.request
                .nesting
                .is_overdue()
                .then(|| Code::TIMEOUT.because("the flow's deadline passed"))
        })
    }

    fn skill(&self, action: &Action) -> Result<&Arc<Skill>, Failure> {
        let found = match &action.skill.value {
            Callee::Published(name) => self.pins.get(&name.to_string()),
            Callee::Own(path) => self.flow.parts.get(path),
        };
        found.ok_or_else(|| {
            Code::SKILL_NOT_FOUND.because(format!(
                "{} was not there when the flow began",
                action.skill.value
            ))
        })
    }

    /// What could not be undone is not done.
    fn check_undo(&self, step: &Step) -> Result<(), Failure> {
        let Some(undo) = &step.undo else {
            return Ok(());
        };
        let (skill, undo, id) = (self.skill(&step.action)?, self.skill(undo)?, &step.id.value);
        if skill.source.manifest.dedupe.is_some() {
            return Err(
                Code::INVALID_MANIFEST.because(format!("the step {id} {}", plan::UNDO_WITH_DEDUPE))
            );
        }
        self.call.caller.require(
            undo.permissions(),
            &format!("call {}, which undoes the step {id}", undo.id()),
        )
    }

    async fn make(
        &self,
        Order {
            step,
            action,
            input,
            undoes,
        }: Order<'_>,
    ) -> Answer {
        let (name, flags, mut request) = (
            action.skill.value.to_string(),
            Grants::new(),
            self.request.clone(),
        );
        let skill = self.check_undo(step).and_then(|()| self.skill(action));
        let target = match skill.clone() {
            // By its name, so that it has the grants of this moment.
            Ok(skill) if skill.published.is_some() => Target::Published(&name, &flags),
            Ok(skill) => Target::Held(Arc::clone(skill)),
            Err(refusal) => Target::Refused(None, refusal),
        };
        // In a later run, a handler may serve another failure. Only what can be repeated may have other input.
        let is_repeatable = skill
            .as_ref()
            .is_ok_and(|skill| skill.source.manifest.idempotent);
        request.key = self.run.map(|run| {
            key(&(
                run,
                &step.id.value,
                undoes,
                is_repeatable.then(|| input.hash()),
            ))
        });
        request.input = input.to_string().into();
        let nesting = &mut request.nesting;
        (nesting.pins, nesting.step) = (Some(Arc::clone(&self.pins)), Some(step.id.value.clone()));
        (nesting.timeout, nesting.retry) = (
            action.timeout,
            action.retry.as_ref().map(|retry| retry.value),
        );
        let mut cancel = self.cancel.clone();
        if undoes && !nesting.undoes {
            (nesting.undoes, cancel) = (true, CancellationToken::new());
            nesting.deadline = Some(*self.undo_by.get_or_init(|| Instant::now() + UNDO_TIME));
        }
        let mut result = self
            .sandbox
            .nested(target, Call::new(&request, cancel))
            .await;

        // It may have done its work, and it was not its own word that it failed.
        let is_flow_part_done = result.steps.iter().any(|step| {
            step.status == "success" && step.undo.as_ref().is_none_or(|undo| undo.code.is_some())
        });
        let has_run_through = result.steps.iter().all(|step| step.code.is_none());
        let is_in_doubt = if result.steps.is_empty() {
            result.is_any(&[Code::INVALID_OUTPUT])
        } else {
            is_flow_part_done && has_run_through
        };
        if is_in_doubt && !is_repeatable {
            result.error = result.error.map(Failure::unknown);
        }
        let has_worked = is_flow_part_done
            || result
                .error
                .as_ref()
                .is_none_or(Failure::is_outcome_unknown);
        let stood_in = result
            .fallback
            .as_ref()
            .is_some_and(|fallback| fallback.skill_id.is_some());
        Answer {
            lasts: (has_worked && !is_repeatable) || stood_in,
            result,
        }
    }
}

/// Puts a flow's report into its call.
fn conclude(
    report: Report,
    is_claimed: bool,
    input: &Input,
    call: &mut Call,
) -> Result<Json, Failure> {
    let Report {
        answer,
        steps,
        fallback,
        warnings,
        mut results,
        lasts,
        rest,
    } = report;
    let result = &mut call.result;
    results.iter_mut().for_each(|step| result.note_step(step));
    if let Some(CallResult {
        files,
        stderr,
        metadata,
        ..
    }) = results.pop()
    {
        (result.files, result.stderr, result.metadata) = (files, stderr, metadata);
        input.save_files(result);
    }
    (result.steps, result.fallback) = (steps, fallback);
    result.warnings.extend(warnings);
    // With its claim it goes on where it stopped. Without, it would begin again.
    let can_repeat = if is_claimed { rest.is_some() } else { !lasts };
    call.stands = !can_repeat || answer.as_ref().err().is_none_or(claim::is_final);
    answer.map_err(|failure| Failure {
        retryable: failure.retryable && can_repeat,
        ..failure
    })
}
