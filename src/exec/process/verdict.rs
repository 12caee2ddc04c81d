//! Turns the way that a program ended into a success or a failure. What the runner reports always takes precedence over
//! anything that the skill printed.

use nix::sys::signal::Signal;
use sandbox_runner::{Action, Ending, Error, Outcome, Resource, StartError};

use super::hints;
use crate::base::json::{Flaw, JsonRef, Kind, Refusal};
use crate::base::limits::{Limit, Limits};
use crate::base::text;
use crate::base::units::Unit;
use crate::exec::definition::Definition;
use crate::exec::output_advice;
use crate::manifest::exit_codes::{ExitOutcome, is_error_code};
use crate::manifest::skill_toml::{Format, Manifest};
use crate::policy::granted::Granted;
use crate::result::{Code, Failure, Level, Source};

/// The most bytes kept of a skill's message or suggestion.
const MAX_MESSAGE_BYTES: usize = 4096;
/// A skill's `details` with more values and keys than this are kept as their JSON text, as their tree would be large.
const MAX_DETAILS_NODES: usize = 5000;
/// How many bytes from the end of a program's output are used as its error message.
const MAX_TAIL_BYTES: usize = 1024;

/// Returns the exit code if it means success. `stdout` returns the program's stdout with secrets masked, so that a
/// failure can quote it.
pub fn judge(
    skill: &Definition,
    outcome: &Outcome,
    stdout: impl Fn() -> Vec<u8>,
    log: &str,
) -> Result<i32, Failure> {
    let manifest = &skill.source.manifest;
    let limits = &skill.granted.limits;
    if let Ending::Exited(exit) = outcome.ending {
        let reported = || {
            let output = skill.parse_output(&stdout()).ok()?;
            reported_error(output.root().get("error")?, manifest)
        };
        let failure = match manifest.exit_codes.outcome(exit) {
            Some(ExitOutcome::Success) => return Ok(exit),
            Some(ExitOutcome::Failure(code)) => {
                let reported = if manifest.output.format == Format::Json {
                    reported()
                } else {
                    None
                };
                reported.or_else(|| Some(exit_code_failure(code, exit, &stdout(), log, manifest)))
            }
            None => reported(),
        };
        if let Some(failure) = failure {
            return Err(failure);
        }
    }
    let failure = stopped(&outcome.ending, &skill.granted)
        .or_else(|| missing_device(&skill.granted))
        .or_else(|| match outcome.ending {
            Ending::Exited(exit) => malformed_error(skill, exit, &stdout(), log),
            _ => None,
        })
        .unwrap_or_else(|| crashed(outcome, log));
    Err(with_starvation(failure, outcome, limits))
}

/// Says so if the program timed out because the host was too busy to run it.
fn with_starvation(failure: Failure, outcome: &Outcome, limits: &Limits) -> Failure {
    let timeout = limits.time(Limit::Timeout).unwrap_or_default();
    if outcome.ending != Ending::TimedOut || !outcome.is_due_to_host(timeout) {
        return failure;
    }
    let starved = outcome.starved.min(timeout).as_millis() as u64;
    failure
        .suggest("This host was too busy to run it for much of that time. Its health is unchanged.")
        .detail("starved_ms", starved)
}

/// The failure for a program that ran out of the time that a flow or another skill gave it, which was less than its own
/// timeout.
pub fn inherited_timeout_passed(time: std::time::Duration) -> Failure {
    let amount = Unit::Time.show(time.as_millis() as u64);
    let failure = Code::TIMEOUT.because(format!(
        "the program ran for more than the {amount} that its caller gave it"
    ));
    failure.detail("limit", amount)
}

