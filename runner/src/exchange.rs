//! Feeds a running program and collects its output, in both directions at once and within bounds.

use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionbio};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::{Receiver, Sender};

use crate::error::{Error, Step};
use crate::outcome::{Ending, Resource};
use crate::slot::{Finished, Pipes, Running};

/// A pipe's capacity, and so the most that one read returns.
const CHUNK: usize = 64 << 10;
/// The first buffer is small: most programs write little, and touching fresh memory is slow.
const FIRST_CHUNK: usize = 4 << 10;
const STEP: &str = "serve the program's pipes";

/// What to send to a program, and how much of its output to keep.
#[derive(Clone, Copy, Debug)]
pub struct Capture<'a> {
    /// The program's whole stdin. The program need not read any of it.
    pub stdin: &'a [u8],
    /// More stdout than this ends the call.
    pub stdout: usize,
    /// Only this much of the end of its stderr is kept.
    pub stderr: usize,
}

/// What a program wrote.
#[derive(Debug)]
pub struct Captured {
    /// Its stdout, up to the limit.
    pub stdout: Vec<u8>,
    /// The end of its stderr.
    pub stderr: Vec<u8>,
}

impl Running {
    /// Waits for the call's end while serving its pipes. If `cancel` completes first, ends the call.
    pub async fn exchange(
        self,
        pipes: Pipes,
        capture: Capture<'_>,
        cancel: impl Future<Output = ()>,
    ) -> Result<(Finished, Captured), Error> {
        let mut stdout = OutputReader::new(pipes.stdout, Bound::Refuse(capture.stdout))?;
        let mut stderr = OutputReader::new(pipes.stderr, Bound::KeepLast(capture.stderr))?;
        let mut failure = None;
        let stop = async {
            let pumps = async {
                tokio::try_join!(
                    feed(pipes.stdin, capture.stdin),
                    stdout.pump(),
                    stderr.pump()
                )?;
                pending().await
            };
            let error: io::Result<()> = tokio::select! {
                biased;
                () = cancel => return Ending::Cancelled,
                error = pumps => error,
            };
            failure = error.err();
            Ending::Exceeded(Resource::Output)
        };
        let mut finished = self.wait(stop).await?;

        // Every process has exited, so the pipes already hold all of the output. Do not wait for
        // end-of-file: a descriptor still in flight in a dead socket can delay it.
        let drained = failure.map_or_else(|| stdout.drain(), Err);
        match stderr.drain().and(drained) {
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                if let Ending::Exited(_) | Ending::Signaled(_) = finished.outcome.ending {
                    finished.outcome.ending = Ending::Exceeded(Resource::Output);
                }
            }
            other => other.step(STEP).map_err(Error::Internal)?,
        }
        Ok((
            finished,
            Captured {
                stdout: stdout.finish(),
                stderr: stderr.finish(),
            },
        ))
    }
}

async fn feed(pipe: Option<OwnedFd>, input: &[u8]) -> io::Result<()> {
    let Some(pipe) = pipe else { return Ok(()) };
    ioctl_fionbio(&pipe, true)?;
    // Most inputs fit in the pipe's buffer, so the pipe need not be registered with the reactor.
    let rest = &input[rustix::io::write(&pipe, input).unwrap_or(0)..];
    if rest.is_empty() {
        return Ok(());
    }
    match Sender::from_owned_fd_unchecked(pipe)?.write_all(rest).await {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

#[derive(Clone, Copy)]
enum Bound {
    /// More bytes than this is the error `FileTooLarge`.
    Refuse(usize),
    KeepLast(usize),
}

struct OutputReader {
    pipe: Option<Receiver>,
    bound: Bound,
    bytes: Vec<u8>,
}

impl OutputReader {
    fn new(pipe: Option<OwnedFd>, bound: Bound) -> Result<Self, Error> {
        let register = |pipe| {
            ioctl_fionbio(&pipe, true)?;
            Receiver::from_owned_fd_unchecked(pipe)
        };
        let pipe = pipe
            .map(register)
            .transpose()
            .step(STEP)
            .map_err(Error::Internal)?;
        Ok(Self {
            pipe,
            bound,
            bytes: Vec::new(),
        })
    }

    /// Reads to the end of the pipe.
    async fn pump(&mut self) -> io::Result<()> {
        let Some(pipe) = &mut self.pipe else {
            return Ok(());
        };
        while pipe.read_buf(self.bound.make_room(&mut self.bytes)).await? > 0 {
            self.bound.check(&self.bytes)?;
        }
        Ok(())
    }

    /// Reads what is in the pipe now, whether or not the reactor has seen it become readable.
    fn drain(&mut self) -> io::Result<()> {
        let Some(pipe) = &self.pipe else {
            return Ok(());
        };
        loop {
            match rustix::io::read(pipe, spare_capacity(self.bound.make_room(&mut self.bytes))) {
                Ok(0) | Err(Errno::AGAIN) => return Ok(()),
                Ok(_) => self.bound.check(&self.bytes)?,
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn finish(mut self) -> Vec<u8> {
        self.bound.trim(&mut self.bytes);
        self.bytes
    }
}

impl Bound {
    fn make_room(self, bytes: &mut Vec<u8>) -> &mut Vec<u8> {
        self.trim(bytes);
        if bytes.capacity() - bytes.len() < FIRST_CHUNK / 2 {
            bytes.reserve(bytes.len().clamp(FIRST_CHUNK, CHUNK));
        }
        bytes
    }

    fn trim(self, bytes: &mut Vec<u8>) {
        match self {
            Self::Refuse(limit) => bytes.truncate(limit),
            Self::KeepLast(limit) => drop(bytes.drain(..bytes.len().saturating_sub(limit))),
        }
    }

    fn check(self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Refuse(limit) if bytes.len() > limit => Err(io::ErrorKind::FileTooLarge.into()),
            _ => Ok(()),
        }
    }
}
