//! Feeds a program its input and collects its output, in both directions at once and within bounds.
//!
//! Init does that, and not the supervisor. So a supervisor that is slow or stopped never keeps the
//! program waiting, and one that dies cannot cut the input short. The bytes wait in files in
//! memory, because init's own size would show in the next program's peak.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use nix::poll::{PollFd, PollFlags};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::io::{Errno, ioctl_fionread};
use rustix::pipe::{SpliceFlags, splice};
use serde::{Deserialize, Serialize};

use crate::descriptors::next_fd;

/// Any pipe holds this many bytes.
const FITS_IN_PIPE: usize = 4096;
/// The most bytes that one step moves into the program's stdin.
const FEED_STEP: usize = 1 << 20;

/// What to send to a program, and how much of its output to keep. All three of its streams must be
/// pipes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Capture {
    /// The program's whole stdin. The program need not read any of it.
    #[serde(skip)]
    pub stdin: Vec<u8>,
    /// More stdout than this ends the call.
    pub stdout: u64,
    /// Only this much of the end of its stderr is kept.
    pub stderr: u64,
    /// With this, the supervisor can read so much of the end of stderr at any time, through
    /// [`Pipes::live_stderr`](crate::Pipes::live_stderr).
    pub live_stderr: Option<u64>,
}

/// What a program wrote.
#[derive(Debug, Default)]
pub struct Captured {
    /// Its stdout, up to the limit.
    pub stdout: Stdout,
    /// The end of its stderr.
    pub stderr: Vec<u8>,
}

/// A program's stdout. It takes none of this process's memory until it is read.
#[derive(Debug, Default)]
pub struct Stdout(Option<(File, Kept)>);

/// How a program gets its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Delivery {
    /// All of it is in the pipe already.
    Written,
    /// Init gets the pipe, and a file with the input.
    Now,
    /// Init gets the pipe. The file comes with a prestarted program's call.
    Later,
}

/// The part of a stream's file that holds what was kept. If it is empty, no file is sent.
pub type Kept = std::ops::Range<u64>;

impl Capture {
    /// Adds to `fds` what [`Streams::new`] takes, from the supervisor's ends of the three pipes.
    pub(crate) fn hand_over(
        &self,
        pipes: [Option<OwnedFd>; 3],
        prestarted: bool,
        fds: &mut Vec<OwnedFd>,
    ) -> io::Result<Delivery> {
        let [Some(stdin), Some(stdout), Some(stderr)] = pipes else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        fds.extend([stdout, stderr]);
        if prestarted {
            fds.push(stdin);
            Ok(Delivery::Later)
        } else if self.stdin.len() <= FITS_IN_PIPE {
            File::from(stdin).write_all(&self.stdin)?;
            Ok(Delivery::Written)
        } else {
            fds.extend([stdin, self.input_file()?]);
            Ok(Delivery::Now)
        }
    }

    pub(crate) fn input_file(&self) -> io::Result<OwnedFd> {
        let mut file = File::from(memfd_create("stdin", MemfdFlags::CLOEXEC)?);
        file.write_all(&self.stdin)?;
        Ok(file.into())
    }
}

impl Captured {
    /// Reads the files of [`Streams::files`], which come next in `fds`.
    pub(crate) fn read(
        [stdout, stderr]: [Kept; 2],
        fds: &mut impl Iterator<Item = OwnedFd>,
    ) -> io::Result<Self> {
        let mut next = |kept: Kept| -> io::Result<_> {
            let file = (!kept.is_empty()).then(|| next_fd(fds)).transpose()?;
            Ok(file.map(|file| (File::from(file), kept)))
        };
        Ok(Self {
            stdout: Stdout(next(stdout)?),
            stderr: read_kept(next(stderr)?)?,
        })
    }
}

impl Stdout {
    /// Its size in bytes.
    pub fn len(&self) -> u64 {
        self.0.as_ref().map_or(0, |(_, kept)| kept.end - kept.start)
    }

    /// Whether the program printed nothing.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Its bytes.
    pub fn read(self) -> io::Result<Vec<u8>> {
        read_kept(self.0)
    }
}

fn read_kept(stream: Option<(File, Kept)>) -> io::Result<Vec<u8>> {
    let Some((file, kept)) = stream else {
        return Ok(Vec::new());
    };
    let mut bytes = vec![0; (kept.end - kept.start) as usize];
    file.read_exact_at(&mut bytes, kept.start)?;
    Ok(bytes)
}

/// Init's ends of the program's pipes.
pub(crate) struct Streams {
    /// `None` once the program has been given all of its input.
    stdin: Option<OwnedFd>,
    input: Option<OwnedFd>,
    fed: u64,
    stdout: Output,
    stderr: Output,
    stdout_limit: u64,
    stderr_limit: u64,
    /// How much of the end of stderr stays in its file.
    stderr_window: u64,
}

