//! Answers the system calls that the filter passes to init.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::process::{Pid, getpgid, getpid};

use super::paths::Paths;
use super::sampler::Sampler;
use super::shells;
use crate::attributes::{self, Changed};
use crate::call_sandbox::CallSandbox;
use crate::calling_thread::CallingThread;
use crate::launch::Launched;
use crate::outcome::Ending;
use crate::procfs::LazyProcfs;
use crate::seccomp::{self, Answer, Event, Filter, Question, SocketCall};
use crate::slot_config::SlotConfig;
use crate::sockets::Sockets;
use crate::sys::{self, Notification, Reply};

/// The most denied system calls that an outcome names.
const MAX_DENIED: usize = 32;
/// How often a system call that is kept waiting is checked for its timeout and for signals.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub struct Listener<'a> {
    filter: &'a Filter,
    sandbox: &'a CallSandbox,
    program: &'a Launched,
    procfs: &'a LazyProcfs<'a>,
    /// The system calls on sockets that have no answer yet, each with the time when it came.
    blocked: Vec<(Notification, SocketCall, Instant)>,
    last_retry: Instant,
    pub paths: Paths<'a>,
    pub denied: Vec<String>,
    pub used_network: bool,
}

impl<'a> Listener<'a> {
    pub fn new(
        config: &'a SlotConfig,
        sandbox: &'a CallSandbox,
        program: &'a Launched,
        procfs: &'a LazyProcfs<'a>,
    ) -> Self {
        if let Some(listener) = &program.listener {
            let _ = sys::wake_on_same_core(listener.as_fd());
        }
        Self {
            filter: &config.filter,
            sandbox,
            program,
            procfs,
            blocked: Vec::new(),
            last_retry: Instant::now(),
            paths: Paths::new(config, sandbox, &program.devices),
            denied: Vec::new(),
            used_network: false,
        }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'a>> {
        self.program.listener.as_ref().map(AsFd::as_fd)
    }

    /// When [`Self::serve_sockets`] must next be called, even if no socket is ready.
    pub fn due(&self) -> Option<Instant> {
        (!self.blocked.is_empty()).then(|| self.last_retry + RETRY_INTERVAL)
    }

    /// Moves what has arrived on init's sockets, and answers the system calls that waited for it.
    pub fn serve_sockets(&mut self, sockets: &mut Sockets) -> io::Result<()> {
        let has_news = sockets.serve()?;
        let now = Instant::now();
        if !has_news && now < self.last_retry + RETRY_INTERVAL {
            return Ok(());
        }
        self.last_retry = now;
        for (waiting, call, since) in std::mem::take(&mut self.blocked) {
            self.answer_socket(sockets, waiting, call, since)?;
        }
        Ok(())
    }

    /// Answers one waiting system call. If it ends the call, it is left waiting.
    pub fn answer(
        &mut self,
        sampler: &mut Sampler,
        sockets: &mut Sockets,
    ) -> io::Result<Option<Ending>> {
        let Some(fd) = self.fd() else {
            return Ok(None);
        };
        let Some(waiting) = unless_gone(sys::receive_notification(fd))? else {
            return Ok(None);
        };
        let call = &waiting.data;
        let thread = CallingThread::new(&waiting, fd, self.procfs);
        let reply = match self.filter.answer(call) {
            Answer::Deny(errno) => self.deny(call, errno),
            Answer::Note(Event::Mapping) => {
                sampler.before_mapping(&waiting)?;
                Reply::Continue
            }
            Answer::Note(Event::Allocation) => match sampler.before_allocating(&waiting)? {
                Some(resource) => return Ok(Some(Ending::Exceeded(resource))),
                None => Reply::Continue,
            },
            Answer::Note(Event::Network) => {
                // Most programs open no socket, and need not pay for a network.
                if !self.used_network {
                    self.used_network = true;
                    sockets.bring_up_network()?;
                }
                Reply::Continue
            }
            Answer::Note(Event::Open(flags)) => self.paths.open(thread, flags),
            Answer::Note(Event::ChildHandler) => shells::restart_after_sigchld(thread),
            Answer::Note(Event::Link(old, new)) => self.paths.link(thread, old, new),
            Answer::Note(Event::Unlink(path)) => self.paths.unlink(thread, path),
            Answer::Note(Event::Socket(call)) | Answer::Ask(Question::Socket(call)) => {
                self.answer_socket(sockets, waiting, call, Instant::now())?;
                return Ok(None);
            }
            Answer::Ask(Question::Attributes) => {
                match attributes::change(self.sandbox, thread, &seccomp::name(call)) {
                    Ok(Changed::Done) => Reply::DONE,
                    Ok(Changed::Denied) => self.deny(call, libc::EPERM),
                    Err(error) => Reply::failed(error),
                }
            }
            Answer::Ask(question) => self.decide(question, call)?,
            // The kernel handles the last three by itself, so they arrive here only if the filter
            // is wrong.
            Answer::Kill | Answer::Allow | Answer::Fail(_) | Answer::KillProcess => {
                return Ok(Some(Ending::Forbidden(Some(seccomp::name(call)))));
            }
        };
        unless_gone(sys::reply(fd, &waiting, reply))?;
        Ok(None)
    }

    fn answer_socket(
        &mut self,
        sockets: &mut Sockets,
        waiting: Notification,
        call: SocketCall,
        since: Instant,
    ) -> io::Result<()> {
        let Some(fd) = self.fd() else {
            return Ok(());
        };
        let thread = CallingThread::new(&waiting, fd, self.procfs);
        if thread.check_waiting().is_err() {
            return Ok(());
        }
        match sockets.answer(call, thread, since.elapsed())? {
            Some(reply) => _ = unless_gone(sys::reply(fd, &waiting, reply))?,
            None => self.blocked.push((waiting, call, since)),
        }
        Ok(())
    }

    fn deny(&mut self, call: &libc::seccomp_data, errno: i32) -> Reply {
        let name = seccomp::name(call);
        if self.denied.len() < MAX_DENIED && !self.denied.contains(&name) {
            self.denied.push(name);
        }
        Reply::Fail(errno)
    }

    /// Decides a system call that namespaces would have contained. If it is aimed at a process
    /// outside the call, it gets `ESRCH`, as in a PID namespace.
    fn decide(&mut self, question: Question, call: &libc::seccomp_data) -> io::Result<Reply> {
        let init = getpid().as_raw_pid();
        let procfs = self.procfs.get()?;
        let argument = |index: usize| call.args[index] as i32;
        let is_ours = match question {
            Question::Process(index) => procfs.is_descendant(argument(index), init),
            Question::Signal => {
                match argument(0) {
                    -1 => return Ok(self.deny(call, libc::EPERM)),
                    // The sender's own process group, which is never init's.
                    0 => true,
                    pid @ 1.. => procfs.is_descendant(pid, init),
                    group => {
                        let is_member = |pid| {
                            getpgid(Pid::from_raw(pid)).is_ok_and(|its| -its.as_raw_pid() == group)
                        };
                        procfs.descendants(init, &[])?.into_iter().any(is_member)
                    }
                }
            }
            Question::Group if argument(1) == init => return Ok(self.deny(call, libc::EPERM)),
            Question::Group | Question::Session => true,
            Question::Socket(_) | Question::Attributes => false,
        };
        Ok(if is_ours {
            Reply::Continue
        } else {
            Reply::Fail(libc::ESRCH)
        })
    }
}

/// A signal can interrupt or kill a waiting thread at any moment.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
