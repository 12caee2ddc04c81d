//! Finds the device that a name leads to, and locks and opens it.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::can::{Interface, can_interface};
use super::kind::DeviceKind;
use crate::error::{Error, Fault, Step};

/// The most devices in one [`Spec`](crate::spec::Spec).
pub const MAX_DEVICES: usize = 8;
/// How often a call tries again to lock a device that is in use.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// The exclusive right to use a device: a socket bound to an abstract name, which only one socket
/// can have. A lock on the device file would conflict with the program's own locks, and the program
/// could release it.
pub type DeviceLock = Arc<UnixDatagram>;

/// Identifies a device, and tells it apart from another that is later plugged in under its name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceId {
    File(DeviceFile),
    Can(Interface),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceFile {
    pub(super) canonical: PathBuf,
    pub(super) granted: PathBuf,
    pub(super) kind: DeviceKind,
    node: [i64; 5],
}

/// What init is told of a device. One descriptor comes with it.
#[derive(Serialize, Deserialize)]
pub enum Described {
    File {
        /// The canonical and the granted path.
        names: [OsString; 2],
        /// Whether the descriptor is the device's own, and not a channel to its opener.
        is_open: bool,
    },
    Can(Interface),
}

/// Identifies a device without opening it. Opening some devices has an effect, such as arming a
/// hardware watchdog, so the kind is checked first.
pub(super) fn find(granted: &Path) -> Result<DeviceId, Error> {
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
    pub(super) fn number(&self) -> u64 {
        self.node[0] as u64
    }

    pub(super) async fn lock_and_open(
        &self,
        deadline: Option<Instant>,
    ) -> Result<(DeviceLock, File), Error> {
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

    pub(super) fn open(&self) -> io::Result<File> {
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
