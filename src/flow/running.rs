//! The steps that are running.

use std::collections::VecDeque;
use std::pin::pin;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

pub struct Running<Step: Future> {
    steps: FuturesUnordered<Step>,
    /// The outputs of the steps that ended during [`Self::alongside`].
    ended: VecDeque<Step::Output>,
}

impl<Step: Future> Running<Step> {
    pub fn new() -> Self {
        Self {
            steps: FuturesUnordered::new(),
            ended: VecDeque::new(),
        }
    }

    pub fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    /// How many steps [`Self::next`] has yet to return.
    pub fn len(&self) -> usize {
        self.steps.len() + self.ended.len()
    }

    pub async fn next(&mut self) -> Option<Step::Output> {
        match self.ended.pop_front() {
            Some(output) => Some(output),
            None => self.steps.next().await,
        }
    }

    /// Waits for `work`, and keeps the steps going meanwhile. Otherwise a wait for the store would leave their pipes
    /// unread, and they would run into their timeouts.
    pub async fn alongside<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                done = &mut work => return done,
                Some(output) = self.steps.next() => self.ended.push_back(output),
            }
        }
    }
}
