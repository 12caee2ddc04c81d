//! The supervisor's end of a call's network. A program has no other: init passes on each connection
//! that it makes to an allowed host or to an egress port, and each datagram for an allowed host.
//!
//! An egress port is a loopback address that exists for one call, and leads to a service of the
//! supervisor's.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use rustix::io::{Errno, ioctl_fionbio};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpStream, UnixDatagram, UnixStream};

use crate::host::Host;
use crate::wire::{self, MessageReader};

/// The TCP port of egress port 0. It is above the kernel's range of ephemeral ports.
const FIRST_TCP_PORT: u16 = 61080;
/// Each packet of a [`Flow`] begins with this byte and then has a datagram, or is only an errno.
pub(crate) const DATAGRAM: u8 = 0;

/// The address of the program's egress port with this number. See [`Spec::egress_ports`](crate::Spec::egress_ports).
pub fn egress_address(port: u8) -> SocketAddrV4 {
    SocketAddrV4::new(Ipv4Addr::LOCALHOST, FIRST_TCP_PORT + u16::from(port))
}

/// Where a program wants a TCP connection to lead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Destination {
    /// The egress port with this number.
    Port(u8),
    /// A host and its port.
    Host(Host, u16),
}

/// What init sends to the supervisor, each with one descriptor.
#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// A connection that the program has made to an egress port without init's help.
    Accepted(u8),
    /// A socket on which the supervisor answers with an errno or with `None`. After `None`, init
    /// sends the connection back on it.
    Dial(Destination),
    /// The packet socket of a [`Flow`].
    Flow(Host, u16),
}

/// What a program wants of the network.
pub enum Request {
    /// A TCP connection.
    Connection(Destination, Dial),
    /// To exchange UDP datagrams with this host and port.
    Datagrams(Host, u16, Flow),
}

/// The supervisor's end of a call's egress ports and allowed hosts.
pub struct EgressPorts {
    channel: UnixStream,
    reader: MessageReader,
}

impl EgressPorts {
    pub(crate) fn new(channel: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            channel: UnixStream::from_std(nonblocking(channel)?)?,
            reader: MessageReader::default(),
        })
    }

    /// Whether the program has made a request that nobody has read.
    pub(crate) fn has_request(&self) -> bool {
        rustix::io::ioctl_fionread(&self.channel).is_ok_and(|bytes| bytes > 0)
    }

    /// The program's next request. `None` once the call is over.
    pub async fn next(&mut self) -> Option<Request> {
        loop {
            let (message, mut fds) = self.reader.receive(&self.channel).await.ok()?;
            if let Some(Ok(request)) = fds.pop().map(|fd| Request::new(message, fd)) {
                return Some(request);
            }
        }
    }
}

impl Request {
    fn new(message: Message, fd: OwnedFd) -> io::Result<Self> {
        Ok(match message {
            Message::Accepted(port) => {
                let stream = TcpStream::from_std(nonblocking(fd)?)?;
                Self::Connection(Destination::Port(port), Dial(Stage::Accepted(stream)))
            }
            Message::Dial(destination) => {
                let init = UnixStream::from_std(nonblocking(fd)?)?;
                Self::Connection(destination, Dial(Stage::Waiting(init)))
            }
            Message::Flow(host, port) => {
                let init = UnixDatagram::from_std(nonblocking(fd)?)?;
                Self::Datagrams(host, port, Flow(init))
            }
        })
    }
}

/// A program's `connect`, which has yet to succeed or fail. Dropping it refuses the connection.
pub struct Dial(Stage);

enum Stage {
    Waiting(UnixStream),
    /// Without a seccomp listener, init hears of a connection only when it has been made.
    Accepted(TcpStream),
}

impl Dial {
    /// Lets the `connect` succeed, and returns the other end of the program's socket.
    pub async fn accept(self) -> io::Result<TcpStream> {
        let init = match self.0 {
            Stage::Waiting(init) => init,
            Stage::Accepted(stream) => return Ok(stream),
        };
        wire::send_async(&init, &None::<i32>, &[]).await?;
        let ((), mut fds) = MessageReader::default().receive(&init).await?;
        let stream = fds.pop().ok_or(io::ErrorKind::InvalidData)?;
        TcpStream::from_std(nonblocking(stream)?)
    }

    /// Makes the `connect` fail with this errno.
    pub fn refuse(self, errno: i32) {
        if let Stage::Waiting(init) = self.0 {
            let _ = wire::send(&init, &Some(errno), &[]);
        }
    }

    /// Returns when the program has given the connection up.
    pub async fn abandoned(&self) {
        match &self.0 {
            // Init writes nothing before it has an answer, so only its closing can be read.
            Stage::Waiting(init) => drop(MessageReader::default().receive::<()>(init).await),
            Stage::Accepted(_) => std::future::pending().await,
        }
    }
}

/// The datagrams between one of the program's sockets and one host.
pub struct Flow(UnixDatagram);

impl Flow {
    /// The size of a buffer that any datagram fits in.
    pub const BUFFER: usize = 1 << 16;

    /// The next datagram that the program sent. `None` once its socket is closed.
    pub async fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        loop {
            match self.0.recv(buffer).await {
                // Init closed its end with an answer unread. What it sent before is still to come.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::CONNRESET) => {}
                length => return buffer.get(1..length.ok()?),
            }
        }
    }

    /// Gives the program a datagram from the host. It is dropped if the program is far behind.
    pub fn deliver(&self, datagram: &[u8]) {
        self.send(&[&[DATAGRAM], datagram].concat());
    }

    /// Tells the program that a datagram was refused, with this errno.
    pub fn refuse(&self, errno: i32) {
        self.send(&[errno as u8]);
    }

    fn send(&self, packet: &[u8]) {
        let _ = rustix::net::send(&self.0, packet, rustix::net::SendFlags::NOSIGNAL);
    }
}

fn nonblocking<T: From<OwnedFd>>(fd: OwnedFd) -> io::Result<T> {
    ioctl_fionbio(&fd, true)?;
    Ok(fd.into())
}
