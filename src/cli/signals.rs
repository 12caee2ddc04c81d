//! A signal that would end the command, as something to wait for.

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio_util::sync::CancellationToken;

use crate::base::signals;
use crate::result::{Code, Failure};

/// What a shell adds to the number of a fatal signal.
pub const SIGNALED: u8 = 128;

static SIGNALS: OnceLock<Signals> = OnceLock::new();

pub struct Signals {
    /// Its other end is closed at the first signal, which wakes whoever polls it.
    wakeup: PipeReader,
    came: CancellationToken,
    first: Arc<OnceLock<u8>>,
}

impl Signals {
    /// From now on no signal ends the command by itself, so the command must look for one wherever it waits.
    pub fn catch() -> io::Result<&'static Self> {
        if let Some(signals) = Self::current() {
            return Ok(signals);
        }
        let (wakeup, notify) = io::pipe()?;
        let signals = Self {
            wakeup,
            came: CancellationToken::new(),
            first: Arc::default(),
        };
        let came = signals.came.clone();
        let first = Arc::clone(&signals.first);
        let mut notify = Some(notify);
        signals::on_fatal(move |signal| {
            let _ = first.set(signal as u8);
            came.cancel();
            drop(notify.take());
        })?;
        Ok(SIGNALS.get_or_init(|| signals))
    }

    /// `None` if this command leaves signals to end it.
    pub fn current() -> Option<&'static Self> {
        SIGNALS.get()
    }

    /// The first signal that came, if one has.
    pub fn caught(&self) -> Option<u8> {
        self.first.get().copied()
    }

    /// Fails once a signal has come. A command that makes many calls asks this after each.
    pub fn check(&self) -> Result<(), Failure> {
        match self.caught() {
            Some(_) => Err(Code::CANCELLED.because("a signal stopped the command")),
            None => Ok(()),
        }
    }

    /// Completes when a signal comes.
    pub async fn wait(&self) {
        self.came.cancelled().await;
    }

    /// Blocks until `stream` is ready for `event`. After a signal it waits only for `grace`, and then fails.
    pub fn wait_until_ready(
        &self,
        stream: BorrowedFd,
        event: PollFlags,
        grace: PollTimeout,
    ) -> io::Result<()> {
        let mut both = [
            PollFd::new(stream, event),
            PollFd::new(self.wakeup.as_fd(), PollFlags::POLLIN),
        ];
        poll_through_signals(&mut both, PollTimeout::NONE)?;
        if both[0].any() == Some(false) && poll_through_signals(&mut both[..1], grace)? == 0 {
            return Err(io::Error::other("it was stalled when a signal came"));
        }
        Ok(())
    }

    /// Wraps `source` so that its reads fail once a signal has come. `source` must not buffer, as its descriptor is
    /// polled.
    pub fn interruptible<'a>(&'a self, source: impl Read + AsFd + 'a) -> impl Read + 'a {
        InterruptibleReader {
            source,
            signals: self,
        }
    }
}

fn poll_through_signals(streams: &mut [PollFd], timeout: PollTimeout) -> nix::Result<i32> {
    loop {
        match poll(streams, timeout) {
            Err(Errno::EINTR) => {}
            polled => return polled,
        }
    }
}

struct InterruptibleReader<'a, R> {
    source: R,
    signals: &'a Signals,
}

impl<R: Read + AsFd> Read for InterruptibleReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.signals
            .wait_until_ready(self.source.as_fd(), PollFlags::POLLIN, PollTimeout::ZERO)?;
        self.signals.check().map_err(io::Error::other)?;
        self.source.read(buffer)
    }
}
