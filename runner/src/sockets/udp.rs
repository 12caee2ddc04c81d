//! A program's UDP datagrams to and from its allowed hosts. Without a network namespace, also those
//! of its lookups and those between its own sockets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::sockopt::{
    Timeout, ipv6_v6only, set_socket_recv_buffer_size, socket_domain, socket_type,
};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

use super::address::{Address, for_family};
use super::dial::local_address;
use super::dns;
use super::endpoint::{Arrival, Endpoint, Unsent};
use super::message::{MAX_DATAGRAM, Message};
use super::network::{Network, Relayed, pair};
use super::routes::real_ip;
use super::syscall::{Answered, Syscall};
use super::table::{Known, Role};
use crate::egress::{self, DATAGRAM, Destination};
use crate::host::{NAME_SERVER, Protocol};
use crate::seccomp::MessageForm;
use crate::sys::Reply;

/// The ports that a socket which asks for none is given, without a network namespace.
const EPHEMERAL_PORTS: std::ops::Range<u16> = 32768..61000;

const RECEIVE_BUFFER: usize = 1 << 20;

/// Where a datagram goes.
enum Way {
    Supervisor(egress::Message),
    NameServer,
    /// The program's own socket with this inode.
    Own(u64),
}

/// Makes what a program without a network namespace has for a UDP socket.
pub fn create(network: &mut Network, family: AddressFamily) -> io::Result<OwnedFd> {
    let (near_end, socket) = pair(SocketType::SEQPACKET)?;
    let inode = network.table.keep(&socket)?;
    network.watch(&near_end, inode)?;
    let is_ipv6 = family == AddressFamily::INET6;
    let known = network.table.entry(inode);
    known.role = Role::Udp(Endpoint::new(near_end, is_ipv6));
    known.local = Some(Address::Ip(SocketAddr::new(unspecified(is_ipv6), 0)));
    Ok(socket)
}

/// Without a network namespace an address is only a name among the call's own sockets.
pub fn bind(network: &mut Network, syscall: Syscall, mut address: SocketAddr) -> Answered {
    let (inode, known) = network.find(syscall).ok_or(Errno::BADF)?;
    if local(known).is_some_and(|local| local.port() != 0) {
        return Err(Errno::INVAL.into());
    }
    if address.port() == 0 {
        address.set_port(free_port(network, inode)?);
    } else if owner(network, address.port()).is_some() {
        network.forget_closed(syscall, |known| {
            local(known).is_some_and(|its| its.port() == address.port())
        })?;
        if owner(network, address.port()).is_some() {
            return Err(Errno::ADDRINUSE.into());
        }
    }
    network.table.entry(inode).local = Some(Address::Ip(address));
    Ok(Some(Reply::DONE))
}

/// Answers a `getsockopt` that would give away what the program has in place of a UDP socket.
pub fn tell_option(network: &mut Network, syscall: Syscall) -> Answered {
    let Some((
        _,
        Known {
            role: Role::Udp(endpoint),
            ..
        },
    )) = network.find(syscall)
    else {
        return Ok(Some(Reply::Continue));
    };
    let [_, level, name, place, size, _] = syscall.thread.args;
    let value = match (level as i32, name as i32) {
        (libc::SOL_SOCKET, libc::SO_TYPE) => libc::SOCK_DGRAM,
        (libc::SOL_SOCKET, libc::SO_PROTOCOL) => libc::IPPROTO_UDP,
        (libc::SOL_SOCKET, libc::SO_DOMAIN) if endpoint.is_ipv6 => libc::AF_INET6,
        (libc::SOL_SOCKET, libc::SO_DOMAIN) => libc::AF_INET,
        _ => 0,
    };
    syscall
        .thread
        .write_sized(place, size, &value.to_ne_bytes())?;
    Ok(Some(Reply::DONE))
}

