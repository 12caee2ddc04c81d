//! Init's side of one of the program's UDP sockets.
//!
//! In a network namespace the program's socket is real, and init has another on loopback. Without
//! one, a real socket could send anywhere. The program then has one end of a pair that keeps packets
//! apart, and init the other.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};

use nix::poll::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

/// More datagrams than a socket's buffer holds by default.
const MAX_ARRIVALS: usize = 512;

pub struct Endpoint {
    /// Gets what the program sends with no address. What is sent here, the program receives.
    pub near_end: OwnedFd,
    pub is_ipv6: bool,
    /// For each address that the program has sent to, the socket of a [`Flow`](crate::Flow).
    pub flows: Vec<(SocketAddr, OwnedFd)>,
    /// Whether the program uses `send` and not `write`. Init cannot fail a `read` for it.
    pub can_be_refused: bool,
    /// A hash of each datagram that the program has yet to receive, and what that datagram is. The
    /// hash keeps the list in step when one was dropped, or was read without init's help.
    arrivals: VecDeque<(u64, Arrival)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    From(SocketAddr),
    /// An empty datagram that only wakes the program, which then gets this error.
    Refusal(Errno),
}

/// What the program has written next.
pub enum Unsent {
    /// A datagram of this length.
    Datagram(usize),
    Nothing,
    /// Nothing more can come.
    ShutDown,
}

impl Endpoint {
    pub fn new(near_end: OwnedFd, is_ipv6: bool) -> Self {
        Self {
            near_end,
            is_ipv6,
            flows: Vec::new(),
            can_be_refused: false,
            arrivals: VecDeque::new(),
        }
    }

    pub fn flow(&self, address: SocketAddr) -> Option<&OwnedFd> {
        let (_, flow) = self.flows.iter().find(|(its, _)| *its == address)?;
        Some(flow)
    }

    /// Copies the program's next datagram to `buffer`. It stays there until [`Self::discard`].
    pub fn peek(&self, buffer: &mut [u8]) -> Unsent {
        let closed = PollFlags::from_bits_retain(libc::POLLRDHUP);
        let is_shut_down = || poll(&mut [PollFd::new(self.near_end.as_fd(), closed)], 0u8) == Ok(1);
        match recv(
            &self.near_end,
            buffer,
            RecvFlags::DONTWAIT | RecvFlags::PEEK,
        ) {
            Ok((0, _)) if is_shut_down() => Unsent::ShutDown,
            Ok((length, _)) => Unsent::Datagram(length),
            Err(_) => Unsent::Nothing,
        }
    }

    pub fn discard(&self) {
        let _ = recv(&self.near_end, &mut [0], RecvFlags::DONTWAIT);
    }

    pub fn has_unsent(&self) -> bool {
        matches!(self.peek(&mut [0]), Unsent::Datagram(_))
    }

    /// Gives the program a datagram, unless its socket is full.
    pub fn deliver(&mut self, arrival: Arrival, datagram: &[u8]) {
        if send(
            &self.near_end,
            datagram,
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        )
        .is_ok()
        {
            if self.arrivals.len() == MAX_ARRIVALS {
                self.arrivals.pop_front();
            }
            self.arrivals.push_back((hash(datagram), arrival));
        }
    }

    /// What `datagram` is, which the program's socket has just given. `None` if init did not send it.
    pub fn identify(&mut self, datagram: &[u8], stays_queued: bool) -> Option<Arrival> {
        let hash = hash(datagram);
        let place = self.arrivals.iter().position(|(its, _)| *its == hash)?;
        let (_, arrival) = self.arrivals[place];
        self.arrivals.drain(..place + usize::from(!stays_queued));
        Some(arrival)
    }
}

fn hash(datagram: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(datagram);
    hasher.finish()
}
