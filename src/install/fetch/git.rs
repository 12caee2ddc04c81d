//! Fetches one commit with the operator's own git, which has their credentials, proxy and mirrors. Nothing is checked
//! out, so no hook, filter or submodule runs: `git_tree.rs` writes the files.

use std::fs;
use std::io::{self, BufReader, ErrorKind, Read, Seek, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use walkdir::WalkDir;

use super::{git_tree, limits};
use crate::base::{progress, text};
use crate::install::address::GIT_SCHEMES;
use crate::store::Origin;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_MESSAGE: u64 = 2000;
/// These override the operator's settings.
const SETTINGS: [&str; 7] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "gc.auto=0",
    "maintenance.auto=false",
    // Keep the download as one pack, whose size is then the size of what arrived.
    "fetch.unpackLimit=1",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=60",
];
/// A hook or an alias that runs `sandbox` has these set, for a repository of its own.
const REPOSITORY_VARIABLES: [&str; 7] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
];

/// A git command that is running. It is killed if it is dropped before its end.
struct Git {
    child: Child,
    stderr: fs::File,
}

/// Writes the files under `top`, by way of a new bare repository. Returns the commit, and notes on what was left out.
pub fn fetch(origin: &Origin, repository: &Path, top: &Path) -> io::Result<(String, Vec<String>)> {
    let start = |arguments: &[&str]| Git::start(repository, arguments, Stdio::null());
    fs::create_dir_all(repository)?;
    start(&["init", "--quiet", "--bare", "--template="])?.finish()?;

    let reference = origin.reference.as_deref().unwrap_or("HEAD");
    let options = [
        "fetch",
        "--quiet",
        "--depth=1",
        "--no-tags",
        "--no-recurse-submodules",
        "--",
    ];
    let mut download = start(&[&options[..], &[&origin.source, reference]].concat())?;
    let bar = progress::download(&origin.source);
    while download.child.try_wait()?.is_none() {
        let files = WalkDir::new(repository).into_iter().flatten();
        let bytes = files
            .flat_map(|file| file.metadata())
            .map(|file| file.len())
            .sum();
        limits::check(0, bytes)?;
        bar.set_position(bytes);
        std::thread::sleep(POLL_INTERVAL);
    }
    download
        .finish()
        .map_err(|error| with_hint(error, reference))?;

    let mut parse = start(&["rev-parse", "--verify", "FETCH_HEAD^{commit}"])?;
    let commit = io::read_to_string(parse.stdout())?.trim().to_owned();
    parse.finish()?;

    // With the folders listed too, a tree of nothing but folders also meets the limit.
    let tree = format!("{commit}:{}", origin.under);
    let mut list = start(&["ls-tree", "-r", "-t", "-l", "-z", &tree])?;
    let entries = git_tree::list(list.stdout())?;
    list.finish().map_err(|error| match origin.under.as_str() {
        "" => error,
        under => io::Error::other(format!("it has no folder {under:?}")),
    })?;

    let mut wanted = tempfile::tempfile_in(repository)?;
    wanted.write_all(git_tree::object_ids(&entries).as_bytes())?;
    wanted.rewind()?;
    let mut read = Git::start(repository, &["cat-file", "--batch"], wanted.into())?;
    let notes = git_tree::write(&entries, read.stdout(), &top.join(&origin.under))?;
    read.finish()?;
    fs::remove_dir_all(repository)?;
    Ok((commit, notes))
}

fn with_hint(error: io::Error, reference: &str) -> io::Error {
    let is_short_commit = (7..40).contains(&reference.len())
        && reference.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_short_commit {
        return io::Error::other(format!("{error}; a commit needs all 40 of its digits"));
    }
    error
}

impl Git {
    fn start(repository: &Path, arguments: &[&str], stdin: Stdio) -> io::Result<Self> {
        let stderr = tempfile::tempfile_in(repository)?;
        let mut command = Command::new("git");
        command
            .args(SETTINGS.iter().flat_map(|setting| ["-c", setting]))
            .args(arguments)
            .current_dir(repository)
            .env("GIT_DIR", repository)
            .env("GIT_ALLOW_PROTOCOL", GIT_SCHEMES.join(":"))
            .stdin(stdin)
            .stdout(Stdio::piped())
            .stderr(stderr.try_clone()?);
        for name in REPOSITORY_VARIABLES {
            command.env_remove(name);
        }
        let child = command.spawn().map_err(|error| match error.kind() {
            ErrorKind::NotFound => io::Error::other("git is not installed, or not on PATH"),
            _ => error,
        })?;
        Ok(Self { child, stderr })
    }

    fn stdout(&mut self) -> BufReader<impl Read + use<>> {
        BufReader::new(
            self.child
                .stdout
                .take()
                .expect("it is piped, and read once"),
        )
    }

    fn finish(mut self) -> io::Result<()> {
        if self.child.wait()?.success() {
            return Ok(());
        }
        let mut said = Vec::new();
        self.stderr.rewind()?;
        (&self.stderr).take(MAX_MESSAGE).read_to_end(&mut said)?;
        let said = String::from_utf8_lossy(&said);
        let words = Vec::from_iter(said.split_whitespace()).join(" ");
        Err(io::Error::other(format!(
            "git says: {}",
            text::shorten(&words, 500)
        )))
    }
}

impl Drop for Git {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
