//! SIGINT and SIGTERM, as something to wait for. Any other fatal signal ends this process at once,
//! and the sandbox with it.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use signal_hook::consts::{SIGINT, SIGTERM};

pub struct Signals {
    /// Readable from the first signal on: it is never drained.
    wakeup: UnixStream,
    last: Arc<AtomicUsize>,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let (wakeup, notify) = UnixStream::pair()?;
        wakeup.set_nonblocking(true)?;
        let last = Arc::default();
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(signal, Arc::clone(&last), signal as usize)?;
            signal_hook::low_level::pipe::register(signal, notify.try_clone()?)?;
        }
        Ok(Self { wakeup, last })
    }

    /// The signal that came, if one has.
    pub fn caught(&self) -> Option<u8> {
        u8::try_from(self.last.load(Ordering::SeqCst))
            .ok()
            .filter(|signal| *signal != 0)
    }

    /// Completes when a signal comes, or when signals can no longer be watched.
    pub async fn wait(&self) {
        if self.caught().is_none()
            && let Ok(wakeup) = self
                .wakeup
                .try_clone()
                .and_then(tokio::net::UnixStream::from_std)
        {
            let _ = wakeup.readable().await;
        }
    }

    /// Wraps `source` so that its reads fail once a signal has come. `source` must not buffer, as its descriptor is
    /// polled.
    pub fn interruptible<'a>(&'a self, source: impl Read + AsFd + 'a) -> impl Read + 'a {
        InterruptibleReader {
            source,
            wakeup: &self.wakeup,
        }
    }
}

struct InterruptibleReader<'a, R> {
    source: R,
    wakeup: &'a UnixStream,
}

impl<R: Read + AsFd> Read for InterruptibleReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut sources =
            [self.wakeup.as_fd(), self.source.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut sources, PollTimeout::NONE)?;
        if sources[0].any() != Some(false) {
            return Err(io::Error::other("interrupted by a signal"));
        }
        self.source.read(buffer)
    }
}
