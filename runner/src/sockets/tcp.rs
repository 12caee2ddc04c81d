//! A program's TCP connections to its allowed hosts and its egress ports.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::Timeout;
use rustix::net::{SocketType, getpeername};

use super::address::Address;
use super::dial::{Dial, Dialed, local_address};
use super::network::{Network, Relayed};
use super::routes::real_ip;
use super::syscall::Syscall;
use super::table::Role;
use crate::egress::Message;
use crate::host::Protocol;
use crate::sys::Reply;

/// How long a `connect` waits for the supervisor although its socket does not block. A refusal that
/// comes later reaches the program only when its kernel next tries, a second on.
const GRACE: Duration = Duration::from_millis(20);

pub fn connect(
    network: &mut Network,
    syscall: Syscall,
    inode: u64,
    socket: Option<&OwnedFd>,
    address: SocketAddr,
) -> io::Result<Relayed> {
    if matches!(
        network.table.get(inode).map(|known| &known.role),
        None | Some(Role::Unused)
    ) {
        // libc sorts a name's addresses by connecting a UDP socket to each.
        network
            .routes
            .forgive_loopback(Protocol::Udp, address.port());
        let Some(destination) = network.routes.route(Protocol::Tcp, address) else {
            if !(real_ip(address).is_loopback() && network.own_ports.contains(&address.port())) {
                network.routes.refuse(Protocol::Tcp, address);
            }
            return Ok(Relayed::No);
        };
        let socket = socket.filter(|socket| getpeername(socket).is_err());
        let socket = socket.ok_or(Errno::ISCONN)?.try_clone()?;
        network.make_room_for_connection(syscall)?;
        let supervisor = network.request(&Message::Dial(destination), SocketType::STREAM, inode)?;
        network.table.entry(inode).role = Role::Dialing(Dial::new(socket, address, supervisor));
        return Ok(Relayed::Yes(None));
    }
    // A program that waits for one connection while it starts another runs an event loop.
    let is_any_at_gate = network
        .table
        .iter()
        .any(|(_, known)| matches!(&known.role, Role::Dialing(dial) if dial.is_at_gate()));
    let grace = if is_any_at_gate {
        Duration::ZERO
    } else {
        GRACE
    };
    let known = network.table.entry(inode);
    let reply = match &mut known.role {
        Role::Dialing(dial) => match syscall.cut(dial.socket(), Timeout::Send, grace)? {
            None => None,
            Some(cut) if dial.is_at_gate() => Some(cut.reply(Errno::ALREADY)),
            Some(cut) => {
                dial.wait_at_gate(network.has_namespace)?;
                Some(cut.reply(Errno::INPROGRESS))
            }
        },
        Role::Dialed(Ok(()), _) => {
            known.role = Role::Connected;
            Some(Reply::DONE)
        }
        Role::Dialed(Err(errno), gate) => {
            let errno = *errno;
            // The program may try again with a socket that has not been used.
            if gate.is_none() {
                known.role = Role::Unused;
            }
            return Err(errno.into());
        }
        _ => return Err(Errno::ISCONN.into()),
    };
    Ok(Relayed::Yes(reply))
}

/// Acts on the supervisor's answer to the socket `inode`, which has arrived.
pub fn take_answer(network: &mut Network, inode: u64) {
    let known = network.table.entry(inode);
    let Role::Dialing(dial) = std::mem::take(&mut known.role) else {
        return;
    };
    known.role = match dial.finish() {
        Dialed::Connected(address) => {
            known.copy = None;
            known.peer = Some(Address::Ip(address));
            Role::Dialed(Ok(()), None)
        }
        Dialed::Failed(errno, gate) => Role::Dialed(Err(errno), gate),
    };
}

/// Notes the port of a socket that is about to listen. A connection to it is not meant for the host.
pub fn note_server(network: &mut Network, syscall: Syscall) {
    if let Ok((_, Some(socket))) = network.socket(syscall)
        && let Ok(address) = local_address(&socket)
    {
        network.own_ports.insert(address.port());
        network
            .routes
            .forgive_loopback(Protocol::Tcp, address.port());
    }
}
