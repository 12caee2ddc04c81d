//! Answers the system calls that the filter passes to init.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::process::{Pid, getpgid, getpid};

use super::caller::Caller;
use super::memory::Memory;
use crate::bare::attributes;
use crate::doors::Porter;
use crate::init::Cell;
use crate::launch::Launched;
use crate::seccomp::{self, Answer, Event, Filter, Question};
use crate::sys::{self, Notification, Reply};

/// The most names that an outcome lists.
const MAX_DENIED: usize = 32;

pub struct Listener<'a> {
    filter: &'a Filter,
    cell: &'a Cell,
    program: &'a Launched,
    pub denied: Vec<String>,
    pub used_network: bool,
    pub sent_file_size_signal: bool,
}

impl<'a> Listener<'a> {
    pub fn new(filter: &'a Filter, cell: &'a Cell, program: &'a Launched) -> Self {
        Self {
            filter,
            cell,
            program,
            denied: Vec::new(),
            used_network: false,
            sent_file_size_signal: false,
        }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'a>> {
        self.program.listener.as_ref().map(AsFd::as_fd)
    }

    /// Answers one waiting call. If it is forbidden, it is left waiting, and its name is returned.
    pub fn answer(
        &mut self,
        memory: &mut Memory,
        porter: Option<&mut Porter>,
    ) -> io::Result<Option<String>> {
        let Some(fd) = self.fd() else {
            return Ok(None);
        };
        let Some(waiting) = unless_gone(sys::receive_notification(fd))? else {
            return Ok(None);
        };
        let call = &waiting.data;
        let reply = match self.filter.answer(call) {
            Answer::Deny(errno) => self.deny(call, errno),
            Answer::Note(event) => self.note(event, &waiting, memory)?,
            Answer::Ask(question @ (Question::Socket | Question::Connect)) => {
                self.let_out(question, &waiting, porter)
            }
            Answer::Ask(question) => self.settle(question, &waiting)?,
            // The kernel settles the last three by itself, and asks only if the filter is wrong.
            Answer::Kill | Answer::Allow | Answer::Fail(_) | Answer::Die => {
                return Ok(Some(seccomp::name(call)));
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

    fn note(
        &mut self,
        event: Event,
        waiting: &Notification,
        memory: &mut Memory,
    ) -> io::Result<Reply<'a>> {
        let args = waiting.data.args;
        match event {
            Event::Mapping => memory.note_mapping(args[1], args[2] as i32, args[3] as i32),
            Event::FileSizeSignal => self.sent_file_size_signal = true,
            // Most programs never open a socket, and need not pay for an interface.
            Event::Network if !self.used_network => {
                self.used_network = true;
                sys::raise_loopback()?;
            }
            Event::Network => {}
            // If the path has changed since, the program gets a device that it was granted anyway.
            Event::Open(flags) => {
                let path = Caller(waiting.pid as i32)
                    .path(args[flags - 1])
                    .unwrap_or_default();
                if let Some(device) = self
                    .program
                    .devices
                    .iter()
                    .find(|device| device.is_at(&path))
                {
                    return Ok(Reply::Give(
                        device.open(args[flags] as i32)?,
                        args[flags] as i32,
                    ));
                }
            }
        }
        Ok(Reply::Continue)
    }

    fn let_out<'p>(
        &mut self,
        question: Question,
        waiting: &Notification,
        porter: Option<&'p mut Porter>,
    ) -> Reply<'p> {
        let (call, [first, second, ..]) = (&waiting.data, waiting.data.args);
        let done = match porter {
            Some(porter) if question == Question::Socket => porter
                .socket(second as i32)
                .map(|socket| Reply::Give(socket, second as i32)),
            Some(porter) => porter
                .connect(Caller(waiting.pid as i32), first as i32, second)
                .map(|()| Reply::Done),
            None => Err(io::ErrorKind::Unsupported.into()),
        };
        done.unwrap_or_else(|error| self.deny(call, error.raw_os_error().unwrap_or(libc::EPERM)))
    }

    /// A process that is not the call's gets the answer that a PID namespace would give.
    fn settle(&mut self, question: Question, waiting: &Notification) -> io::Result<Reply<'a>> {
        let (call, init) = (&waiting.data, getpid().as_raw_pid());
        let (Some(procfs), Some(reach)) = (&self.cell.procfs, &self.cell.reach) else {
            return Ok(self.deny(call, libc::EPERM));
        };
        let argument = |index: usize| call.args[index] as i32;
        let is_ours = match question {
            Question::Process(index) => procfs.descends(argument(index), init),
            Question::Signal(index) => {
                self.sent_file_size_signal |= argument(index) == libc::SIGXFSZ;
                match argument(0) {
                    -1 => return Ok(self.deny(call, libc::EPERM)),
                    // Its own group, which is never init's.
                    0 => true,
                    pid @ 1.. => procfs.descends(pid, init),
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
                    reach,
                    Caller(waiting.pid as i32),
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

/// A signal can take a waiting thread away at any moment.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
