//! The time that a flow has to undo its steps, past any deadline.

use std::sync::OnceLock;
use std::time::Duration;

use tokio::time::Instant;

/// How long all of a flow's undos together may wait and be retried.
const SHARED_TIME: Duration = Duration::from_secs(60);
/// How long an undo has to start, once the others have used up the shared time.
const TIME_TO_START: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// It begins to pass when it is first used.
#[derive(Default)]
pub struct UndoTime(OnceLock<Instant>);

impl UndoTime {
    fn end(&self) -> Instant {
        *self.0.get_or_init(|| Instant::now() + SHARED_TIME)
    }

    /// The deadline of an undo that begins now. It leaves room for one whole attempt, however long the others took.
    pub fn deadline(&self, attempt_timeout: Duration) -> Instant {
        self.end().max(Instant::now() + TIME_TO_START) + attempt_timeout
    }

    /// Does `work`, and again after a pause for as long as it `was_refused` and there is time.
    pub async fn persist<T, Work: Future<Output = T>>(
        &self,
        work: impl Fn() -> Work,
        was_refused: impl Fn(&T) -> bool,
    ) -> T {
        let end = self.end();
        let mut pause = FIRST_PAUSE;
        loop {
            let outcome = work().await;
            if !was_refused(&outcome) || Instant::now() + pause > end {
                return outcome;
            }
            tokio::time::sleep(pause).await;
            pause = MAX_PAUSE.min(pause * 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn an_undo_gets_one_whole_try_after_the_shared_time_is_used_up() {
        let time = UndoTime(Instant::now().into());
        let timeout = Duration::from_secs(300);
        assert!(time.deadline(timeout) > Instant::now() + timeout);
        let tries = Cell::new(0);
        let work = || async { tries.set(tries.get() + 1) };
        time.persist(work, |()| true).await;
        assert_eq!(tries.get(), 1);
    }
}