/// With no `address`, the socket is disconnected.
pub fn connect(
    network: &mut Network,
    syscall: Syscall,
    inode: u64,
    socket: Option<&OwnedFd>,
    address: Option<SocketAddr>,
) -> io::Result<Relayed> {
    if let Some(known) = network.table.get(inode) {
        // What the program has written so far is for its old peer.
        if matches!(&known.role, Role::Udp(endpoint) if endpoint.has_unsent()) {
            return Ok(Relayed::Yes(None));
        }
        known.peer = None;
    }
    let Some(address) = address else {
        return Ok(match network.has_namespace {
            true => Relayed::No,
            false => Relayed::Yes(Some(Reply::DONE)),
        });
    };
    if !prepare(network, syscall, address)? {
        return Ok(Relayed::No);
    }
    let known = network.table.entry(inode);
    if let (Some(socket), Role::Udp(endpoint), true) = (socket, &known.role, network.has_namespace)
    {
        let near_end = local_address(&endpoint.near_end)?;
        net::connect(socket, &for_family(near_end, endpoint.is_ipv6))?;
    }
    known.peer = Some(Address::Ip(address));
    Ok(Relayed::Yes(Some(Reply::DONE)))
}

/// If init does not send the datagram, the kernel can only send it within the call.
pub fn send(network: &mut Network, syscall: Syscall, form: MessageForm) -> Answered {
    let Ok(message) = Message::read(syscall, form) else {
        return Ok(Some(Reply::Continue));
    };
    let Some(address) = message.destination().ok().flatten().and_then(Address::ip) else {
        if let Some((
            _,
            Known {
                role: Role::Udp(endpoint),
                ..
            },
        )) = network.find(syscall)
        {
            endpoint.can_be_refused = true;
        }
        return Ok(Some(Reply::Continue));
    };
    if !network.has_namespace && !network.is_udp(syscall) {
        return Ok(Some(Reply::Continue));
    } else if !prepare(network, syscall, address)? {
        return match network.has_namespace {
            true => Ok(Some(Reply::Continue)),
            false => Err(Errno::ACCESS.into()),
        };
    }
    let datagram = message.content()?;
    let (inode, known) = network.find(syscall).ok_or(Errno::BADF)?;
    if let Role::Udp(endpoint) = &mut known.role {
        endpoint.can_be_refused = true;
    }
    match forward(network, inode, address, &datagram) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Ok(syscall.thread.interruption().map(Reply::Fail))
        }
        sent => sent.and_then(|()| message.done(datagram.len())).map(Some),
    }
}

