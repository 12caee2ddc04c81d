//! The buffers and the address of a system call that sends or receives, in the program's memory.
//! Of a batch only the first message is taken, and the program is told so.

use std::io;

use rustix::io::Errno;

use super::address::Address;
use super::syscall::Syscall;
use crate::seccomp::MessageForm;
use crate::sys::Reply;

/// The most that one UDP datagram holds.
pub const MAX_DATAGRAM: usize = 65507;
/// The kernel's `UIO_MAXIOV`.
const MAX_PARTS: i64 = 1024;

/// Where these fields are in `struct mmsghdr`, which begins with a `struct msghdr`.
const NAME_SIZE: u64 = 8;
const CONTROL_SIZE: u64 = 40;
const FLAGS: u64 = 48;
const LENGTH: u64 = 56;

pub struct Message<'a> {
    syscall: Syscall<'a>,
    form: MessageForm,
    /// Where the address is, or zero.
    name: u64,
    /// The size of that address when sending.
    name_size: u32,
    /// Where the list of buffers is, and its length.
    parts: (u64, i64),
    pub flags: i32,
}

impl<'a> Message<'a> {
    pub fn read(syscall: Syscall<'a>, form: MessageForm) -> io::Result<Self> {
        let args = syscall.thread.args;
        let [name, name_size, list, count] = match form {
            MessageForm::Plain => [args[4] as i64, args[5] as i64, 0, 0],
            MessageForm::Batch if args[2] as u32 == 0 => return Err(Errno::INVAL.into()),
            MessageForm::Header | MessageForm::Batch => syscall.thread.words(args[1])?,
        };
        Ok(Self {
            syscall,
            form,
            name: name as u64,
            name_size: name_size as u32,
            parts: (list as u64, count),
            flags: args[if form == MessageForm::Header { 2 } else { 3 }] as i32,
        })
    }

    /// The address to send to, if there is one.
    pub fn destination(&self) -> io::Result<Option<Address>> {
        if self.name == 0 {
            return Ok(None);
        }
        Ok(Address::parse(
            &self.syscall.read_address(self.name, self.name_size)?,
        ))
    }

    pub fn content(&self) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        for (place, size) in self.buffers()? {
            let start = content.len();
            if size > MAX_DATAGRAM - start {
                return Err(Errno::MSGSIZE.into());
            }
            content.resize(start + size, 0);
            self.syscall.thread.fill(place, &mut content[start..])?;
        }
        self.syscall.thread.check_waiting()?;
        Ok(content)
    }

    /// Gives the program a datagram that it has received.
    pub fn fill(&self, datagram: &[u8], source: &Address) -> io::Result<Reply> {
        let thread = self.syscall.thread;
        let header = thread.args[1];
        let mut rest = datagram;
        let mut writes = Vec::new();
        for (place, size) in self.buffers()? {
            let (part, after) = rest.split_at(size.min(rest.len()));
            writes.push((place, part));
            rest = after;
        }
        let flags = if rest.is_empty() { 0 } else { libc::MSG_TRUNC }.to_ne_bytes();
        let mut name_size = thread.args[5];
        if self.form != MessageForm::Plain {
            name_size = header.wrapping_add(NAME_SIZE);
            writes.push((header.wrapping_add(CONTROL_SIZE), &[0; 8]));
            writes.push((header.wrapping_add(FLAGS), &flags));
        }
        thread.write(&writes)?;
        if self.name != 0 {
            thread.write_sized(self.name, name_size, &source.bytes())?;
        }
        let left_out = if self.flags & libc::MSG_TRUNC == 0 {
            rest.len()
        } else {
            0
        };
        self.done(datagram.len() - left_out)
    }

    /// The reply once `length` bytes have been sent or received.
    pub fn done(&self, length: usize) -> io::Result<Reply> {
        if self.form != MessageForm::Batch {
            return Ok(Reply::Return(length));
        }
        let thread = self.syscall.thread;
        let place = thread.args[1].wrapping_add(LENGTH);
        thread.write(&[(place, &(length as u32).to_ne_bytes())])?;
        Ok(Reply::Return(1))
    }

    /// The place and the size of each buffer.
    fn buffers(&self) -> io::Result<Vec<(u64, usize)>> {
        let thread = self.syscall.thread;
        let (list, count) = self.parts;
        if self.form == MessageForm::Plain {
            return Ok(vec![(thread.args[1], thread.args[2] as usize)]);
        } else if !(0..=MAX_PARTS).contains(&count) {
            return Err(Errno::MSGSIZE.into());
        }
        let part = |index: i64| {
            let [place, size] = thread.words(list.wrapping_add(16 * index as u64))?;
            Ok((place as u64, size as usize))
        };
        (0..count).map(part).collect()
    }
}
