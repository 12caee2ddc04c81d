//! What can end a call from outside: its caller cancels it, or the deadline of a parent call passes.

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::base::clock;
use crate::result::{Code, Failure};

#[derive(Clone, Copy)]
pub struct Interrupt<'a> {
    pub cancel: &'a CancellationToken,
    pub deadline: Option<Instant>,
}

impl Interrupt<'_> {
    pub fn time_left(self) -> Option<Duration> {
        self.deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    pub fn is_overdue(self) -> bool {
        self.time_left() == Some(Duration::ZERO)
    }

    /// Refuses to go on towards starting the skill, if the call is overdue or cancelled.
    pub fn check(self) -> Result<(), Failure> {
        if self.is_overdue() {
            Err(overdue())
        } else if self.cancel.is_cancelled() {
            Err(cancelled_early())
        } else {
            Ok(())
        }
    }

    /// Awaits a step that comes before the skill starts, and drops it if the call is interrupted first.
    pub async fn guard<T>(
        self,
        step: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        self.check()?;
        tokio::select! {
            biased;
            () = self.cancel.cancelled() => Err(cancelled_early()),
            done = step => done,
            () = clock::until(self.deadline) => Err(overdue()),
        }
    }
}

pub fn cancelled_early() -> Failure {
    Code::CANCELLED.because("the call was cancelled before the skill started")
}

fn overdue() -> Failure {
    Code::TIMEOUT.because("the deadline passed before the skill could start")
}