/// Receives for the program, which must be told the address that it knows the sender by.
pub fn receive(network: &mut Network, syscall: Syscall, form: MessageForm) -> Answered {
    if !network.is_udp(syscall) {
        return Ok(Some(Reply::Continue));
    }
    let (inode, socket) = network.socket(syscall)?;
    let (Some(socket), Some(Role::Udp(endpoint))) = (
        socket,
        network.table.get(inode).map(|known| &mut known.role),
    ) else {
        return Ok(Some(Reply::Continue));
    };
    let message = Message::read(syscall, form)?;
    if message.flags & libc::MSG_ERRQUEUE != 0 {
        return Err(Errno::AGAIN.into());
    }
    let is_peek = message.flags & libc::MSG_PEEK != 0;
    let mut flags = RecvFlags::DONTWAIT;
    flags.set(RecvFlags::PEEK, is_peek);
    let mut buffer = vec![0; MAX_DATAGRAM];
    let (length, _, sender) = match net::recvfrom(&socket, &mut buffer[..], flags) {
        Err(Errno::AGAIN) if message.flags & libc::MSG_DONTWAIT == 0 => {
            let cut = syscall.cut(&socket, Timeout::Recv, Duration::ZERO)?;
            return Ok(cut.map(|cut| cut.reply(Errno::AGAIN)));
        }
        received => received?,
    };
    let datagram = &buffer[..length];
    let near_end = local_address(&endpoint.near_end).ok();
    let sender = sender.and_then(|sender| SocketAddr::try_from(sender).ok());
    let source = match sender {
        Some(own) if Some(for_family(own, false)) != near_end => own,
        _ => match endpoint.identify(datagram, is_peek) {
            Some(Arrival::From(source)) => for_family(source, endpoint.is_ipv6),
            Some(Arrival::Refusal(errno)) => return Err(errno.into()),
            None => SocketAddr::new(unspecified(endpoint.is_ipv6), 0),
        },
    };
    message.fill(datagram, &Address::Ip(source)).map(Some)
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

/// Gets the socket of `syscall` ready to send to `address`. Returns whether init would relay that.
fn prepare(network: &mut Network, syscall: Syscall, address: SocketAddr) -> io::Result<bool> {
    let Some(way) = way(network, address) else {
        let is_own = network.has_namespace
            && real_ip(address).is_loopback()
            && is_bound(syscall, address.port());
        if !is_own {
            network.routes.refuse(Protocol::Udp, address);
        }
        return Ok(false);
    };
    let has_flow = matches!(
        network.find(syscall),
        Some((_, Known { role: Role::Udp(endpoint), .. })) if endpoint.flow(address).is_some()
    );
    if matches!(way, Way::Supervisor(_)) && !has_flow {
        network.make_room_for_connection(syscall)?;
    }
    match network.find(syscall) {
        Some((inode, known)) if local(known).is_some_and(|local| local.port() == 0) => {
            let is_ipv6 = local(known).is_some_and(|local| local.is_ipv6());
            let own = (Ipv4Addr::LOCALHOST, free_port(network, inode)?).into();
            network.table.entry(inode).local = Some(Address::Ip(for_family(own, is_ipv6)));
            Ok(true)
        }
        Some((_, known)) if matches!(known.role, Role::Udp(_)) => Ok(true),
        _ => attach(network, syscall),
    }
}

/// Gives the program's real UDP socket an endpoint. Returns `false` for any other socket.
fn attach(network: &mut Network, syscall: Syscall) -> io::Result<bool> {
    network.make_room(syscall)?;
    let (inode, Some(socket)) = network.socket(syscall)? else {
        return Ok(false);
    };
    let is_ipv6 = socket_domain(&socket)? == AddressFamily::INET6;
    if socket_type(&socket)? != SocketType::DGRAM {
        return Ok(false);
    } else if local_address(&socket)?.port() == 0 {
        net::bind(&socket, &SocketAddr::new(unspecified(is_ipv6), 0))?;
    }
    let mut own = local_address(&socket)?;
    if own.ip().is_unspecified() {
        let is_only_ipv6 = is_ipv6 && ipv6_v6only(&socket)?;
        own.set_ip(real_ip(SocketAddr::new(unspecified(is_only_ipv6), 0)));
    }
    let near_end = UdpSocket::bind((own.ip(), 0))?;
    near_end.connect(own)?;
    // The kernel drops what does not fit, and grants as much of this as the host allows.
    set_socket_recv_buffer_size(&near_end, RECEIVE_BUFFER)?;
    network.watch(&near_end, inode)?;
    network.table.entry(inode).role = Role::Udp(Endpoint::new(near_end.into(), is_ipv6));
    Ok(true)
}

fn way(network: &Network, address: SocketAddr) -> Option<Way> {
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
fn forward(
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

fn local(known: &Known) -> Option<SocketAddr> {
    known.local.clone()?.ip()
}

/// The program's socket that has this port, without a network namespace.
fn owner(network: &Network, port: u16) -> Option<u64> {
    let has_port = |known| port != 0 && local(known).is_some_and(|local| local.port() == port);
    let (inode, _) = network.table.iter().find(|(_, known)| has_port(known))?;
    Some(inode)
}

fn free_port(network: &Network, inode: u64) -> io::Result<u16> {
    let ports = EPHEMERAL_PORTS
        .cycle()
        .skip(inode as usize % EPHEMERAL_PORTS.len());
    let mut ports = ports.take(EPHEMERAL_PORTS.len());
    Ok(ports
        .find(|port| owner(network, *port).is_none())
        .ok_or(Errno::ADDRINUSE)?)
}

/// Whether a UDP socket in the call's network namespace has this port.
fn is_bound(syscall: Syscall, port: u16) -> bool {
    let ending = format!(":{port:04X}");
    ["self/net/udp", "self/net/udp6"].iter().any(|list| {
        let list = syscall.thread.procfs().and_then(|procfs| procfs.read(list));
        let list = String::from_utf8(list.unwrap_or_default()).unwrap_or_default();
        let mut addresses = list
            .lines()
            .filter_map(|line| line.split_whitespace().nth(1));
        addresses.any(|address| address.ends_with(&ending))
    })
}

fn unspecified(is_ipv6: bool) -> IpAddr {
    match is_ipv6 {
        true => Ipv6Addr::UNSPECIFIED.into(),
        false => Ipv4Addr::UNSPECIFIED.into(),
    }
}
