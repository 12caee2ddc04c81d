//! Asks for a secret at a terminal, without showing what is typed.

use std::io::{self, BufRead};

use nix::sys::termios::SpecialCharacterIndices::{VEOL, VINTR};
use nix::sys::termios::{self, LocalFlags, SetArg};

use super::output::eprint_line;

/// The kernel drops the rest of a longer line.
const MAX_LINE: usize = 4095;

/// One line from stdin, which must be a terminal.
pub fn hidden_line(question: &str) -> io::Result<Vec<u8>> {
    let stdin = io::stdin();
    let saved = termios::tcgetattr(&stdin)?;
    let interrupt = saved.control_chars[VINTR as usize];
    // A signal would leave the terminal without echo. So Ctrl-C only ends the line, and is noticed below.
    let mut silent = saved.clone();
    silent.local_flags -= LocalFlags::ECHO | LocalFlags::ISIG;
    silent.local_flags |= LocalFlags::ICANON;
    silent.control_chars[VEOL as usize] = interrupt;
    termios::tcsetattr(&stdin, SetArg::TCSAFLUSH, &silent)?;
    eprint_line(question);
    let line = stdin.lock().fill_buf().map(Vec::from);
    let has_more = rustix::io::ioctl_fionread(&stdin).is_ok_and(|bytes| bytes > 0);
    // The flush keeps the rest of a paste from reaching the shell.
    termios::tcsetattr(&stdin, SetArg::TCSAFLUSH, &saved)?;
    let line = line?;
    if line.last() == Some(&interrupt) {
        Err(io::Error::other("it was cancelled"))
    } else if has_more || line.len() > MAX_LINE {
        Err(io::Error::other(
            "it is too long for a terminal, or has several lines; give it as `< FILE`",
        ))
    } else {
        Ok(line)
    }
}
