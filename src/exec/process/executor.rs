//! The executor operations for a local program.

use std::sync::Arc;

use super::invocation::Invocation;
use super::prestart::{self, WorkspacePrograms};
use super::program::Program;
use super::{attempt, hints, workspace};
use crate::base::limits::Limit;
use crate::base::sync::offload;
use crate::exec::attempt::{Attempt, Attempted, Observed, Output, Warmup};
use crate::exec::definition::Definition;
use crate::exec::host::Host;
use crate::exec::input::Input;
use crate::manifest::Source;
use crate::policy::granted::Granted;
use crate::result::{Code, Effect, Failure};
use crate::workspace::{Pending, Workspace};

pub struct Process {
    program: Arc<Program>,
    in_workspaces: Arc<WorkspacePrograms>,
}

impl Process {
    pub fn load(
        source: &Source,
        granted: &Granted,
        host: &Host,
        warmup: Warmup,
    ) -> Result<Self, Failure> {
        let program = Program::new(source, granted, host, None)?;
        // A call with `--file` gets a sandbox of its own, and would not use this one.
        if warmup == Warmup::Now && source.manifest.input.files.is_empty() {
            program.pool.warm();
        }
        Ok(Self {
            program: program.into(),
            in_workspaces: Arc::default(),
        })
    }

    pub fn check_input(skill: &Definition, input: &Input) -> Result<(), Failure> {
        Invocation::check(skill, &input.document)
    }

    pub async fn attempt(&self, host: &Host, attempt: Attempt<'_>) -> Attempted {
        let mut observed = Observed::default();
        let (ran, changes) = match attempt.workspace {
            None => {
                let ran = attempt::run(&self.program, host, &attempt, &mut observed).await;
                observed.prestart = prestart::after(&attempt, Arc::clone(&self.program), None);
                (ran, None)
            }
            Some(workspace) => {
                let kept = &self.in_workspaces;
                Box::pin(run_in(workspace, kept, host, &attempt, &mut observed)).await
            }
        };
        let (effect, output) = match ran {
            Ok(output) => (Effect::of_started(output.as_ref().err()), output),
            Err(not_started) => (Effect::NotStarted, Err(not_started)),
        };
        Attempted {
            effect,
            output,
            changes,
            observed,
        }
    }

    pub fn shrink(&self) -> bool {
        self.program.pool.shrink() | self.in_workspaces.shrink()
    }
}

/// Like [`attempt::run`], in a copy of the workspace.
async fn run_in(
    workspace: &Workspace,
    kept: &Arc<WorkspacePrograms>,
    host: &Host,
    attempt: &Attempt<'_>,
    observed: &mut Observed,
) -> (Result<Result<Output, Failure>, Failure>, Option<Pending>) {
    let skill = attempt.skill;
    let granted = &skill.granted;
    let checking_out = workspace::check_out(
        workspace,
        granted,
        host,
        attempt.state_folder,
        attempt.lock_timeout,
    );
    let (checkout, mount) = match attempt.interrupt.guard(checking_out).await {
        Ok(checked_out) => checked_out,
        Err(failure) => return (Err(failure), None),
    };
    let program = match kept.find(attempt, &mount) {
        Some(program) => Ok(program),
        None => Program::new(&skill.source, granted, host, Some(mount.clone())).map(Arc::new),
    };
    let mut ran = match program {
        Ok(program) => {
            let ran = attempt::run(&program, host, attempt, observed).await;
            observed.prestart = prestart::after(attempt, program, Some(Arc::clone(kept)));
            ran
        }
        Err(failure) => Err(failure),
    };
    // Nothing shows that the program is gone, so the copy is given up.
    let is_uncertain = |failure: &Failure| {
        [Code::INTERNAL, Code::CANCELLED, Code::TIMEOUT]
            .into_iter()
            .any(|code| failure.is(code))
    };
    if observed.usage.is_none()
        && matches!(&ran, Err(failure) | Ok(Err(failure)) if is_uncertain(failure))
    {
        return (ran, None);
    }
    if let Ok(Err(failure)) = &mut ran
        && let Some(hint) = hints::for_workspace(failure.suggestion.as_deref(), &observed.stderr)
    {
        failure.suggestion = Some(hint.into());
    }
    observed.withheld.extend(mount.withheld(&observed.stderr));

    let execution_id = attempt.context.execution_id.to_owned();
    let mask = observed.mask.clone();
    let max_growth = granted.limits.amount(Limit::DiskGrowth);
    let finished = offload(move || checkout.finish(&execution_id, &mask, max_growth)).await;
    match (finished, &mut ran) {
        (Ok(changes), _) => return (ran, Some(changes)),
        (Err(failure), Ok(output @ Ok(_))) => *output = Err(failure),
        (Err(failure), _) => observed
            .warnings
            .push(format!("the changes were not kept: {}", failure.message)),
    }
    (ran, None)
}
