//! The system calls on a program's UDP sockets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::{
    Timeout, ipv6_v6only, set_socket_recv_buffer_size, socket_domain, socket_type,
};
use rustix::net::{self, AddressFamily, RecvFlags, SocketType};

use super::address::{Address, for_family};
use super::datagrams::{Way, forward, local, owner, way};
use super::dial::local_address;
use super::endpoint::{Arrival, Endpoint};
use super::message::{MAX_DATAGRAM, Message};
use super::network::{Network, Relayed, pair};
use super::routes::real_ip;
use super::syscall::{Answered, Syscall};
use super::table::{Known, Role};
use crate::host::Protocol;
use crate::seccomp::MessageForm;
use crate::sys::Reply;

/// The ports that a socket which asks for none is given, without a network namespace.
const EPHEMERAL_PORTS: std::ops::Range<u16> = 32768..61000;

const RECEIVE_BUFFER: usize = 1 << 20;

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
    let Some(endpoint) = network.endpoint(syscall) else {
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
        if let Some(endpoint) = network.endpoint(syscall) {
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
    let (Some(socket), Some(endpoint)) =
        (socket, network.table.get(inode).and_then(Known::endpoint))
    else {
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
    let has_flow = network
        .endpoint(syscall)
        .is_some_and(|endpoint| endpoint.flow(address).is_some());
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
