//! Serial ports and GPIO chips. Each device is looked up again for every call, and locked for that
//! call.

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
use crate::view::{Access, Node, Owner, View};

/// The most devices in one [`Spec`](crate::spec::Spec).
pub const MAX_DEVICES: usize = 8;
/// How often a call tries again to lock a device that is in use.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeviceKind {
    Serial,
    Gpio,
}

/// The exclusive right to use a device: a socket bound to an abstract name, which only one socket
/// can have. A lock on the device file would conflict with the program's own locks, and the program
/// could release it.
pub type DeviceLock = Arc<UnixDatagram>;

/// A device that the supervisor has locked and opened.
pub struct Device {
    pub kind: DeviceKind,
    pub lock: DeviceLock,
    id: DeviceId,
    file: File,
}

/// Identifies a device, and tells it apart from another that is later plugged in at the same path.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceId {
    canonical: PathBuf,
    granted: PathBuf,
    node: [i64; 5],
}

/// Locks and opens the device at each of `paths`, waiting up to `timeout` for those in use.
pub async fn acquire(paths: &[PathBuf], timeout: Option<Duration>) -> Result<Vec<Device>, Error> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut found = paths
        .iter()
        .map(|path| find(path))
        .collect::<Result<Vec<_>, _>>()?;
    // Every call locks devices in the same order, so that two calls cannot deadlock.
    found.sort_by(|(one, _), (other, _)| one.cmp(other));
    let mut devices: Vec<Device> = Vec::new();
    for (id, kind) in found {
        let step = format!("open the device {}", id.granted.display());
        let same = devices
            .last()
            .filter(|last| last.id.canonical == id.canonical);
        let (lock, file) = loop {
            match same.map_or_else(
                || try_open(&id),
                |same| Ok((same.lock.clone(), same.file.try_clone()?)),
            ) {
                Ok(opened) => break opened,
                Err(error)
                    if ![ErrorKind::AddrInUse, ErrorKind::ResourceBusy].contains(&error.kind()) =>
                {
                    return Err(Error::Device(Fault::new(step, error)));
                }
                Err(_) if deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                    sleep(RETRY_INTERVAL).await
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
            lock,
            id,
            file,
        });
    }
    Ok(devices)
}

/// Identifies a device without opening it. Opening some devices has an effect, such as arming a
/// hardware watchdog, so the kind is checked first.
fn find(granted: &Path) -> Result<(DeviceId, DeviceKind), Error> {
    let found = granted
        .canonicalize()
        .and_then(|path| Ok((path.metadata()?, path)));
    let step = format!("open the device {}", granted.display());
    let (status, canonical) = found.step(&step).map_err(Error::Device)?;
    let kind = kind(&status)
        .ok_or_else(|| io::Error::other("it is neither a serial port nor a GPIO chip"));
    let id = DeviceId {
        canonical,
        granted: granted.into(),
        node: node(&status),
    };
    Ok((id, kind.step(step).map_err(Error::View)?))
}

fn kind(status: &Metadata) -> Option<DeviceKind> {
    match (major(status.rdev()), minor(status.rdev())) {
        _ if !status.file_type().is_char_device() => None,
        // Pseudo-terminals, which sysfs does not list.
        (136..=143, _) => Some(DeviceKind::Serial),
        // Virtual consoles, and `/dev/tty`, `/dev/console` and `/dev/ptmx`.
        (4, ..64) | (5, _) => None,
        (major, minor) => {
            let subsystem =
                fs::read_link(format!("/sys/dev/char/{major}:{minor}/subsystem")).ok()?;
            let kinds = [("tty", DeviceKind::Serial), ("gpio", DeviceKind::Gpio)];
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

fn try_open(id: &DeviceId) -> io::Result<(DeviceLock, File)> {
    let [number, file_system, ..] = id.node;
    let name = SocketAddr::from_abstract_name(format!("sandbox-device-{file_system}-{number}"))?;
    let lock = Arc::new(UnixDatagram::bind_addr(&name)?);
    let flags = libc::O_NOCTTY | libc::O_NONBLOCK | libc::O_NOFOLLOW;
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(flags)
        .open(&id.canonical)?;
    if node(&file.metadata()?)[0] != number {
        return Err(io::Error::other("it was replaced meanwhile"));
    }
    Ok((lock, file))
}

impl Device {
    /// Adds the device to `view` at its canonical path, and links to it from the path that was
    /// granted.
    pub fn add_to_view(&self, view: &mut View) {
        let DeviceId {
            canonical, granted, ..
        } = &self.id;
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
            path.starts_with(granted)
                || (granted.starts_with(path) && matches!(node, Node::Link(_)))
        };
        if granted
            .components()
            .all(|part| part != Component::ParentDir)
            && !view.iter().any(clashes)
        {
            view.insert(granted, Node::Link(canonical.into()));
        }
    }

    pub fn id(&self) -> DeviceId {
        self.id.clone()
    }

    pub fn names(&self) -> [OsString; 2] {
        [&self.id.canonical, &self.id.granted].map(Into::into)
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A device that init received with a call. Init closes it last, because closing can wait for a
/// slow line to drain.
pub struct ReceivedDevice {
    names: [OsString; 2],
    fd: OwnedFd,
}

impl ReceivedDevice {
    pub fn new((names, fd): ([OsString; 2], OwnedFd)) -> Self {
        Self { names, fd }
    }

    pub fn is_at(&self, path: &Path) -> bool {
        self.names.iter().any(|name| path == name)
    }

    /// The descriptor to give a program that opens the device with `flags`.
    pub fn open(&self, flags: i32) -> io::Result<BorrowedFd<'_>> {
        rustix::io::ioctl_fionbio(&self.fd, flags & libc::O_NONBLOCK != 0)?;
        Ok(self.fd.as_fd())
    }

    /// Undoes exclusive mode, stopped output and `flock`. If the program left any of them set, it
    /// would last for as long as any process has the port open.
    pub fn release(&self) {
        let _ = ioctl_tiocnxcl(&self.fd);
        let _ = tcflow(&self.fd, Action::OOn);
        let _ = flock(&self.fd, FlockOperation::Unlock);
    }
}
