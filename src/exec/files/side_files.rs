//! The files beside a host file that hold a part of its content.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

const SQLITE_HEADER: &[u8; 16] = b"SQLite format 3\0";
/// A write-ahead log has a database's newest rows. A journal has what undoes a write that was cut short.
const SQLITE_SUFFIXES: [&str; 2] = ["-wal", "-journal"];

/// The suffix and the path of each side file of the canonical `source`. A symlink is not one, as it could lead to any
/// file.
pub fn find(source: &Path) -> Vec<(&'static str, PathBuf)> {
    let mut header = [0; SQLITE_HEADER.len()];
    let read = File::open(source).and_then(|mut file| file.read_exact(&mut header));
    if read.is_err() || header != *SQLITE_HEADER {
        return Vec::new();
    }
    let beside = |suffix| {
        let mut path = source.as_os_str().to_owned();
        path.push(suffix);
        let path = PathBuf::from(path);
        let status = path.symlink_metadata().ok()?;
        (status.is_file() && status.len() > 0).then_some((suffix, path))
    };
    SQLITE_SUFFIXES.into_iter().filter_map(beside).collect()
}
