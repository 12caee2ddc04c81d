//! Replaces advice that names a flag or a command, because a server's caller has no command line.

use serde_json::Value;

use crate::exec::process::hints;
use crate::result::{Code, Failure};

const SUGGESTIONS: [(Code, &str); 3] = [
    (
        Code::CONFIRMATION_REQUIRED,
        "If this call is what the user wants, repeat it with context.confirm.",
    ),
    (Code::SKILL_UNHEALTHY, "Try again at its next trial."),
    (
        Code::SKILL_NOT_FOUND,
        "GET /skills lists those that you may call.",
    ),
];

pub fn for_remote_caller(mut failure: Failure) -> Failure {
    if failure.is(Code::INVALID_INPUT) {
        reword_path(&mut failure.message);
        if let Some(details) = &mut failure.details {
            reword_paths(details);
        }
    }
    match SUGGESTIONS.into_iter().find(|(code, _)| failure.is(*code)) {
        Some((_, suggestion)) => failure.suggest(suggestion),
        None => failure,
    }
}

pub fn without_file_flag(failure: Failure) -> Failure {
    match &failure.suggestion {
        Some(hint) if hints::is_hint(hint) && hint.contains("--file") => failure.suggest(
            "It sees only the files that it is given. One that is sent in a file field of its input is at /in/NAME.",
        ),
        _ => failure,
    }
}

fn reword_paths(details: &mut Value) {
    match details {
        Value::String(text) => reword_path(text),
        Value::Array(items) => items.iter_mut().for_each(reword_paths),
        Value::Object(fields) => fields.values_mut().for_each(reword_paths),
        _ => {}
    }
}

fn reword_path(text: &mut String) {
    *text = text.replace("only --file takes a path", "a server takes no path");
}
