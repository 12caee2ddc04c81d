//! From how a program ended to what the caller is told. The runner's word always outranks anything
//! that the skill printed.

use nix::sys::signal::Signal;
use sandbox_runner::{Ending, Error, Outcome, Resource, Unstartable};
use serde_json::Value;

use super::contract;
use crate::failure::{Code, Failure, Level, Source};
use crate::skill::Skill;
use crate::skill::limits::{Limit, Limits};
use crate::skill::manifest::Manifest;
use crate::text;

const MAX_CODE: usize = 128;
/// The most bytes kept of a skill's message or suggestion.
const MAX_WORDS: usize = 4096;

/// `Ok` if the program exited with 0.
pub fn judge(skill: &Skill, outcome: &Outcome, stdout: &[u8]) -> Result<(), Failure> {
    let manifest = &skill.source.manifest;
    if let Ending::Exited(1..) = outcome.ending
        && let Ok(output) = contract::parse_stdout(skill, stdout)
        && let Some(failure) = own_error(&output["error"], manifest)
    {
        return Err(failure);
    }
    let failure = match outcome.ending {
        Ending::Exited(0) => return Ok(()),
        _ => stopped(outcome, &skill.granted.limits)
            .unwrap_or_else(|| crashed(outcome, &skill.granted.limits)),
    };
    Err(cut_short(failure, manifest))
}

/// For a skill that started and did not get to answer: its work may have happened.
pub fn cut_short(failure: Failure, manifest: &Manifest) -> Failure {
    if manifest.idempotent {
        return failure;
    }
    Failure {
        retryable: false,
        ..failure
    }
    .detail("outcome", "unknown")
}

/// The reason, if it was the sandbox that ended the program.
pub fn stopped(outcome: &Outcome, limits: &Limits) -> Option<Failure> {
    Some(match &outcome.ending {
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
        Ending::Forbidden(name) => Code::SYSCALL_DENIED
            .because(format!(
                "the program was ended for a forbidden system call: {name}"
            ))
            .detail("syscall", name.as_str()),
    })
}

fn over(code: Code, limit: Limit, limits: &Limits, verb: &str, what: &str) -> Failure {
    let (key, flag, amount) = (limit.key(), limit.flag(), limits.show(limit));
    code.because(format!("the program {verb} {amount}{what}"))
        .suggest(format!(
            "If it needs more, raise limits.{key} in its manifest, or pass --{flag}."
        ))
        .detail("limit", amount)
}

fn crashed(outcome: &Outcome, limits: &Limits) -> Failure {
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
    match &outcome.denied[..] {
        [] => failure,
        denied => failure.suggest(format!(
            "It was denied {}, which may be why. See --allow-syscall.",
            denied.join(", ")
        )),
    }
}

/// The failure that a skill reports on purpose. Only `code` is required.
fn own_error(error: &Value, manifest: &Manifest) -> Option<Failure> {
    let code = match &error["code"] {
        Value::Number(number) => number.as_str(),
        code => code.as_str()?,
    };
    if code.is_empty() || code.len() > MAX_CODE || code.contains(text::is_control) {
        return None;
    }
    let known = manifest.errors.get(code);
    let said = if error["retryable"] == true {
        Level::Transient
    } else {
        Level::Recoverable
    };
    let level = known
        .and_then(|known| known.level)
        .map_or(said, Level::from);
    let suggestion = error["suggestion"]
        .as_str()
        .or(known.and_then(|known| known.suggestion.as_deref()));
    Some(Failure {
        code: code.into(),
        level,
        source: Source::Skill,
        retryable: level == Level::Transient,
        message: text::shorten(error["message"].as_str().unwrap_or(code), MAX_WORDS).into(),
        suggestion: suggestion.map(|words| text::shorten(words, MAX_WORDS).into()),
        details: error
            .get("details")
            .filter(|details| !details.is_null())
            .cloned()
            .map(Box::new),
    })
}

/// The runner's own failure.
pub fn not_run(error: Error) -> Failure {
    let message = text::shorten(&error.to_string(), MAX_WORDS).into_owned();
    match error {
        Error::Isolation(_) => Code::ISOLATION_UNAVAILABLE
            .because(format!("this host cannot isolate a program: {message}"))
            .suggest("Run `sandbox doctor` to see what is missing, and how to get it."),
        Error::Internal(_) => Code::INTERNAL.because(message),
        Error::View(_) => Code::START_FAILED.because(message),
        Error::Program(cause) => Failure {
            suggestion: remedy(&cause).map(String::from),
            ..Code::START_FAILED.because(message)
        },
    }
}

fn remedy(cause: &Unstartable) -> Option<&'static str> {
    Some(match cause {
        Unstartable::Missing(_) => {
            "A name is looked up in the system's folders, such as /usr/bin. A file in the skill's \
             folder is written ./NAME. Anything else needs --allow-read and its full path."
        }
        Unstartable::Link { .. } | Unstartable::Interpreter { .. } | Unstartable::Loader { .. } => {
            "Install it in the system's folders, or grant its folder with --allow-read."
        }
        Unstartable::CarriageReturn(_) | Unstartable::ByteOrderMark(_) => {
            "Save the script as plain UTF-8 with LF line endings, or name its interpreter first in the command."
        }
        Unstartable::NotExecutable(_) | Unstartable::Format(_) => {
            "Give it a #! line and the execute bit, or name its interpreter first in the command."
        }
        Unstartable::Architecture { .. } | Unstartable::Other(_) => return None,
    })
}
