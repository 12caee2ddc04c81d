//! `sandbox run`.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use clap::Args;
use sandbox_runner::{Ending, Level, Outcome, Resource, Runner, Stream};
use uuid::Uuid;

use super::explain;
use super::grants::GrantFlags;
use super::output::{eprint_line, internal, warn};
use super::relay::{self, Relay};
use super::runtime::runtime;
use super::signals::{SIGNALED, Signals};
use super::target;
use super::terminal::Terminal;
use super::workspace::{self, WorkspaceFlags};
use crate::admin::AdminSession;
use crate::base::id::SkillName;
use crate::base::limits::Limit;
use crate::base::sync::lock;
use crate::broker::Traffic;
use crate::config::home::Home;
use crate::exec::Host;
use crate::exec::process::command::Command;
use crate::exec::process::verdict;
use crate::pipeline::{Storage, Supervisor};
use crate::policy::Grants;
use crate::policy::access::Credential;
use crate::policy::granted::Granted;
use crate::result::{Code, Failure, Usage};
use crate::workspace::Workspace;

const TIMED_OUT: u8 = 124;
pub const OUR_FAILURE: u8 = 125;

const EXAMPLES: &str = "\
Examples:
  sandbox run -- python3 -c 'print(6 * 7)'
  sandbox run --allow-read . --timeout 30s -- sh ./untrusted.sh
  sandbox run --workspace . --dry-run -- ./format.sh && sandbox diff
  sandbox run --skill citations --workspace . -- python3 tidy.py
  sandbox run --allow-write ./build --memory 1GiB -- ./tool

There is no wall, CPU or output limit unless you give one. The exit code is the program's, or 124
for a timeout, 125 for a failure of ours, and 137 if it was killed for a limit or a system call.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Run {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
    /// Give it this added skill's packages and grants, and the skill's folder in $SKILL_DIR
    #[arg(long, value_name = "NAME", value_parser = target::name)]
    skill: Option<SkillName>,
    /// With --skill, act with this token's permissions, and not as the operator [env: SANDBOX_TOKEN]
    #[arg(long, requires = "skill")]
    token: Option<String>,
    #[command(flatten)]
    workspace: WorkspaceFlags,
    #[command(flatten)]
    grants: GrantFlags,
}

/// One command, with all that it is given.
struct Job<'a> {
    host: &'a Host,
    argv: Vec<OsString>,
    grants: &'a Grants,
    skill_folder: Option<&'a Path>,
    workspace: Option<Workspace>,
    execution_id: &'a str,
}

/// The exit code, and the sandbox's part in it if it stopped the program.
type Ended = (u8, Option<Failure>);

impl Run {
    pub fn main(self, runner: Runner) -> u8 {
        self.run(runner).unwrap_or_else(|failure| {
            explain::fail(&failure);
            OUR_FAILURE
        })
    }

    fn run(self, runner: Runner) -> Result<u8, Failure> {
        let supervisor = Supervisor::new(Home::find(), runner, Storage::Everything);
        let job = Job {
            host: &supervisor.host,
            argv: self.command,
            grants: &self.grants.into(),
            skill_folder: None,
            workspace: self.workspace.open()?,
            execution_id: &Uuid::now_v7().to_string(),
        };
        let Some(name) = self.skill else {
            return job.run().map(|(code, _)| code);
        };
        let token = self.token.or_else(|| std::env::var("SANDBOX_TOKEN").ok());
        let session = AdminSession::new(
            &supervisor,
            &token.map_or(Credential::Operator, Credential::Token),
        )?;
        let begun = session.begin_run(&name, job.grants, &job.argv, job.execution_id)?;
        let ended = Job {
            grants: &begun.grants,
            skill_folder: Some(&begun.folder),
            ..job
        }
        .run();
        let recorded = match &ended {
            Ok((code, stopped)) => begun.end(*code, stopped.as_ref()),
            Err(failure) => begun.end(OUR_FAILURE, Some(failure)),
        };
        // The work has happened, so its exit code stands.
        if let Err(failure) = recorded {
            warn(&format!(
                "the command's end was not recorded: {}",
                failure.message
            ));
        }
        ended.map(|(code, _)| code)
    }
}

