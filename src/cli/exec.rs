//! `sandbox exec`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use sandbox_runner::Runner;
use tokio::time::timeout;

use super::callee::Callee;
use super::explain;
use super::grants::GrantFlags;
use super::output::{self, NO_ANSWER, TRY_AGAIN, eprint_line, internal, print_json};
use super::period::period;
use super::runtime::runtime;
use super::signals::Signals;
use super::target::TokenFlag;
use super::workspace::WorkspaceFlags;
use crate::base::text;
use crate::config::home::Home;
use crate::exec::cancelled_early;
use crate::pipeline::{Request, Target};
use crate::pipeline::{Storage, Supervisor, run_until};
use crate::result::{CallResult, Code, Failure, Level};

const EXAMPLES: &str = "\
Examples:
  sandbox exec skills/system-load
  sandbox exec payment.refund --input @refund.json --user ada --idempotency-key order-17
  sandbox exec ./report --input @request.json --allow-read /srv/data --timeout 30s
  sandbox exec skills/image-resize --file image=photo.jpg --input '{\"width\": 640}' --out small
  sandbox exec ./plots/plot.skill.toml --runtime .venv --input '{\"args\": [\"--help\"]}'
  sandbox exec ./meter --policy edge --allow-device /dev/ttyUSB0 --allow-state --every 1s
  echo '{\"csv\": \"a,b\"}' | sandbox exec skills/csv-summary --policy edge

Exit codes: 0 success, 1 permanent failure, 2 the operator must act, 3 temporary failure,
4 catastrophic, 5 the work may be done but there is no answer, so look before you repeat it.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Exec {
    /// The path of a manifest, a flow or its folder; or a published ID, ID@1.3.0, ID@1, ID@canary or ID@latest
    skill: PathBuf,
    /// The input: JSON, @FILE, or - for stdin [default: stdin unless it is a terminal, else {}]
    #[arg(long, value_name = "JSON|@FILE|-", allow_negative_numbers = true)]
    input: Option<OsString>,
    /// Give it this file or folder as /in/NAME, leaving yours unchanged; may be repeated
    #[arg(long, value_name = "FIELD=PATH", value_parser = OsStringValueParser::new().try_map(field_and_path))]
    file: Vec<(String, PathBuf)>,
    /// Write the files that it makes here, in place of any with their names, and not into the result
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run the skill even if it is unhealthy
    #[arg(long)]
    force: bool,
    /// Confirm the call, for a skill that asks for that
    #[arg(long)]
    confirm: bool,
    /// On whose behalf the call is made
    #[arg(long, value_name = "ID")]
    user: Option<String>,
    /// Run it once for all your calls with this key, and give each that result
    #[arg(long, value_name = "KEY", conflicts_with = "every")]
    idempotency_key: Option<String>,
    /// Call it again at this interval, such as 1s, and print each result on a line
    #[arg(long, value_name = "TIME", value_parser = period)]
    every: Option<Duration>,
    /// Use no state folder: no health, no record, no registry and no $SKILL_STATE
    #[arg(long)]
    no_state: bool,
    #[command(flatten)]
    workspace: WorkspaceFlags,
    #[command(flatten)]
    token: TokenFlag,
    #[command(flatten)]
    grants: GrantFlags,
}

impl Exec {
    pub fn main(self, runner: Runner) -> u8 {
        let storage = if self.no_state {
            Storage::Nothing
        } else {
            Storage::Everything
        };
        // Dropping the runner's last handle waits for its keeper process. `runner` outlives the supervisor, so that the
        // keeper exits while the store is being closed.
        let called = self.call(&Supervisor::new(Home::find(), runner.clone(), storage));
        called.unwrap_or_else(|failure| explain::fail(&failure))
    }

    /// Returns the exit code.
    fn call(self, supervisor: &Supervisor) -> Result<u8, Failure> {
        let signals = Signals::catch().map_err(internal)?;
        let flags = self.grants.into();
        let mut callee = match self.every {
            None => Callee::for_one_call(supervisor, self.skill, flags),
            Some(_) => Callee::for_many_calls(supervisor, self.skill, flags),
        };
        let mut target = callee.target();
        let input = read_input(self.input.as_deref(), &target, signals).unwrap_or_else(|refusal| {
            target = callee.refused(refusal);
            Vec::new()
        });
        let workspace = self.workspace.open().unwrap_or_else(|refusal| {
            target = callee.refused(refusal);
            None
        });
        let mut request = Request {
            input: input.into(),
            files: self.file,
            out: self.out,
            force: self.force,
            confirm: self.confirm,
            user: self.user,
            key: self.idempotency_key,
            credential: self.token.credential(),
            ..Request::default()
        };
        if let Some(workspace) = &workspace {
            request = request.workspace(workspace);
        }
        if self.every.is_some() {
            request = request.tick();
        }
        let runtime = runtime()?;
        let first = Instant::now();
        loop {
            let is_refused = matches!(target, Target::Refused(..));
            let result = runtime.block_on(run_until(supervisor, target, &request, signals.wait()));
            print_result(&result, self.every.is_none() && io::stdout().is_terminal());
            let is_last =
                is_refused || output::is_lost() || result.error.as_ref().is_some_and(would_recur);
            let period = match self.every {
                Some(period) if !is_last => period,
                _ => return Ok(exit_code(&result)),
            };
            let wait = until_next_tick(first.elapsed(), period);
            if runtime.block_on(async { timeout(wait, signals.wait()).await.is_ok() }) {
                return Ok(0);
            }
            callee.refresh();
            target = callee.target();
        }
    }
}

