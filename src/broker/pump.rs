//! Copies bytes both ways between a program and a server. If either side breaks off, the other is reset: an orderly end
//! would make what was cut look whole.

use std::io;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::net::TcpStream;

use super::context::{CallContext, Counted};
use super::http::Stream;

const BUFFER: usize = 16 << 10;

/// A connection to a server.
pub enum Upstream {
    Direct(TcpStream),
    /// Through the operator's proxy.
    Tunnel(Box<dyn Stream>),
}

/// Returns when both directions have ended, or one has failed. `early` is what has been read from `program` already.
pub async fn pump(context: &CallContext, mut program: Counted, early: &[u8], server: Upstream) {
    let (from_program, to_program) = split(&mut program);
    let ends = (early.chain(from_program), to_program);
    let copied = match server {
        Upstream::Tunnel(stream) => copy_both(context, ends, split(stream), |_| ()).await,
        Upstream::Direct(mut stream) => {
            // Until all of the program's bytes have gone, closing resets the connection, even if this process is
            // killed.
            let _ = set_socket_linger(&stream, Some(Duration::ZERO));
            copy_both(context, ends, stream.split(), |to_server| {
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
    context: &CallContext,
    (mut from_program, mut to_program): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    (mut from_server, mut to_server): (impl AsyncRead + Unpin, W),
    when_all_sent: impl FnOnce(&W),
) -> io::Result<()> {
    // The inner error is the server's. A server may answer and close early, and that answer must still be passed on.
    let outward = async {
        let _upload = context.uploads.token();
        let mut buffer = vec![0; BUFFER];
        loop {
            let length = from_program.read(&mut buffer).await?;
            if length == 0 {
                when_all_sent(&to_server);
                // The server may have gone, which the other direction then shows.
                let _ = to_server.shutdown().await;
                return io::Result::Ok(Ok(()));
            } else if let Err(error) = to_server.write_all(&buffer[..length]).await {
                return Ok(Err(error));
            }
        }
    };
    let inward = async {
        copy(&mut from_server, &mut to_program).await?;
        to_program.shutdown().await
    };
    let (sent, ()) = tokio::try_join!(outward, inward)?;
    sent
}
