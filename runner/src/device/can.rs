//! The supervisor's side of a CAN bus.
//!
//! A program never holds a real CAN socket, with which it could send on any of the host's interfaces.
//! It holds one end of a Unix pair, and frames are copied between the other end and the real socket.
//! Init binds that socket and sets its options (`sockets::can`).

use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, socket_with, socketpair};
use serde::{Deserialize, Serialize};
use tokio::net::UnixDatagram;

/// More than a CAN XL frame.
const MAX_FRAME: usize = 4096;

/// One of the host's CAN interfaces.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub index: i32,
    pub mtu: i32,
    pub flags: i32,
}

/// The interface's name, if `device` is `can:NAME` and not a path.
pub fn can_interface(device: &Path) -> Option<&str> {
    let name = device.to_str()?.strip_prefix("can:")?;
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let is_name = (1..libc::IFNAMSIZ).contains(&name.len())
        && name.bytes().all(allowed)
        && !name.starts_with('.');
    is_name.then_some(name)
}

impl Interface {
    /// `None` if the interface is of another kind. One that is down is an error.
    pub(super) fn find(name: &str) -> io::Result<Option<Self>> {
        let number = |file: &str| {
            let text = fs::read_to_string(entry_of(name).join(file))?;
            let parsed = match text.trim().strip_prefix("0x") {
                Some(digits) => i32::from_str_radix(digits, 16),
                None => text.trim().parse(),
            };
            parsed.map_err(io::Error::other)
        };
        if number("type")? != libc::ARPHRD_CAN.into() {
            return Ok(None);
        }
        let flags = number("flags")?;
        if flags & libc::IFF_UP == 0 {
            return Err(Errno::NETDOWN.into());
        }
        Ok(Some(Self {
            name: name.into(),
            index: number("ifindex")?,
            mtu: number("mtu")?,
            flags,
        }))
    }

    pub(super) fn sysfs_entry(&self) -> PathBuf {
        entry_of(&self.name)
    }
}

fn entry_of(name: &str) -> PathBuf {
    Path::new("/sys/class/net").join(name)
}

/// Returns three descriptors for init, and the relay. They are the program's end of the pair, the
/// real socket, which is not bound, and the relay's end of the pair. The relay ends when the program
/// has closed its socket, or with an error at the first frame that cannot be sent.
pub(super) fn open() -> io::Result<([OwnedFd; 3], impl Future<Output = io::Result<()>>)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let raw = std::num::NonZero::new(libc::CAN_RAW as u32).map(Protocol::from_raw);
    let bus = socket_with(AddressFamily::CAN, SocketType::RAW, flags, raw)?;
    // With the least room, a burst waits here. Otherwise it would overflow the interface's short queue.
    set_socket_send_buffer_size(&bus, 0)?;
    let (ours, programs) = socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    ioctl_fionbio(&ours, true)?;
    // The program's writes wait for the bus too, so that little is left to send when it exits.
    set_socket_send_buffer_size(&programs, 0)?;
    let fds = [programs, bus.try_clone()?, ours.try_clone()?];
    // Its `send` and `recv` suit any socket that keeps messages apart.
    let ours = UnixDatagram::from_std(ours.into())?;
    let bus = UnixDatagram::from_std(bus.into())?;
    let relay = async move {
        let inward = async {
            let _ = copy(&bus, &ours).await;
            std::future::pending().await
        };
        let sent = tokio::select! {
            sent = copy(&ours, &bus) => sent,
            never = inward => never,
        };
        // Init may have a copy of this end, so to close it would not tell the program.
        let _ = ours.shutdown(Shutdown::Both);
        sent
    };
    Ok((fds, relay))
}

/// Copies frames until `from` ends. An error is that of sending one.
async fn copy(from: &UnixDatagram, to: &UnixDatagram) -> io::Result<()> {
    let mut frame = [0; MAX_FRAME];
    loop {
        let length = match from.recv(&mut frame).await {
            // The program has closed its socket with frames unread. What it sent is still there.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => continue,
            Ok(0) | Err(_) => return Ok(()),
            Ok(length) => length,
        };
        to.send(&frame[..length]).await?;
    }
}
