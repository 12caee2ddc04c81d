//! A `sandbox serve` that a test or a benchmark has started, and plain HTTP to it.

#![allow(dead_code, reason = "tests and benchmarks each use their own part")]

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use serde_json::{Value, json};

/// It is killed when this is dropped.
pub struct Served {
    pub child: Child,
    pub url: String,
    pub token: String,
    log: PathBuf,
}

pub struct Connection<S = TcpStream>(pub BufReader<S>);

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub text: String,
    /// Null if the text is not JSON.
    pub json: Value,
}

impl Served {
    /// Returns once it listens.
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let child = command.stderr(File::create(log).unwrap()).spawn().unwrap();
        let mut served = Self {
            child,
            url: String::new(),
            token: String::new(),
            log: log.into(),
        };
        for _ in 0..3000 {
            if let Some(line) = served.logged("listening").pop() {
                served.url = line["url"].as_str().unwrap().into();
                served.token = line["token_file"]
                    .as_str()
                    .map_or_else(String::new, |file| {
                        fs::read_to_string(file).unwrap().trim().into()
                    });
                return served;
            }
            assert!(
                served.child.try_wait().unwrap().is_none(),
                "{:?}",
                fs::read_to_string(log)
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        panic!("it never listened")
    }

    /// The lines of its log with this `event`. A call's line may be written after its answer, so wait for it.
    pub fn logged(&self, event: &str) -> Vec<Value> {
        let log = fs::read_to_string(&self.log).unwrap();
        log.lines()
            .filter_map(|line| line.parse::<Value>().ok())
            .filter(|line| line["event"] == event)
            .collect()
    }

    pub fn connect(&self) -> Connection {
        let stream = TcpStream::connect(self.url.split_once("://").unwrap().1).unwrap();
        stream
            .set_nodelay(true)
            .and_then(|()| stream.set_read_timeout(Some(Duration::from_secs(60))))
            .unwrap();
        Connection(BufReader::new(stream))
    }

    /// As the admin, unless `headers` have another `Authorization`.
    pub fn request(&self, line: &str, headers: &[&str], body: &str) -> String {
        let usual = [
            "Host: localhost".into(),
            format!("Authorization: Bearer {}", self.token),
            format!("Content-Length: {}", body.len()),
        ];
        let name = |header: &str| header.split(':').next().map(String::from);
        let usual = usual
            .iter()
            .map(String::as_str)
            .filter(|usual| headers.iter().all(|header| name(header) != name(usual)));
        format!(
            "{line} HTTP/1.1\r\n{}\r\n\r\n{body}",
            Vec::from_iter(usual.chain(headers.iter().copied())).join("\r\n")
        )
    }

    pub fn dispatch(&self, id: &str, input: Value, headers: &[&str]) -> String {
        self.request(
            "POST /dispatch",
            headers,
            &json!({"skill_id": id, "input_data": input}).to_string(),
        )
    }

    pub fn get(&self, path: &str, headers: &[&str]) -> Answer {
        self.connect()
            .ask(&self.request(&format!("GET {path}"), headers, ""))
    }

    pub fn post(&self, body: &str, headers: &[&str]) -> Answer {
        self.connect()
            .ask(&self.request("POST /dispatch", headers, body))
    }

    pub fn call(&self, id: &str, input: Value, headers: &[&str]) -> Answer {
        self.connect().ask(&self.dispatch(id, input, headers))
    }

    pub fn tree(&self) -> Vec<PathBuf> {
        tree(self.child.id())
    }
}

/// The folder in /proc of the process `root`, and of each process below it.
pub fn tree(root: u32) -> Vec<PathBuf> {
    let mut all = Vec::new();
    let mut next = vec![root.to_string()];
    while let Some(pid) = next.pop() {
        let folder = Path::new("/proc").join(pid);
        for task in fs::read_dir(folder.join("task"))
            .into_iter()
            .flatten()
            .flatten()
        {
            next.extend(
                fs::read_to_string(task.path().join("children"))
                    .unwrap_or_default()
                    .split_whitespace()
                    .map(String::from),
            );
        }
        all.push(folder);
    }
    all
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl<S: Read + Write> Connection<S> {
    pub fn send(&mut self, request: &str) {
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
    }

    pub fn ask(&mut self, request: &str) -> Answer {
        self.send(request);
        self.answer()
    }

    /// Of a stream, only the head.
    pub fn answer(&mut self) -> Answer {
        let mut answer = self.unparsed_answer();
        answer.json = answer.text.parse().unwrap_or_default();
        answer
    }

    /// Its `json` is null.
    pub fn unparsed_answer(&mut self) -> Answer {
        let head = self.until("\r\n\r\n").to_lowercase();
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut text = String::new();
        self.0
            .by_ref()
            .take(length.unwrap_or(0))
            .read_to_string(&mut text)
            .unwrap();
        Answer {
            status: head[9..12].parse().unwrap(),
            head,
            json: Value::Null,
            text,
        }
    }

    /// Reads whole lines until they hold `words`.
    pub fn until(&mut self, words: &str) -> String {
        let mut text = String::new();
        while !text.contains(words) {
            assert_ne!(
                self.0.read_line(&mut text).unwrap(),
                0,
                "it closed after {text:?}"
            );
        }
        text
    }
}

impl Answer {
    /// Its status, and its error's code or else `success`.
    pub fn outcome(&self) -> (u16, &str) {
        (
            self.status,
            self.json["error"]["code"].as_str().unwrap_or("success"),
        )
    }
}

/// A figure in kB from one of a process's files in /proc.
pub fn kilobytes(process: &Path, file: &str, key: &str) -> u64 {
    let text = fs::read_to_string(process.join(file)).unwrap_or_default();
    text.lines()
        .find_map(|line| {
            line.strip_prefix(key)?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        })
        .unwrap_or(0)
}
