//! Passes this process's stdio through to a sandboxed command.
//!
//! A terminal is handed over as it is. Anything else goes through a pipe, because a descriptor of a
//! host file would let the command change that file's mode, or read past where it was opened. The
//! copying blocks, on threads: stdio is shared with other processes, so it cannot be made
//! non-blocking.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::thread;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sandbox_runner::{Pipes, Stream};
use tokio::sync::{mpsc, oneshot};

/// What the command's stdin, stdout and stderr should be.
pub fn streams() -> [Stream; 3] {
    let stdin = io::stdin();
    let stdout = io::stdout();
    let stderr = io::stderr();
    let stream = |terminal| {
        if terminal {
            Stream::Terminal
        } else {
            Stream::Pipe
        }
    };
    let identity = |fd| {
        nix::sys::stat::fstat(fd)
            .map(|status| (status.st_dev, status.st_ino))
            .ok()
    };
    let merged = identity(stdout.as_fd()) == identity(stderr.as_fd());
    [
        stream(stdin.is_terminal()),
        stream(stdout.is_terminal()),
        if merged {
            Stream::Stdout
        } else {
            stream(stderr.is_terminal())
        },
    ]
}

pub struct Relay {
    /// Where each stream's thread waits for its pipe.
    handovers: [Option<oneshot::Sender<File>>; 3],
    /// One message from each output's thread: whether it stayed within its limit.
    ends: mpsc::UnboundedReceiver<io::Result<bool>>,
    so_far: io::Result<bool>,
}

impl Relay {
    /// Starts the threads, so that the command need not wait for that.
    pub fn new(stdio: [Stream; 3], output_limit: Option<u64>) -> io::Result<Self> {
        let (report, ends) = mpsc::unbounded_channel();
        let mut handovers = [None, None, None];
        let ours = [
            duplicate(io::stdin())?,
            duplicate(io::stdout())?,
            duplicate(io::stderr())?,
        ];
        for (number, ours) in ours
            .into_iter()
            .enumerate()
            .filter(|(number, _)| stdio[*number] == Stream::Pipe)
        {
            let (handover, pipe) = oneshot::channel::<File>();
            handovers[number] = Some(handover);
            let limit = output_limit.filter(|_| number == 1).unwrap_or(u64::MAX);
            // Nobody waits for stdin's thread, whose input may never end.
            let report = (number != 0).then(|| report.clone());
            thread::Builder::new().spawn(move || match (pipe.blocking_recv(), report) {
                (Ok(pipe), Some(report)) => drop(report.send(copy(pipe, ours, limit))),
                (Ok(pipe), None) => drop(copy(ours, pipe, limit)),
                (Err(_), _) => {}
            })?;
        }
        Ok(Self {
            handovers,
            ends,
            so_far: Ok(true),
        })
    }

    pub fn connect(&mut self, pipes: Pipes) {
        for (handover, pipe) in
            self.handovers
                .iter_mut()
                .zip([pipes.stdin, pipes.stdout, pipes.stderr])
        {
            if let Some((handover, pipe)) = handover.take().zip(pipe) {
                let _ = handover.send(pipe.into());
            }
        }
    }

    /// Completes if stdout goes over its limit.
    pub async fn overflow(&mut self) {
        while !matches!(self.so_far, Ok(false)) {
            if !self.next_end().await {
                std::future::pending().await
            }
        }
    }

    /// Waits until all output is written. False if some was over the limit.
    pub async fn finish(mut self) -> io::Result<bool> {
        while self.next_end().await {}
        self.so_far
    }

    async fn next_end(&mut self) -> bool {
        match self.ends.recv().await {
            None => return false,
            Some(Ok(true)) => {}
            Some(worse) => self.so_far = worse,
        }
        true
    }
}

fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// Returns false if there was more than `limit`. When the reader goes away, so does `from`, and the
/// writer learns of it as it would have without us.
fn copy(mut from: File, mut to: File, mut limit: u64) -> io::Result<bool> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let read = patiently(&mut from, PollFlags::POLLIN, |from| from.read(&mut buffer))?;
        let allowed = read.min(usize::try_from(limit).unwrap_or(usize::MAX));
        let mut rest = &buffer[..allowed];
        while !rest.is_empty() {
            match patiently(&mut to, PollFlags::POLLOUT, |to| to.write(rest)) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(true),
                written => rest = &rest[written?..],
            }
        }
        if read == 0 || allowed < read {
            return Ok(read == 0);
        }
        limit -= read as u64;
    }
}

/// Whoever started us may have left stdio non-blocking, as Node does.
fn patiently(
    file: &mut File,
    event: PollFlags,
    mut attempt: impl FnMut(&mut File) -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match attempt(file) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                let _ = poll(&mut [PollFd::new(file.as_fd(), event)], PollTimeout::NONE);
            }
            result => return result,
        }
    }
}
