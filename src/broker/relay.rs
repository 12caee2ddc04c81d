//! Relays bytes and datagrams between a program and a server. The program learns what became of the supervisor's own
//! attempt to reach that server, so a dead device does not look alive.

use std::io;
use std::sync::Arc;

use futures_util::TryFutureExt;
use nix::libc;
use sandbox_runner::{Dial, Flow};
use tokio::io::Interest;

use super::context::CallContext;
use super::dial::not_reached;
use super::proxy::open_tunnel;
use super::pump::{Upstream, pump};
use super::refusal::Refusal;
use crate::manifest::hosts::Target;

/// Only this port goes through the operator's proxy. Proxies refuse a tunnel to others, and a database's client would
/// not use one outside the sandbox either.
const HTTPS: u16 = 443;

pub async fn to_host(context: &Arc<CallContext>, target: &Target, dial: Dial) {
    if target.port == HTTPS {
        relay(context, target, dial, open_tunnel(context, target)).await;
    } else {
        relay(
            context,
            target,
            dial,
            context
                .dialer
                .connect_directly(target)
                .map_ok(Upstream::Direct),
        )
        .await;
    }
}

pub async fn to_client(context: &Arc<CallContext>, server: &Target, dial: Dial) {
    relay(
        context,
        server,
        dial,
        context
            .dialer
            .connect_trusted(server)
            .map_ok(Upstream::Direct),
    )
    .await;
}

async fn relay(
    context: &Arc<CallContext>,
    target: &Target,
    dial: Dial,
    connecting: impl Future<Output = Result<Upstream, Refusal>>,
) {
    let connected = tokio::select! {
        biased;
        connected = connecting => connected,
        () = dial.abandoned() => Err(not_reached(target, &io::Error::other("it had not answered when the program gave up"))),
    };
    let server = match connected {
        Ok(server) => server,
        Err(refusal) => {
            context.report(&refusal);
            return dial.refuse(refusal.errno);
        }
    };
    if let Ok(program) = dial.accept().await {
        pump(context, context.count_bytes(program), &[], server).await;
    }
}

pub async fn datagrams(context: &CallContext, target: &Target, flow: Flow) {
    let activity = context.flows.add();
    let refuse = |refusal: Refusal| {
        activity.note_answered();
        context.report(&refusal);
        flow.refuse(refusal.errno);
    };
    let server = match context.dialer.connect_udp(target).await {
        Ok(server) => server,
        Err(refusal) => return refuse(refusal),
    };
    let outward = async {
        let mut buffer = vec![0; Flow::BUFFER];
        while let Some(datagram) = flow.receive(&mut buffer).await {
            activity.note_sent();
            let mut sent = server.send(datagram).await;
            // That error is about an earlier datagram, and this one has not gone.
            if let Err(error) = &sent
                && error.raw_os_error() == Some(libc::ECONNREFUSED)
            {
                refuse(not_reached(target, error));
                sent = server.send(datagram).await;
            }
            match sent {
                Ok(length) => context.count_datagram(length, 0),
                Err(error) => refuse(not_reached(target, &error)),
            }
        }
    };
    let inward = async {
        let mut buffer = vec![0; Flow::BUFFER];
        loop {
            let receive = || {
                Ok(rustix::net::recv(&server, &mut buffer[..], rustix::net::RecvFlags::empty())?.0)
            };
            match server
                .async_io(Interest::READABLE | Interest::ERROR, receive)
                .await
            {
                Ok(length) => {
                    activity.note_answered();
                    context.count_datagram(0, length);
                    flow.deliver(&buffer[..length]);
                }
                Err(error) => refuse(not_reached(target, &error)),
            }
        }
    };
    tokio::select! {
        () = outward => {}
        _ = inward => {}
        () = activity.closed.cancelled() => {}
    }
}
