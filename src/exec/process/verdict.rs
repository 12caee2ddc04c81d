//! From how a program ended to what the caller is told. The runner's word always outranks anything
//! that the skill printed.

use nix::sys::signal::Signal;
use sandbox_runner::{Action, Ending, Error, Outcome, Resource, StartError};
use serde_json::Value;

use super::hints;
use crate::base::limits::{Limit, Limits};
use crate::base::text;
use crate::base::units::Unit;
use crate::exec::definition::Definition;
use crate::manifest::exit_codes::{Meaning, is_error_code};
use crate::manifest::skill_toml::{Format, Manifest};
use crate::policy::granted::Granted;
use crate::result::{Code, Denied, Failure, Level, Source};

/// The most bytes kept of a skill's message or suggestion.
const MAX_WORDS: usize = 4096;
/// How much of the end of its output stands for a program's message.
const LAST_WORDS: usize = 1024;

/// The exit code, if it means success. `stdout` gives that as it may be quoted.
pub fn judge(
    skill: &Definition,
    outcome: &Outcome,
    stdout: impl Fn() -> Vec<u8>,
    log: &str,
) -> Result<i32, Failure> {
    let manifest = &skill.source.manifest;
    let limits = &skill.granted.limits;
    if let Ending::Exited(exit) = outcome.ending {
        let reported = || own_error(&skill.parse_output(&stdout()).ok()?["error"], manifest);
        let failure = match manifest.exit_codes.meaning(exit) {
            Some(Meaning::Success) => return Ok(exit),
            Some(Meaning::Failure(code)) => {
                let speaks_json = manifest.output.format == Format::Json;
                let reported = speaks_json.then(reported).flatten();
                reported.or_else(|| Some(explained(code, exit, &stdout(), log, manifest)))
            }
            None => reported(),
        };
        if let Some(failure) = failure {
            return Err(failure);
        }
    }
    let failure = stopped(&outcome.ending, &skill.granted).or_else(|| unplugged(&skill.granted));
    Err(failure.unwrap_or_else(|| crashed(outcome, limits, log)))
}

/// A crash after a refused connection is most likely about that.
pub fn with_denied(failure: Failure, denied: &[Denied]) -> Failure {
    match denied.iter().find_map(|denied| denied.flag.as_ref()) {
        Some(flag) if failure.is(Code::EXECUTION_CRASHED) => failure.suggest(format!(
            "It was refused a connection, which may be why. If you trust it with that, add: {flag}"
        )),
        _ => failure,
    }
}

/// For a program that a flow or another skill gave less time than its own timeout.
pub fn inherited_timeout_passed(time: std::time::Duration) -> Failure {
    let amount = Unit::Time.show(time.as_millis() as u64);
    let failure = Code::TIMEOUT.because(format!(
        "the program ran for more than the {amount} that its caller gave it"
    ));
    failure.detail("limit", amount)
}

/// The reason, if it was the sandbox that ended the program.
pub fn stopped(ending: &Ending, granted: &Granted) -> Option<Failure> {
    let limits = &granted.limits;
    Some(match ending {
        Ending::Exited(_) | Ending::Signaled(_) => return None,
        Ending::Cancelled => Code::CANCELLED.because("the call was cancelled"),
        Ending::TimedOut => over(
            Code::TIMEOUT,
            Limit::Timeout,
            limits,
            "ran for more than",
            "",
        ),
        Ending::Exceeded(Resource::Cpu) => over(
            Code::CPU_LIMIT,
            Limit::Cpu,
            limits,
            "used more than",
            " of CPU time",
        ),
        Ending::Exceeded(Resource::Memory) => over(
            Code::MEMORY_LIMIT,
            Limit::Memory,
            limits,
            "held more than",
            " of memory",
        ),
        Ending::Exceeded(Resource::Disk) => over(
            Code::DISK_LIMIT,
            Limit::Disk,
            limits,
            "wrote more than",
            ", or too many files",
        ),
        Ending::Exceeded(Resource::Output) => over(
            Code::OUTPUT_LIMIT,
            Limit::Output,
            limits,
            "printed more than",
            "",
        ),
        Ending::Exceeded(Resource::Processes) => over(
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
            .suggest(if granted.syscalls.get(name) == Action::Kill {
                format!("Only if you trust it with that, pass --allow-syscall {name}.")
            } else {
                "No flag or policy allows that.".into()
            })
            .detail("syscall", name.as_str()),
    })
}

pub fn over(code: Code, limit: Limit, limits: &Limits, verb: &str, what: &str) -> Failure {
    let key = limit.key();
    let flag = limit.flag();
    let amount = limits.show(limit);
    code.because(format!("the program {verb} {amount}{what}"))
        .suggest(format!(
            "If it needs more, pass --{flag}, or raise limits.{key} in a manifest."
        ))
        .detail("limit", amount)
}

/// Few programs expect their device to vanish under them, and that is not their fault.
fn unplugged(granted: &Granted) -> Option<Failure> {
    let gone = granted.devices.iter().find(|path| !path.exists())?;
    Some(Code::DEVICE_UNAVAILABLE.because(format!(
        "the device {} went away during the call",
        gone.display()
    )))
}

fn crashed(outcome: &Outcome, limits: &Limits, log: &str) -> Failure {
    if let Some(bytes) = outcome.refused_allocation {
        let failure = over(
            Code::MEMORY_LIMIT,
            Limit::Memory,
            limits,
            "asked at once for far more than",
            " of memory",
        );
        return failure.detail("requested_bytes", bytes);
    }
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
    match (hints::from_log(log), &outcome.denied[..], &outcome.ending) {
        (Some(hint), ..) => failure.suggest(hint),
        (_, denied @ [_, ..], _) => failure.suggest(format!(
            "It was denied {}, which may be why. See {}.",
            denied.join(", "),
            flag_for(denied)
        )),
        (.., Ending::Exited(_)) => failure.suggest(
            "If that exit is no crash, give it a meaning under [exit_codes] in its manifest.",
        ),
        _ => failure,
    }
}

/// The flag to look up, for these denied system calls. No flag allows a direct connection.
pub fn flag_for(denied: &[String]) -> &'static str {
    if denied.iter().any(|call| call == "connect") {
        "--allow-host, whose proxy is the only way out"
    } else {
        "--allow-syscall"
    }
}

