//! Messages between the supervisor and its helpers: a length, a `postcard` body and descriptors,
//! on a Unix stream socket that no confined program ever holds.

use std::borrow::Cow;
use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::cgroup::{Controllers, MAX_HANDLES};
use crate::{Call, Error, Isolation, Limits, MAX_DEVICES, Outcome, Stream, View};

/// More than the kernel accepts as one program's arguments and environment by default.
pub const MAX_BODY: usize = 3 << 20;
const HEADER: usize = size_of::<u32>();
const MAX_FDS: usize = MAX_HANDLES + MAX_DEVICES;

/// The supervisor's first message: a spec but for its system calls, which follow as a `Filter`. Then
/// it answers each `Ready` with the input files, if the view has a place for them, and a `Start`. It
/// shuts its side down to stop a call.
#[derive(Serialize, Deserialize)]
pub struct Order<'a> {
    pub view: Cow<'a, View>,
    pub limits: Limits,
    pub stdio: [Stream; 3],
    pub doors: u8,
    /// Whether the slot rests after a call, as there are others to take the next.
    pub lingers: bool,
    /// The supervisor's folder for temporary files.
    pub temporary: OsString,
}

/// One call. With it come its cgroup's handles, if it has one, and then each device.
#[derive(Serialize, Deserialize)]
pub struct Start<'a> {
    pub call: Cow<'a, Call>,
    pub cgroup: Option<Controllers>,
    /// The paths of each device.
    pub devices: Vec<[OsString; 2]>,
    /// Without a user namespace, the most tasks that the program's user can have besides.
    pub bystanders: Option<u64>,
    /// Whether the program starts ahead of its call. Its clock then waits for a [`Go`].
    pub held: bool,
}

/// The call of a program that is held, with the files that it still lacks. It is answered with
/// `Going`, unless the program has ended.
#[derive(Serialize, Deserialize)]
pub struct Go(pub Vec<(OsString, Vec<u8>)>);

/// What a slot tells the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// A sandbox is built and waits for its call. With it come a pidfd whose death ends the call,
    /// the root of scratch space, and the supervisor's end of each pipe and of the doors.
    Ready { root: String, isolation: Isolation },
    /// A program that was held has its files, and its clock runs.
    Going,
    /// The call is over, and its processes are still to be measured and taken down.
    Closing,
    /// The call's processes are all gone.
    Ended(Outcome),
    /// The slot is of no more use.
    Failed(Error),
}

/// How many calls a slot serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    OneCall,
    UntilClosed,
}

/// A message with the descriptors that came with it.
pub type Delivery<T> = (T, Vec<OwnedFd>);

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (unix, stream) = (AddressFamily::UNIX, SocketType::STREAM);
    Ok(socketpair(unix, stream, SocketFlags::CLOEXEC, None)?)
}

/// Sends one message, and blocks while the socket is full.
pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
    let frame = encode(message)?;
    let mut sent = write(&socket, &frame, fds)?;
    while sent < frame.len() {
        sent += write(&socket, &frame[sent..], &[])?;
    }
    Ok(())
}

/// Sends one message without blocking the thread.
pub async fn send_async(
    socket: &UnixStream,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let frame = encode(message)?;
    let sent = eagerly(socket, Interest::WRITABLE, || write(socket, &frame, fds)).await?;
    send_bytes(socket, &frame[sent..]).await
}

/// Sends bytes whose number the other end already knows.
pub async fn send_bytes(socket: &UnixStream, mut rest: &[u8]) -> io::Result<()> {
    while !rest.is_empty() {
        let attempt = || write(socket, rest, &[]);
        rest = &rest[eagerly(socket, Interest::WRITABLE, attempt).await?..];
    }
    Ok(())
}

/// Waits for one message. A closed socket is `UnexpectedEof`.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Delivery<T>> {
    Inbox::default().fill(socket)
}

/// The part of a message that has arrived so far, so that a wait for it can be dropped and resumed.
#[derive(Default)]
pub struct Inbox {
    frame: Vec<u8>,
    filled: usize,
    fds: Vec<OwnedFd>,
}

impl Inbox {
    pub async fn receive<T: DeserializeOwned>(
        &mut self,
        socket: &UnixStream,
    ) -> io::Result<Delivery<T>> {
        eagerly(socket, Interest::READABLE, || self.fill(socket)).await
    }

    /// Reads up to the end of one message and no further, so that the next one's descriptors stay
    /// with it.
    fn fill<T: DeserializeOwned>(&mut self, socket: impl AsFd) -> io::Result<Delivery<T>> {
        self.fill_to(HEADER, &socket)?;
        let mut length = [0; HEADER];
        length.copy_from_slice(&self.frame[..HEADER]);
        let length = u32::from_ne_bytes(length) as usize;
        if length > MAX_BODY {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.fill_to(HEADER + length, &socket)?;
        let whole = mem::take(self);
        let message = postcard::from_bytes(&whole.frame[HEADER..]).map_err(io::Error::other)?;
        Ok((message, whole.fds))
    }

    fn fill_to(&mut self, end: usize, socket: impl AsFd) -> io::Result<()> {
        while self.filled < end {
            self.frame.resize(end, 0);
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let mut parts = [IoSliceMut::new(&mut self.frame[self.filled..])];
            let flags = RecvFlags::CMSG_CLOEXEC;
            let read =
                rustix::io::retry_on_intr(|| recvmsg(&socket, &mut parts, &mut control, flags))?;
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(fds) = message {
                    self.fds.extend(fds);
                }
            }
            if read.bytes == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.filled += read.bytes;
        }
        Ok(())
    }
}

/// The socket is usually ready, so this tries first and asks the reactor only if it is not.
async fn eagerly<T>(
    socket: &UnixStream,
    interest: Interest,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    match attempt() {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            socket.async_io(interest, attempt).await
        }
        result => result,
    }
}

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER]).map_err(io::Error::other)?;
    let length = frame.len() - HEADER;
    if length > MAX_BODY {
        return Err(io::Error::from_raw_os_error(libc::E2BIG));
    }
    frame[..HEADER].copy_from_slice(&(length as u32).to_ne_bytes());
    Ok(frame)
}

fn write(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let (parts, flags) = ([IoSlice::new(bytes)], SendFlags::NOSIGNAL);
    Ok(rustix::io::retry_on_intr(|| {
        sendmsg(&socket, &parts, &mut control, flags)
    })?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_survive_arriving_in_any_pieces(messages: Vec<String>, piece in 1..40usize) {
            let (ours, theirs) = pair().unwrap();
            rustix::io::ioctl_fionbio(&ours, true).unwrap();
            let stream: Vec<u8> = messages.iter().flat_map(|m| encode(m).unwrap()).collect();
            let (mut inbox, mut received) = (Inbox::default(), Vec::<String>::new());
            for piece in stream.chunks(piece) {
                write(&theirs, piece, &[]).unwrap();
                while let Ok((message, _)) = inbox.fill(&ours) {
                    received.push(message);
                }
            }
            prop_assert_eq!(received, messages);
        }
    }

    #[test]
    fn descriptors_stay_with_their_message() {
        let (ours, theirs) = pair().unwrap();
        send(&theirs, &1u8, &[]).unwrap();
        send(&theirs, &2u8, &[theirs.as_fd(), theirs.as_fd()]).unwrap();
        let count = || receive::<u8>(&ours).map(|(message, fds)| (message, fds.len()));
        assert_eq!(count().unwrap(), (1, 0));
        assert_eq!(count().unwrap(), (2, 2));
    }
}
