//! Messages between the supervisor and its helpers: a length, a `postcard` body and descriptors,
//! on a Unix stream socket that no confined program ever holds.

use std::borrow::Cow;
use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, UCred, recvmsg, sendmsg, socketpair,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::capture::{Delivery, Kept};
use crate::cgroup::{Controllers, MAX_HANDLES};
use crate::device::{Described, MAX_DEVICES};
use crate::error::Error;
use crate::host::AllowedHost;
use crate::level::Isolation;
use crate::limits::Limits;
use crate::outcome::Outcome;
use crate::spec::{Call, InputHeader, Prestart, Stream};
use crate::view::View;

/// More than the kernel accepts as one program's arguments and environment by default.
pub const MAX_BODY: usize = 3 << 20;
/// A flag that `recvmsg` ignores. With it the filter does not wait for init, which cannot answer
/// while the program's process receives its call.
pub const OWN_RECEIVE: u32 = libc::MSG_CONFIRM as u32;
const HEADER: usize = size_of::<u32>();
/// Both ends of three pipes, the files of the input and of stderr, and the channel of the egress ports.
const MAX_STREAM_FDS: usize = 9;
const MAX_FDS: usize = MAX_STREAM_FDS + MAX_HANDLES + MAX_DEVICES;

/// The supervisor's first message to a keeper: the spec, except for its system calls, which follow
/// as a `Filter`. After that, the supervisor answers each `Ready` with the input files, if the view
/// has a place for them; with whether to cover the writable binds, if there are any; and then with
/// a `Start`. To stop a call, it shuts down its side of the socket.
#[derive(Serialize, Deserialize)]
pub struct SlotRequest<'a> {
    pub view: Cow<'a, View>,
    pub limits: Limits,
    pub stdio: [Stream; 3],
    pub egress_ports: u8,
    pub hosts: Cow<'a, [AllowedHost]>,
    /// Whether init pauses after a call. A server asks for this, as it has other slots to take the
    /// next call.
    pub pauses_after_call: bool,
    /// The supervisor's folder for temporary files.
    pub temp_dir: OsString,
}

/// Starts one call. It is sent with these descriptors, as far as the call has them: the program's
/// pipes, the channel of its egress ports, init's part of a capture, the cgroup's, and the devices.
#[derive(Serialize, Deserialize)]
pub struct Start<'a> {
    pub call: Cow<'a, Call>,
    /// How the input arrives, if the call has a capture.
    pub delivery: Option<Delivery>,
    pub cgroup: Option<Controllers>,
    pub devices: Vec<Described>,
    /// Without a user namespace, the most tasks that the program's user can have outside the call.
    pub other_tasks: Option<u64>,
    /// Set if the program starts ahead of its call. Its timeout then starts with [`Activate`].
    pub prestart: Option<Prestart>,
}

/// Gives a prestarted program its call. It is sent with a file that has the contents of `inputs`, if
/// there are any, and with the input of a capture. Init answers with `Activated`, unless the program
/// has ended.
#[derive(Serialize, Deserialize)]
pub struct Activate {
    /// The call's files that the program still lacks.
    pub files: Vec<(OsString, Vec<u8>)>,
    pub inputs: Vec<InputHeader>,
    /// `None` unless the program is a stand-in.
    pub markers: Option<Markers>,
}

/// The paths of the files that [`StandIn`](crate::StandIn) describes.
#[derive(Serialize, Deserialize)]
pub struct Markers {
    pub unfit: OsString,
    pub waiting: OsString,
}

/// What a slot tells the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// A sandbox is built and waits for its call. This can stay unread for long, so it is sent with
    /// no descriptor.
    Ready { root: String, isolation: Isolation },
    /// A prestarted program has its files, and its timeout has started.
    Activated,
    /// A stand-in was not yet waiting for its call, and is being ended through no fault of its own.
    TooEarly,
    /// The call is over, but its processes are still to be measured and killed. This is sent with
    /// the root of scratch space, and the files that hold the captured stdout and stderr.
    Closing([Kept; 2]),
    /// The call's processes are all gone.
    Ended(Outcome),
    /// The slot has failed, and can serve no more calls.
    Failed(Error),
}

/// How many calls a slot serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    OneCall,
    UntilClosed,
}

/// A message with the descriptors that came with it.
pub type Received<T> = (T, Vec<OwnedFd>);

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let unix = AddressFamily::UNIX;
    let stream = SocketType::STREAM;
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
    let sent = try_then_wait(socket, Interest::WRITABLE, || write(socket, &frame, fds)).await?;
    send_bytes(socket, &frame[sent..]).await
}

/// Sends bytes whose number the other end already knows.
pub async fn send_bytes(socket: &UnixStream, mut rest: &[u8]) -> io::Result<()> {
    while !rest.is_empty() {
        let attempt = || write(socket, rest, &[]);
        rest = &rest[try_then_wait(socket, Interest::WRITABLE, attempt).await?..];
    }
    Ok(())
}

/// Waits for one message. A closed socket is `UnexpectedEof`.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Received<T>> {
    MessageReader::default().fill(socket)
}

/// Reads messages, and keeps the part of one that has arrived so far, so that a wait can be
/// cancelled and resumed.
#[derive(Default)]
pub struct MessageReader {
    frame: Vec<u8>,
    filled: usize,
    fds: Vec<OwnedFd>,
    /// Who sent the last message, if the socket has `SO_PASSCRED`.
    pub sender: Option<UCred>,
}

impl MessageReader {
    pub async fn receive<T: DeserializeOwned>(
        &mut self,
        socket: &UnixStream,
    ) -> io::Result<Received<T>> {
        try_then_wait(socket, Interest::READABLE, || self.fill(socket)).await
    }

    /// Reads up to the end of one message and no further, so that the next message's descriptors
    /// stay with that message.
    fn fill<T: DeserializeOwned>(&mut self, socket: impl AsFd) -> io::Result<Received<T>> {
        self.fill_to(HEADER, &socket)?;
        let mut length = [0; HEADER];
        length.copy_from_slice(&self.frame[..HEADER]);
        let length = u32::from_ne_bytes(length) as usize;
        if length > MAX_BODY {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.fill_to(HEADER + length, &socket)?;
        let whole = mem::take(self);
        self.sender = whole.sender;
        let message = postcard::from_bytes(&whole.frame[HEADER..]).map_err(io::Error::other)?;
        Ok((message, whole.fds))
    }

    fn fill_to(&mut self, end: usize, socket: impl AsFd) -> io::Result<()> {
        while self.filled < end {
            self.frame.resize(end, 0);
            let mut space =
                [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS), ScmCredentials(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let mut parts = [IoSliceMut::new(&mut self.frame[self.filled..])];
            let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::from_bits_retain(OWN_RECEIVE);
            let read =
                rustix::io::retry_on_intr(|| recvmsg(&socket, &mut parts, &mut control, flags))?;
            for message in control.drain() {
                match message {
                    RecvAncillaryMessage::ScmRights(fds) => self.fds.extend(fds),
                    RecvAncillaryMessage::ScmCredentials(sender) => self.sender = Some(sender),
                    _ => {}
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

/// The socket is usually ready, so this makes the attempt first, and waits on the reactor only if
/// the attempt would block.
async fn try_then_wait<T>(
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
    let parts = [IoSlice::new(bytes)];
    let flags = SendFlags::NOSIGNAL;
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
                let mut reader = MessageReader::default();
    let mut received = Vec::<String>::new();
                for piece in stream.chunks(piece) {
                    write(&theirs, piece, &[]).unwrap();
                    while let Ok((message, _)) = reader.fill(&ours) {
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
