//! Transfers a call's input files from the supervisor's memory to the sandbox.
//!
//! Each file is sent as a header and then its raw bytes, so that init never holds a whole file: a
//! program's peak resident size starts from the size of the process that executed it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{OFlags, openat};
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::{input_copies, join_under, make_folder, open_parent};
use crate::call_sandbox::CallSandbox;
use crate::slot_config::SlotConfig;
use crate::spec::Input;
use crate::wire;

/// After this, a copy that is stuck is left to the call's timeout.
const COPY_WAIT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
enum Header {
    Folder(OsString),
    File {
        path: OsString,
        mode: u32,
        size: u64,
        modified: Option<SystemTime>,
    },
    /// It comes with a socket, on which init sends a byte when it has copied the host files.
    End,
}

/// Returns once init has copied the host files too, so that the caller can unlock them.
pub async fn send(socket: &UnixStream, inputs: &[Input]) -> io::Result<()> {
    for input in inputs {
        let path = input.path.clone().into();
        let Some(content) = &input.content else {
            wire::send_async(socket, &Header::Folder(path), &[]).await?;
            continue;
        };
        let mode = if input.executable { 0o755 } else { 0o644 };
        let size = content.len() as u64;
        let header = Header::File {
            path,
            mode,
            size,
            modified: input.modified,
        };
        wire::send_async(socket, &header, &[]).await?;
        wire::send_bytes(socket, content).await?;
    }
    let (mut ours, theirs) = UnixStream::pair()?;
    wire::send_async(socket, &Header::End, &[theirs.as_fd()]).await?;
    drop(theirs);
    let copied = timeout(COPY_WAIT, ours.read_u8()).await;
    copied.map_or(Ok(()), |byte| byte.map(drop))
}

/// Writes the files into the sandbox. `false` if the supervisor closed the slot instead.
pub fn receive(config: &SlotConfig, sandbox: &mut CallSandbox) -> io::Result<bool> {
    let socket = &config.socket;
    let place = |path: OsString| join_under(&sandbox.root, Path::new(&path));
    while let Ok((header, fds)) = wire::receive(socket) {
        match header {
            Header::Folder(path) => make_folder(&place(path))?,
            Header::File {
                path,
                mode,
                size,
                modified,
            } => {
                let path = place(path);
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let (folder, name) = open_parent(&path)?;
                let mut bytes = File::from(socket.try_clone()?).take(size);
                let mut file = File::from(openat(folder, name, flags, mode.into())?);
                io::copy(&mut bytes, &mut file)?;
                if let Some(time) = modified {
                    file.set_modified(time)?;
                }
            }
            Header::End => {
                if let Some(folder) = config.view.inputs() {
                    input_copies::make_writable(config, sandbox, folder)?;
                }
                for socket in fds {
                    // The supervisor may have stopped waiting.
                    let _ = rustix::net::send(socket, &[0], SendFlags::NOSIGNAL);
                }
                return Ok(true);
            }
        }
    }
    Ok(false)
}
