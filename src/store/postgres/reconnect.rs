//! Spares a database that is down an attempt to connect for each transaction.

use std::time::{Duration, Instant};

use crate::result::Failure;

/// For this long after a failure to connect, transactions get the same failure without another attempt.
const DELAY: Duration = Duration::from_millis(250);

/// The attempts of all of a store's connections, which may overlap.
#[derive(Default)]
pub struct Attempts {
    connected: Option<Instant>,
    failed: Option<(Instant, Failure)>,
}

impl Attempts {
    /// The failure to give in place of another attempt.
    pub fn recent_failure(&self, now: Instant) -> Option<Failure> {
        let (ended, failure) = self.failed.as_ref()?;
        (now < *ended + DELAY).then(|| failure.clone())
    }

    pub fn succeeded(&mut self, now: Instant) {
        self.connected = Some(now);
        self.failed = None;
    }

    /// If another attempt has succeeded since this one began, the database is back, and the failure is out of date.
    pub fn failed(&mut self, began: Instant, now: Instant, failure: &Failure) {
        if self.connected.is_none_or(|connected| connected < began) {
            self.failed = Some((now, failure.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::result::Code;

    #[test]
    fn a_failure_is_repeated_for_a_while_unless_another_connection_has_got_through() {
        let start = Instant::now();
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        let failure = Code::STORE_UNAVAILABLE.because("it is starting up");
        let mut attempts = Attempts::default();
        attempts.failed(at(0), at(10), &failure);
        assert!(attempts.recent_failure(at(259)).is_some());
        assert!(attempts.recent_failure(at(260)).is_none());

        attempts.succeeded(at(20));
        assert!(attempts.recent_failure(at(21)).is_none());
        attempts.failed(at(15), at(25), &failure);
        assert!(attempts.recent_failure(at(26)).is_none());
        attempts.failed(at(30), at(35), &failure);
        assert!(attempts.recent_failure(at(36)).is_some());
    }
}
