//! The kinds of device that can be granted. `seccomp::ioctl` has what each allows.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use rustix::fs::{major, minor};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceKind {
    Serial,
    Gpio,
    I2c,
    Spi,
    Video,
    Iio,
    Can,
}

impl DeviceKind {
    /// The kind of the device file that has this `status`.
    pub(super) fn of(status: &Metadata) -> Option<Self> {
        match (major(status.rdev()), minor(status.rdev())) {
            _ if !status.file_type().is_char_device() => return None,
            // Pseudo-terminals, which sysfs does not list.
            (136..=143, _) => return Some(Self::Serial),
            // Virtual consoles, and `/dev/tty`, `/dev/console` and `/dev/ptmx`.
            (4, ..64) | (5, _) => return None,
            _ => {}
        }
        let subsystem = fs::read_link(sysfs_entry(status.rdev()).join("subsystem")).ok()?;
        match subsystem.file_name()?.to_str()? {
            "tty" => Some(Self::Serial),
            "gpio" => Some(Self::Gpio),
            "i2c-dev" => Some(Self::I2c),
            "spidev" => Some(Self::Spi),
            "video4linux" => Some(Self::Video),
            "iio" => Some(Self::Iio),
            _ => None,
        }
    }
}

/// The link to the folder of the character device `number`.
pub(super) fn sysfs_entry(number: u64) -> PathBuf {
    format!("/sys/dev/char/{}:{}", major(number), minor(number)).into()
}
