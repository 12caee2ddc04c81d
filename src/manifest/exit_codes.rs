//! `[exit_codes]`: maps the exit codes of a program that does not speak our protocol to success or an error code.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::base::text;

const MAX_CODE: usize = 128;

#[derive(Debug, Default, Deserialize)]
pub struct ExitCodes(BTreeMap<Exit, ExitOutcome>);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
enum Exit {
    Code(i32),
    Other,
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub enum ExitOutcome {
    Success,
    /// The skill's own error code.
    Failure(String),
}

impl ExitCodes {
    /// The error codes in the table.
    pub fn failures(&self) -> impl Iterator<Item = &String> {
        self.0.values().filter_map(|outcome| match outcome {
            ExitOutcome::Success => None,
            ExitOutcome::Failure(code) => Some(code),
        })
    }

    /// The outcome of an exit with `code`. An unlisted 0 is success, and any other unlisted code falls to `other`.
    pub fn outcome(&self, code: i32) -> Option<&ExitOutcome> {
        let unlisted = || {
            if code == 0 {
                Some(&ExitOutcome::Success)
            } else {
                self.0.get(&Exit::Other)
            }
        };
        self.0.get(&Exit::Code(code)).or_else(unlisted)
    }
}

/// Whether a skill may use `code` as an error's code.
pub fn is_error_code(code: &str) -> bool {
    !code.is_empty() && code.len() <= MAX_CODE && !code.contains(text::is_control)
}

impl TryFrom<String> for Exit {
    type Error = String;

    fn try_from(key: String) -> Result<Self, String> {
        match key.parse::<u8>() {
            Ok(code) if code.to_string() == key => Ok(Self::Code(code.into())),
            _ if key == "other" => Ok(Self::Other),
            _ => Err(format!(
                "{:?} is not an exit code: use 0 to 255, or other",
                text::shorten(&key, 40)
            )),
        }
    }
}

impl TryFrom<String> for ExitOutcome {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        if written.eq_ignore_ascii_case("success") {
            Ok(Self::Success)
        } else if is_error_code(&written) {
            Ok(Self::Failure(written))
        } else {
            Err(
                "an exit code means \"success\" or an error's code, such as \"BAD_ARGUMENTS\""
                    .into(),
            )
        }
    }
}
