//! The parts of a view that any program expects of a Linux system.

use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandbox_runner::{Access, Node, Owner, PROGRAM_UID, View};

pub fn add_devices(view: &mut View) {
    let bind = |device: &str, access| Node::Bind {
        source: device.into(),
        access,
        owner: Owner::System,
    };
    for device in ["/dev/null", "/dev/full", "/dev/tty"] {
        view.insert(device, bind(device, Access::Device));
    }
    // Mapped for writing, /dev/zero would be shared memory that the watchdog never hears of.
    for device in ["/dev/zero", "/dev/random", "/dev/urandom"] {
        view.insert(device, bind(device, Access::ReadDevice));
    }
    view.insert("/dev/pts", Node::Terminals);
    let links = [
        ("/dev/ptmx", "pts/ptmx"),
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ];
    for (path, target) in links {
        view.insert(path, Node::Link(target.into()));
    }
}

pub fn add_etc(view: &mut View, home: &str) {
    let id = PROGRAM_UID;
    let users = format!("skill:x:{id}:{id}::{home}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n");
    let files = [
        ("passwd", format!("root:x:0:0::/root:/bin/false\n{users}")),
        (
            "group",
            format!("root:x:0:\nskill:x:{id}:\nnogroup:x:65534:\n"),
        ),
        (
            "hosts",
            "127.0.0.1 localhost sandbox\n::1 localhost\n".into(),
        ),
        (
            "nsswitch.conf",
            "passwd: files\ngroup: files\nhosts: files dns\n".into(),
        ),
        // Without `search`, libc would add the host's domain to each name.
        ("resolv.conf", "nameserver 127.0.0.53\nsearch .\n".into()),
    ];
    view.insert("/etc", Node::ReadOnlyFolder);
    for (name, text) in files {
        view.insert(Path::new("/etc").join(name), Node::Text(text));
    }
}

/// `patterns`, with each final `*` replaced by the names that it stands for.
pub fn expand(patterns: &[PathBuf]) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    let mut listings = HashMap::new();
    for pattern in patterns {
        let prefix = pattern
            .file_name()
            .and_then(|name| name.as_bytes().strip_suffix(b"*"));
        let (Some(prefix), Some(parent)) = (prefix, pattern.parent()) else {
            paths.push(pattern.clone());
            continue;
        };
        let names: &Vec<_> = listings.entry(parent).or_insert_with(|| {
            let entries = fs::read_dir(parent).into_iter().flatten().flatten();
            entries.map(|entry| entry.file_name()).collect()
        });
        let matching = names
            .iter()
            .filter(|name| name.as_bytes().starts_with(prefix));
        paths.extend(matching.map(|name| parent.join(name)));
    }
    paths
}
