//! The most that a source may hold.

use std::io::{self, ErrorKind};

use crate::base::units::Unit;

pub const MAX_ENTRIES: usize = 200_000;
const MAX_BYTES: u64 = 1 << 30;

pub fn check(entries: usize, bytes: u64) -> io::Result<()> {
    let excess = if entries > MAX_ENTRIES {
        format!("{MAX_ENTRIES} files and folders")
    } else if bytes > MAX_BYTES {
        Unit::Size.show(MAX_BYTES)
    } else {
        return Ok(());
    };
    Err(io::Error::new(
        ErrorKind::FileTooLarge,
        format!("it holds more than {excess}"),
    ))
}
