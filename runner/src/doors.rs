//! A program's only way out: loopback addresses whose connections go to the supervisor.
//!
//! They exist for one call alone. In a network namespace init listens on them. Without one nothing
//! does, or any process of the host could connect: init makes each of the program's sockets, keeps a
//! copy, and connects that itself. So no `connect` of the program's ever runs.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use nix::poll::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, getsockname, socket_with};
use tokio::net::UnixStream;

use crate::watch::caller::Caller;
use crate::wire::{self, Inbox};

/// Above the ports that the kernel hands out by itself.
const FIRST_PORT: u16 = 61080;
/// How many sockets may wait for their `connect`. Beyond that the oldest can no longer have one.
const MAX_UNCONNECTED: usize = 256;
/// A connection over loopback is there at once, unless the program has spoilt its socket.
const ACCEPT_WAIT_MS: u16 = 20;

/// Where a program finds one of its [`doors`](crate::Spec::doors).
pub fn door_address(door: u8) -> SocketAddrV4 {
    SocketAddrV4::new(Ipv4Addr::LOCALHOST, FIRST_PORT + u16::from(door))
}

/// The supervisor's end of a call's doors.
pub struct Doors {
    channel: UnixStream,
    inbox: Inbox,
}

impl Doors {
    pub(crate) fn new(channel: OwnedFd) -> io::Result<Self> {
        ioctl_fionbio(&channel, true)?;
        Ok(Self {
            channel: UnixStream::from_std(channel.into())?,
            inbox: Inbox::default(),
        })
    }

    /// The next connection that the program made, and to which door. `None` once the call is over.
    pub async fn accept(&mut self) -> Option<(u8, tokio::net::TcpStream)> {
        loop {
            let (door, mut fds) = self.inbox.receive(&self.channel).await.ok()?;
            let register = |fd: OwnedFd| {
                ioctl_fionbio(&fd, true).ok()?;
                tokio::net::TcpStream::from_std(fd.into()).ok()
            };
            if let Some(stream) = fds.pop().and_then(register) {
                return Some((door, stream));
            }
        }
    }
}

/// Init's end.
pub(crate) struct Porter {
    channel: OwnedFd,
    count: u8,
    listeners: Vec<TcpListener>,
    /// With their inodes, oldest first.
    unconnected: VecDeque<(u64, OwnedFd)>,
}

impl Porter {
    /// Also returns the descriptor for [`Doors::new`].
    pub fn new(count: u8) -> io::Result<(Self, OwnedFd)> {
        let (channel, theirs) = wire::pair()?;
        ioctl_fionbio(&channel, true)?;
        Ok((
            Self {
                channel,
                count,
                listeners: Vec::new(),
                unconnected: VecDeque::new(),
            },
            theirs,
        ))
    }

    /// Only for a network namespace of the call's own.
    pub fn listen(&mut self) -> io::Result<()> {
        crate::sys::raise_loopback()?;
        self.listeners = (0..self.count)
            .map(|door| listen(door_address(door)))
            .collect::<Result<_, _>>()?;
        Ok(())
    }

    pub fn listeners(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.listeners.iter().map(AsFd::as_fd)
    }

    /// Passes on the connections that wait, up to a number that keeps init from no other duty.
    pub fn admit(&self) {
        for (door, listener) in (0..).zip(&self.listeners) {
            listener
                .incoming()
                .map_while(Result::ok)
                .take(64)
                .for_each(|stream| self.pass(door, &stream));
        }
    }

    /// A new TCP socket for the program, with these `flags` of `socket`.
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

    /// Connects the caller's socket `fd`, if the `sockaddr` at `address` is a door's.
    pub fn connect(&mut self, caller: Caller, fd: i32, address: u64) -> io::Result<()> {
        let [family_low, family_high, port_high, port_low, a, b, c, d] =
            caller.words::<1>(address)?[0].to_ne_bytes();
        let is_ip = i32::from(u16::from_ne_bytes([family_low, family_high])) == libc::AF_INET;
        let wanted = SocketAddrV4::new(
            [a, b, c, d].into(),
            u16::from_be_bytes([port_high, port_low]),
        );
        let door = (0..self.count)
            .find(|door| is_ip && door_address(*door) == wanted)
            .ok_or(Errno::ACCESS)?;
        let inode = std::fs::metadata(format!("/proc/{}/fd/{fd}", caller.0))?.ino();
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
        // For this moment any process of the host could connect too.
        let own = SocketAddr::try_from(getsockname(&socket)?)?;
        let mut arrivals = std::iter::from_fn(|| listener.accept().ok()).take(MAX_UNCONNECTED);
        let (stream, _) = arrivals
            .find(|(_, peer)| *peer == own)
            .ok_or(Errno::CONNREFUSED)?;
        self.pass(door, &stream);
        Ok(())
    }

    /// If the supervisor is far behind, or gone, the connection is closed.
    fn pass(&self, door: u8, stream: &TcpStream) {
        let _ = wire::send(&self.channel, &door, &[stream.as_fd()]);
    }
}

fn listen(address: SocketAddrV4) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
