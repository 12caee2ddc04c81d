//! Reads the memory that the arguments of a waiting system call point to. The program can change
//! that memory at any moment. So use it only for work that init does itself, and never to decide
//! that the system call may continue.

use std::ffi::{CStr, OsStr};
use std::io::{self, IoSliceMut};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustix::io::Errno;

/// The smallest page size, which is also `PATH_MAX`.
const PAGE: usize = 4096;

/// The id of a thread whose system call waits for init's reply.
#[derive(Clone, Copy)]
pub struct CallingThread(pub i32);

impl CallingThread {
    pub fn path(self, address: u64) -> io::Result<PathBuf> {
        let mut bytes = [0; PAGE];
        let length = self.read(address, &mut bytes)?;
        let path = CStr::from_bytes_until_nul(&bytes[..length]).map_err(|_| Errno::NAMETOOLONG)?;
        Ok(OsStr::from_bytes(path.to_bytes()).into())
    }

    pub fn words<const N: usize>(self, address: u64) -> io::Result<[i64; N]> {
        let mut words = [[0; 8]; N];
        if self.read(address, words.as_flattened_mut())? < size_of_val(&words) {
            return Err(Errno::FAULT.into());
        }
        Ok(words.map(i64::from_ne_bytes))
    }

    /// Reads in two parts, because the second page may not be mapped.
    fn read(self, address: u64, into: &mut [u8]) -> nix::Result<usize> {
        let base = address as usize;
        let first = (PAGE - base % PAGE).min(into.len());
        let parts = [
            (base, first),
            (base.wrapping_add(first), into.len() - first),
        ];
        let parts = parts.map(|(base, len)| RemoteIoVec { base, len });
        process_vm_readv(Pid::from_raw(self.0), &mut [IoSliceMut::new(into)], &parts)
    }
}
