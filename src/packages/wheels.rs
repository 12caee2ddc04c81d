//! Installed wheels. Each is installed and compiled once, alone in a folder, so that no package can change another's
//! files. A venv is hard links to the files of its wheels.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::LazyLock;

use regex::bytes::Regex;
use walkdir::WalkDir;

use super::lock::PythonPackage;
use crate::base::digest;

/// How uv starts a command: with the venv's Python, through a shell if that has a long path.
static SHEBANG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\A#!(?:/bin/sh\n'''exec' .*venv/bin/python.*\n' '''|.*venv/bin/python.*)\n")
        .expect("the pattern is constant")
});

/// The name of a wheel's folder. It covers the hashes, so a lock gets only a file that it names.
pub fn key(python: &str, name: &str, package: &PythonPackage) -> String {
    let all = [
        python,
        std::env::consts::ARCH,
        name,
        &package.version,
        &package.sha256.join(" "),
    ];
    digest::sha256(all.join("\n"))
}

/// Makes the commands of a wheel that was just installed use the Python on `PATH`, which is their venv's.
pub fn relocate_commands(installed: &Path) -> io::Result<()> {
    let bin = WalkDir::new(installed.join("bin"))
        .follow_root_links(false)
        .max_depth(1)
        // So the folder is read whole before a file in it is replaced.
        .sort_by_file_name();
    for entry in bin
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file())
    {
        let mut script = fs::File::open(entry.path())?;
        let mut head = Vec::new();
        (&mut script).take(8192).read_to_end(&mut head)?;
        if let Some(shebang) = SHEBANG.find(&head) {
            // The wheel chooses the script's size, so it is never held whole.
            fs::remove_file(entry.path())?;
            let mut moved = fs::File::create_new(entry.path())?;
            moved.set_permissions(script.metadata()?.permissions())?;
            moved.write_all(b"#!/usr/bin/env python3\n")?;
            io::copy(&mut head[shebang.end()..].chain(script), &mut moved)?;
        }
    }
    Ok(())
}

/// Links the regular files of `wheel` into `venv`. A path that the venv has already is left as it is.
pub fn link(wheel: &Path, venv: &Path) -> io::Result<()> {
    for entry in WalkDir::new(wheel).follow_root_links(false).min_depth(1) {
        let entry = entry?;
        let target = venv.join(entry.path().strip_prefix(wheel).map_err(io::Error::other)?);
        let made = if entry.file_type().is_dir() {
            fs::create_dir(&target)
        } else if entry.file_type().is_file() {
            fs::hard_link(entry.path(), &target)
        } else {
            continue;
        };
        match made {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::AlreadyExists | ErrorKind::NotADirectory
                ) => {}
            // The file system has no hard links, or no more for this file.
            Err(_) if entry.file_type().is_file() => _ = fs::copy(entry.path(), &target)?,
            other => other?,
        }
    }
    Ok(())
}