/// The failure, if the sandbox ended the program.
pub fn stopped(ending: &Ending, granted: &Granted) -> Option<Failure> {
    let limits = &granted.limits;
    Some(match ending {
        Ending::Exited(_) | Ending::Signaled(_) => return None,
        Ending::Cancelled => Code::CANCELLED.because("the call was cancelled"),
        Ending::TimedOut => limit_exceeded(
            Code::TIMEOUT,
            Limit::Timeout,
            limits,
            "ran for more than",
            "",
        ),
        Ending::Exceeded(Resource::Cpu) => limit_exceeded(
            Code::CPU_LIMIT,
            Limit::Cpu,
            limits,
            "used more than",
            " of CPU time",
        ),
        Ending::Exceeded(Resource::Memory) => limit_exceeded(
            Code::MEMORY_LIMIT,
            Limit::Memory,
            limits,
            "held more than",
            " of memory",
        ),
        Ending::Exceeded(Resource::Disk) => limit_exceeded(
            Code::DISK_LIMIT,
            Limit::Disk,
            limits,
            "wrote more than",
            " to scratch space, or too many files",
        ),
        Ending::Exceeded(Resource::DiskGrowth) => limit_exceeded(
            Code::DISK_LIMIT,
            Limit::DiskGrowth,
            limits,
            "would add more than",
            " to its write grants",
        ),
        Ending::Exceeded(Resource::HostDisk) => Code::DISK_LIMIT
            .because(
                "the program would take the last of the free space on one of this host's disks",
            )
            .suggest("Free some space on the disk that it writes to."),
        Ending::Exceeded(Resource::Output) => limit_exceeded(
            Code::OUTPUT_LIMIT,
            Limit::Output,
            limits,
            "printed more than",
            "",
        ),
        Ending::Exceeded(Resource::Processes) => limit_exceeded(
            Code::PROCESS_LIMIT,
            Limit::Processes,
            limits,
            "had more than",
            " processes and threads",
        ),
        Ending::Forbidden(None) => Code::SYSCALL_DENIED.because(
            "the program was ended for a forbidden system call, which this host cannot name",
        ),
        Ending::Forbidden(Some(name)) => Code::SYSCALL_DENIED
            .because(format!(
                "the program was ended for a forbidden system call: {name}"
            ))
            .suggest(if name == "ptrace" && granted.syscalls.get(name) == Action::Kill {
                "A crash reporter does that, so look for an earlier failure first. For a debugger or a leak checker that \
                 you trust with it, pass --allow-syscall ptrace."
                    .into()
            } else if granted.syscalls.get(name) == Action::Kill {
                format!("Only if you trust it with that, pass --allow-syscall {name}.")
            } else if ["clone", "unshare"].contains(&name.as_str()) {
                "It tried to make namespaces for its own sandbox, which no flag or policy allows. Turn that off, as it \
                 is confined already: for Chromium or Electron, give the program the argument --no-sandbox."
                    .into()
            } else {
                "No flag or policy allows that.".into()
            })
            .detail("syscall", name.as_str()),
    })
}

/// A failure whose message is "the program", `verb`, the amount of the limit, and `suffix`.
pub fn limit_exceeded(
    code: Code,
    limit: Limit,
    limits: &Limits,
    verb: &str,
    suffix: &str,
) -> Failure {
    let key = limit.key();
    let flag = limit.flag();
    let amount = limits.show(limit);
    code.because(format!("the program {verb} {amount}{suffix}"))
        .suggest(format!(
            "If it needs more, pass --{flag}, or raise limits.{key} in a manifest."
        ))
        .detail("limit", amount)
}

/// The failure of a program that was told that a frame had been sent, when the bus then refused it.
pub fn lost_frame(cause: std::io::Error) -> Failure {
    Code::DEVICE_UNAVAILABLE.because(format!("a CAN frame could not be sent: {cause}"))
}

/// The failure if a granted device has disappeared. Few programs survive that, and the crash is not their fault.
fn missing_device(granted: &Granted) -> Option<Failure> {
    let gone = granted
        .devices
        .iter()
        .find(|name| !sandbox_runner::device_exists(name))?;
    Some(Code::DEVICE_UNAVAILABLE.because(format!(
        "the device {} went away during the call",
        gone.display()
    )))
}