/// A failure that would pass does not ask for another try if work has been done, or may have been.
fn exit_code(result: &CallResult) -> u8 {
    let Some(failure) = &result.error else {
        return 0;
    };
    match failure.exit_code() {
        TRY_AGAIN if result.must_not_repeat || failure.is_outcome_unknown() => NO_ANSWER,
        code => code,
    }
}

fn print_result(result: &CallResult, pretty: bool) {
    print_json(result, pretty);
    if output::is_lost() {
        eprint_line(&format!(
            "sandbox: the result could not be written; the call {} ended in {}",
            result.execution_id,
            result.status.name()
        ));
    }
    for warning in &result.warnings {
        eprint_line(&format!("sandbox: {warning}"));
    }
    let Some(failure) = &result.error else {
        return;
    };
    // A program that reads stderr has the same facts in the result.
    let facts = io::stderr().is_terminal().then(|| explain::facts(result));
    explain::failure(failure, &facts.unwrap_or_default());
    if failure.retries_exhausted {
        eprint_line("sandbox: that was the last of its retries");
    }
    if let Some(step) = result
        .steps
        .iter()
        .find(|step| step.code.as_ref() == Some(&failure.code))
    {
        eprint_line(&format!("sandbox: that was in the step {}", step.id));
    }
    if let Some(precheck) = &result.precheck {
        eprint_line(&format!(
            "sandbox: that was {precheck}, which a rule has put in front of the skill"
        ));
    }
    if let Some(fallback) = &result.fallback {
        eprint_line(&format!(
            "sandbox: the result has a fallback of the tier {}; its trace is {}",
            fallback.tier, result.trace_id
        ));
    }
}

/// Whether every later call would be refused in the same way.
fn would_recur(failure: &Failure) -> bool {
    failure.is(Code::INVALID_INPUT)
        || (failure.source == crate::result::Source::Sandbox
            && failure.level == Level::Unrecoverable)
}

/// Ticks stay on the schedule that the first one set, so any that fell during a call are skipped.
fn until_next_tick(elapsed: Duration, period: Duration) -> Duration {
    period - Duration::from_nanos((elapsed.as_nanos() % period.as_nanos()) as u64)
}

fn field_and_path(flag: OsString) -> Result<(String, PathBuf), &'static str> {
    let mut parts = flag.as_bytes().splitn(2, |byte| *byte == b'=');
    match (parts.next(), parts.next()) {
        (Some(field @ [_, ..]), Some(path @ [_, ..])) => Ok((
            String::from_utf8_lossy(field).into(),
            OsStr::from_bytes(path).into(),
        )),
        _ => Err("name the input's field too, as in files=report.csv"),
    }
}

fn read_input(
    flag: Option<&OsStr>,
    target: &Target,
    signals: &Signals,
) -> Result<Vec<u8>, Failure> {
    let skill = match target {
        Target::Loaded(skill) => Some(skill),
        Target::Name(..) => None,
        Target::Command(..) | Target::Refused(..) => return Ok(Vec::new()),
    };
    let stdin = || {
        (
            Path::new("stdin"),
            io::stdin().as_fd().try_clone_to_owned().map(File::from),
        )
    };
    let (name, file) = match flag.map(OsStr::as_bytes) {
        None if io::stdin().is_terminal() => return Ok(Vec::new()),
        None | Some(b"-") => stdin(),
        Some([b'@', path @ ..]) => {
            let path = Path::new(OsStr::from_bytes(path));
            let checked = skill
                .map_or(Ok(()), |skill| {
                    skill.definition.source.folder.check_not_redirected(path)
                })
                .map_err(io::Error::other);
            (path, checked.and_then(|()| File::open(path)))
        }
        Some(json) => return Ok(json.into()),
    };
    let is_file = flag.is_some_and(|flag| flag.as_bytes().starts_with(b"@")) && name.is_file();
    // One byte more than the limit is enough for the pipeline to refuse it.
    let mut input = Vec::new();
    match file.and_then(|file| {
        signals
            .interruptible(file)
            .take(Request::MAX_INPUT as u64 + 1)
            .read_to_end(&mut input)
    }) {
        // An empty file is usually what a failed command left, and `{}` would run the skill with its defaults.
        Ok(size) if is_file && size <= Request::MAX_INPUT && text::is_blank(&input) => {
            Err(Code::INVALID_INPUT
                .because(format!("the input file {} is empty", name.display()))
                .suggest(
                    "Write the input's JSON in it. For a call with no input, pass --input '{}'.",
                ))
        }
        Ok(_) => Ok(input),
        Err(_) if signals.caught().is_some() => Err(cancelled_early()),
        Err(error) => Err(Code::INVALID_INPUT.because(format!(
            "cannot read the input from {}: {error}",
            name.display()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tick_that_would_overlap_is_skipped() {
        let wait = |elapsed| {
            until_next_tick(Duration::from_millis(elapsed), Duration::from_secs(1)).as_millis()
        };
        assert_eq!([30, 1000, 1030, 2700].map(wait), [970, 1000, 970, 300]);
    }
}
