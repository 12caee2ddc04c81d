//! Admits one call's connections, up to its limit, and passes each to its host or to the service behind its egress
//! port.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use sandbox_runner::{Destination, EgressPorts, Request};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::context::{CallContext, Traffic};
use super::refusal::Refusal;
use super::service::Service;
use super::{http, proxy, relay};
use crate::base::limits::Limit;
use crate::base::mask::Mask;
use crate::manifest::hosts::Target;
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
            while let Some(request) = egress_ports.next().await {
                acceptor.context.spawn(Arc::clone(&acceptor).admit(request));
                // A flood of connections must not keep other work from this thread.
                tokio::task::yield_now().await;
            }
        });
    }

    pub async fn close(&self, has_succeeded: bool, stop: impl Future) -> Traffic {
        self.0.context.close(has_succeeded, stop).await
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.0.context.cancel();
    }
}

impl Acceptor {
    /// Serves `request`, or refuses it if the call is at its limit.
    async fn admit(self: Arc<Self>, request: Request) {
        let permit = self.connections.try_acquire();
        let waiting = self.waiting.try_acquire();
        if permit.is_err() {
            self.context.flows.close_idlest();
        }
        let permit = match permit {
            Err(_) if waiting.is_ok() => timeout(PERMIT_TIMEOUT, self.connections.acquire())
                .await
                .ok()
                .and_then(Result::ok),
            permit => permit.ok(),
        };
        if permit.is_some() {
            drop(waiting);
            return self.serve(request).await;
        }
        let refusal = self.over_limit();
        self.context.report(&refusal);
        let speaks_http =
            |port: u8| !matches!(self.services.get(usize::from(port)), Some(Service::Tcp(_)));
        match request {
            Request::Connection(Destination::Port(port), dial)
                if waiting.is_ok() && speaks_http(port) =>
            {
                if let Ok(stream) = dial.accept().await {
                    let refuse =
                        http::serve(&self.context, stream, |_| async { Err(refusal.clone()) });
                    let _ = timeout(PERMIT_TIMEOUT, refuse).await;
                }
            }
            Request::Connection(_, dial) => dial.refuse(refusal.errno),
            Request::Datagrams(.., flow) => flow.refuse(refusal.errno),
        }
    }

    /// Returns when the connection has closed. What leads nowhere is dropped, which refuses it.
    async fn serve(&self, request: Request) {
        let context = &self.context;
        match request {
            Request::Connection(Destination::Port(port), dial) => {
                match self.services.get(usize::from(port)) {
                    Some(Service::Tcp(server)) => relay::to_client(context, server, dial).await,
                    Some(service) => {
                        let Ok(stream) = dial.accept().await else {
                            return;
                        };
                        let stream = context.count_bytes(stream);
                        match service {
                            Service::Proxy => proxy::serve(context, &self.services, stream).await,
                            service => service.serve_http(context, stream).await,
                        }
                    }
                    None => {}
                }
            }
            Request::Connection(Destination::Host(host, port), dial) => {
                if let Some(target) = Target::of(&host, port) {
                    relay::to_host(context, &target, dial).await;
                }
            }
            Request::Datagrams(host, port, flow) => {
                if let Some(target) = Target::of(&host, port) {
                    relay::datagrams(context, &target, flow).await;
                }
            }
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
