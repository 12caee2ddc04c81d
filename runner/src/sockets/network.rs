//! What the handlers of all kinds of socket share during one call.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use super::endpoint::Endpoint;
use super::routes::Routes;
use super::syscall::{Answered, Syscall};
use super::table::{Known, Role, Table};
use crate::call_sandbox::CallSandbox;
use crate::egress::Message;
use crate::slot_config::SlotConfig;
use crate::sys::Reply;
use crate::view::View;
use crate::wire;

const MAX_READY: usize = 64;

pub struct Network<'a> {
    pub view: &'a View,
    pub sandbox: &'a CallSandbox,
    /// Whether the program's sockets are in a network namespace of their own.
    pub has_namespace: bool,
    /// Whether init binds and connects the program's Unix sockets.
    pub names_sockets: bool,
    pub routes: Routes<'a>,
    pub table: Table,
    /// The TCP ports on which the program has listened, in its own network namespace.
    pub own_ports: HashSet<u16>,
    pub denied: BTreeSet<&'static str>,
    channel: Option<OwnedFd>,
    /// Made for the first socket that is watched.
    epoll: Option<OwnedFd>,
}

/// Whether a `connect` leads to init.
pub enum Relayed {
    /// It does, and this is its reply. With `None` it must wait.
    Yes(Option<Reply>),
    No,
}

impl<'a> Network<'a> {
    pub fn new(
        config: &'a SlotConfig,
        sandbox: &'a CallSandbox,
        channel: Option<OwnedFd>,
    ) -> io::Result<Self> {
        if let Some(channel) = &channel {
            ioctl_fionbio(channel, true)?;
        }
        Ok(Self {
            view: &config.view,
            sandbox,
            has_namespace: config.slot_folder().is_none(),
            names_sockets: config.filter.init_names_sockets,
            routes: Routes::new(&config.hosts, config.egress_ports),
            table: Table::default(),
            own_ports: HashSet::new(),
            denied: BTreeSet::new(),
            channel,
            epoll: None,
        })
    }

    /// Has [`Self::ready`] return `key` while `socket` is readable.
    pub fn watch(&mut self, socket: impl AsFd, key: u64) -> io::Result<()> {
        let epoll = match &self.epoll {
            Some(epoll) => epoll,
            None => self
                .epoll
                .insert(epoll::create(epoll::CreateFlags::CLOEXEC)?),
        };
        let key = epoll::EventData::new_u64(key);
        Ok(epoll::add(epoll, socket, key, epoll::EventFlags::IN)?)
    }

    /// Stops waiting for datagrams from the program's socket `inode`, which it has shut down.
    pub fn unwatch(&mut self, inode: u64) {
        if let (Some(epoll), Role::Udp(endpoint)) = (&self.epoll, &self.table.entry(inode).role) {
            let _ = epoll::delete(epoll, &endpoint.near_end);
        }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.epoll.as_ref().map(AsFd::as_fd)
    }

    pub fn ready(&self) -> io::Result<BTreeSet<u64>> {
        let Some(epoll) = &self.epoll else {
            return Ok(BTreeSet::new());
        };
        let mut events = Vec::with_capacity(MAX_READY);
        epoll::wait(
            epoll,
            spare_capacity(&mut events),
            Some(&Timespec::default()),
        )?;
        Ok(events.iter().map(|event| event.data.u64()).collect())
    }

    /// Fails if the supervisor is far behind or has exited.
    pub fn send(&self, message: &Message, fd: BorrowedFd) -> io::Result<()> {
        wire::send(
            self.channel.as_ref().ok_or(Errno::NETUNREACH)?,
            message,
            &[fd],
        )
    }

    /// Sends the supervisor `message` with one end of a new pair of `kind`, and returns the other,
    /// which is watched for the socket `inode`.
    pub fn request(
        &mut self,
        message: &Message,
        kind: SocketType,
        inode: u64,
    ) -> io::Result<OwnedFd> {
        let (ours, theirs) = pair(kind)?;
        self.send(message, theirs.as_fd())
            .map_err(|_| Errno::CONNREFUSED)?;
        self.watch(&ours, inode)?;
        Ok(ours)
    }

    pub fn deny(&mut self, name: &'static str) -> Answered {
        self.denied.insert(name);
        Err(Errno::ACCESS.into())
    }

    /// What is known of the socket of `syscall`, with its inode.
    pub fn find(&mut self, syscall: Syscall) -> Option<(u64, &mut Known)> {
        if self.table.is_empty() {
            return None;
        }
        let inode = syscall.thread.socket_inode(syscall.fd())?;
        Some((inode, self.table.get(inode)?))
    }

    /// Init's side of the socket of `syscall`, if that is a UDP socket which init relays for.
    pub fn endpoint(&mut self, syscall: Syscall) -> Option<&mut Endpoint> {
        self.find(syscall)?.1.endpoint()
    }

    pub fn is_udp(&mut self, syscall: Syscall) -> bool {
        self.endpoint(syscall).is_some()
    }

    /// The inode of the socket of `syscall`, and a copy of that socket if init can have one.
    pub fn socket(&mut self, syscall: Syscall) -> io::Result<(u64, Option<OwnedFd>)> {
        if self.has_namespace {
            let socket = syscall.thread.copy_descriptor(syscall.fd())?;
            return Ok((rustix::fs::fstat(&socket)?.st_ino, Some(socket)));
        }
        let inode = syscall
            .thread
            .socket_inode(syscall.fd())
            .ok_or(Errno::NOTSOCK)?;
        let copy = self.table.get(inode).and_then(|known| known.copy.as_ref());
        Ok((inode, copy.map(OwnedFd::try_clone).transpose()?))
    }

    /// Fails if init cannot keep track of one more socket.
    pub fn make_room(&mut self, syscall: Syscall) -> io::Result<()> {
        if self.table.is_full() {
            self.forget_closed(syscall, |_| true)?;
            if self.table.is_full() {
                return Err(Errno::NFILE.into());
            }
        }
        Ok(())
    }

    /// Like [`Self::make_room`], and ends the connections of closed sockets, which would count
    /// against the call's limit.
    pub fn make_room_for_connection(&mut self, syscall: Syscall) -> io::Result<()> {
        if self.table.iter().any(|(_, known)| known.holds_connection()) {
            self.forget_closed(syscall, Known::holds_connection)?;
        }
        self.make_room(syscall)
    }

    /// A socket that is on its way to another process looks closed too, so `is_wanted` should pick
    /// no more than it must.
    pub fn forget_closed(
        &mut self,
        syscall: Syscall,
        is_wanted: impl Fn(&Known) -> bool,
    ) -> io::Result<()> {
        let mut open = syscall.thread.procfs()?.open_sockets()?;
        // A socket that has something left to pass on is not done with.
        open.extend(self.ready()?);
        open.extend(syscall.thread.socket_inode(syscall.fd()));
        self.table.forget(&open, is_wanted);
        Ok(())
    }
}

/// A pair of sockets that do not block.
pub fn pair(kind: SocketType) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(socketpair(AddressFamily::UNIX, kind, flags, None)?)
}
