//! A program's named Unix sockets, where the kernel alone would let it reach the host's too.
//!
//! Init binds each to a file that it then removes and keeps open, and connects a socket only to such
//! a file. The name that the program chose is just a key to that file. So whatever the program does
//! to a path, no connection leads outside the call, and no outside process can connect.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::net::sockopt::socket_domain;
use rustix::net::{self, AddressFamily, SocketAddrUnix};
use rustix::process::fchdir;

use super::address::Address;
use super::network::Network;
use super::syscall::{Answered, Syscall};
use super::table::{Known, Role};
use crate::sys::Reply;
use crate::view::Node;

pub fn bind(network: &mut Network, syscall: Syscall, mut name: Vec<u8>) -> Answered {
    network.make_room(syscall)?;
    let (inode, socket) = network.socket(syscall)?;
    let is_unused = matches!(
        network.table.get(inode),
        None | Some(Known {
            role: Role::Unused,
            ..
        })
    );
    let socket = socket
        .filter(|socket| is_unused && is_unix(socket))
        .ok_or(Errno::INVAL)?;
    if name.is_empty() {
        name = format!("\0{:05x}", inode & 0xfffff).into();
    }
    let marker = match path(&name) {
        Some(path) => make_marker(network, syscall, path)?,
        None => None,
    };
    if marker.is_none() && by_name(network, &name).is_some() {
        let address = Some(Address::Unix(name.clone()));
        network.forget_closed(syscall, |known| known.local == address)?;
        if by_name(network, &name).is_some() {
            return Err(Errno::ADDRINUSE.into());
        }
    }
    // A new file can have the inode of one that was removed.
    if let Some(old) = marker.and_then(|marker| by_marker(network, marker)) {
        network.table.remove(old);
    }
    let file = bind_privately(&network.sandbox.scratch, &socket, inode)?;
    let known = network.table.entry(inode);
    known.role = Role::Bound { file, marker };
    known.local = Some(Address::Unix(name));
    Ok(Some(Reply::DONE))
}

/// Without a network namespace, only a Unix socket may listen. Any process of the host could connect
/// to another.
pub fn listen(network: &mut Network, syscall: Syscall) -> Answered {
    let known = network.find(syscall).map(|(_, known)| known);
    match known {
        Some(Known {
            role: Role::Bound { .. },
            copy,
            ..
        }) => {
            if let Some(socket) = copy {
                net::listen(socket, syscall.thread.args[1] as i32)?;
            }
            *copy = None;
            Ok(Some(Reply::DONE))
        }
        Some(Known {
            copy: Some(socket),
            role: Role::Unused,
            ..
        }) if !is_unix(socket) => network.deny("listen"),
        _ => Err(Errno::INVAL.into()),
    }
}

pub fn connect(network: &mut Network, syscall: Syscall, name: Vec<u8>) -> Answered {
    let server = find_server(network, syscall, &name)?;
    let (inode, socket) = network.socket(syscall)?;
    let socket = socket.ok_or(Errno::ISCONN)?;
    let Some(Known {
        role: Role::Bound { file, .. },
        local,
        ..
    }) = network.table.get(server)
    else {
        return Err(Errno::CONNREFUSED.into());
    };
    let peer = local.clone();
    fchdir(syscall.thread.procfs()?)?;
    let real = Address::Unix(format!("self/fd/{}", file.as_raw_fd()).into());
    let reply = syscall.connect(&socket, &real.bytes())?;
    if matches!(reply, Some(Reply::Return(_))) && network.make_room(syscall).is_ok() {
        let known = network.table.entry(inode);
        known.copy = None;
        known.peer = peer;
    }
    Ok(reply)
}

/// The inode of the call's own socket that has this name.
fn find_server(network: &mut Network, syscall: Syscall, name: &[u8]) -> io::Result<u64> {
    if let Some(server) = by_name(network, name) {
        return Ok(server);
    }
    let path = path(name).ok_or(Errno::CONNREFUSED)?;
    let status = fs::fstat(
        syscall
            .thread
            .open(libc::AT_FDCWD, Some(path), OFlags::empty())?,
    )?;
    if !FileType::from_raw_mode(status.st_mode).is_socket() {
        return Err(Errno::CONNREFUSED.into());
    }
    by_marker(network, identity(&status)).ok_or_else(|| {
        // libc tries the host's name cache for each lookup, and does without it.
        if !path.ends_with("nscd/socket") {
            network.denied.insert("connect");
        }
        Errno::ACCESS.into()
    })
}

/// Makes the socket file that the program expects at `path`. There is none in a private folder that
/// the program has only with namespaces, such as `/tmp`, where the name alone must do.
fn make_marker(network: &Network, syscall: Syscall, path: &Path) -> io::Result<Option<(u64, u64)>> {
    let (parent, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(Errno::ADDRINUSE)?;
    let thread = syscall.thread;
    let within = Some(parent).filter(|parent| !parent.as_os_str().is_empty());
    let folder = thread.open(libc::AT_FDCWD, within, OFlags::DIRECTORY)?;
    if !network
        .sandbox
        .can_write(thread.procfs()?, folder.as_fd())?
    {
        return match network.view.get(parent) {
            Some(Node::Scratch) => Ok(None),
            _ => Err(Errno::ACCESS.into()),
        };
    }
    let mode = Mode::from(0o777 & !thread.umask()?);
    match fs::mknodat(&folder, name, FileType::Socket, mode, 0) {
        Err(Errno::EXIST) => return Err(Errno::ADDRINUSE.into()),
        made => made?,
    }
    Ok(Some(identity(&fs::statat(
        &folder,
        name,
        AtFlags::SYMLINK_NOFOLLOW,
    )?)))
}

/// Binds `socket` at the top of scratch space, where the program can put no file of the host's.
fn bind_privately(scratch: &OwnedFd, socket: &OwnedFd, inode: u64) -> io::Result<OwnedFd> {
    let name = format!(".socket-{inode}");
    fchdir(scratch)?;
    net::bind(socket, &SocketAddrUnix::new(&name)?)?;
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = fs::openat(scratch, &name, flags, Mode::empty())?;
    fs::unlinkat(scratch, &name, AtFlags::empty())?;
    if !FileType::from_raw_mode(fs::fstat(&file)?.st_mode).is_socket() {
        return Err(Errno::ACCESS.into());
    }
    Ok(file)
}

fn by_name(network: &Network, name: &[u8]) -> Option<u64> {
    let (inode, _) = network.table.iter().find(|(_, known)| {
        matches!(known.role, Role::Bound { marker: None, .. })
            && matches!(&known.local, Some(Address::Unix(its)) if its == name)
    })?;
    Some(inode)
}

fn by_marker(network: &Network, wanted: (u64, u64)) -> Option<u64> {
    let is_at =
        |known: &Known| matches!(known.role, Role::Bound { marker, .. } if marker == Some(wanted));
    let (inode, _) = network.table.iter().find(|(_, known)| is_at(known))?;
    Some(inode)
}

/// `None` for an abstract name.
fn path(name: &[u8]) -> Option<&Path> {
    (*name.first()? != 0).then(|| OsStr::from_bytes(name).as_ref())
}

fn identity(status: &Stat) -> (u64, u64) {
    (status.st_dev, status.st_ino)
}

fn is_unix(socket: &OwnedFd) -> bool {
    socket_domain(socket) == Ok(AddressFamily::UNIX)
}