/// The failure that a skill reports on purpose. Only `code` is required.
fn own_error(error: &Value, manifest: &Manifest) -> Option<Failure> {
    let code = match &error["code"] {
        Value::Number(number) => number.as_str(),
        code => code.as_str()?,
    };
    let said = if error["retryable"] == true {
        Level::Transient
    } else {
        Level::Recoverable
    };
    let message = error["message"].as_str().unwrap_or(code);
    let mut failure = is_error_code(code).then(|| skills_own(code, said, message, manifest))?;
    if let Some(words) = error["suggestion"].as_str() {
        failure.suggestion = Some(text::shorten(words, MAX_WORDS).into());
    }
    failure.details = error
        .get("details")
        .filter(|details| !details.is_null())
        .cloned()
        .map(Box::new);
    Some(failure)
}

/// The failure that `[exit_codes]` makes of an exit, in the program's last words.
fn explained(code: &str, exit: i32, stdout: &[u8], log: &str, manifest: &Manifest) -> Failure {
    let stdout = String::from_utf8_lossy(stdout);
    let silent = format!("the program exited with {exit}");
    let words = [log, &stdout]
        .into_iter()
        .map(last_lines)
        .find(|words| !words.is_empty());
    let mut failure = skills_own(code, Level::Recoverable, words.unwrap_or(&silent), manifest);
    let hint = || {
        hints::from_log(log)
            .or_else(|| hints::from_log(&stdout))
            .map(String::from)
    };
    failure.suggestion = failure.suggestion.or_else(hint);
    failure.detail("exit_code", exit).detail("stdout", stdout)
}

/// The end of `text`, from the start of a line if one is near enough.
fn last_lines(text: &str) -> &str {
    let text = text.trim();
    match text::tail(text, LAST_WORDS) {
        tail if tail.len() == text.len() => tail,
        tail => tail.split_once('\n').map_or(tail, |(_, lines)| lines),
    }
}

/// A failure with a skill's code, at the level `said` unless `[errors]` has another.
fn skills_own(code: &str, said: Level, message: &str, manifest: &Manifest) -> Failure {
    let known = manifest.errors.get(code);
    let level = known
        .and_then(|known| known.level)
        .map_or(said, Level::from);
    let suggestion = known.and_then(|known| known.suggestion.as_deref());
    Failure {
        code: code.into(),
        level,
        source: Source::Skill,
        retryable: level == Level::Transient,
        retries_exhausted: false,
        message: text::shorten(message, MAX_WORDS).into(),
        suggestion: suggestion.map(|words| text::shorten(words, MAX_WORDS).into()),
        details: None,
    }
}

/// The runner's own failure.
pub fn not_run(error: Error) -> Failure {
    let message = text::shorten(&error.to_string(), MAX_WORDS).into_owned();
    match error {
        Error::Isolation(_) => Code::ISOLATION_UNAVAILABLE
            .because(format!("this host cannot isolate a program: {message}"))
            .suggest("Run `sandbox doctor` to see what is missing, and how to get it."),
        Error::TooWeak { min_level, best, .. } => Code::ISOLATION_UNAVAILABLE
    .because(format!("this host cannot isolate a program well enough: {message}"))
    .suggest(if min_level == sandbox_runner::Level::Full {
        "The policy demands that level. Run `sandbox doctor` to see how to get it."
    } else {
        "Run `sandbox doctor` to see how to get more. Unless the policy demands a level, \
         --allow-weak-isolation runs it anyway, with your files open to it."
    }).detail("level", best.name()),
Error::Device(_) => Code::DEVICE_UNAVAILABLE.because(message).suggest("See that it is plugged in, and that your user may open it, as through the group dialout."),
Error::Busy(_) => Code::BUSY.because(message),
Error::Internal(_) => Code::INTERNAL.because(message),
        Error::View(_) => Code::START_FAILED.because(message),
        Error::Program(cause) => Failure {
            suggestion: remedy(&cause).map(String::from),
            ..Code::START_FAILED.because(message)
        },
    }
}

fn remedy(cause: &StartError) -> Option<&'static str> {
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
