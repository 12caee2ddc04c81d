//! Init's part in a program's sockets.
//!
//! A program looks up an allowed host and connects to it as it would anywhere. Init answers the
//! lookup with a stand-in address (`dns`, `routes`), and leads what the program sends to that
//! address to the supervisor (`tcp`, `udp`). Where the kernel cannot keep a program from the host's
//! socket files, init also binds and connects its Unix sockets (`unix`). It does the same for CAN
//! sockets (`can`).
//!
//! Init reads an address from the program's memory once, and acts on its own copy of the socket.
//! It lets the kernel run a system call only where any other socket or address would be safe too.

mod address;
mod can;
mod datagrams;
mod dial;
mod dns;
mod endpoint;
mod message;
mod network;
mod routes;
mod syscall;
mod table;
mod tcp;
mod udp;
mod unix;

use std::io;
use std::net::{Ipv6Addr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::sockopt::{socket_domain, socket_type};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::call_sandbox::CallSandbox;
use crate::calling_thread::CallingThread;
use crate::device::ReceivedDevice;
use crate::egress::{Message, egress_address};
use crate::host::{NAME_SERVER, RefusedHost};
use crate::seccomp::SocketCall;
use crate::slot_config::SlotConfig;
use crate::sys::{self, Alarm, Reply};
use address::Address;
use network::{Network, Relayed};
use syscall::{Answered, Syscall};
use table::Role;

/// How long init moves data at a time. A flood must not keep it from watching the program.
const SERVE_TIME: Duration = Duration::from_millis(2);
/// How long it goes on passing on what a program sent just before it exited.
const CLOSE_TIME: Duration = Duration::from_millis(100);
/// The key under which the egress ports and the name server are watched. No socket has this inode.
const SERVERS: u64 = 0;
/// From the range that RFC 5180 keeps out of real networks.
const SECOND_IPV6: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1);

pub struct Sockets<'a> {
    network: Network<'a>,
    devices: &'a [ReceivedDevice],
    /// The egress ports, if the call has a network namespace. The program reaches these only if init
    /// does not hear of its `connect`.
    listeners: Vec<TcpListener>,
    /// The name server, once the program has a socket in its network namespace.
    name_server: Option<UdpSocket>,
    /// Whether the program was refused a routing socket, and has made no IP socket since. libc asks
    /// for one before a lookup, and does without it.
    wants_interfaces: bool,
}

