//! An output that is a file of JSON lines.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

use super::delivery::{Sent, Undelivered};
use crate::store::Message;

/// The file is opened each time, so it can be rotated. With `must_sync`, the lines are on the disk when this returns.
pub fn append(path: &Path, messages: &[Message], must_sync: bool) -> Sent {
    write_lines(path, messages, must_sync).map_err(|error| {
        let reason = format!("cannot write to {}: {error}", path.display());
        (0, Undelivered::Failed(reason))
    })
}

fn write_lines(path: &Path, messages: &[Message], must_sync: bool) -> io::Result<()> {
    // A skill that may write to the file's folder could put a link or a pipe in its place.
    let mut file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o640)
        .custom_flags(O_NOFOLLOW | O_NONBLOCK)
        .open(path)?;
    let status = file.metadata()?;
    if !status.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut lines = String::new();
    // A power cut can leave half a line, which must not spoil the next.
    let mut last = [b'\n'];
    if status.len() > 0 {
        file.read_exact_at(&mut last, status.len() - 1)?;
    }
    if last != [b'\n'] {
        lines.push('\n');
    }
    lines.extend(messages.iter().flat_map(|message| [&*message.body, "\n"]));
    if let Err(error) = file.write_all(lines.as_bytes()) {
        file.set_len(status.len())?;
        return Err(error);
    }
    if must_sync {
        file.sync_data()?;
    }
    Ok(())
}
