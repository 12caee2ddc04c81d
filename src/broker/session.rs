//! Accepts one call's connections, up to its limit, and passes each to the service behind its egress port.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use sandbox_runner::EgressPorts;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::context::{CallContext, Traffic};
use super::refusal::Refusal;
use super::service::Service;
use super::{http, proxy};
use crate::base::limits::Limit;
use crate::base::mask::Mask;
use crate::policy::granted::Granted;

/// How long a connection that is over the limit waits for a permit. A program may close one connection and open the
/// next before we have seen the first close.
const PERMIT_TIMEOUT: Duration = Duration::from_millis(250);
/// The most connections that wait for a permit, or are being told that there is none.
const MAX_WAITING: usize = 32;

/// Dropping it closes every connection.
pub struct Session(Arc<Acceptor>);

struct Acceptor {
    context: Arc<CallContext>,
    services: Vec<Service>,
    max_connections: u64,
    connections: Semaphore,
    waiting: Semaphore,
}

impl Session {
    pub fn new(services: Vec<Service>, granted: &Granted, owner: &str, mask: Mask) -> Self {
        let max_connections = granted.limits.amount(Limit::Connections);
        Self(Arc::new(Acceptor {
            context: Arc::new(CallContext::new(granted, owner, mask)),
            services,
            max_connections,
            connections: Semaphore::new(max_connections as usize),
            waiting: Semaphore::new(MAX_WAITING),
        }))
    }

    /// Serves the egress ports of a program that has just started.
    pub fn open(&self, mut egress_ports: EgressPorts) {
        let acceptor = Arc::clone(&self.0);
        self.0.context.start_clock();
        self.0.context.spawn(async move {
            while let Some((port, stream)) = egress_ports.accept().await {
                acceptor
                    .context
                    .spawn(Arc::clone(&acceptor).admit(port, stream));
                // A flood of connections must not keep other work from this thread.
                tokio::task::yield_now().await;
            }
        });
    }

    pub async fn close(&self) -> Traffic {
        self.0.context.close().await
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.0.context.cancel();
    }
}

impl Acceptor {
    /// Serves a connection to the egress port with the index `port`, or refuses it if the call is at its limit.
    async fn admit(self: Arc<Self>, port: u8, stream: TcpStream) {
        let service = self.services.get(usize::from(port));
        let permit = self.connections.try_acquire();
        let waiting = self.waiting.try_acquire();
        let permit = match permit {
            Err(_) if waiting.is_ok() => timeout(PERMIT_TIMEOUT, self.connections.acquire())
                .await
                .ok()
                .and_then(Result::ok),
            permit => permit.ok(),
        };
        if permit.is_some() {
            drop(waiting);
            return self.serve(service, stream).await;
        }
        let refusal = self.over_limit();
        self.context.report(&refusal);
        if waiting.is_ok() && !matches!(service, Some(Service::Tcp(_))) {
            let refuse = http::serve(&self.context, stream, |_| async { Err(refusal.clone()) });
            let _ = timeout(PERMIT_TIMEOUT, refuse).await;
        }
    }

    /// Returns when the connection has closed.
    async fn serve(&self, service: Option<&Service>, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let stream = self.context.count_bytes(stream);
        match service {
            Some(Service::Proxy) => proxy::serve(&self.context, &self.services, stream).await,
            Some(service) => service.serve_client(&self.context, stream).await,
            None => {}
        }
    }

    fn over_limit(&self) -> Refusal {
        let limit = self.max_connections;
        let message = format!(
            "the skill already has its limit of {limit} connections open, or waiting for a server"
        );
        let flag = format!("--connections {}", limit.max(1) * 2);
        Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message).denies(
            "connections",
            limit.to_string(),
            Some(flag),
        )
    }
}
