//! Egress ports: loopback addresses whose connections go to the supervisor. They are a program's
//! only access to the network.
//!
//! They exist for one call only. In a network namespace, init listens on them. Without one, nothing
//! listens, because any process of the host could connect. Instead init creates each of the
//! program's sockets, keeps a copy, and connects that copy itself. So the program's own `connect`
//! never runs.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use nix::poll::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, getsockname, socket_with};
use tokio::net::UnixStream;

use crate::calling_thread::CallingThread;
use crate::wire::{self, MessageReader};

/// The TCP port of egress port 0. It is above the kernel's range of ephemeral ports.
const FIRST_TCP_PORT: u16 = 61080;
/// How many sockets may wait for their `connect`. Beyond that, the oldest can no longer be
/// connected.
const MAX_UNCONNECTED: usize = 256;
/// A loopback connection arrives at once, unless the program has tampered with its socket.
const ACCEPT_WAIT_MS: u16 = 20;

/// The address of the program's egress port with this number. See [`Spec::egress_ports`](crate::Spec::egress_ports).
pub fn egress_address(port: u8) -> SocketAddrV4 {
    SocketAddrV4::new(Ipv4Addr::LOCALHOST, FIRST_TCP_PORT + u16::from(port))
}

/// The supervisor's end of a call's egress ports.
pub struct EgressPorts {
    channel: UnixStream,
    reader: MessageReader,
}

impl EgressPorts {
    pub(crate) fn new(channel: OwnedFd) -> io::Result<Self> {
        ioctl_fionbio(&channel, true)?;
        Ok(Self {
            channel: UnixStream::from_std(channel.into())?,
            reader: MessageReader::default(),
        })
    }

    /// The next connection that the program made, with the number of its egress port. `None` once
    /// the call is over.
    pub async fn accept(&mut self) -> Option<(u8, tokio::net::TcpStream)> {
        loop {
            let (port, mut fds) = self.reader.receive(&self.channel).await.ok()?;
            let register = |fd: OwnedFd| {
                ioctl_fionbio(&fd, true).ok()?;
                tokio::net::TcpStream::from_std(fd.into()).ok()
            };
            if let Some(stream) = fds.pop().and_then(register) {
                return Some((port, stream));
            }
        }
    }
}

/// Init's end of the egress ports: it forwards the program's connections to the supervisor.
pub(crate) struct PortForwarder {
    channel: OwnedFd,
    count: u8,
    listeners: Vec<TcpListener>,
    /// The sockets created for the program and not yet connected, with their inodes, oldest first.
    unconnected: VecDeque<(u64, OwnedFd)>,
}

impl PortForwarder {
    /// `channel` leads to the supervisor's [`EgressPorts`]. There are no `listeners` without a
    /// network namespace.
    pub fn new(channel: OwnedFd, count: u8, listeners: Vec<TcpListener>) -> io::Result<Self> {
        ioctl_fionbio(&channel, true)?;
        Ok(Self {
            channel,
            count,
            listeners,
            unconnected: VecDeque::new(),
        })
    }

    /// Listens on the egress ports. Call this only in the slot's own network namespace.
    pub fn listen(count: u8) -> io::Result<Vec<TcpListener>> {
        crate::sys::bring_up_loopback()?;
        (0..count)
            .map(|port| listen(egress_address(port)))
            .collect()
    }

    pub fn listeners(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.listeners.iter().map(AsFd::as_fd)
    }

    /// Forwards the pending connections. Their number is bounded, so that a flood of them cannot
    /// keep init from its other work.
    pub fn forward_pending(&self) {
        for (port, listener) in (0..).zip(&self.listeners) {
            listener
                .incoming()
                .map_while(Result::ok)
                .take(64)
                .for_each(|stream| self.forward(port, &stream));
        }
    }

    /// Creates a TCP socket for the program. `flags` is the type argument of its `socket` system
    /// call.
    pub fn socket(&mut self, flags: i32) -> io::Result<BorrowedFd<'_>> {
        let socket = socket_with(
            AddressFamily::INET,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        ioctl_fionbio(&socket, flags & libc::SOCK_NONBLOCK != 0)?;
        if self.unconnected.len() == MAX_UNCONNECTED {
            self.unconnected.pop_front();
        }
        self.unconnected
            .push_back((rustix::fs::fstat(&socket)?.st_ino, socket));
        Ok(self.unconnected[self.unconnected.len() - 1].1.as_fd())
    }

    /// Connects the socket that `thread` has as `fd`, if the `sockaddr` at `address` is an egress
    /// port.
    pub fn connect(&mut self, thread: CallingThread, fd: i32, address: u64) -> io::Result<()> {
        let [family_low, family_high, port_high, port_low, a, b, c, d] =
            thread.words::<1>(address)?[0].to_ne_bytes();
        let is_ip = i32::from(u16::from_ne_bytes([family_low, family_high])) == libc::AF_INET;
        let wanted = SocketAddrV4::new(
            [a, b, c, d].into(),
            u16::from_be_bytes([port_high, port_low]),
        );
        let port = (0..self.count)
            .find(|port| is_ip && egress_address(*port) == wanted)
            .ok_or(Errno::ACCESS)?;
        let inode = std::fs::metadata(format!("/proc/{}/fd/{fd}", thread.0))?.ino();
        let index = self
            .unconnected
            .iter()
            .position(|(known, _)| *known == inode);
        let (_, socket) = index
            .and_then(|index| self.unconnected.remove(index))
            .ok_or(Errno::ISCONN)?;

        let listener = listen(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
        match connect(&socket, &listener.local_addr()?) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(errno) => return Err(errno.into()),
        }
        poll(
            &mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)],
            ACCEPT_WAIT_MS,
        )?;
        // While the listener is open, any process of the host can connect too, so check the peer.
        let own = SocketAddr::try_from(getsockname(&socket)?)?;
        let mut arrivals = std::iter::from_fn(|| listener.accept().ok()).take(MAX_UNCONNECTED);
        let (stream, _) = arrivals
            .find(|(_, peer)| *peer == own)
            .ok_or(Errno::CONNREFUSED)?;
        self.forward(port, &stream);
        Ok(())
    }

    /// Sends a connection to the supervisor. If the supervisor is far behind or has exited, the
    /// connection is closed instead.
    fn forward(&self, port: u8, stream: &TcpStream) {
        let _ = wire::send(&self.channel, &port, &[stream.as_fd()]);
    }
}

fn listen(address: SocketAddrV4) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
