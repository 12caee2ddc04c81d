//! Moves a program's datagrams: to and from the supervisor, the name server and its own sockets.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketType};

use super::address::Address;
use super::dns;
use super::endpoint::{Arrival, Unsent};
use super::message::MAX_DATAGRAM;
use super::network::Network;
use super::routes::real_ip;
use super::table::{Known, Role};
use crate::egress::{self, DATAGRAM, Destination};
use crate::host::{NAME_SERVER, Protocol};

/// Where a datagram goes.
pub enum Way {
    Supervisor(egress::Message),
    NameServer,
    /// The program's own socket with this inode.
    Own(u64),
}

/// Moves datagrams each way for the socket `inode`, until that time.
pub fn relay(network: &mut Network, inode: u64, until: Instant) {
    let mut buffer = vec![0; 1 + MAX_DATAGRAM];
    while send_one(network, inode, &mut buffer) && Instant::now() < until {}
    let Some(Known {
        role: Role::Udp(endpoint),
        peer,
        ..
    }) = network.table.get(inode)
    else {
        return;
    };
    let mut flows = std::mem::take(&mut endpoint.flows);
    flows.retain(|(source, flow)| {
        let is_peer = *peer == Some(Address::Ip(*source));
        loop {
            let packet = match net::recv(flow, &mut buffer[..], RecvFlags::DONTWAIT) {
                Ok((length, _)) => &buffer[..length],
                // The supervisor has closed its end with a datagram unread, and may have said why.
                Err(Errno::CONNRESET) => continue,
                Err(errno) => return errno == Errno::AGAIN,
            };
            match packet {
                [] => return false,
                [DATAGRAM, datagram @ ..] if is_peer || peer.is_none() => {
                    endpoint.deliver(Arrival::From(*source), datagram)
                }
                // As anywhere, only a connected socket hears of a refusal.
                [errno @ 1..=u8::MAX] if is_peer && endpoint.can_be_refused => {
                    let errno = Errno::from_raw_os_error((*errno).into());
                    endpoint.deliver(Arrival::Refusal(errno), &[]);
                }
                _ => {}
            }
            if Instant::now() >= until {
                return true;
            }
        }
    });
    endpoint.flows = flows;
}

/// Sends on the next datagram that the program wrote with no address. Returns whether it did.
fn send_one(network: &mut Network, inode: u64, buffer: &mut [u8]) -> bool {
    let Some(Known {
        role: Role::Udp(endpoint),
        peer,
        ..
    }) = network.table.get(inode)
    else {
        return false;
    };
    let peer = peer.clone().and_then(Address::ip);
    let length = match endpoint.peek(buffer) {
        Unsent::Datagram(length) => length,
        Unsent::Nothing => return false,
        Unsent::ShutDown => {
            network.unwatch(inode);
            return false;
        }
    };
    let sent = peer.map(|peer| forward(network, inode, peer, &buffer[..length]));
    if matches!(sent, Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock) {
        return false;
    }
    if let Role::Udp(endpoint) = &network.table.entry(inode).role {
        endpoint.discard();
    }
    true
}

pub fn way(network: &Network, address: SocketAddr) -> Option<Way> {
    let ip = real_ip(address);
    match network.routes.route(Protocol::Udp, address) {
        Some(Destination::Host(host, port)) => {
            Some(Way::Supervisor(egress::Message::Flow(host, port)))
        }
        // In a network namespace, a real socket is at that address.
        _ if network.has_namespace && ip == NAME_SERVER => None,
        // Init would not be there to say who an answer is from.
        _ if network.has_namespace && !network.routes.has_hosts() => None,
        // A program may have a name server written into it.
        _ if address.port() == dns::PORT => Some(Way::NameServer),
        _ if ip.is_loopback() => owner(network, address.port()).map(Way::Own),
        _ => None,
    }
}

/// Sends on a datagram from the socket `inode`.
pub fn forward(
    network: &mut Network,
    inode: u64,
    address: SocketAddr,
    datagram: &[u8],
) -> io::Result<()> {
    let (receiver, source, datagram) = match way(network, address).ok_or(Errno::ACCESS)? {
        Way::Supervisor(request) => {
            return send_to_supervisor(network, inode, address, &request, datagram);
        }
        Way::NameServer => match dns::answer(datagram, &mut network.routes) {
            Some(answer) => (inode, address, answer),
            None => return Ok(()),
        },
        Way::Own(receiver) => {
            let port = local(network.table.entry(inode)).map_or(0, |local| local.port());
            (
                receiver,
                SocketAddr::new(real_ip(address), port),
                datagram.into(),
            )
        }
    };
    if let Role::Udp(endpoint) = &mut network.table.entry(receiver).role {
        endpoint.deliver(Arrival::From(source), &datagram);
    }
    Ok(())
}

/// Fails with `WouldBlock` if the supervisor is behind.
fn send_to_supervisor(
    network: &mut Network,
    inode: u64,
    address: SocketAddr,
    request: &egress::Message,
    datagram: &[u8],
) -> io::Result<()> {
    let is_new = matches!(&network.table.entry(inode).role, Role::Udp(endpoint) if endpoint.flow(address).is_none());
    let mut new = None;
    if is_new && !network.table.is_full() {
        new = Some((
            address,
            network.request(request, SocketType::SEQPACKET, inode)?,
        ));
    }
    if let Role::Udp(endpoint) = &mut network.table.entry(inode).role {
        endpoint.flows.extend(new);
        let flow = endpoint.flow(address).ok_or(Errno::NOBUFS)?;
        let packet = [&[DATAGRAM], datagram].concat();
        if net::send(flow, &packet, SendFlags::NOSIGNAL) == Err(Errno::AGAIN) {
            // The datagram is tried again at once, so without this pause init would spin.
            let _ = poll(&mut [PollFd::new(flow.as_fd(), PollFlags::POLLOUT)], 1u8);
            if net::send(flow, &packet, SendFlags::NOSIGNAL) == Err(Errno::AGAIN) {
                return Err(Errno::AGAIN.into());
            }
        }
    }
    Ok(())
}

pub fn local(known: &Known) -> Option<SocketAddr> {
    known.local.clone()?.ip()
}

/// The program's socket that has this port, without a network namespace.
pub fn owner(network: &Network, port: u16) -> Option<u64> {
    let has_port = |known| port != 0 && local(known).is_some_and(|local| local.port() == port);
    let (inode, _) = network.table.iter().find(|(_, known)| has_port(known))?;
    Some(inode)
}
