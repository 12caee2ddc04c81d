//! A call's pipes, and the channel of its egress ports. The supervisor makes them when the call
//! arrives, and sends them with it.
//!
//! So an idle sandbox has none. The kernel has one quota for all of a user's pipe buffers, and
//! another for the descriptors that are on their way through sockets.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{Mode, fchmod, fchown};
use rustix::net::UCred;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::descriptors::next_fd;
use crate::egress::EgressPorts;
use crate::live_stderr::LiveStderr;
use crate::spec::{Spec, Stream};
use crate::wire;

/// The supervisor's ends of the program's pipes and of its egress ports. There is a pipe where the
/// spec has a [`Stream::Pipe`], unless the call has a [`Capture`](crate::Capture).
#[allow(missing_docs, reason = "the names say it")]
pub struct Pipes {
    pub stdin: Option<OwnedFd>,
    pub stdout: Option<OwnedFd>,
    pub stderr: Option<OwnedFd>,
    pub egress_ports: Option<EgressPorts>,
    pub live_stderr: Option<LiveStderr>,
}

impl Pipes {
    /// Also returns the other ends, in the order in which [`install`] and then init take them.
    /// `init` has the ids that the program will have.
    pub(crate) fn new(spec: &Spec, init: UCred) -> io::Result<(Self, Vec<OwnedFd>)> {
        let is_another_user = init.uid != rustix::process::geteuid();
        let mut ours = [None, None, None];
        let mut theirs = Vec::new();
        for number in (0..3).filter(|number| spec.stdio[*number] == Stream::Pipe) {
            let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
            // The program must be able to open the pipe again, as `/dev/stdout`. Root may lack the
            // right to give it away. No path leads to a pipe, so its mode opens it to nobody else.
            if is_another_user && fchown(&read, Some(init.uid), Some(init.gid)).is_err() {
                fchmod(&read, Mode::from(0o666))?;
            }
            let (inner, outer) = if number == 0 {
                (read, write)
            } else {
                (write, read)
            };
            theirs.push(inner);
            ours[number] = Some(outer);
        }
        let mut egress_ports = None;
        if spec.egress_ports > 0 {
            let (supervisors, inits) = wire::pair()?;
            egress_ports = Some(EgressPorts::new(supervisors)?);
            theirs.push(inits);
        }
        let [stdin, stdout, stderr] = ours;
        let pipes = Self {
            stdin,
            stdout,
            stderr,
            egress_ports,
            live_stderr: None,
        };
        Ok((pipes, theirs))
    }
}

/// Runs in the program's process: sets up its stdin, stdout and stderr, with the pipes that come
/// next in `fds`.
pub(crate) fn install(
    stdio: [Stream; 3],
    terminals: &[OwnedFd],
    fds: &mut impl Iterator<Item = OwnedFd>,
) -> io::Result<()> {
    let mut terminals = terminals.iter();
    for (number, stream) in (0..).zip(stdio) {
        match stream {
            Stream::Pipe => replace(number, next_fd(fds)?.as_fd()),
            Stream::Stdout => replace(number, io::stdout().as_fd()),
            Stream::Terminal => {
                let terminal = terminals.next().ok_or(io::ErrorKind::InvalidInput)?;
                replace(number, terminal.as_fd())
            }
        }?;
    }
    Ok(())
}

/// Does the work of `dup2`, which the filter may refuse.
fn replace(number: i32, with: BorrowedFd) -> io::Result<()> {
    nix::unistd::close(number)?;
    fcntl(with, FcntlArg::F_DUPFD(number))?;
    Ok(())
}
