//! Init's side of a program's CAN sockets. Each stands for a real one, which `device::can` relays for.
//! Init binds the real socket, only ever to a granted interface, and sets its options.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::{Errno, ioctl_fionbio};
use rustix::rand::{GetRandomFlags, getrandom};

use super::network::Network;
use super::syscall::{Answered, Syscall};
use super::table::{CanBinding, CanSocket, Role};
use crate::descriptors::next_fd;
use crate::device::{Interface, ReceivedDevice};
use crate::sys::{self, Reply};

/// The size of a `sockaddr_can`, and of an `ifreq` up to the end of its number.
const ADDRESS_SIZE: usize = size_of::<libc::sockaddr_can>();
const REQUEST_SIZE: usize = libc::IFNAMSIZ + size_of::<i32>();
/// The kernel allows 512 filters.
const MAX_OPTION_SIZE: usize = 512 * size_of::<libc::can_filter>();

pub fn create(network: &mut Network, devices: &[ReceivedDevice], syscall: Syscall) -> Answered {
    let device = devices.iter().find(|device| device.interface().is_some());
    network.forget_closed(syscall, |known| matches!(known.role, Role::Can(_)))?;
    network.make_room(syscall)?;
    let mut fds = device.ok_or(Errno::AFNOSUPPORT)?.ask_opener()?;
    let socket = next_fd(&mut fds)?;
    let inode = rustix::fs::fstat(&socket)?.st_ino;
    network.table.entry(inode).role = Role::Can(CanSocket {
        real: next_fd(&mut fds)?,
        binding: CanBinding::Unbound(next_fd(&mut fds)?),
    });
    let flags = syscall.thread.args[1] as i32;
    ioctl_fionbio(&socket, flags & libc::SOCK_NONBLOCK != 0)?;
    Ok(Some(Reply::AddFd(socket, flags)))
}

/// The socket of `syscall`, if that is a CAN socket.
pub fn find<'a>(network: &'a mut Network, syscall: Syscall) -> Option<&'a mut CanSocket> {
    match &mut network.find(syscall)?.1.role {
        Role::Can(socket) => Some(socket),
        _ => None,
    }
}

pub fn bind(socket: &mut CanSocket, devices: &[ReceivedDevice], syscall: Syscall) -> Answered {
    let wanted = number_at(&syscall.address()?, 4).ok_or(Errno::INVAL)?;
    let index = by_index(devices, wanted).ok_or(Errno::NODEV)?.index;
    match &socket.binding {
        CanBinding::Unbound(relays_end) => name_after_interface(relays_end, index)?,
        CanBinding::Bound(bound) if *bound == index => {}
        // A Unix socket keeps its name, so frames would seem to come from the first interface.
        CanBinding::Bound(_) => return Err(Errno::INVAL.into()),
    }
    socket.binding = CanBinding::Bound(index);
    sys::bind(socket.real.as_fd(), &address(libc::AF_CAN, index))?;
    Ok(Some(Reply::DONE))
}

/// The program gets this socket's name as the source of each frame, and reads it as a `sockaddr_can`.
/// So it is given an abstract name that has the interface's index in the same place.
fn name_after_interface(socket: &OwnedFd, index: i32) -> io::Result<()> {
    let mut name = address(libc::AF_UNIX, index);
    // No two sockets can have one name.
    getrandom(&mut name[8..], GetRandomFlags::empty())?;
    sys::bind(socket.as_fd(), &name)
}

fn address(family: i32, index: i32) -> [u8; ADDRESS_SIZE] {
    let mut address = [0; ADDRESS_SIZE];
    address[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    address[4..8].copy_from_slice(&index.to_ne_bytes());
    address
}

/// Answers a `setsockopt` at the level `SOL_CAN_RAW`.
pub fn set_option(network: &mut Network, syscall: Syscall) -> Answered {
    let real = &find(network, syscall).ok_or(Errno::NOPROTOOPT)?.real;
    let [_, _, name, place, size, _] = syscall.thread.args;
    let size = size as u32 as usize;
    if size > MAX_OPTION_SIZE {
        return Err(Errno::INVAL.into());
    }
    let mut value = vec![0; size];
    if size > 0 {
        syscall.thread.fill(place, &mut value)?;
    }
    sys::set_option(real.as_fd(), libc::SOL_CAN_RAW, name as i32, &value)?;
    Ok(Some(Reply::DONE))
}

/// Answers an `ioctl` that asks for an interface's index, name, MTU or flags.
pub fn tell_interface(network: &Network, devices: &[ReceivedDevice], syscall: Syscall) -> Answered {
    let [_, request, place, ..] = syscall.thread.args;
    let request = libc::c_ulong::from(request as u32);
    let mut asked = [0; REQUEST_SIZE];
    syscall.thread.fill(place, &mut asked)?;
    let name = asked[..libc::IFNAMSIZ].split(|byte| *byte == 0).next();
    let found = match request {
        libc::SIOCGIFNAME => {
            number_at(&asked, libc::IFNAMSIZ).and_then(|index| by_index(devices, index))
        }
        _ => interfaces(devices).find(|interface| name == Some(interface.name.as_bytes())),
    };
    let Some(interface) = found else {
        // Without a network namespace, the kernel would tell of the host's interfaces.
        return match network.has_namespace {
            true => Ok(Some(Reply::Continue)),
            false => Err(Errno::NODEV.into()),
        };
    };
    let number = match request {
        libc::SIOCGIFMTU => interface.mtu,
        libc::SIOCGIFFLAGS => interface.flags,
        _ => interface.index,
    };
    let mut answer = [0; REQUEST_SIZE];
    answer[..interface.name.len()].copy_from_slice(interface.name.as_bytes());
    answer[libc::IFNAMSIZ..].copy_from_slice(&number.to_ne_bytes());
    syscall.thread.write(&[(place, &answer)])?;
    Ok(Some(Reply::DONE))
}

/// Zero means every interface, which is the granted one if there is only one.
fn by_index(devices: &[ReceivedDevice], index: i32) -> Option<&Interface> {
    let is_only = interfaces(devices).count() == 1;
    interfaces(devices).find(|interface| interface.index == index || (index == 0 && is_only))
}

fn interfaces(devices: &[ReceivedDevice]) -> impl Iterator<Item = &Interface> {
    devices.iter().filter_map(ReceivedDevice::interface)
}

fn number_at(bytes: &[u8], offset: usize) -> Option<i32> {
    Some(i32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