/// The crash, if the program tried to print an error object and what it printed is not one.
fn malformed_error(skill: &Definition, exit: i32, stdout: &[u8], log: &str) -> Option<Failure> {
    if skill.source.manifest.output.format != Format::Json {
        return None;
    }
    let (problem, advice) = match skill.parse_output(stdout) {
        Ok(output) => {
            if output.root().get("error")?.is_null() {
                return None;
            }
            let advice = "Have it print {\"error\": {\"code\": \"SOME_CODE\", \"message\": \"...\"}}, or give that exit \
                          a meaning under [exit_codes] in its manifest.";
            ("has no valid code".into(), advice)
        }
        Err(Refusal { flaw, reason }) => {
            let text = String::from_utf8_lossy(stdout);
            let has_object = [r#""error":"#, "'error':"]
                .iter()
                .flat_map(|key| text.split(key).skip(1))
                .any(|value| value.trim_start().starts_with('{'));
            if flaw == Flaw::PlainText || !has_object {
                return None;
            }
            (reason, output_advice(flaw))
        }
    };
    let message = format!("the program exited with {exit}, and its error object {problem}");
    let failure = Code::EXECUTION_CRASHED.because(message);
    // What made it fail matters more than how it said so.
    let advice = hints::from_log(log).unwrap_or(advice);
    Some(failure.suggest(advice).detail("exit_code", exit))
}

fn crashed(outcome: &Outcome, log: &str) -> Failure {
    let failure = match outcome.ending {
        Ending::Signaled(number) => {
            let name = Signal::try_from(number)
                .map_or_else(|_| format!("signal {number}"), |signal| signal.to_string());
            Code::EXECUTION_CRASHED
                .because(format!("the program was killed by {name}"))
                .detail("signal", name)
        }
        Ending::Exited(code) => Code::EXECUTION_CRASHED
            .because(format!(
                "the program exited with {code}, and printed no error object"
            ))
            .detail("exit_code", code),
        _ => Code::EXECUTION_CRASHED.because("the program crashed"),
    };
    match (hints::from_log(log), &outcome.ending) {
        (Some(hint), _) => failure.suggest(hint),
        (_, Ending::Exited(_)) => failure.suggest(
            "If that exit is no crash, give it a meaning under [exit_codes] in its manifest.",
        ),
        _ => failure,
    }
}

/// Parses the error object that a skill printed. Only `code` is required.
fn reported_error(error: JsonRef, manifest: &Manifest) -> Option<Failure> {
    let code = error.get("code")?;
    if !matches!(code.kind(), Kind::Number | Kind::String) || !is_error_code(&code.text()) {
        return None;
    }
    let code = code.text();
    let default_level = if error.get("retryable").and_then(JsonRef::as_bool) == Some(true) {
        Level::Transient
    } else {
        Level::Recoverable
    };
    let string = |key| error.get(key).and_then(JsonRef::as_str);
    let message = string("message");
    let message = message.as_deref().unwrap_or(&code);
    let mut failure = skill_failure(&code, default_level, message, manifest);
    if let Some(suggestion) = string("suggestion") {
        failure.suggestion = Some(text::shorten(&suggestion, MAX_MESSAGE_BYTES).into());
    }
    let details = error.get("details").filter(|details| !details.is_null());
    failure.details = details.map(|details| {
        Box::new(if details.descendants().len() > MAX_DETAILS_NODES {
            details.as_text().into()
        } else {
            details.to_value()
        })
    });
    Some(failure)
}

/// The failure for an exit code that `[exit_codes]` maps to `code`. Its message is the end of stderr, or else of
/// stdout.
fn exit_code_failure(
    code: &str,
    exit: i32,
    stdout: &[u8],
    log: &str,
    manifest: &Manifest,
) -> Failure {
    let stdout = String::from_utf8_lossy(stdout);
    let default_message = format!("the program exited with {exit}");
    let message = [log, &stdout]
        .into_iter()
        .map(last_lines)
        .find(|lines| !lines.is_empty());
    let mut failure = skill_failure(
        code,
        Level::Recoverable,
        message.unwrap_or(&default_message),
        manifest,
    );
    let hint = || {
        hints::from_log(log)
            .or_else(|| hints::from_log(&stdout))
            .map(String::from)
    };
    failure.suggestion = failure.suggestion.or_else(hint);
    failure.detail("exit_code", exit).detail("stdout", stdout)
}

/// The end of `text`. If it has to be cut, the partial first line is dropped, unless it is the only line.
fn last_lines(text: &str) -> &str {
    let text = text.trim();
    match text::tail(text, MAX_TAIL_BYTES) {
        tail if tail.len() == text.len() => tail,
        tail => tail.split_once('\n').map_or(tail, |(_, lines)| lines),
    }
}

/// A failure with one of the skill's own codes. A level in the manifest's `[errors]` overrides `default_level`.
fn skill_failure(code: &str, default_level: Level, message: &str, manifest: &Manifest) -> Failure {
    let declared = manifest.errors.get(code);
    let level = declared
        .and_then(|declared| declared.level)
        .map_or(default_level, Level::from);
    let suggestion = declared.and_then(|declared| declared.suggestion.as_deref());
    Failure {
        code: code.into(),
        level,
        source: Source::Skill,
        retryable: level == Level::Transient,
        retries_exhausted: false,
        beside_unknown_outcome: false,
        message: text::shorten(message, MAX_MESSAGE_BYTES).into(),
        suggestion: suggestion
            .map(|suggestion| text::shorten(suggestion, MAX_MESSAGE_BYTES).into()),
        details: None,
    }
}

/// Converts an error of the runner into a failure.
pub fn from_runner_error(error: Error) -> Failure {
    let message = text::shorten(&error.to_string(), MAX_MESSAGE_BYTES).into_owned();
    match error {
        Error::Isolation(_) => Code::ISOLATION_UNAVAILABLE
            .because(format!("this host cannot isolate a program: {message}"))
            .suggest("Run `sandbox doctor` to see what is missing, and how to get it."),
        Error::TooWeak {
            min_level, best, ..
        } => {
            let message = format!("this host cannot isolate a program well enough: {message}");
            let suggestion = if min_level == sandbox_runner::Level::Full {
                "The policy demands that level. Run `sandbox doctor` to see how to get it."
            } else {
                "Run `sandbox doctor` to see how to get more. Unless the policy demands a level, \
                 --allow-weak-isolation runs it anyway, with your files open to it."
            };
            Code::ISOLATION_UNAVAILABLE
                .because(message)
                .suggest(suggestion)
                .detail("level", best.name())
        }
        Error::Device(_) => Code::DEVICE_UNAVAILABLE.because(message).suggest(
            "See that it is plugged in, and that your user may open it, \
             as through the group dialout.",
        ),
        Error::Busy(_) => Code::BUSY.because(message),
        Error::Internal(_) => Code::INTERNAL.because(message),
        Error::View(_) => Code::START_FAILED.because(message),
        Error::Program(cause) => Failure {
            suggestion: start_suggestion(&cause).map(String::from),
            ..Code::START_FAILED.because(message)
        },
    }
}

fn start_suggestion(cause: &StartError) -> Option<&'static str> {
    Some(match cause {
        StartError::Missing(_) => {
            "A name is looked up in the system's folders, such as /usr/bin, and in those of \
             --runtime DIR. A file in the skill's folder is written ./NAME."
        }
        StartError::Link { .. } | StartError::Interpreter { .. } | StartError::Loader { .. } => {
            "Install it in the system's folders, or pass the prefix that holds it with --runtime DIR."
        }
        StartError::CarriageReturn(_) | StartError::ByteOrderMark(_) => {
            "Save the script as plain UTF-8 with LF line endings, or name its interpreter first in the command."
        }
        StartError::NotExecutable(_) | StartError::Format(_) => {
            "Give a binary the execute bit. Give a script a #! line, or name its interpreter first in the command."
        }
        StartError::Architecture { .. } | StartError::Other(_) => return None,
    })
}
