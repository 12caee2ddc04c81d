//! Lends a command the start of stdin, and takes from stdin only what the command has read.
//!
//! Stdin is often shared, as in `while read name; do sandbox run …; done < list`. A plain copy would empty it into the
//! pipe of a command that never reads.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::libc::PIPE_BUF;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::pipe::{SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, tee};

use crate::base::sync::lock;

/// Lending goes a page at a time, which is slow. A command that has read this much is taken to read on to the end.
const MAX_LENT_BYTES: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct Lender(Arc<Mutex<Option<Loan>>>);

/// Settles the open loan when it is dropped, which must be after the command has ended.
pub struct SettleOnDrop(pub Lender);

/// Bytes that are in the command's pipe, and still in stdin too.
struct Loan {
    stdin: File,
    pipe: File,
    bytes: usize,
}

impl Lender {
    /// Returns when the command has read a good deal, when either side has ended, or at once if stdin is neither a file
    /// nor a pipe. The caller then copies the rest. An error means that the command takes no more.
    pub fn lend(&self, stdin: &File, pipe: &File) -> io::Result<()> {
        let Ok(usual_size) = fcntl_getpipe_size(pipe) else {
            return Ok(());
        };
        // A pipe of one page is writable only when it is empty.
        let _ = fcntl_setpipe_size(pipe, 1);
        let mut total = 0;
        while total < MAX_LENT_BYTES {
            wait(stdin, PollFlags::POLLIN, PollTimeout::NONE)?;
            let bytes = match self.open_loan(stdin, pipe) {
                Ok(bytes @ 1..) => bytes,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Err(error),
                Ok(0) | Err(_) => break,
            };
            if wait(pipe, PollFlags::POLLOUT, PollTimeout::NONE)?.contains(PollFlags::POLLERR) {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            let mut open = lock(&self.0);
            let loan = open.take().ok_or(io::ErrorKind::BrokenPipe)?;
            loan.take_from_stdin(bytes)?;
            total += bytes;
        }
        let _ = fcntl_setpipe_size(pipe, usual_size);
        Ok(())
    }

    /// Copies the next bytes of stdin into the pipe, and returns how many.
    fn open_loan(&self, mut stdin: &File, mut pipe: &File) -> io::Result<usize> {
        let mut loan = Loan {
            stdin: stdin.try_clone()?,
            pipe: pipe.try_clone()?,
            bytes: 0,
        };
        let mut open = lock(&self.0);
        if stdin.metadata()?.is_file() {
            let mut page = [0; PIPE_BUF];
            let offset = stdin.stream_position()?;
            let read = stdin.read_at(&mut page, offset)?;
            loan.bytes = pipe.write(&page[..read])?;
        } else {
            loan.bytes = tee(stdin, pipe, PIPE_BUF, SpliceFlags::NONBLOCK)?;
        }
        let bytes = loan.bytes;
        *open = (bytes > 0).then_some(loan);
        Ok(bytes)
    }
}

impl Loan {
    fn take_from_stdin(&self, bytes: usize) -> io::Result<()> {
        // Another reader of stdin may have taken them, and then a read would wait.
        if wait(&self.stdin, PollFlags::POLLIN, PollTimeout::ZERO)?.contains(PollFlags::POLLIN) {
            io::copy(&mut (&self.stdin).take(bytes as u64), &mut io::sink())?;
        }
        Ok(())
    }
}

impl Drop for SettleOnDrop {
    fn drop(&mut self) {
        let mut open = lock(&self.0.0);
        if let Some(loan) = open.take()
            && let Ok(unread) = rustix::io::ioctl_fionread(&loan.pipe)
        {
            let _ = loan.take_from_stdin(loan.bytes.saturating_sub(unread as usize));
        }
    }
}

fn wait(stream: &File, event: PollFlags, timeout: PollTimeout) -> io::Result<PollFlags> {
    let mut streams = [PollFd::new(stream.as_fd(), event)];
    loop {
        match poll(&mut streams, timeout) {
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
            Ok(_) => return Ok(streams[0].revents().unwrap_or(event)),
        }
    }
}
