//! Answers the system calls that the filter passes to init.

use std::io;
use std::os::fd::BorrowedFd;

use super::memory::Memory;
use crate::seccomp::{self, Answer, Event, Filter};
use crate::sys::{self, Reply};

/// The most names that an outcome lists.
const MAX_DENIED: usize = 32;

pub struct Listener<'a> {
    fd: BorrowedFd<'a>,
    filter: &'a Filter,
    pub denied: Vec<String>,
    pub used_network: bool,
    pub sent_file_size_signal: bool,
}

impl<'a> Listener<'a> {
    pub fn new(fd: BorrowedFd<'a>, filter: &'a Filter) -> Self {
        Self {
            fd,
            filter,
            denied: Vec::new(),
            used_network: false,
            sent_file_size_signal: false,
        }
    }

    /// Answers one waiting call. If it is forbidden, it is left waiting, and its name is returned.
    pub fn answer(&mut self, memory: &mut Memory) -> io::Result<Option<String>> {
        let Some(waiting) = unless_gone(sys::receive_notification(self.fd))? else {
            return Ok(None);
        };
        let call = &waiting.data;
        let reply = match self.filter.answer(call) {
            Answer::Deny(errno) => {
                let name = seccomp::name(call);
                if self.denied.len() < MAX_DENIED && !self.denied.contains(&name) {
                    self.denied.push(name);
                }
                Reply::Fail(errno)
            }
            Answer::Note(event) => {
                self.note(event, call, memory)?;
                Reply::Continue
            }
            // The kernel settles the last two by itself, and asks only if the filter is wrong.
            Answer::Kill | Answer::Allow | Answer::Fail(_) => return Ok(Some(seccomp::name(call))),
        };
        unless_gone(sys::reply(self.fd, &waiting, reply))?;
        Ok(None)
    }

    fn note(
        &mut self,
        event: Event,
        call: &libc::seccomp_data,
        memory: &mut Memory,
    ) -> io::Result<()> {
        match event {
            Event::Mapping => {
                memory.note_mapping(call.args[1], call.args[2] as i32, call.args[3] as i32)
            }
            Event::FileSizeSignal => self.sent_file_size_signal = true,
            // Most programs never open a socket, and need not pay for an interface.
            Event::Network if !self.used_network => {
                self.used_network = true;
                sys::raise_loopback()?;
            }
            Event::Network => {}
        }
        Ok(())
    }
}

/// A signal can take a waiting thread away at any moment.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