struct Output {
    /// `None` once every writer has closed it.
    pipe: Option<OwnedFd>,
    file: Option<OwnedFd>,
    length: u64,
}

impl Streams {
    pub fn new(
        capture: &Capture,
        delivery: Delivery,
        fds: &mut impl Iterator<Item = OwnedFd>,
    ) -> io::Result<Self> {
        let mut next = || next_fd(fds);
        let mut streams = Self {
            stdout: Output::new(next()?),
            stderr: Output::new(next()?),
            stdin: (delivery != Delivery::Written)
                .then(&mut next)
                .transpose()?,
            input: (delivery == Delivery::Now).then(&mut next).transpose()?,
            fed: 0,
            stdout_limit: capture.stdout,
            stderr_limit: capture.stderr,
            stderr_window: capture.stderr.max(capture.live_stderr.unwrap_or(0)),
        };
        streams.stderr.file = capture.live_stderr.map(|_| next()).transpose()?;
        Ok(streams)
    }

    /// Gives a prestarted program its input.
    pub fn set_input(&mut self, file: OwnedFd) {
        self.input = Some(file);
    }

    /// What to wait for before the next [`Self::pump`].
    pub fn awaited(&self) -> impl Iterator<Item = PollFd<'_>> {
        let stdin = self.input.as_ref().and(self.stdin.as_ref());
        let writing = stdin.map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLOUT));
        let outputs = self.stdout.pipe.iter().chain(&self.stderr.pipe);
        let reading = outputs.map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN));
        reading.chain(writing)
    }

    /// Moves what the pipes take or hold now, and never waits.
    pub fn pump(&mut self) -> io::Result<()> {
        self.feed()?;
        self.stdout.collect()?;
        if self.stderr.collect()? > 0
            && let Some(file) = &self.stderr.file
            && let dropped @ 1.. = self.stderr.length.saturating_sub(self.stderr_window)
        {
            let free = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(file, free, 0, dropped)?;
        }
        Ok(())
    }

    pub fn is_over_limit(&self) -> bool {
        self.stdout.length > self.stdout_limit
    }

    /// What was kept of stdout and stderr, and their files.
    pub fn files(&self) -> ([Kept; 2], Vec<BorrowedFd<'_>>) {
        let kept = [
            0..self.stdout.length.min(self.stdout_limit),
            self.stderr.length.saturating_sub(self.stderr_limit)..self.stderr.length,
        ];
        let files = [&self.stdout.file, &self.stderr.file]
            .into_iter()
            .zip(&kept)
            .filter(|(_, kept)| !kept.is_empty())
            .filter_map(|(file, _)| Some(file.as_ref()?.as_fd()))
            .collect();
        (kept, files)
    }

    /// The pipe of an input that is not complete. If that were closed while the program lives, the
    /// program would take a part of its input for the whole.
    pub fn unfinished_stdin(&self) -> Option<BorrowedFd<'_>> {
        self.stdin.as_ref().map(AsFd::as_fd)
    }

    fn feed(&mut self) -> io::Result<()> {
        let (Some(pipe), Some(input)) = (&self.stdin, &self.input) else {
            return Ok(());
        };
        let offset = Some(&mut self.fed);
        let is_done = match splice(input, offset, pipe, None, FEED_STEP, SpliceFlags::NONBLOCK) {
            Ok(_) => self.fed == rustix::fs::fstat(input)?.st_size as u64,
            Err(Errno::PIPE) => true,
            Err(Errno::AGAIN) => false,
            Err(error) => return Err(error.into()),
        };
        if is_done {
            self.stdin = None;
            self.input = None;
        }
        Ok(())
    }
}

impl Output {
    fn new(pipe: OwnedFd) -> Self {
        Self {
            pipe: Some(pipe),
            file: None,
            length: 0,
        }
    }

    /// Moves what is in the pipe now to the file, and returns its size.
    fn collect(&mut self) -> io::Result<usize> {
        let Some(pipe) = &self.pipe else {
            return Ok(0);
        };
        let mut polled = [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)];
        nix::poll::poll(&mut polled, 0u8)?;
        let events = polled[0].revents().unwrap_or(PollFlags::empty());
        if !events.contains(PollFlags::POLLIN) {
            if events.contains(PollFlags::POLLHUP) {
                self.pipe = None;
            }
            return Ok(0);
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(memfd_create("output", MemfdFlags::CLOEXEC)?),
        };
        let waiting = ioctl_fionread(pipe)? as usize;
        let offset = Some(&mut self.length);
        match splice(pipe, None, file, offset, waiting, SpliceFlags::NONBLOCK) {
            // The program can open its own pipe for reading, and empty it first.
            Err(Errno::AGAIN) => Ok(0),
            moved => Ok(moved?),
        }
    }
}
