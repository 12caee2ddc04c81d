//! What the end of a call shows about its skill's health.

use crate::result::{Code, Failure, Level, Source};

/// What one call shows about a skill's health.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signal {
    /// The skill returned a payload, or an error of its own.
    KeptContract,
    /// The skill's output was invalid.
    BrokeContract,
    TimedOut,
    PassedProbe,
    FailedProbe,
    /// The skill failed catastrophically, with this error code.
    Catastrophic(String),
    /// The call shows nothing, for example because the skill never started or the call was cancelled.
    Inconclusive,
}

impl Signal {
    pub fn of(failure: Option<&Failure>) -> Self {
        match failure {
            None
            | Some(Failure {
                source: Source::Skill,
                ..
            }) => Self::KeptContract,
            Some(failure) if failure.level == Level::Catastrophic => {
                Self::Catastrophic(failure.code.clone())
            }
            Some(failure) if failure.is(Code::TIMEOUT) => Self::TimedOut,
            Some(failure) if failure.is(Code::INVALID_OUTPUT) => Self::BrokeContract,
            Some(_) => Self::Inconclusive,
        }
    }

    /// A probe's input is one that should succeed, so the skill's own error counts against it too.
    pub fn of_probe(failure: Option<&Failure>) -> Self {
        match (failure, Self::of(failure)) {
            (None, _) => Self::PassedProbe,
            (Some(failure), _) if failure.is(Code::START_FAILED) => Self::FailedProbe,
            (_, signal @ (Self::Catastrophic(_) | Self::Inconclusive)) => signal,
            _ => Self::FailedProbe,
        }
    }

    /// Whether the skill gave a good answer.
    pub(super) fn is_good(&self) -> bool {
        matches!(self, Self::KeptContract | Self::PassedProbe)
    }

    /// The code that a refusal names as its cause, if this is a failure.
    pub(super) fn cause(&self) -> Option<&str> {
        match self {
            Self::Catastrophic(code) => Some(code),
            Self::BrokeContract => Some(Code::INVALID_OUTPUT.name),
            Self::FailedProbe => Some("PROBE_FAILED"),
            Self::TimedOut => Some(Code::TIMEOUT.name),
            Self::KeptContract | Self::PassedProbe | Self::Inconclusive => None,
        }
    }
}