impl Job<'_> {
    fn run(self) -> Result<Ended, Failure> {
        let Self {
            host,
            argv,
            grants,
            skill_folder,
            workspace,
            execution_id,
        } = self;
        let stdio = relay::streams();
        let runtime = runtime()?;
        let mut command = match &workspace {
            Some(workspace) => runtime.block_on(Command::in_workspace(
                host,
                argv,
                grants,
                skill_folder,
                stdio,
                workspace,
            ))?,
            None => Command::new(host, argv, grants, skill_folder, stdio)?,
        };
        let signals = Signals::catch().map_err(internal)?;
        let max_output = command.granted.limits.get(Limit::Output);
        let mut relay = Relay::new(stdio, max_output, command.mask()).map_err(internal)?;
        let has_masked = Arc::clone(&relay.has_masked);
        let log = Arc::clone(&relay.log);
        let mut level = Level::default();
        let terminal = Terminal::save();
        let mut traffic = Traffic::default();
        let outcome = runtime.block_on(async {
            let (running, pipes, mut protection) = tokio::select! {
                biased;
                () = signals.wait() => return Ok(None),
                started = command.start() => started?,
            };
            relay.connect(pipes);
            let stop = async {
                tokio::select! {
                    () = signals.wait() => Ending::Cancelled,
                    () = relay.overflow() => Ending::Exceeded(Resource::Output),
                }
            };
            let finished = running.wait(stop).await;
            let finished = finished.map_err(verdict::from_runner_error)?;
            let mut outcome = finished.outcome;
            level = finished.isolation.level;
            let closed = command.traffic(&outcome.ending, signals.wait()).await;
            traffic = closed.unwrap_or_default();
            traffic.warnings.extend(protection.take_back().await);
            let lost_frame = finished.lost_frame.map(verdict::lost_frame);
            traffic
                .warnings
                .extend(lost_frame.map(|failure| failure.message));
            if outcome.ending != Ending::Exited(0) {
                traffic.denied.extend(protection.withheld(""));
                traffic.denied.extend(command.withheld());
            }
            // Whoever reads our output may be slow, or may never read.
            tokio::select! {
                biased;
                whole = relay.finish() => if !whole.map_err(internal)? {
                    outcome.ending = Ending::Exceeded(Resource::Output);
                },
                () = signals.wait() => outcome.ending = Ending::Cancelled,
            }
            Ok::<_, Failure>(Some(outcome))
        });
        drop(terminal);
        if outcome
            .as_ref()
            .is_err_and(|failure| failure.is(Code::START_FAILED))
        {
            // This leaves the workspace's copy fit for the next call.
            command.conclude(execution_id, false);
        }
        let outcome = outcome?;
        if has_masked.load(Ordering::Relaxed) {
            traffic
                .warnings
                .push("a secret was masked in the output".into());
        }
        let mut advice = None;
        if let Some(outcome) = &outcome {
            let log = String::from_utf8_lossy(&lock(&log)).into_owned();
            let is_on_terminal = match stdio[2] {
                Stream::Stdout => stdio[1] == Stream::Terminal,
                stream => stream == Stream::Terminal,
            };
            let evidence = command.evidence(outcome, level, (!is_on_terminal).then_some(&log));
            let has_failed = ![Ending::Exited(0), Ending::Cancelled].contains(&outcome.ending);
            let mut denied = evidence.denied(has_failed);
            if has_failed {
                denied.splice(..0, evidence.files());
                advice = evidence.limitation();
            } else {
                denied.retain(|denied| denied.kind == "host");
            }
            traffic.denied.splice(..0, denied);
        }
        let denied = explain::denied(&traffic.denied);
        for line in traffic.warnings.into_iter().chain(denied).chain(advice) {
            eprint_line(&format!("sandbox: {}", command.mask().text(&line)));
        }
        let (code, stopped) = match &outcome {
            Some(outcome) if outcome.ending != Ending::Cancelled => {
                report(outcome, &command.granted)
            }
            _ => (
                signals
                    .caught()
                    .map_or(OUR_FAILURE, |signal| SIGNALED + signal),
                Some(Code::CANCELLED.because("a signal ended the command")),
            ),
        };
        if outcome.is_some()
            && let Some(concluded) = command.conclude(execution_id, code == 0)
        {
            workspace::report(concluded?, execution_id)?;
        }
        Ok((code, stopped))
    }
}

/// Prints any part that the sandbox had in the program's failure.
fn report(outcome: &Outcome, granted: &Granted) -> Ended {
    let stopped = verdict::stopped(&outcome.ending, granted);
    if let Some(failure) = &stopped {
        let used = explain::used(Usage::new(outcome.usage), &granted.limits);
        explain::failure(failure, &[used]);
    }
    let code = match outcome.ending {
        Ending::Exited(code) => code as u8,
        Ending::Signaled(signal) => SIGNALED + signal as u8,
        Ending::TimedOut => TIMED_OUT,
        _ => SIGNALED + nix::libc::SIGKILL as u8,
    };
    (code, stopped)
}
