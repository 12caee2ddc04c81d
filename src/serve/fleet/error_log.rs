//! Logging for a loop that tries again after each error.

use tracing::{info, warn};

use crate::result::Failure;

/// Logs the first error of a series, and the first success after it.
pub struct ErrorLog {
    event: &'static str,
    is_failing: bool,
}

impl ErrorLog {
    pub fn new(event: &'static str) -> Self {
        Self {
            event,
            is_failing: false,
        }
    }

    pub fn observe(&mut self, outcome: Result<(), Failure>) {
        match &outcome {
            Err(failure) if !self.is_failing => warn!(event = self.event, "{}", failure.message),
            Ok(()) if self.is_failing => info!(event = self.event, "it works again"),
            _ => {}
        }
        self.is_failing = outcome.is_err();
    }
}
