//! The HTTP front end's socket: binding it, accepting connections, TLS, and shutting down.

use std::fmt::{self, Display};
use std::fs::{self, Permissions};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::Request;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::task::TaskTracker;
use tower_service::Service;
use tracing::{info, warn};

use super::auth::{self, Auth};
use super::connections::{Connection, Connections};
use super::mcp::ToolMode;
use super::server::Server;
use super::slow_readers::Paced;
use super::{http, jobs, systemd, tls, triggers};
use crate::base::sync::offload;
use crate::result::{Code, Failure};

/// How many connections may wait in the kernel until the server has a place for them.
const BACKLOG: u16 = 2048;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How long the kernel keeps bytes that a peer does not take, even after the connection is closed.
const SEND_TIMEOUT_MS: u32 = 30_000;
/// How long the last responses have to go out, once every call has ended.
const LINGER: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

pub struct Options {
    pub address: Address,
    /// A chain of certificates and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub no_auth: bool,
    /// For the route `/mcp`.
    pub tool_mode: ToolMode,
}

enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

trait Socket: AsyncRead + AsyncWrite + AsFd + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + AsFd + Send + Unpin> Socket for T {}

/// Returns once the server has been told to stop, and has drained.
pub async fn serve(server: Arc<Server>, options: Options) -> Result<(), Failure> {
    let is_remote = matches!(options.address, Address::Tcp(address) if !address.ip().to_canonical().is_loopback());
    if options.no_auth && is_remote {
        return Err(Code::INVALID_CONFIG.because(format!(
            "--no-auth is for loopback only, and {} is not that",
            options.address
        )));
    }
    let tls = options
        .tls
        .as_ref()
        .map(|(chain, key)| tls::acceptor(chain, key))
        .transpose()
        .map_err(|message| Code::INVALID_CONFIG.because(message))?;
    let listener = Listener::bind(&options.address).await;
    let (listener, address) = listener.map_err(|error| {
        Code::INVALID_CONFIG.because(format!("cannot listen on {}: {error}", options.address))
    })?;
    let (auth, token_file) = if options.no_auth {
        (Auth::Disabled, None)
    } else {
        let server = Arc::clone(&server);
        let token_file = offload(move || auth::ensure_first_token(&server)).await?;
        (Auth::Required(Default::default()), token_file)
    };
    let scheme = if tls.is_some() { "https" } else { "http" };
    log_listening(scheme, &address, token_file.as_deref());
    if is_remote && tls.is_none() {
        warn!(
            event = "no_tls",
            "tokens will cross the network in the clear; see --tls-cert"
        );
    }

    let checks_host = matches!(listener, Listener::Tcp(_));
    let router = http::router(&server, auth, checks_host, scheme, options.tool_mode);
    let triggers = tokio::spawn(triggers::run(Arc::clone(&server)));
    tokio::spawn(jobs::work_without_redis(Arc::clone(&server)));
    tokio::spawn(systemd::notify(Arc::clone(&server)));
    let connections = accept_until_closing(&server, listener, tls, router).await;
    server.drain(async { _ = triggers.await }).await;
    let _ = timeout(LINGER, connections.wait()).await;
    Ok(())
}

fn log_listening(scheme: &str, address: &Address, token_file: Option<&Path>) {
    let url = match address {
        Address::Tcp(address) => format!("{scheme}://{address}"),
        Address::Unix(_) => address.to_string(),
    };
    let token_file = token_file.map(|file| file.display().to_string());
    let hint = match &token_file {
        Some(file) => format!("; an admin's token is in {file}"),
        None => String::new(),
    };
    info!(
        event = "listening",
        url, token_file, "listening on {url}{hint}"
    );
}

