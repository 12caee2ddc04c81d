//! Real servers on loopback, each in a folder of its own. They are ended when they are dropped.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::{has, host};

/// PostgreSQL will not run as root.
const NOBODY: u32 = 65534;

pub struct Service {
    pub port: u16,
    pub folder: TempDir,
    words: Vec<String>,
    child: Option<Child>,
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

impl Service {
    /// `PORT` in `line` is its port. It is not started yet.
    pub fn new(line: &str) -> Self {
        let port = free_port();
        let folder = tempfile::tempdir().unwrap();
        host(folder.path(), "chmod 777 .");
        Self {
            words: line
                .replace("PORT", &port.to_string())
                .split(' ')
                .map(String::from)
                .collect(),
            port,
            folder,
            child: None,
        }
    }

    /// Its user is `test`. `prepare` is a script that is run in its data folder first.
    pub fn postgres(prepare: &str) -> Self {
        let bin = host("/".as_ref(), "ls -d /usr/lib/postgresql/*/bin | tail -1");
        let mut service = Self::new(&format!(
            "{}/postgres -D data -h 127.0.0.1 -p PORT -c unix_socket_directories= -c fsync=off",
            bin.trim()
        ));
        let mut init = service.command(&format!("{}/initdb", bin.trim()));
        assert!(
            init.args([
                "-D",
                "data",
                "-U",
                "test",
                "-A",
                "trust",
                "-E",
                "UTF8",
                "--no-sync"
            ])
            .status()
            .unwrap()
            .success()
        );
        assert!(
            service
                .command("/bin/sh")
                .args(["-ec", &format!("cd data; {prepare}")])
                .status()
                .unwrap()
                .success()
        );
        service.start();
        service
    }

    /// It keeps nothing on disk.
    pub fn redis() -> Self {
        let mut service =
            Self::new("redis-server --bind 127.0.0.1 --port PORT --save  --appendonly no");
        service.start();
        service
    }

    pub fn url(&self) -> String {
        match self.words[0].as_str() {
            "redis-server" => format!("redis://127.0.0.1:{}", self.port),
            _ => format!("postgres://test@127.0.0.1:{}/postgres", self.port),
        }
    }

    /// Returns once it takes connections.
    pub fn start(&mut self) {
        self.child = Some(
            self.command(&self.words[0])
                .args(&self.words[1..])
                .spawn()
                .unwrap(),
        );
        let began = Instant::now();
        let port = self.port.to_string();
        let is_ready = || {
            !self.words[0].ends_with("postgres")
                || Command::new("pg_isready")
                    .args(["-qh", "127.0.0.1", "-p", &port])
                    .status()
                    .unwrap()
                    .success()
        };
        while TcpStream::connect(("127.0.0.1", self.port)).is_err() || !is_ready() {
            assert!(
                began.elapsed() < Duration::from_secs(90),
                "{:?}",
                fs::read_to_string(self.folder.path().join("log"))
            );
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Stops the server at once, as in a crash. PostgreSQL must be left to end its children.
    pub fn stop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let signal = if self.words[0].ends_with("postgres") {
                Signal::SIGQUIT
            } else {
                Signal::SIGKILL
            };
            kill(Pid::from_raw(child.id() as i32), signal).unwrap();
            child.wait().unwrap();
        }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let log = File::options()
            .append(true)
            .create(true)
            .open(self.folder.path().join("log"))
            .unwrap();
        if has("root") && self.words[0].ends_with("postgres") {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
            .current_dir(&self.folder)
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        command
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.stop();
    }
}

/// What the statements print. They must succeed.
#[track_caller]
pub fn psql(url: &str, statements: &str) -> String {
    let output = Command::new("psql")
        .args(["-XAtqc", statements, url])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// The URL of an empty store at the server `url`: a schema, which is quicker to make than a database.
pub fn new_database(url: &str) -> String {
    let name = format!("test_{}", uuid::Uuid::new_v4().simple());
    psql(url, &format!("CREATE SCHEMA {name}"));
    format!("{url}?options=-csearch_path%3D{name}")
}
