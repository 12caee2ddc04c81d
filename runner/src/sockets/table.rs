//! What init knows of the program's sockets, by their inodes. Init is not told when the program
//! closes one, so it looks for those when it needs room.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;

use super::address::Address;
use super::dial::{Dial, Gate};
use super::endpoint::Endpoint;

/// These bounds keep init under the usual limit of 1,024 descriptors.
const MAX_DESCRIPTORS: usize = 768;
const MAX_SOCKETS: usize = 4096;

#[derive(Default)]
pub struct Table(BTreeMap<u64, Known>);

#[derive(Default)]
pub struct Known {
    /// Without a network namespace, init's copy of the socket. It is dropped once init has no more
    /// to do, so that the socket closes when the program closes it.
    pub copy: Option<OwnedFd>,
    /// The addresses as the program has them, where the kernel has others.
    pub local: Option<Address>,
    pub peer: Option<Address>,
    pub role: Role,
}

#[derive(Default)]
pub enum Role {
    #[default]
    Unused,
    Dialing(Dial),
    /// The `connect` has ended, and no `connect` has yet returned this result.
    Dialed(Result<(), Errno>, Option<Gate>),
    Connected,
    Udp(Endpoint),
    Can(CanSocket),
    /// A Unix socket with a name.
    Bound {
        /// Opened with `O_PATH`: the file that the socket is really bound to, which has no name.
        file: OwnedFd,
        /// The device and inode of the file that stands for it at the program's path, if any does.
        marker: Option<(u64, u64)>,
    },
}

pub struct CanSocket {
    /// The socket that the program's stands for.
    pub real: OwnedFd,
    pub binding: CanBinding,
}

pub enum CanBinding {
    /// With the relay's end of the program's socket, which has no name yet.
    Unbound(OwnedFd),
    /// With the index of the interface.
    Bound(i32),
}

impl Table {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&mut self, inode: u64) -> Option<&mut Known> {
        self.0.get_mut(&inode)
    }

    pub fn entry(&mut self, inode: u64) -> &mut Known {
        self.0.entry(inode).or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &Known)> {
        self.0.iter().map(|(inode, known)| (*inode, known))
    }

    pub fn remove(&mut self, inode: u64) {
        self.0.remove(&inode);
    }

    /// Keeps a copy of a socket that init has made for the program, and returns its inode.
    pub fn keep(&mut self, socket: &OwnedFd) -> io::Result<u64> {
        let inode = rustix::fs::fstat(socket)?.st_ino;
        let known = Known {
            copy: Some(socket.try_clone()?),
            ..Known::default()
        };
        self.0.insert(inode, known);
        Ok(inode)
    }

    pub fn is_full(&self) -> bool {
        let descriptors = self.0.values().map(|known| {
            let of_role = match &known.role {
                Role::Unused | Role::Connected => 0,
                Role::Dialing(_) => 5,
                Role::Dialed(..) => 3,
                Role::Udp(endpoint) => 1 + endpoint.flows.len(),
                Role::Can(_) => 2,
                Role::Bound { .. } => 1,
            };
            of_role + usize::from(known.copy.is_some())
        });
        self.0.len() >= MAX_SOCKETS || descriptors.sum::<usize>() >= MAX_DESCRIPTORS
    }

    /// Forgets the sockets that `is_wanted` picks, unless they are among the `open` ones.
    pub fn forget(&mut self, open: &HashSet<u64>, is_wanted: impl Fn(&Known) -> bool) {
        self.0
            .retain(|inode, known| open.contains(inode) || !is_wanted(known));
    }
}

impl Known {
    pub fn endpoint(&mut self) -> Option<&mut Endpoint> {
        match &mut self.role {
            Role::Udp(endpoint) => Some(endpoint),
            _ => None,
        }
    }

    /// Whether the supervisor keeps a connection for this socket, and would not notice its closing.
    pub fn holds_connection(&self) -> bool {
        match &self.role {
            Role::Dialing(dial) => dial.is_at_gate(),
            Role::Udp(endpoint) => !endpoint.flows.is_empty(),
            _ => false,
        }
    }
}
