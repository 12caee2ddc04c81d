//! The devices that a call is granted. Each is looked up again for every call. A device file is locked
//! for that call; a CAN bus is made to be shared.
//!
//! A program's user often may not open the device, so init provides it ([`received`]). Init has a
//! serial port open already. For any other device it asks the supervisor ([`opener`]).

mod can;
mod kind;
mod opener;
mod received;
pub mod sysfs;

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::error::{Error, Fault, Step};
use crate::view::{Access, Node, Owner, View};
pub use can::{Interface, can_interface};
pub use kind::DeviceKind;
pub use opener::Opener;
pub use received::{Described, ReceivedDevice};

/// The most devices in one [`Spec`](crate::spec::Spec).
pub const MAX_DEVICES: usize = 8;
/// How often a call tries again to lock a device that is in use.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// The exclusive right to use a device: a socket bound to an abstract name, which only one socket
/// can have. A lock on the device file would conflict with the program's own locks, and the program
/// could release it.
pub type DeviceLock = Arc<UnixDatagram>;

/// A device that the supervisor has found, and locked if it needs that.
pub struct Device {
    pub id: DeviceId,
    pub lock: Option<DeviceLock>,
    /// A serial port stays open, because opening and closing one changes its modem lines.
    port: Option<Arc<File>>,
}

/// Identifies a device, and tells it apart from another that is later plugged in under its name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceId {
    File(DeviceFile),
    Can(Interface),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceFile {
    canonical: PathBuf,
    granted: PathBuf,
    kind: DeviceKind,
    node: [i64; 5],
}

/// Whether the device that was granted as `name` is there.
pub fn device_exists(name: &Path) -> bool {
    match can_interface(name) {
        Some(interface) => Interface::find(interface).is_ok(),
        None => name.exists(),
    }
}

/// Finds and locks each of the devices `names`, waiting up to `timeout` for those in use.
pub async fn acquire(names: &[PathBuf], timeout: Option<Duration>) -> Result<Vec<Device>, Error> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut found = names
        .iter()
        .map(|name| find(name))
        .collect::<Result<Vec<_>, _>>()?;
    // Every call locks devices in the same order, so that two calls cannot deadlock.
    found.sort();
    let mut devices: Vec<Device> = Vec::new();
    for id in found {
        let (lock, port) = match (&id, devices.last()) {
            (DeviceId::Can(_), _) => (None, None),
            (DeviceId::File(file), Some(last)) if last.is_at(&file.canonical) => {
                (last.lock.clone(), last.port.clone())
            }
            (DeviceId::File(file), _) => {
                let (lock, opened) = file.lock_and_open(deadline).await?;
                // Some devices can be open only once at a time.
                let port = (file.kind == DeviceKind::Serial).then(|| Arc::new(opened));
                (Some(lock), port)
            }
        };
        devices.push(Device { id, lock, port });
    }
    Ok(devices)
}

/// Identifies a device without opening it. Opening some devices has an effect, such as arming a
/// hardware watchdog, so the kind is checked first.
fn find(granted: &Path) -> Result<DeviceId, Error> {
    let step = format!("open the device {}", granted.display());
    if let Some(name) = can_interface(granted) {
        return match Interface::find(name).step(&step) {
            Ok(Some(interface)) => Ok(DeviceId::Can(interface)),
            Ok(None) => Err(Error::View(Fault::new(
                step,
                io::Error::other("it is not a CAN interface"),
            ))),
            Err(fault) => Err(Error::Device(fault)),
        };
    }
    let found = granted
        .canonicalize()
        .and_then(|path| Ok((path.metadata()?, path)));
    let (status, canonical) = found.step(&step).map_err(Error::Device)?;
    let kind = DeviceKind::of(&status).ok_or_else(|| {
        io::Error::other("it is not a serial port, a GPIO chip, or an I2C, SPI, V4L2 or IIO device")
    });
    Ok(DeviceId::File(DeviceFile {
        canonical,
        granted: granted.into(),
        kind: kind.step(step).map_err(Error::View)?,
        node: node(&status),
    }))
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

impl DeviceFile {
    async fn lock_and_open(&self, deadline: Option<Instant>) -> Result<(DeviceLock, File), Error> {
        let step = format!("open the device {}", self.granted.display());
        loop {
            match self.try_lock().and_then(|lock| Ok((lock, self.open()?))) {
                Ok(opened) => return Ok(opened),
                Err(error)
                    if ![ErrorKind::AddrInUse, ErrorKind::ResourceBusy].contains(&error.kind()) =>
                {
                    return Err(Error::Device(Fault::new(step, error)));
                }
                Err(_) if deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                    sleep(RETRY_INTERVAL).await
                }
                Err(_) => {
                    let error = io::Error::other("another call or program is using it");
                    return Err(Error::Busy(Fault::new(step, error)));
                }
            }
        }
    }

    fn try_lock(&self) -> io::Result<DeviceLock> {
        let [number, file_system, ..] = self.node;
        let name =
            SocketAddr::from_abstract_name(format!("sandbox-device-{file_system}-{number}"))?;
        UnixDatagram::bind_addr(&name).map(Arc::new)
    }

    fn open(&self) -> io::Result<File> {
        let flags = libc::O_NOCTTY | libc::O_NONBLOCK | libc::O_NOFOLLOW;
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(flags)
            .open(&self.canonical)?;
        if node(&file.metadata()?)[0] != self.node[0] {
            return Err(io::Error::other("it was replaced meanwhile"));
        }
        Ok(file)
    }
}

impl Device {
    pub fn kind(&self) -> DeviceKind {
        match &self.id {
            DeviceId::File(file) => file.kind,
            DeviceId::Can(_) => DeviceKind::Can,
        }
    }

    fn is_at(&self, canonical: &Path) -> bool {
        matches!(&self.id, DeviceId::File(file) if file.canonical == canonical)
    }

    /// Adds a device file to `view` at its canonical path, and links to it from the path that was
    /// granted. Its entries in `/sys` come with it.
    pub fn add_to_view(&self, view: &mut View) {
        let file = match &self.id {
            DeviceId::File(file) => file,
            DeviceId::Can(interface) => return sysfs::add_entry(view, &interface.sysfs_entry()),
        };
        if file.canonical.starts_with("/dev/pts") {
            view.remove(Path::new("/dev/pts"));
        }
        let bind = Node::Bind {
            source: file.canonical.clone().into(),
            access: Access::Device,
            owner: Owner::System,
        };
        view.insert(&file.canonical, bind);
        view.link_if_free(&file.granted, &file.canonical);
        sysfs::add_device(view, file.kind, file.node[0] as u64);
    }

    pub fn describe(&self) -> Described {
        match &self.id {
            DeviceId::Can(interface) => Described::Can(interface.clone()),
            DeviceId::File(file) => Described::File {
                names: [&file.canonical, &file.granted].map(Into::into),
                is_open: self.port.is_some(),
            },
        }
    }

    /// The descriptor for init: the open port, or else a channel to an [`Opener`].
    pub fn hand_over(&self) -> io::Result<(OwnedFd, Option<Opener>)> {
        match &self.port {
            Some(port) => Ok((port.try_clone()?.into(), None)),
            None => Opener::start(self.id.clone()).map(|(channel, opener)| (channel, Some(opener))),
        }
    }
}
