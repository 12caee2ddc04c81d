//! Whether a call's work may have happened.

use super::failure::{Failure, Source};

/// What is known of the work that an attempt, or a whole call, was asked to do. Duplicates, fallbacks and HTTP statuses
/// all depend on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Effect {
    /// The skill did not start, so nothing happened.
    #[default]
    NotStarted,
    /// The skill said how it went, with a payload or an error of its own.
    Answered,
    /// The skill started and gave no valid answer. Its work may be done, half done, or not done.
    Unknown,
}

impl Effect {
    /// The effect of a skill that started, and ended with `failure` or else with a payload.
    pub fn of_started(failure: Option<&Failure>) -> Self {
        match failure.map(|failure| failure.source) {
            None | Some(Source::Skill) => Self::Answered,
            Some(Source::Sandbox) => Self::Unknown,
        }
    }

    /// Whether any work may have happened.
    pub fn has_started(self) -> bool {
        self != Self::NotStarted
    }
}
