//! Folders that only their owner can enter.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use super::digest::sha256;

/// Where a user's commands share what they need with no state folder. No grant can show a folder in `/dev`.
pub const SHARED: &str = "/dev/shm";
const SHARED_PREFIX: &str = "sandbox-";

/// Creates `path` and its missing parents, with mode 0700. A folder that exists keeps its mode.
pub fn create_private(path: impl AsRef<Path>) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The name of this user's folder in [`SHARED`] for `purpose`.
pub fn shared_name(purpose: &str) -> String {
    let user = rustix::process::geteuid().as_raw();
    // In a user namespace, several of the host's users can have one number. `/proc/self/uid_map` tells them apart.
    let map = sha256(fs::read("/proc/self/uid_map").unwrap_or_default());
    format!("{SHARED_PREFIX}{purpose}-{user}-{}", &map[..8])
}

/// Whether the canonical `path` is, or is in, such a folder of any user or version.
pub fn is_shared(path: &Path) -> bool {
    let top = fs::canonicalize(SHARED).unwrap_or(SHARED.into());
    let within = path.strip_prefix(top);
    within.is_ok_and(|within| within.to_string_lossy().starts_with(SHARED_PREFIX))
}