/// Listens on the egress ports. Call this only in the slot's own network namespace.
pub fn listen_on_egress_ports(count: u8) -> io::Result<Vec<TcpListener>> {
    sys::bring_up_loopback()?;
    let listen = |port| {
        let listener = TcpListener::bind(egress_address(port))?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    (0..count).map(listen).collect()
}

impl<'a> Sockets<'a> {
    /// `channel` leads to the supervisor's [`EgressPorts`](crate::EgressPorts).
    pub fn new(
        config: &'a SlotConfig,
        sandbox: &'a CallSandbox,
        devices: &'a [ReceivedDevice],
        channel: Option<OwnedFd>,
        listeners: Vec<TcpListener>,
    ) -> io::Result<Self> {
        let mut network = Network::new(config, sandbox, channel)?;
        for listener in &listeners {
            network.watch(listener, SERVERS)?;
        }
        Ok(Self {
            network,
            devices,
            listeners,
            name_server: None,
            wants_interfaces: false,
        })
    }

    /// Starts the loopback interface and the name server of the call's network namespace.
    pub fn bring_up_network(&mut self) -> io::Result<()> {
        sys::bring_up_loopback()?;
        // libc looks up no name for a family in which the machine has only its loopback address.
        if self.network.routes.has_hosts() {
            sys::add_loopback_ipv4(NAME_SERVER)?;
            // The kernel may have no IPv6.
            let _ = sys::add_loopback_ipv6(SECOND_IPV6);
        }
        let server = UdpSocket::bind((NAME_SERVER, dns::PORT))?;
        server.set_nonblocking(true)?;
        self.network.watch(&server, SERVERS)?;
        self.name_server = Some(server);
        Ok(())
    }

    /// What is readable when [`Self::serve`] has work.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.network.fd()
    }

    /// Moves what has arrived from the program and from the supervisor. Returns whether anything had.
    pub fn serve(&mut self) -> io::Result<bool> {
        let ready = self.network.ready()?;
        if ready.is_empty() {
            return Ok(false);
        }
        let _alarm = Alarm::start()?;
        // Each socket gets a part of the time, and at least one turn.
        let part = SERVE_TIME / ready.len() as u32;
        for inode in ready {
            let until = Instant::now() + part;
            match self.network.table.get(inode).map(|known| &known.role) {
                Some(Role::Dialing(_)) => tcp::take_answer(&mut self.network, inode),
                Some(Role::Udp(_)) => datagrams::relay(&mut self.network, inode, until),
                _ => self.serve_servers(until),
            }
        }
        Ok(true)
    }

    fn serve_servers(&mut self, until: Instant) {
        for (port, listener) in (0..).zip(&self.listeners) {
            for stream in listener.incoming().map_while(Result::ok) {
                // If the supervisor is far behind or has exited, the connection is closed instead.
                let _ = self.network.send(&Message::Accepted(port), stream.as_fd());
                if Instant::now() >= until {
                    break;
                }
            }
        }
        if let Some(server) = &self.name_server {
            dns::serve(server, &mut self.network.routes, until);
        }
    }

    /// The reply to `thread`'s system call, which has `waited` so far. With `None` it must wait, and
    /// be asked about again.
    pub fn answer(
        &mut self,
        call: SocketCall,
        thread: CallingThread,
        waited: Duration,
    ) -> io::Result<Option<Reply>> {
        let _alarm = Alarm::start()?;
        let network = &mut self.network;
        let syscall = Syscall { thread, waited };
        let answered = match call {
            SocketCall::Create => self.create(syscall),
            SocketCall::CreateCan => can::create(network, self.devices, syscall),
            SocketCall::SetCanOption => can::set_option(network, syscall),
            SocketCall::Interface => can::tell_interface(network, self.devices, syscall),
            SocketCall::Bind => match can::find(network, syscall) {
                Some(socket) => can::bind(socket, self.devices, syscall),
                None => bind(network, syscall),
            },
            SocketCall::Listen => listen(network, syscall),
            SocketCall::Connect => connect(network, syscall),
            SocketCall::LocalAddress | SocketCall::PeerAddress => {
                tell_address(network, syscall, call)
            }
            SocketCall::Option => udp::tell_option(network, syscall),
            SocketCall::Send(form) => udp::send(network, syscall, form),
            SocketCall::Receive(form) => udp::receive(network, syscall, form),
        };
        Ok(answered.unwrap_or_else(|error| Some(Reply::failed(error))))
    }

    /// Without a network namespace, init makes each socket and keeps a copy to act on.
    fn create(&mut self, syscall: Syscall) -> Answered {
        if self.network.has_namespace {
            return Ok(Some(Reply::Continue));
        }
        let [family, flags, ..] = syscall.thread.args.map(|argument| argument as i32);
        let family = AddressFamily::from_raw(family as u16);
        let kind = SocketType::from_raw(flags as u32 & 0xf);
        if family != AddressFamily::UNIX {
            self.wants_interfaces = family == AddressFamily::NETLINK;
        }
        if family == AddressFamily::NETLINK {
            return Err(Errno::ACCESS.into());
        }
        self.network.make_room(syscall)?;
        let socket = match kind {
            SocketType::DGRAM => udp::create(&mut self.network, family)?,
            _ => {
                let socket = socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
                self.network.table.keep(&socket)?;
                socket
            }
        };
        ioctl_fionbio(&socket, flags & libc::SOCK_NONBLOCK != 0)?;
        Ok(Some(Reply::AddFd(socket, flags)))
    }

    /// The system calls that were refused here.
    pub fn denied(&self) -> impl Iterator<Item = &'static str> {
        let denied = self.network.denied.iter().copied();
        denied.chain(self.wants_interfaces.then_some("socket"))
    }

    pub fn refused_hosts(&self) -> Vec<RefusedHost> {
        self.network.routes.refused.clone()
    }

    /// Passes on what the program sent last if it `has_exited`, and closes the way to the supervisor.
    pub fn close(mut self, has_exited: bool) -> io::Result<()> {
        if self.fd().is_none() && self.network.table.is_empty() {
            return Ok(());
        }
        let until = Instant::now() + CLOSE_TIME;
        while has_exited && Instant::now() < until && self.serve()? {}
        let alarm = Alarm::start()?;
        drop(self);
        drop(alarm);
        Ok(())
    }
}

