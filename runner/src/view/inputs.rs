//! A call's input files, on their way from the supervisor's memory to a tmpfs of their own.
//!
//! Each is a header and then its bare bytes, so that init never holds one whole: a program's
//! high-water mark starts from the size of the process that executed it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use super::{locate, seal};
use crate::{Input, wire};

#[derive(Serialize, Deserialize)]
enum Header {
    Folder(OsString),
    File {
        path: OsString,
        mode: u32,
        size: u64,
    },
    End,
}

pub async fn send(socket: &UnixStream, inputs: &[Input]) -> io::Result<()> {
    for input in inputs {
        let path = input.path.clone().into();
        let Some(content) = &input.content else {
            wire::send_async(socket, &Header::Folder(path)).await?;
            continue;
        };
        let (mode, size) = (
            if input.executable { 0o755 } else { 0o644 },
            content.len() as u64,
        );
        wire::send_async(socket, &Header::File { path, mode, size }).await?;
        wire::send_bytes(socket, content).await?;
    }
    wire::send_async(socket, &Header::End).await
}

/// Fills `folder` and makes it read-only. `false` if the supervisor closed the slot instead.
pub fn receive(socket: &OwnedFd, folder: &Path) -> io::Result<bool> {
    while let Ok((header, _)) = wire::receive(socket) {
        match header {
            Header::Folder(path) => fs::create_dir(folder.join(path))?,
            Header::File { path, mode, size } => {
                let mut options = File::options();
                let options = options.write(true).create_new(true).mode(mode);
                let mut bytes = File::from(socket.try_clone()?).take(size);
                io::copy(&mut bytes, &mut options.open(folder.join(path))?)?;
            }
            Header::End => return seal(locate(folder)?).map(|()| true),
        }
    }
    Ok(false)
}
