//! Serial ports and GPIO chips. Each is found anew for every call, and held for that call alone.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{FlockOperation, flock, major, minor};
use rustix::termios::{Action, ioctl_tiocnxcl, tcflow};
use tokio::time::{Instant, sleep};

use crate::error::{Error, Fault, Step};
use crate::{Access, Node, Owner, View};

/// The most devices in one [`Spec`](crate::Spec).
pub const MAX_DEVICES: usize = 8;
/// How often a call that waits for its turn asks again.
const POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Serial,
    Gpio,
}

/// The right to a device: a socket with a name that only one can have. A lock on the device itself
/// would be in the way of the program's own, and within its reach.
pub type Turn = Arc<UnixDatagram>;

/// An open device.
pub struct Device {
    pub kind: Kind,
    pub turn: Turn,
    stamp: Stamp,
    file: File,
}

/// What tells a device from one that was plugged in in its place.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    canonical: PathBuf,
    named: PathBuf,
    node: [i64; 5],
}

/// Waits for a turn on each of `paths`.
pub async fn take(paths: &[PathBuf], patience: Option<Duration>) -> Result<Vec<Device>, Error> {
    let deadline = patience.and_then(|patience| Instant::now().checked_add(patience));
    let mut found = paths
        .iter()
        .map(|path| find(path))
        .collect::<Result<Vec<_>, _>>()?;
    // In one order, so that no two calls wait for each other.
    found.sort_by(|(one, _), (other, _)| one.cmp(other));
    let mut devices: Vec<Device> = Vec::new();
    for (stamp, kind) in found {
        let step = format!("open the device {}", stamp.named.display());
        let same = devices
            .last()
            .filter(|last| last.stamp.canonical == stamp.canonical);
        let (turn, file) = loop {
            match same.map_or_else(
                || try_open(&stamp),
                |same| Ok((same.turn.clone(), same.file.try_clone()?)),
            ) {
                Ok(opened) => break opened,
                Err(error)
                    if ![ErrorKind::AddrInUse, ErrorKind::ResourceBusy].contains(&error.kind()) =>
                {
                    return Err(Error::Device(Fault::new(step, error)));
                }
                Err(_) if deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                    sleep(POLL).await
                }
                Err(_) => {
                    return Err(Error::Busy(Fault::new(
                        step,
                        io::Error::other("another call or program is using it"),
                    )));
                }
            }
        };
        devices.push(Device {
            kind,
            turn,
            stamp,
            file,
        });
    }
    Ok(devices)
}

/// Merely opening some devices does something, such as arming a watchdog. So the kind comes first.
fn find(named: &Path) -> Result<(Stamp, Kind), Error> {
    let found = named
        .canonicalize()
        .and_then(|path| Ok((path.metadata()?, path)));
    let step = format!("open the device {}", named.display());
    let (status, canonical) = found.step(&step).map_err(Error::Device)?;
    let kind = kind(&status)
        .ok_or_else(|| io::Error::other("it is neither a serial port nor a GPIO chip"));
    let stamp = Stamp {
        canonical,
        named: named.into(),
        node: node(&status),
    };
    Ok((stamp, kind.step(step).map_err(Error::View)?))
}

fn kind(status: &Metadata) -> Option<Kind> {
    match (major(status.rdev()), minor(status.rdev())) {
        _ if !status.file_type().is_char_device() => None,
        // Pseudo-terminals, which sysfs does not list.
        (136..=143, _) => Some(Kind::Serial),
        // Virtual consoles, and `/dev/tty`, `/dev/console` and `/dev/ptmx`.
        (4, ..64) | (5, _) => None,
        (major, minor) => {
            let subsystem =
                fs::read_link(format!("/sys/dev/char/{major}:{minor}/subsystem")).ok()?;
            let kinds = [("tty", Kind::Serial), ("gpio", Kind::Gpio)];
            kinds
                .into_iter()
                .find(|(name, _)| subsystem.ends_with(name))
                .map(|(_, kind)| kind)
        }
    }
}

fn node(status: &Metadata) -> [i64; 5] {
    [
        status.rdev() as i64,
        status.dev() as i64,
        status.ino() as i64,
        status.ctime(),
        status.ctime_nsec(),
    ]
}

fn try_open(stamp: &Stamp) -> io::Result<(Turn, File)> {
    let [number, file_system, ..] = stamp.node;
    let name = SocketAddr::from_abstract_name(format!("sandbox-device-{file_system}-{number}"))?;
    let turn = Arc::new(UnixDatagram::bind_addr(&name)?);
    let flags = libc::O_NOCTTY | libc::O_NONBLOCK | libc::O_NOFOLLOW;
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(flags)
        .open(&stamp.canonical)?;
    if node(&file.metadata()?)[0] != number {
        return Err(io::Error::other("it was replaced meanwhile"));
    }
    Ok((turn, file))
}

impl Device {
    /// Puts it in `view` at its own path, and under the name that it was granted by.
    pub fn show(&self, view: &mut View) {
        let Stamp {
            canonical, named, ..
        } = &self.stamp;
        if canonical.starts_with("/dev/pts") {
            view.remove(Path::new("/dev/pts"));
        }
        view.insert(
            canonical,
            Node::Bind {
                source: canonical.into(),
                access: Access::Device,
                owner: Owner::System,
            },
        );
        let clashes = |(path, node): (&Path, &Node)| {
            path.starts_with(named) || (named.starts_with(path) && matches!(node, Node::Link(_)))
        };
        if named.components().all(|part| part != Component::ParentDir) && !view.iter().any(clashes)
        {
            view.insert(named, Node::Link(canonical.into()));
        }
    }

    pub fn stamp(&self) -> Stamp {
        self.stamp.clone()
    }

    pub fn names(&self) -> [OsString; 2] {
        [&self.stamp.canonical, &self.stamp.named].map(Into::into)
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A device as init holds it. Init closes it last, as that can wait for a slow line to drain.
pub struct Held {
    names: [OsString; 2],
    fd: OwnedFd,
}

impl Held {
    pub fn new((names, fd): ([OsString; 2], OwnedFd)) -> Self {
        Self { names, fd }
    }

    pub fn is_at(&self, path: &Path) -> bool {
        self.names.iter().any(|name| path == name)
    }

    /// The descriptor for a program that opens it with `flags`.
    pub fn open(&self, flags: i32) -> io::Result<BorrowedFd<'_>> {
        rustix::io::ioctl_fionbio(&self.fd, flags & libc::O_NONBLOCK != 0)?;
        Ok(self.fd.as_fd())
    }

    /// A port that the program left exclusive, stopped or locked would stay so while anyone has it open.
    pub fn release(&self) {
        let _ = ioctl_tiocnxcl(&self.fd);
        let _ = tcflow(&self.fd, Action::OOn);
        let _ = flock(&self.fd, FlockOperation::Unlock);
    }
}
