//! One TCP connection of the program's, from its `connect` until the supervisor's answer.
//!
//! The connection must not seem to be made before the supervisor has reached the host. If the
//! program cannot wait in `connect` for that long, its socket is pointed at a listener that drops
//! its packets, where it waits as for a slow host. Init later connects to that socket from the
//! same address, which TCP takes as a simultaneous open.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};

use nix::poll::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::sockopt::{
    set_ip_ttl, set_ipv6_v6only, set_socket_reuseaddr, set_socket_reuseport, set_tcp_user_timeout,
    socket_domain,
};
use rustix::net::{
    AddressFamily, SocketFlags, SocketType, bind, connect, getsockname, listen, socket_with,
};

use super::address::{Address, for_family};
use super::syscall::start_connecting;
use crate::{sys, wire};

/// A loopback connection arrives at once, unless the program has tampered with its socket.
const ACCEPT_WAIT_MS: u16 = 20;
/// How many connections from other processes are passed over in search of the program's.
const MAX_STRANGERS: usize = 128;
const USUAL_TTL: u32 = 64;

pub struct Dial {
    socket: OwnedFd,
    address: SocketAddr,
    /// See [`Message::Dial`](crate::egress::Message::Dial).
    supervisor: OwnedFd,
    gate: Option<Gate>,
}

/// What the program's socket waits at.
pub struct Gate {
    silent_listener: Option<OwnedFd>,
    /// Has the listener's address, so that no other process can take it.
    far_end: OwnedFd,
    /// Among the host's ports, this holds that of the program's socket. The program could otherwise
    /// give it up, and `far_end` would then connect to whichever listener had taken it.
    reservation: Option<OwnedFd>,
}

pub enum Dialed {
    /// To this address, as the program has it.
    Connected(SocketAddr),
    /// With the gate, if the program's socket is still trying it.
    Failed(Errno, Option<Gate>),
}

impl Dial {
    pub fn new(socket: OwnedFd, address: SocketAddr, supervisor: OwnedFd) -> Self {
        Self {
            socket,
            address,
            supervisor,
            gate: None,
        }
    }

    pub fn socket(&self) -> &OwnedFd {
        &self.socket
    }

    pub fn is_at_gate(&self) -> bool {
        self.gate.is_some()
    }

    /// Leaves the waiting to the program's socket, so that `connect` can return.
    pub fn wait_at_gate(&mut self, has_namespace: bool) -> io::Result<()> {
        let listener = tcp_socket()?;
        // A socket filter would do too, but takes a capability on recent kernels.
        sys::set_min_ttl(listener.as_fd(), USUAL_TTL as i32 + 1)?;
        set_ip_ttl(&self.socket, USUAL_TTL)?;
        bind(&listener, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
        let address = local_address(&listener)?;
        let far_end = tcp_socket()?;
        set_socket_reuseport(&listener, true)?;
        set_socket_reuseport(&far_end, true)?;
        listen(&listener, 1)?;
        bind(&far_end, &address)?;
        let reservation = (!has_namespace).then(|| self.reserve_port()).transpose()?;
        self.point_at(address)?;
        self.gate = Some(Gate {
            silent_listener: Some(listener),
            far_end,
            reservation,
        });
        Ok(())
    }

    /// Binds the program's socket to a port, and returns another socket that shares that port.
    fn reserve_port(&self) -> io::Result<OwnedFd> {
        let reservation = tcp_socket()?;
        bind(&reservation, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
        set_socket_reuseaddr(&reservation, true)?;
        set_socket_reuseaddr(&self.socket, true)?;
        bind(
            &self.socket,
            &self.in_own_family(local_address(&reservation)?)?,
        )?;
        set_socket_reuseaddr(&reservation, false)?;
        Ok(reservation)
    }

    /// Acts on the supervisor's answer, which must have arrived.
    pub fn finish(mut self) -> Dialed {
        let refusal = match wire::receive::<Option<i32>>(&self.supervisor) {
            Ok((answer, _)) => answer.map(Errno::from_raw_os_error),
            Err(_) => Some(Errno::CONNREFUSED),
        };
        let Some(errno) = refusal.or_else(|| self.hand_over().err().map(|_| Errno::CONNREFUSED))
        else {
            return Dialed::Connected(self.address);
        };
        // The kernel tells the program when it next tries the gate, within a second at first.
        if let Some(gate) = &mut self.gate {
            if [Errno::TIMEDOUT, Errno::HOSTUNREACH, Errno::NETUNREACH].contains(&errno) {
                let _ = set_tcp_user_timeout(&self.socket, 1);
            } else {
                gate.silent_listener = None;
            }
        }
        Dialed::Failed(errno, self.gate)
    }

    fn hand_over(&self) -> io::Result<()> {
        let Some(gate) = &self.gate else {
            return wire::send(&self.supervisor, &(), &[self.accept()?.as_fd()]);
        };
        let own = local_address(gate.reservation.as_ref().unwrap_or(&self.socket))?;
        in_progress(connect(&gate.far_end, &own))?;
        wire::send(&self.supervisor, &(), &[gate.far_end.as_fd()])
    }

    /// Connects the program's socket to a new listener, and returns the other end.
    fn accept(&self) -> io::Result<TcpStream> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        self.point_at(listener.local_addr()?)?;
        let readable = &mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        for _ in 0..ACCEPT_WAIT_MS {
            if poll(readable, 1u8) == Ok(1) {
                break;
            }
        }
        // While the listener is open, any process of the host can connect too, so check the peer.
        let own = local_address(&self.socket)?;
        let mut arrivals = std::iter::from_fn(|| listener.accept().ok()).take(MAX_STRANGERS);
        let found = arrivals.find(|(_, peer)| *peer == own);
        Ok(found.ok_or(Errno::CONNREFUSED)?.0)
    }

    fn point_at(&self, address: SocketAddr) -> io::Result<()> {
        let address = Address::Ip(self.in_own_family(address)?);
        in_progress(start_connecting(&self.socket, &address.bytes()))
    }

    /// An IPv4 `address`, as the program's socket can use it.
    fn in_own_family(&self, address: SocketAddr) -> io::Result<SocketAddr> {
        let is_ipv6 = socket_domain(&self.socket)? == AddressFamily::INET6;
        if is_ipv6 {
            // The host may have no IPv6 on loopback. This fails only for a socket that is bound.
            let _ = set_ipv6_v6only(&self.socket, false);
        }
        Ok(for_family(address, is_ipv6))
    }
}

fn tcp_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(socket_with(
        AddressFamily::INET,
        SocketType::STREAM,
        flags,
        None,
    )?)
}

/// A socket's own address, as IPv4 if it is one.
pub fn local_address(socket: &OwnedFd) -> io::Result<SocketAddr> {
    Ok(for_family(getsockname(socket)?.try_into()?, false))
}

fn in_progress(connected: Result<(), Errno>) -> io::Result<()> {
    match connected {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
