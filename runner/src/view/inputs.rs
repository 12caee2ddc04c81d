//! A call's input files, on their way from the supervisor's memory to its sandbox.
//!
//! Each is a header and then its bare bytes, so that init never holds one whole: a program's
//! high-water mark starts from the size of the process that executed it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::SystemTime;

use rustix::fs::{OFlags, openat};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use super::{View, locate, locate_parent, make_folder, seal, under};
use crate::{Input, wire};

#[derive(Serialize, Deserialize)]
enum Header {
    Folder(OsString),
    File {
        path: OsString,
        mode: u32,
        size: u64,
        modified: Option<SystemTime>,
    },
    End,
}

pub async fn send(socket: &UnixStream, inputs: &[Input]) -> io::Result<()> {
    for input in inputs {
        let path = input.path.clone().into();
        let Some(content) = &input.content else {
            wire::send_async(socket, &Header::Folder(path), &[]).await?;
            continue;
        };
        let (mode, size) = (
            if input.executable { 0o755 } else { 0o644 },
            content.len() as u64,
        );
        let header = Header::File {
            path,
            mode,
            size,
            modified: input.modified,
        };
        wire::send_async(socket, &header, &[]).await?;
        wire::send_bytes(socket, content).await?;
    }
    wire::send_async(socket, &Header::End, &[]).await
}

/// Writes the files under `root`. `false` if the supervisor closed the slot instead.
pub fn receive(socket: &OwnedFd, view: &View, root: &str) -> io::Result<bool> {
    let place = |path: OsString| under(root, Path::new(&path));
    while let Ok((header, _)) = wire::receive(socket) {
        match header {
            Header::Folder(path) => make_folder(&place(path))?,
            Header::File {
                path,
                mode,
                size,
                modified,
            } => {
                let (path, flags) = (
                    place(path),
                    OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                );
                let (folder, name) = locate_parent(&path)?;
                let mut bytes = File::from(socket.try_clone()?).take(size);
                let mut file = File::from(openat(folder, name, flags, mode.into())?);
                io::copy(&mut bytes, &mut file)?;
                modified.map(|time| file.set_modified(time)).transpose()?;
            }
            Header::End => {
                // Only in a root of the call's own is the folder a mount.
                if let Some(folder) = view.inputs().filter(|_| root.is_empty()) {
                    seal(locate(folder)?)?;
                }
                return Ok(true);
            }
        }
    }
    Ok(false)
}
