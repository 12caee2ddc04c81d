//! The system calls on paths that init hears of. It provides the few files that only it can, and
//! remembers which paths outside the view the program wanted. All else is left to the kernel.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{MemfdFlags, OFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{getegid, geteuid};

use crate::call_sandbox::CallSandbox;
use crate::calling_thread::CallingThread;
use crate::device::ReceivedDevice;
use crate::identity::PROGRAM_UID;
use crate::no_namespaces::own_proc;
use crate::no_namespaces::shared_memory::{self, SharedMemory};
use crate::outcome::Opened;
use crate::slot_config::SlotConfig;
use crate::sys::Reply;
use crate::view::{Access, Node, View};

const MAX_OPENED: usize = 64;
const MAX_OPENED_LENGTH: usize = 512;

pub struct Paths<'a> {
    view: &'a View,
    has_landlock: bool,
    has_listed_proc: bool,
    sandbox: &'a CallSandbox,
    devices: &'a [ReceivedDevice],
    /// The latest comes first.
    opened: VecDeque<Opened>,
}

impl<'a> Paths<'a> {
    pub fn new(
        config: &'a SlotConfig,
        sandbox: &'a CallSandbox,
        devices: &'a [ReceivedDevice],
    ) -> Self {
        Self {
            view: &config.view,
            has_landlock: config.isolation.landlock,
            has_listed_proc: false,
            sandbox,
            devices,
            opened: VecDeque::new(),
        }
    }

    pub fn into_opened(self) -> Vec<Opened> {
        self.opened.into()
    }

    /// Answers an `open` that has its flags in the argument `index`. If the program changes the path
    /// meanwhile, it still only gets a file that is meant for it.
    pub fn open(&mut self, thread: CallingThread, index: usize) -> Reply {
        let path = thread.path(thread.args[index - 1]).unwrap_or_default();
        let path = match path.is_absolute() {
            true => path,
            false if index == 2 && self.is_in_proc(thread) => Path::new("/proc").join(path),
            false => return Reply::Continue,
        };
        let bits = thread.args[index] as i32;
        let flags = OFlags::from_bits_retain(bits as u32);
        let is_for_writing = flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::CREATE);
        let provided = if let Some(device) = self.devices.iter().find(|its| its.is_at(&path)) {
            Some(device.open(bits))
        } else if self.sandbox.allowed_paths.is_none() {
            None
        } else if let Some(name) = shared_memory::name(&path) {
            let folder = SharedMemory::find(&self.sandbox.scratch);
            folder.map(|folder| folder.open(name, flags, thread.args[index + 1] as u32))
        } else if is_for_writing {
            None
        } else if path == Path::new("/proc") && self.has_landlock {
            self.has_listed_proc = true;
            Some(own_proc::open_listing(thread, &self.sandbox.scratch))
        } else if let Ok(within) = path.strip_prefix("/proc") {
            own_proc::open(thread, within, flags).map(Ok)
        } else {
            self.text(&path).map(|text| sealed_file(&text))
        };
        match provided {
            Some(file) => file.map_or_else(Reply::failed, |file| Reply::AddFd(file, bits)),
            None => {
                self.remember(&path, is_for_writing);
                Reply::Continue
            }
        }
    }

    pub fn link(&self, thread: CallingThread, old: usize, new: usize) -> Reply {
        let [old, new] =
            [old, new].map(|index| thread.path(thread.args[index]).unwrap_or_default());
        match (shared_memory::name(&old), shared_memory::name(&new)) {
            (Some(old), Some(new)) => self.in_shared_memory(|folder| folder.link(old, new)),
            _ => Reply::Continue,
        }
    }

    pub fn unlink(&self, thread: CallingThread, index: usize) -> Reply {
        let path = thread.path(thread.args[index]).unwrap_or_default();
        match shared_memory::name(&path) {
            Some(name) => self.in_shared_memory(|folder| folder.unlink(name)),
            None => Reply::Continue,
        }
    }

    fn in_shared_memory(&self, work: impl FnOnce(SharedMemory) -> io::Result<()>) -> Reply {
        match SharedMemory::find(&self.sandbox.scratch).map(work) {
            Some(done) => done.map_or_else(Reply::failed, |()| Reply::DONE),
            None => Reply::Continue,
        }
    }

    /// Whether the folder of `thread`'s `openat` is what it was given for `/proc`.
    fn is_in_proc(&self, thread: CallingThread) -> bool {
        let folder = || {
            let folder = thread.open(thread.args[0] as i32, None, OFlags::empty())?;
            thread.procfs()?.path_of(folder.as_fd())
        };
        let listing = || Path::new(&self.sandbox.root).join(own_proc::LISTING);
        self.has_listed_proc && folder().is_ok_and(|folder| folder == listing())
    }

    /// The content of the view's [`Node::Text`] at `path`, for a sandbox without namespaces.
    fn text(&self, path: &Path) -> Option<String> {
        let Node::Text(text) = self.view.get(path)? else {
            return None;
        };
        if self.view.binds().any(|(at, ..)| path.starts_with(at)) {
            return None;
        }
        // These two give the program's ids and home folder as they are with namespaces.
        let [user, group] = [geteuid().as_raw(), getegid().as_raw()];
        let root = &self.sandbox.root;
        Some(match path.to_str() {
            Some("/etc/passwd") => text.replace(
                &format!(":{PROGRAM_UID}:{PROGRAM_UID}::"),
                &format!(":{user}:{group}::{root}"),
            ),
            Some("/etc/group") => text.replace(&format!(":{PROGRAM_UID}:"), &format!(":{group}:")),
            _ => text.clone(),
        })
    }

    /// Keeps `path` unless it is plainly in the view. The supervisor looks closer if the call fails.
    fn remember(&mut self, path: &Path, is_for_writing: bool) {
        let root = &self.sandbox.root;
        let is_private = !root.is_empty() && path.starts_with(root);
        let is_bound = self.view.binds().any(|(_, source, access, _)| {
            path.starts_with(source) && !(is_for_writing && access == Access::Read)
        });
        if is_private || is_bound || path.as_os_str().len() > MAX_OPENED_LENGTH {
            return;
        }
        let opened = Opened {
            path: path.into(),
            is_for_writing,
        };
        self.opened.retain(|earlier| *earlier != opened);
        self.opened.truncate(MAX_OPENED - 1);
        self.opened.push_front(opened);
    }
}

/// A file in memory that holds `text`. It cannot grow, as no limit would count it.
fn sealed_file(text: &str) -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(memfd_create("text", flags)?);
    file.write_all(text.as_bytes())?;
    file.rewind()?;
    let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
    fcntl_add_seals(&file, seals)?;
    Ok(file.into())
}