fn bind(network: &mut Network, syscall: Syscall) -> Answered {
    if network.has_namespace && !network.names_sockets {
        return Ok(Some(Reply::Continue));
    }
    match Address::parse(&syscall.address()?) {
        Some(Address::Unix(name)) => unix::bind(network, syscall, name),
        _ if network.has_namespace => Ok(Some(Reply::Continue)),
        Some(Address::Ip(address)) if network.is_udp(syscall) => {
            udp::bind(network, syscall, address)
        }
        // A client may do this before it connects, which gives it a port anyway.
        Some(Address::Ip(address)) if address.port() == 0 => Ok(Some(Reply::DONE)),
        _ => network.deny("bind"),
    }
}

fn listen(network: &mut Network, syscall: Syscall) -> Answered {
    if network.has_namespace {
        tcp::note_server(network, syscall);
        return Ok(Some(Reply::Continue));
    }
    unix::listen(network, syscall)
}

fn connect(network: &mut Network, syscall: Syscall) -> Answered {
    let may_continue = network.has_namespace && !network.names_sockets;
    let bytes = match syscall.address() {
        Err(_) if may_continue => return Ok(Some(Reply::Continue)),
        bytes => bytes?,
    };
    let address = Address::parse(&bytes);
    if let Some(Address::Unix(name)) = address {
        if may_continue {
            return Ok(Some(Reply::Continue));
        }
        return unix::connect(network, syscall, name);
    }
    let (inode, socket) = match network.socket(syscall) {
        Err(_) if may_continue => return Ok(Some(Reply::Continue)),
        found => found?,
    };
    let address = address.and_then(Address::ip);
    let is_ip = |socket: &OwnedFd| {
        let family = socket_domain(socket);
        matches!(family, Ok(AddressFamily::INET | AddressFamily::INET6))
    };
    let is_udp = match &socket {
        Some(socket) if network.has_namespace => {
            is_ip(socket) && socket_type(socket)? == SocketType::DGRAM
        }
        _ => network.is_udp(syscall),
    };
    let relayed = match address {
        _ if is_udp => udp::connect(network, syscall, inode, socket.as_ref(), address)?,
        Some(address) if socket.as_ref().is_none_or(is_ip) => {
            tcp::connect(network, syscall, inode, socket.as_ref(), address)?
        }
        _ => Relayed::No,
    };
    match (relayed, socket) {
        (Relayed::Yes(reply), _) => Ok(reply),
        _ if may_continue => Ok(Some(Reply::Continue)),
        // The kernel would read the address again, and it could be a socket file's by then.
        (_, Some(socket)) if network.has_namespace && is_ip(&socket) => {
            syscall.connect(&socket, &bytes)
        }
        _ => Err(Errno::ACCESS.into()),
    }
}

/// Answers `getsockname` or `getpeername` with the address that the program used, where init has
/// used another.
fn tell_address(network: &mut Network, syscall: Syscall, call: SocketCall) -> Answered {
    let known = network.find(syscall).map(|(_, known)| known);
    let address = match known {
        Some(known) if call == SocketCall::LocalAddress => known.local.clone(),
        Some(known) if known.peer.is_none() && matches!(known.role, Role::Udp(_)) => {
            return Err(Errno::NOTCONN.into());
        }
        Some(known) => known.peer.clone(),
        None => None,
    };
    let Some(address) = address else {
        return Ok(Some(Reply::Continue));
    };
    let [_, place, size, ..] = syscall.thread.args;
    syscall.thread.write_sized(place, size, &address.bytes())?;
    Ok(Some(Reply::DONE))
}
