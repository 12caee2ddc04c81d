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

use super::grants::GrantFlags;
use super::signals::Signals;
use super::{complain, explain, internal, runtime, say};
use crate::call::verdict;
use crate::failure::{Code, Failure};
use crate::skill::Source;
use crate::skill::limits::Limits;
use crate::skill::units::Unit;
use crate::{CallResult, Level, Request, Sandbox, Skill, json};

const EXAMPLES: &str = "\
Examples:
  sandbox exec skills/system-load
  sandbox exec ./report --input @request.json --allow-read /srv/data --timeout 30s
  sandbox exec skills/image-resize --file image=photo.jpg --input '{\"width\": 640}' --out small
  sandbox exec ./plots/plot.skill.toml --runtime .venv --input '{\"args\": [\"--help\"]}'
  sandbox exec ./meter --policy edge --allow-device /dev/ttyUSB0 --allow-state --every 1s
  echo '{\"csv\": \"a,b\"}' | sandbox exec skills/csv-summary --policy edge

Exit codes: 0 success, 1 permanent failure, 2 the operator must act, 3 temporary failure,
4 catastrophic.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Exec {
    /// The path of a manifest, or of its folder
    skill: PathBuf,
    /// The input: JSON, @FILE, or - for stdin [default: stdin unless it is a terminal, else {}]
    #[arg(long, value_name = "JSON|@FILE|-", allow_negative_numbers = true)]
    input: Option<OsString>,
    /// Give it this file or folder, read-only, as /in/NAME; may be repeated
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
    /// Call it again at this interval, such as 1s, and print each result on a line
    #[arg(long, value_name = "TIME", value_parser = period)]
    every: Option<Duration>,
    /// Use no state folder: health and $SKILL_STATE are neither read nor kept
    #[arg(long)]
    no_state: bool,
    #[command(flatten)]
    grants: GrantFlags,
}

impl Exec {
    pub fn main(self, runner: Runner) -> u8 {
        let began = Instant::now();
        let sandbox = if self.no_state {
            Sandbox::stateless()
        } else {
            Sandbox::new()
        };
        let sandbox = sandbox.with_runner(runner);
        let mut refusal = CallResult::begin(None);
        self.call(&sandbox, &mut refusal).unwrap_or_else(|failure| {
            let result = refusal.conclude(Err(failure), began.elapsed());
            let told = tell(&result, &Limits::default(), io::stdout().is_terminal());
            told.unwrap_or_else(|failure| complain(&failure))
        })
    }

    /// Returns the exit code. An error here came before the call, and belongs in `refusal`.
    fn call(self, sandbox: &Sandbox, refusal: &mut CallResult) -> Result<u8, Failure> {
        let signals = Signals::catch().map_err(internal)?;
        let source = Source::read(as_path(&self.skill)?)?;
        *refusal = CallResult::begin(Some(&source.manifest));
        let skill = sandbox.grant(source, &self.grants.into())?;
        let input = read_input(self.input.as_deref(), &skill, &signals)?;
        let request = Request {
            input,
            files: self.file,
            out: self.out,
            force: self.force,
            confirm: self.confirm,
            user: self.user,
        };
        let calls = async {
            let (first, limits) = (Instant::now(), &skill.granted.limits);
            loop {
                let result = sandbox.call_until(&skill, &request, signals.wait()).await;
                let exit = tell(
                    &result,
                    limits,
                    self.every.is_none() && io::stdout().is_terminal(),
                )?;
                let Some(period) = self
                    .every
                    .filter(|_| !result.error.as_ref().is_some_and(would_recur))
                else {
                    return Ok(exit);
                };
                tokio::select! {
                    biased;
                    () = signals.wait() => return Ok(0),
                    () = tokio::time::sleep(until_next_tick(first.elapsed(), period)) => {}
                }
            }
        };
        Ok(runtime()?
            .block_on(calls)
            .unwrap_or_else(|failure| complain(&failure)))
    }
}

/// Prints a result, and returns its exit code.
fn tell(result: &CallResult, limits: &Limits, pretty: bool) -> Result<u8, Failure> {
    let printed = json::print(io::stdout(), result, pretty);
    printed.map_err(|error| Code::INTERNAL.because(format!("cannot write the result: {error}")))?;
    for warning in &result.warnings {
        say(&format!("sandbox: {warning}"));
    }
    let Some(failure) = &result.error else {
        return Ok(0);
    };
    // A program that reads stderr has the same facts in the result.
    let facts = io::stderr()
        .is_terminal()
        .then(|| explain::facts(result, limits));
    explain::failure(failure, &facts.unwrap_or_default());
    Ok(failure.exit_code())
}

/// Whether every later call would be refused in the same way.
fn would_recur(failure: &Failure) -> bool {
    failure.is(Code::INVALID_INPUT)
        || (failure.source == crate::Source::Sandbox && failure.level == Level::Unrecoverable)
}

/// Ticks keep to the first one's beat, so those that fell during a call are skipped.
fn until_next_tick(elapsed: Duration, period: Duration) -> Duration {
    period - Duration::from_nanos((elapsed.as_nanos() % period.as_nanos()) as u64)
}

fn period(written: &str) -> Result<Duration, String> {
    let millis = Unit::Time.parse(written)?;
    (millis > 0)
        .then(|| Duration::from_millis(millis))
        .ok_or_else(|| "it must be at least 1ms".into())
}

/// `skill`, if it is written as a path. A bare word is an id, and never a folder that happens to be
/// in the current one.
pub fn as_path(skill: &Path) -> Result<&Path, Failure> {
    let written = skill.as_os_str().as_bytes();
    let endings = [".toml", ".yaml", ".yml"].map(str::as_bytes);
    if written.contains(&b'/')
        || written == b"."
        || endings.iter().any(|ending| written.ends_with(ending))
    {
        return Ok(skill);
    }
    let failure = Code::SKILL_NOT_FOUND.because(format!("no published skill has the id {skill:?}"));
    Err(failure.suggest(format!(
        "For a folder, write its path with a slash: ./{}",
        skill.display()
    )))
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

fn read_input(flag: Option<&OsStr>, skill: &Skill, signals: &Signals) -> Result<Vec<u8>, Failure> {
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
                .source
                .folder
                .check_not_redirected(path)
                .map_err(io::Error::other);
            (path, checked.and_then(|()| File::open(path)))
        }
        Some(json) => return Ok(json.into()),
    };
    // One byte more than the limit is enough for the pipeline to refuse it.
    let mut input = Vec::new();
    match file.and_then(|file| {
        signals
            .guard(file)
            .take(Request::MAX_INPUT as u64 + 1)
            .read_to_end(&mut input)
    }) {
        Ok(_) => Ok(input),
        Err(_) if signals.caught().is_some() => Err(verdict::cancelled_early()),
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
