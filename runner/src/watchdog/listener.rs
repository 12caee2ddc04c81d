//! Answers the system calls that the filter passes to init.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::process::{Pid, getpgid, getpid};

use super::sampler::Sampler;
use crate::call_sandbox::CallSandbox;
use crate::calling_thread::CallingThread;
use crate::egress::PortForwarder;
use crate::launch::Launched;
use crate::no_namespaces::attributes;
use crate::outcome::{Ending, Resource};
use crate::seccomp::{self, Answer, Event, Filter, Question};
use crate::sys::{self, Notification, Reply};

/// The most denied system calls that an outcome names.
const MAX_DENIED: usize = 32;

pub struct Listener<'a> {
    filter: &'a Filter,
    sandbox: &'a CallSandbox,
    program: &'a Launched,
    pub denied: Vec<String>,
    pub used_network: bool,
}

impl<'a> Listener<'a> {
    pub fn new(filter: &'a Filter, sandbox: &'a CallSandbox, program: &'a Launched) -> Self {
        if let Some(listener) = &program.listener {
            let _ = sys::wake_on_same_core(listener.as_fd());
        }
        Self {
            filter,
            sandbox,
            program,
            denied: Vec::new(),
            used_network: false,
        }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'a>> {
        self.program.listener.as_ref().map(AsFd::as_fd)
    }

    /// Answers one waiting system call. If it ends the call, it is left waiting.
    pub fn answer(
        &mut self,
        sampler: &mut Sampler,
        forwarder: Option<&mut PortForwarder>,
    ) -> io::Result<Option<Ending>> {
        let Some(fd) = self.fd() else {
            return Ok(None);
        };
        let Some(waiting) = unless_gone(sys::receive_notification(fd))? else {
            return Ok(None);
        };
        let call = &waiting.data;
        let reply = match self.filter.answer(call) {
            Answer::Deny(errno) => self.deny(call, errno),
            Answer::Note(event) => match self.note(event, &waiting, sampler)? {
                Ok(reply) => reply,
                Err(resource) => return Ok(Some(Ending::Exceeded(resource))),
            },
            Answer::Ask(question @ (Question::Socket | Question::Connect)) => {
                self.answer_egress(question, &waiting, forwarder)
            }
            Answer::Ask(question) => self.decide(question, &waiting)?,
            // The kernel handles the last three by itself, so they arrive here only if the filter
            // is wrong.
            Answer::Kill | Answer::Allow | Answer::Fail(_) | Answer::KillProcess => {
                return Ok(Some(Ending::Forbidden(Some(seccomp::name(call)))));
            }
        };
        unless_gone(sys::reply(fd, &waiting, reply))?;
        Ok(None)
    }

    fn deny(&mut self, call: &libc::seccomp_data, errno: i32) -> Reply<'static> {
        let name = seccomp::name(call);
        if self.denied.len() < MAX_DENIED && !self.denied.contains(&name) {
            self.denied.push(name);
        }
        Reply::Fail(errno)
    }

    /// The inner error is a limit that the call is over, or that this system call would pass.
    fn note(
        &mut self,
        event: Event,
        waiting: &Notification,
        sampler: &mut Sampler,
    ) -> io::Result<Result<Reply<'a>, Resource>> {
        let args = waiting.data.args;
        match event {
            Event::Mapping => sampler.before_mapping(waiting)?,
            Event::Allocation => {
                if let Some(resource) = sampler.before_allocating(waiting)? {
                    return Ok(Err(resource));
                }
            }
            // Loopback comes up with the first socket. Most programs open none, and need not pay
            // for it.
            Event::Network if !self.used_network => {
                self.used_network = true;
                sys::bring_up_loopback()?;
            }
            Event::Network => {}
            // If the program changes the path meanwhile, it still only gets a device that it was
            // granted.
            Event::Open(flags) => {
                let path = CallingThread(waiting.pid as i32)
                    .path(args[flags - 1])
                    .unwrap_or_default();
                if let Some(device) = self
                    .program
                    .devices
                    .iter()
                    .find(|device| device.is_at(&path))
                {
                    let flags = args[flags] as i32;
                    return Ok(Ok(Reply::AddFd(device.open(flags)?, flags)));
                }
            }
        }
        Ok(Ok(Reply::Continue))
    }

    /// Carries out `socket` or `connect` for a program that has egress ports and no network
    /// namespace.
    fn answer_egress<'p>(
        &mut self,
        question: Question,
        waiting: &Notification,
        forwarder: Option<&'p mut PortForwarder>,
    ) -> Reply<'p> {
        let call = &waiting.data;
        let [first, second, ..] = waiting.data.args;
        let done = match forwarder {
            Some(forwarder) if question == Question::Socket => forwarder
                .socket(second as i32)
                .map(|socket| Reply::AddFd(socket, second as i32)),
            Some(forwarder) => forwarder
                .connect(CallingThread(waiting.pid as i32), first as i32, second)
                .map(|()| Reply::Done),
            None => Err(io::ErrorKind::Unsupported.into()),
        };
        done.unwrap_or_else(|error| self.deny(call, error.raw_os_error().unwrap_or(libc::EPERM)))
    }

    /// Decides a system call that namespaces would have contained. If it is aimed at a process
    /// outside the call, it gets `ESRCH`, as in a PID namespace.
    fn decide(&mut self, question: Question, waiting: &Notification) -> io::Result<Reply<'a>> {
        let call = &waiting.data;
        let init = getpid().as_raw_pid();
        let (Some(procfs), Some(allowed_paths)) =
            (&self.sandbox.procfs, &self.sandbox.allowed_paths)
        else {
            return Ok(self.deny(call, libc::EPERM));
        };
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
            Question::Socket | Question::Connect => false,
            Question::Attributes => {
                let changed = attributes::change(
                    allowed_paths,
                    CallingThread(waiting.pid as i32),
                    &seccomp::name(call),
                    call.args,
                );
                return Ok(changed.map_or_else(
                    |error| Reply::Fail(error.raw_os_error().unwrap_or(libc::EPERM)),
                    |()| Reply::Done,
                ));
            }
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
