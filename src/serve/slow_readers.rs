//! Cuts off a client that does not read what it asked for, so that the memory of its answer is freed.

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// A client must take at least this much in each period that the server has more for it.
const MIN_BYTES_PER_PERIOD: usize = 16 << 10;

/// A socket whose writes fail once its peer is too slow.
pub struct Paced<S, F> {
    socket: S,
    period: Duration,
    /// Whether others are waiting for the memory that this client holds. Then one period is all that it gets.
    holds_up_others: F,
    /// From a write that had to wait, until all has been written.
    backlog: Option<Backlog>,
}

struct Backlog {
    period_end: Pin<Box<Sleep>>,
    written: usize,
}

impl<S, F> Paced<S, F> {
    pub fn new(socket: S, period: Duration, holds_up_others: F) -> Self {
        Self {
            socket,
            period,
            holds_up_others,
            backlog: None,
        }
    }
}

impl<S: AsyncWrite + AsFd + Unpin, F: Fn() -> bool + Unpin> AsyncWrite for Paced<S, F> {
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffers: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let polled = Pin::new(&mut this.socket).poll_write_vectored(context, buffers);
        if let Poll::Ready(written) = polled {
            if let (Some(backlog), Ok(bytes)) = (&mut this.backlog, &written) {
                backlog.written += bytes;
            }
            return Poll::Ready(written);
        }
        let backlog = this.backlog.get_or_insert_with(|| Backlog {
            period_end: Box::pin(sleep(this.period)),
            written: 0,
        });
        ready!(backlog.period_end.as_mut().poll(context));
        // The kernel calls a socket writable only once a third of its buffer is free, which may be megabytes. A write
        // shows what the peer has really taken.
        let bytes = rustix::io::writev(&this.socket, buffers).unwrap_or(0);
        let is_all = bytes == buffers.iter().map(|buffer| buffer.len()).sum::<usize>();
        let is_slow = !is_all && backlog.written + bytes < MIN_BYTES_PER_PERIOD;
        if is_slow || (this.holds_up_others)() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        this.backlog = None;
        if bytes == 0 {
            return Pin::new(this).poll_write_vectored(context, buffers);
        }
        Poll::Ready(Ok(bytes))
    }

    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// Both HTTP and TLS flush the socket only when they have nothing left to write.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.backlog = None;
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

impl<S: AsyncRead + Unpin, F: Unpin> AsyncRead for Paced<S, F> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}
