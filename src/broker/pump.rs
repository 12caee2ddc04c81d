//! Copies bytes both ways between a program and a server. If either side breaks off, the other is reset: an orderly end
//! would make what was cut look whole.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::context::{CallContext, Counted};
use super::http::Stream;

const BUFFER: usize = 16 << 10;
/// How long a program has to take the answer of a server that has gone. It may be blocked in sending, and never read.
const LAST_ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// A connection to a server.
pub enum Upstream {
    Direct(TcpStream),
    /// Through the operator's proxy.
    Tunnel(Box<dyn Stream>),
}

/// Returns when both directions have ended, or one has failed. `early` is what has been read from `program` already.
pub async fn pump(context: &CallContext, mut program: Counted, early: &[u8], server: Upstream) {
    let uploads = &context.uploads;
    let (from_program, to_program) = split(&mut program);
    let ends = (early.chain(from_program), to_program);
    let copied = match server {
        Upstream::Tunnel(stream) => copy_both(uploads, ends, split(stream), |_| ()).await,
        Upstream::Direct(mut stream) => {
            // Until all of the program's bytes have gone, closing resets the connection, even if this process is
            // killed.
            let _ = set_socket_linger(&stream, Some(Duration::ZERO));
            copy_both(uploads, ends, stream.split(), |to_server| {
                _ = set_socket_linger(to_server.as_ref(), None)
            })
            .await
        }
    };
    if copied.is_err() {
        let _ = program.into_inner().into_inner().set_zero_linger();
    }
}

async fn copy_both<W: AsyncWrite + Unpin>(
    uploads: &TaskTracker,
    (mut from_program, mut to_program): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    (mut from_server, mut to_server): (impl AsyncRead + Unpin, W),
    when_all_sent: impl FnOnce(&W),
) -> io::Result<()> {
    // The kernel reports a reset only once. If a write gets that report, a read sees an orderly end.
    let was_reset = AtomicBool::new(false);
    // The inner error is the server's. A server may answer and close early, and that answer must still be passed on.
    let outward = async {
        let _upload = uploads.token();
        let mut buffer = vec![0; BUFFER];
        loop {
            let length = from_program.read(&mut buffer).await?;
            if length == 0 {
                when_all_sent(&to_server);
                // The server may have gone, which the other direction then shows.
                let _ = to_server.shutdown().await;
                return io::Result::Ok(Ok(()));
            } else if let Err(error) = to_server.write_all(&buffer[..length]).await {
                // A broken pipe shows that the server's own orderly end came first.
                was_reset.store(error.kind() != ErrorKind::BrokenPipe, Ordering::Relaxed);
                return Ok(Err(error));
            }
        }
    };
    let inward = async {
        copy(&mut from_server, &mut to_program).await?;
        if was_reset.load(Ordering::Relaxed) {
            return Err(ErrorKind::ConnectionReset.into());
        }
        to_program.shutdown().await
    };
    let mut outward = pin!(outward);
    let mut inward = pin!(inward);
    tokio::select! {
        sent = &mut outward => match sent? {
            Ok(()) => inward.await,
            Err(error) => {
                let _ = timeout(LAST_ANSWER_TIMEOUT, inward).await;
                Err(error)
            }
        },
        received = &mut inward => {
            received?;
            outward.await?
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{Interest, duplex};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn an_answer_that_a_reset_cut_gets_no_orderly_end() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        // Either direction may be the first to hear of the reset.
        for _ in 0..32 {
            let mut upstream = TcpStream::connect(address).await.unwrap();
            let (mut server, _) = listener.accept().await.unwrap();
            server.write_all(b"cut").await.unwrap();
            server.set_zero_linger().unwrap();
            drop(server);
            upstream.ready(Interest::ERROR).await.unwrap();

            let (mut program, mut to_program) = duplex(64);
            let ends = (&b"more"[..], &mut to_program);
            let copied = copy_both(&TaskTracker::new(), ends, upstream.split(), |_| ()).await;
            assert!(copied.is_err());
            let mut answer = Vec::new();
            assert!(program.read_to_end(&mut answer).now_or_never().is_none());
            assert_eq!(answer, b"cut");
        }
    }
}
