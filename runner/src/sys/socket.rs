//! Single system calls on sockets and network interfaces.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::errno::check;

/// Connects `socket` to the `sockaddr` that `address` holds, of any family.
pub fn connect(socket: BorrowedFd, address: &[u8]) -> io::Result<()> {
    let length = address.len() as libc::socklen_t;
    // SAFETY: the kernel copies `length` bytes, and needs no alignment to do so.
    check(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), length) }).map(drop)
}

/// Binds `socket` to the `sockaddr` that `address` holds, of any family.
pub fn bind(socket: BorrowedFd, address: &[u8]) -> io::Result<()> {
    let length = address.len() as libc::socklen_t;
    // SAFETY: the kernel copies `length` bytes, and needs no alignment to do so.
    check(unsafe { libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), length) }).map(drop)
}

/// Sets an option whose value holds no pointer.
pub fn set_option(socket: BorrowedFd, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    let fd = socket.as_raw_fd();
    let size = value.len() as libc::socklen_t;
    // SAFETY: the kernel copies `size` bytes, and writes none of this process's memory.
    check(unsafe { libc::setsockopt(fd, level, name, value.as_ptr().cast(), size) }).map(drop)
}

/// Has the kernel drop, without an answer, each packet for `socket` whose time to live is lower.
pub fn set_min_ttl(socket: BorrowedFd, ttl: libc::c_int) -> io::Result<()> {
    set_option(socket, libc::SOL_IP, libc::IP_MINTTL, &ttl.to_ne_bytes())
}

/// Brings up this network namespace's loopback interface.
pub fn bring_up_loopback() -> io::Result<()> {
    set_interface(libc::SIOCSIFFLAGS as _, "lo", |request| {
        request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_RUNNING) as _;
    })
}

/// Gives the loopback interface of this network namespace a second IPv4 address.
pub fn add_loopback_ipv4(address: Ipv4Addr) -> io::Result<()> {
    let mut data = [0; 14];
    data[2..6].copy_from_slice(&address.octets().map(|byte| byte as _));
    set_interface(libc::SIOCSIFADDR as _, "lo:1", |request| {
        request.ifr_ifru.ifru_addr = libc::sockaddr {
            sa_family: libc::AF_INET as _,
            sa_data: data,
        };
    })
}

/// Makes an `ioctl` that reads an `ifreq` with no pointer in it, for the interface `name`.
fn set_interface(
    ioctl: libc::Ioctl,
    name: &str,
    fill: impl FnOnce(&mut libc::ifreq),
) -> io::Result<()> {
    // SAFETY: `ifreq` holds only integers and a raw pointer, for which zero is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    std::iter::zip(&mut request.ifr_name, name.bytes())
        .for_each(|(place, byte)| *place = byte as _);
    fill(&mut request);
    let socket = socket_with(
        AddressFamily::INET,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    // SAFETY: the callers' requests read one `ifreq`, and the kernel terminates its name itself.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), ioctl, &request) }).map(drop)
}

/// Like [`add_loopback_ipv4`], for IPv6.
pub fn add_loopback_ipv6(address: Ipv6Addr) -> io::Result<()> {
    const PREFIX_LENGTH: u32 = 128;
    const LOOPBACK_INDEX: u32 = 1;
    let numbers = [PREFIX_LENGTH, LOOPBACK_INDEX].map(u32::to_ne_bytes);
    let request = [&address.octets(), numbers.as_flattened()].concat();
    let socket = socket_with(
        AddressFamily::INET6,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let fd = socket.as_raw_fd();
    // SAFETY: for IPv6, SIOCSIFADDR reads the 24 bytes of an `in6_ifreq`, which `request` has.
    check(unsafe { libc::ioctl(fd, libc::SIOCSIFADDR as _, request.as_ptr()) }).map(drop)
}