/// Serves each connection in a task of its own. Once the server is closing, closes the socket and returns those tasks.
async fn accept_until_closing(
    server: &Arc<Server>,
    listener: Listener,
    tls: Option<TlsAcceptor>,
    router: Router,
) -> TaskTracker {
    let tasks = TaskTracker::new();
    let connections = Connections::new(server.capacity.connections);
    let accept = async || {
        let socket = listener.accept().await?;
        io::Result::Ok((socket, connections.add().await))
    };
    while let Some(accepted) = server.closing.run_until_cancelled(accept()).await {
        // Most likely the process is out of descriptors, until a connection ends.
        let Ok((socket, place)) = accepted else {
            sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let replaced = place.replaced.clone();
        let served = serve_connection(
            Arc::clone(server),
            socket,
            place,
            tls.clone(),
            router.clone(),
        );
        tasks.spawn(replaced.run_until_cancelled_owned(served));
    }
    tasks.close();
    tasks
}

/// Passes each request to `router`. An error here is the peer's doing, and ends only its connection.
async fn serve_connection(
    server: Arc<Server>,
    socket: Box<dyn Socket>,
    place: Arc<Connection>,
    tls: Option<TlsAcceptor>,
    router: Router,
) -> Option<()> {
    let request_timeout = server.config().ok()?.serve.request_timeout;
    let holds_up_others = || {
        let caller = place.caller();
        caller.is_some_and(|caller| server.memory.is_hogged_by(&caller))
    };
    let stream = Paced::new(socket, request_timeout, holds_up_others);
    let stream = match tls {
        Some(tls) => Either::Left(
            timeout(request_timeout, tls.accept(stream))
                .await
                .ok()?
                .ok()?,
        ),
        None => Either::Right(stream),
    };
    let mut builder = hyper::server::conn::http1::Builder::new();
    // With `writev`, hyper keeps an answer's own bytes until they are written, so they stay counted. Otherwise it copies.
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(request_timeout)
        .max_buf_size(MAX_HEAD_BYTES)
        .writev(true);
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(Arc::clone(&place));
        router.clone().call(request)
    });
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    if server
        .closing
        .run_until_cancelled(&mut connection)
        .await
        .is_none()
    {
        connection.as_mut().graceful_shutdown();
        connection.await.ok()?;
    }
    Some(())
}

impl Listener {
    /// Returns the address with its real port.
    async fn bind(address: &Address) -> io::Result<(Self, Address)> {
        match address {
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address).await?;
                rustix::net::listen(&listener, BACKLOG.into())?;
                listener
                    .local_addr()
                    .map(|address| (Self::Tcp(listener), Address::Tcp(address)))
            }
            Address::Unix(path) => {
                let is_socket = path
                    .symlink_metadata()
                    .is_ok_and(|status| status.file_type().is_socket());
                // Removes a socket that a killed server has left behind.
                if is_socket
                    && std::os::unix::net::UnixStream::connect(path)
                        .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
                {
                    fs::remove_file(path)?;
                }
                // Nobody can connect before `listen`, so the mode is set in time.
                let socket = tokio::net::UnixSocket::new_stream()?;
                socket.bind(path)?;
                fs::set_permissions(path, Permissions::from_mode(0o600))?;
                Ok((
                    Self::Unix(socket.listen(BACKLOG.into())?, path.clone()),
                    address.clone(),
                ))
            }
        }
    }

    async fn accept(&self) -> io::Result<Box<dyn Socket>> {
        Ok(match self {
            Self::Unix(listener, _) => Box::new(listener.accept().await?.0),
            Self::Tcp(listener) => {
                let (stream, _) = listener.accept().await?;
                let _ = stream.set_nodelay(true);
                let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, SEND_TIMEOUT_MS);
                Box::new(stream)
            }
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            let _ = fs::remove_file(path);
        }
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(written: &str) -> Result<Self, Self::Err> {
        if let Some(path) = written.strip_prefix("unix:") {
            return Ok(Self::Unix(path.into()));
        }
        if written.contains('/') && !written.contains("://") {
            return Ok(Self::Unix(written.into()));
        }
        let found = written.trim_start_matches(':').parse::<u16>().map_or_else(
            |_| written.to_socket_addrs(),
            |port| ("127.0.0.1", port).to_socket_addrs(),
        );
        let address = found
            .ok()
            .and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
        address
            .map(Self::Tcp)
            .ok_or("write it as 8080, 127.0.0.1:8080 or unix:/run/sandbox.sock")
    }
}

impl Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(formatter),
            Self::Unix(path) => write!(formatter, "unix:{}", path.display()),
        }
    }
}
