//! Whether a view may show the socket file of a service on the host.

use std::os::unix::fs::FileTypeExt;

use walkdir::WalkDir;

use crate::view::{Owner, View};

/// How far the program's own folder is searched. The program cannot make a socket there, and a
/// service keeps its socket near the top of a project.
const MAX_DEPTH: usize = 3;
const MAX_ENTRIES: usize = 2000;

/// Any granted path may. The program's own folder does if a socket is found in it now.
pub fn may_be_in(view: &View) -> bool {
    let own = view.binds().filter(|(.., owner)| *owner == Owner::Program);
    let entries = own.flat_map(|(_, source, ..)| WalkDir::new(source).max_depth(MAX_DEPTH));
    let mut entries = entries.take(MAX_ENTRIES).flatten();
    view.has_grants() || entries.any(|entry| entry.file_type().is_socket())
}
