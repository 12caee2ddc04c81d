//! Logging and waiting, for a loop that tries again after each error.

use std::time::Duration;

use tracing::{info, warn};

const FIRST_DELAY: Duration = Duration::from_millis(250);
const MAX_DELAY: Duration = Duration::from_secs(30);

/// Logs an error unless it repeats the last, and the first success after it.
pub struct ErrorLog {
    event: &'static str,
    /// The schedule, trigger or output that the loop is for.
    name: Option<String>,
    last: Option<String>,
    failures: u32,
}

impl ErrorLog {
    pub fn new(event: &'static str, name: Option<&str>) -> Self {
        Self {
            event,
            name: name.map(String::from),
            last: None,
            failures: 0,
        }
    }

    /// Returns how long to wait before the next try. That doubles with each failure in a row.
    pub fn failed(&mut self, message: String) -> Duration {
        if self.last.as_ref() != Some(&message) {
            warn!(
                event = self.event,
                name = self.name,
                "{}{message}",
                self.prefix()
            );
        }
        self.last = Some(message);
        let delay = FIRST_DELAY.saturating_mul(2u32.saturating_pow(self.failures));
        self.failures = self.failures.saturating_add(1);
        delay.min(MAX_DELAY)
    }

    pub fn succeeded(&mut self) {
        if self.last.take().is_some() {
            info!(
                event = self.event,
                name = self.name,
                "{}it works again",
                self.prefix()
            );
        }
        self.failures = 0;
    }

    pub fn is_failing(&self) -> bool {
        self.last.is_some()
    }

    fn prefix(&self) -> String {
        self.name
            .as_ref()
            .map(|name| format!("{name}: "))
            .unwrap_or_default()
    }
}
