//! Opens a device whenever init asks, for as long as a call runs. Each `open` of the program's must get
//! a file of its own: an I2C address and a camera's buffers belong to the open file.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::task::{JoinHandle, JoinSet, spawn_blocking};
use tokio::time::timeout;

use super::can;
use super::id::DeviceId;
use crate::wire::{self, MessageReader};

/// The most CAN sockets that a program can have at once.
const MAX_SOCKETS: usize = 16;
/// How long the bus has to take a program's last frames.
const DRAIN_TIME: Duration = Duration::from_millis(500);

/// The answer to init: an errno, or else the descriptors that come with it.
pub(super) type Opened = Result<(), i32>;

/// The task ends soon after init has closed its channel.
pub struct Opener(JoinHandle<Option<io::Error>>);

impl Opener {
    /// Returns init's end of the channel.
    pub(super) fn start(id: DeviceId) -> io::Result<(OwnedFd, Self)> {
        let (ours, inits) = wire::pair()?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        let channel = UnixStream::from_std(ours.into())?;
        Ok((inits, Self(tokio::spawn(serve(id, channel)))))
    }

    /// Waits for what the program sent last to reach its bus. Returns why, if any frame did not.
    pub async fn finish(self) -> Option<io::Error> {
        timeout(2 * DRAIN_TIME, self.0).await.ok()?.ok()?
    }
}

async fn serve(id: DeviceId, channel: UnixStream) -> Option<io::Error> {
    let mut reader = MessageReader::default();
    let mut relays = JoinSet::new();
    let mut lost = None;
    while reader.receive::<()>(&channel).await.is_ok() {
        while let Some(ended) = relays.try_join_next() {
            lost = lost.or(ended.ok().and_then(Result::err));
        }
        let (answer, fds) = match open(&id, &mut relays).await {
            Ok(fds) => (Opened::Ok(()), fds),
            Err(error) => (
                Err(error.raw_os_error().unwrap_or(libc::ENODEV)),
                Vec::new(),
            ),
        };
        let fds = Vec::from_iter(fds.iter().map(AsFd::as_fd));
        let _ = wire::send_async(&channel, &answer, &fds).await;
    }
    let ended = timeout(DRAIN_TIME, relays.join_all()).await;
    let ended =
        ended.unwrap_or_else(|_| vec![Err(io::Error::other("the bus did not take it in time"))]);
    lost.or(ended.into_iter().find_map(Result::err))
}

async fn open(id: &DeviceId, relays: &mut JoinSet<io::Result<()>>) -> io::Result<Vec<OwnedFd>> {
    match id.clone() {
        DeviceId::File(file) => Ok(vec![spawn_blocking(move || file.open()).await??.into()]),
        DeviceId::Can(_) if relays.len() >= MAX_SOCKETS => Err(rustix::io::Errno::MFILE.into()),
        DeviceId::Can(_) => {
            let (fds, relay) = can::open()?;
            relays.spawn(relay);
            Ok(fds.into())
        }
    }
}
