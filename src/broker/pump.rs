//! Copies bytes both ways between a program and a server.

use std::io;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::net::TcpStream;

use super::context::CallContext;
use super::http::Stream;

/// A connection to a server.
pub enum Upstream {
    Direct(TcpStream),
    /// Through the operator's proxy.
    Tunnel(Box<dyn Stream>),
}

/// Returns when both directions have ended, or one has failed.
pub async fn pump(
    context: &CallContext,
    program: impl AsyncRead + AsyncWrite,
    server: Upstream,
) -> io::Result<()> {
    match server {
        Upstream::Tunnel(stream) => copy_both(context, program, split(stream), |_| Ok(())).await,
        Upstream::Direct(mut stream) => {
            // Until all of the program's bytes have gone, closing resets the connection. An orderly end would make a cut
            // upload look whole.
            set_socket_linger(&stream, Some(Duration::ZERO))?;
            copy_both(context, program, stream.split(), |to_server| {
                Ok(set_socket_linger(to_server.as_ref(), None)?)
            })
            .await
        }
    }
}

async fn copy_both<W: AsyncWrite + Unpin>(
    context: &CallContext,
    program: impl AsyncRead + AsyncWrite,
    (mut from_server, mut to_server): (impl AsyncRead + Unpin, W),
    when_all_sent: impl FnOnce(&W) -> io::Result<()>,
) -> io::Result<()> {
    let (mut from_program, mut to_program) = split(program);
    let outward = async {
        let _upload = context.uploads.token();
        copy(&mut from_program, &mut to_server).await?;
        when_all_sent(&to_server)?;
        to_server.shutdown().await
    };
    let inward = async {
        copy(&mut from_server, &mut to_program).await?;
        to_program.shutdown().await
    };
    tokio::try_join!(outward, inward).map(drop)
}
