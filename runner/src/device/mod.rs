//! The devices that a call is granted. Each is looked up again for every call. A device file is locked
//! for that call; a CAN bus is made to be shared.
//!
//! A program's user often may not open the device, so init provides it ([`received`]). Init has a
//! serial port open already. For any other device it asks the supervisor ([`opener`]).

mod can;
mod id;
mod kind;
mod opener;
mod received;
pub mod sysfs;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::error::Error;
use crate::view::{Access, Node, Owner, View};
pub use can::{Interface, can_interface};
pub use id::{Described, DeviceId, DeviceLock, MAX_DEVICES};
pub use kind::DeviceKind;
pub use opener::Opener;
pub use received::ReceivedDevice;

/// A device that the supervisor has found, and locked if it needs that.
pub struct Device {
    pub id: DeviceId,
    pub lock: Option<DeviceLock>,
    /// A serial port stays open, because opening and closing one changes its modem lines.
    port: Option<Arc<File>>,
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
        .map(|name| id::find(name))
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
        sysfs::add_device(view, file.kind, file.number());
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
