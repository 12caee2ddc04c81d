//! Passes this process's stdio through to a sandboxed command.
//!
//! A terminal is handed over as it is. Anything else goes through a pipe, because a descriptor of a host file would let
//! the command change that file's mode, or read past where it was opened. The copying blocks, on threads: stdio is
//! shared with other processes, so it cannot be made non-blocking.

mod loan;

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sandbox_runner::{Pipes, Stream};
use tokio::sync::{mpsc, oneshot};

use super::output;
use crate::base::mask::Mask;
use crate::base::sync::lock;
use loan::{Lender, SettleOnDrop};

const STDIN: usize = 0;
const STDOUT: usize = 1;
const STDERR: usize = 2;
const MAX_LOG: usize = 8 << 10;
/// The end of an unfinished line is held back, as it could begin a secret in some encoding. It may also be a prompt, so
/// if no more comes for this long, only what plainly begins a secret stays held.
const HOLD_MS: u16 = 50;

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
    /// For stdin, stdout and stderr: sends the stream's thread its pipe.
    pipe_senders: [Option<oneshot::Sender<File>>; 3],
    /// Each output's thread sends one message when it ends: whether the output stayed within its limit.
    results: mpsc::UnboundedReceiver<io::Result<bool>>,
    /// `Ok(true)`, until a thread reports something else.
    within_limit: io::Result<bool>,
    /// Whether a secret has been masked in an output.
    pub has_masked: Arc<AtomicBool>,
    /// The end of stderr, or of both outputs if they are one. It stays empty for a terminal.
    pub log: Arc<Mutex<Vec<u8>>>,
    _stdin: SettleOnDrop,
}

#[derive(Default)]
struct Masking {
    mask: Mask,
    has_masked: Arc<AtomicBool>,
    /// Where the end of what has been masked is kept.
    log: Option<Arc<Mutex<Vec<u8>>>>,
}

impl Relay {
    /// Starts the threads, so that the command need not wait for that.
    pub fn new(stdio: [Stream; 3], output_limit: Option<u64>, mask: &Mask) -> io::Result<Self> {
        let has_masked = Arc::default();
        let log = Arc::default();
        let (report, results) = mpsc::unbounded_channel();
        let mut pipe_senders = [None, None, None];
        let lender = Lender::default();
        let ours = [
            duplicate(io::stdin())?,
            duplicate(io::stdout())?,
            duplicate(io::stderr())?,
        ];
        for (fd, ours) in ours.into_iter().enumerate() {
            if stdio[fd] != Stream::Pipe {
                continue;
            }
            let (sender, pipe) = oneshot::channel::<File>();
            pipe_senders[fd] = Some(sender);
            let limit = match output_limit {
                Some(limit) if fd == STDOUT => limit,
                _ => u64::MAX,
            };
            // Nobody waits for stdin's thread, whose input may never end.
            let report = (fd != STDIN).then(|| report.clone());
            let lender = lender.clone();
            let masking = Masking {
                mask: mask.clone(),
                has_masked: Arc::clone(&has_masked),
                log: (fd != STDOUT || stdio[STDERR] == Stream::Stdout).then(|| Arc::clone(&log)),
            };
            thread::Builder::new().spawn(move || match (pipe.blocking_recv(), report) {
                (Ok(pipe), Some(report)) => {
                    drop(report.send(copy_output(fd, pipe, ours, limit, masking)))
                }
                (Ok(pipe), None) => {
                    if lender.lend(&ours, &pipe).is_ok() {
                        let _ = copy(ours, pipe, limit, Masking::default());
                    }
                }
                (Err(_), _) => {}
            })?;
        }
        Ok(Self {
            pipe_senders,
            results,
            within_limit: Ok(true),
            has_masked,
            log,
            _stdin: SettleOnDrop(lender),
        })
    }

    pub fn connect(&mut self, pipes: Pipes) {
        for (sender, pipe) in
            self.pipe_senders
                .iter_mut()
                .zip([pipes.stdin, pipes.stdout, pipes.stderr])
        {
            if let Some((sender, pipe)) = sender.take().zip(pipe) {
                let _ = sender.send(pipe.into());
            }
        }
    }

    /// Completes if stdout goes over its limit.
    pub async fn overflow(&mut self) {
        while !matches!(self.within_limit, Ok(false)) {
            if !self.receive_result().await {
                std::future::pending().await
            }
        }
    }

    /// Waits until all output is written. False if some was over the limit.
    pub async fn finish(mut self) -> io::Result<bool> {
        while self.receive_result().await {}
        self.within_limit
    }

    /// Waits for an output's thread to end. Returns false if all have ended.
    async fn receive_result(&mut self) -> bool {
        match self.results.recv().await {
            None => return false,
            Some(Ok(true)) => {}
            Some(result) => self.within_limit = result,
        }
        true
    }
}

fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// When the reader of `to` goes away, `from` is closed, so its writer gets the same broken pipe as it would without the
/// relay.
fn copy_output(fd: usize, from: File, to: File, limit: u64, masking: Masking) -> io::Result<bool> {
    match copy(from, to, limit, masking) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            if fd == STDOUT {
                output::set_lost(error);
            }
            Ok(true)
        }
        copied => copied,
    }
}

/// Returns false if there was more than `limit`.
fn copy(mut from: File, mut to: File, mut limit: u64, masking: Masking) -> io::Result<bool> {
    let mut buffer = vec![0; 64 << 10];
    let mut held = Vec::new();
    loop {
        let read = retry_when_ready(&mut from, PollFlags::POLLIN, |from| from.read(&mut buffer))?;
        let allowed = read.min(usize::try_from(limit).unwrap_or(usize::MAX));
        let mut rest = &buffer[..allowed];
        let mut masked;
        if masking.mask.max_length() > 0 {
            held.extend(rest);
            masking
                .has_masked
                .fetch_or(masking.mask.is_in(&held), Ordering::Relaxed);
            masked = masking.mask.take_masked(&mut held);
            let is_silent =
                || poll(&mut [PollFd::new(from.as_fd(), PollFlags::POLLIN)], HOLD_MS) == Ok(0);
            if read == 0 || allowed < read {
                masked.append(&mut held);
            } else if !held.is_empty() && is_silent() {
                masked.extend(held.drain(..held.len() - masking.mask.begun_at_end(&held)));
            }
            rest = &masked;
        }
        if let Some(log) = &masking.log {
            let mut log = lock(log);
            log.extend(&rest[rest.len().saturating_sub(MAX_LOG)..]);
            let excess = log.len().saturating_sub(MAX_LOG);
            log.drain(..excess);
        }
        while !rest.is_empty() {
            let written = retry_when_ready(&mut to, PollFlags::POLLOUT, |to| to.write(rest))?;
            rest = &rest[written..];
        }
        if read == 0 || allowed < read {
            return Ok(read == 0);
        }
        limit -= read as u64;
    }
}

/// Repeats `attempt` until it does not block. The parent process may have left stdio non-blocking, as Node does.
fn retry_when_ready(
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
