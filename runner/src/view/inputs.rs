//! Transfers a call's input files from the supervisor's memory to the sandbox.
//!
//! Each file is sent as a header and then its raw bytes, so that init never holds a whole file: a
//! program's peak resident size starts from the size of the process that executed it.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{MemfdFlags, OFlags, memfd_create, openat};
use rustix::net::SendFlags;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::{input_copies, join_under, make_folder, open_parent};
use crate::call_sandbox::CallSandbox;
use crate::slot_config::SlotConfig;
use crate::spec::{Input, InputHeader};
use crate::wire;

/// After this, a copy that is stuck is left to the call's timeout.
const COPY_WAIT: Duration = Duration::from_secs(10);

/// Returns once init has copied the host files too, so that the caller can unlock them.
///
/// The inputs end with `None`. That comes with a socket, on which init then sends a byte.
pub async fn send(socket: &UnixStream, inputs: &[Input]) -> io::Result<()> {
    for input in inputs {
        wire::send_async(socket, &Some(input.header()), &[]).await?;
        wire::send_bytes(socket, input.content.as_deref().unwrap_or_default()).await?;
    }
    let (mut ours, theirs) = UnixStream::pair()?;
    wire::send_async(socket, &None::<InputHeader>, &[theirs.as_fd()]).await?;
    drop(theirs);
    let copied = timeout(COPY_WAIT, ours.read_u8()).await;
    copied.map_or(Ok(()), |byte| byte.map(drop))
}

/// Writes the files into the sandbox. `false` if the supervisor closed the slot instead.
pub fn receive(config: &SlotConfig, sandbox: &mut CallSandbox) -> io::Result<bool> {
    let socket = &config.socket;
    while let Ok((header, fds)) = wire::receive(socket) {
        if let Some(header) = header {
            write(sandbox, &header, &File::from(socket.try_clone()?))?;
            continue;
        }
        if let Some(folder) = config.view.inputs() {
            input_copies::make_writable(config, sandbox, folder)?;
        }
        for socket in fds {
            // The supervisor may have stopped waiting.
            let _ = rustix::net::send(socket, &[0], SendFlags::NOSIGNAL);
        }
        return Ok(true);
    }
    Ok(false)
}

/// A file with the contents of `inputs`, one after another. A prestarted program's inputs come so,
/// because init must not wait for the supervisor while a program runs.
pub fn contents(inputs: &[Input]) -> io::Result<OwnedFd> {
    let mut file = File::from(memfd_create("inputs", MemfdFlags::CLOEXEC)?);
    for content in inputs.iter().flat_map(|input| &input.content) {
        file.write_all(content)?;
    }
    file.rewind()?;
    Ok(file.into())
}

/// Makes one input, with the bytes that come next in `contents`. It follows no symlink and opens no
/// existing file, as a prestarted program may have left either.
pub fn write(sandbox: &CallSandbox, header: &InputHeader, contents: &File) -> io::Result<()> {
    let path = join_under(&sandbox.root, Path::new(&header.path));
    let Some(size) = header.size else {
        return make_folder(&path);
    };
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mode = if header.executable { 0o755 } else { 0o644 };
    let (folder, name) = open_parent(&path)?;
    let mut file = File::from(openat(folder, name, flags, mode.into())?);
    io::copy(&mut contents.take(size), &mut file)?;
    header
        .modified
        .map_or(Ok(()), |time| file.set_modified(time))
}
