//! A server with schedules, triggers and outputs, and Debian's mosquitto as its broker.

use std::fs::{self, File};
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::http::Served;
use super::services::Service;
use super::{Fixture, eventually};

pub struct Broker(pub Service);

/// A `mosquitto_sub`, which is ended when this is dropped.
pub struct Subscriber {
    child: Child,
    lines: std::path::PathBuf,
}

impl Broker {
    /// It is open to all, unless `settings` say otherwise. It is not started yet.
    pub fn with(settings: &str) -> Self {
        let service = Service::new("mosquitto -v -c mosquitto.conf");
        let usual = "persistence true\nautosave_interval 1\nautosave_on_changes true\nmax_queued_messages 0\nallow_anonymous true";
        let listener = format!("listener {} 127.0.0.1", service.port);
        let settings = format!("{usual}\n{listener}\n{settings}\n");
        fs::write(service.folder.path().join("mosquitto.conf"), settings).unwrap();
        Self(service)
    }

    pub fn start() -> Self {
        let mut broker = Self::with("");
        broker.0.start();
        broker
    }

    pub fn url(&self) -> String {
        format!("mqtt://127.0.0.1:{}", self.0.port)
    }

    fn client(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.args(["-h", "127.0.0.1", "-q", "1", "-p", &self.0.port.to_string()]);
        command
    }

    pub fn publish(&self, topic: &str, flags: &[&str]) {
        let mut publish = self.client("mosquitto_pub");
        assert!(
            publish
                .args(["-t", topic])
                .args(flags)
                .status()
                .unwrap()
                .success()
        );
    }

    /// Its session outlasts a restart of the broker.
    pub fn subscribe(&self, filter: &str) -> Subscriber {
        let lines = self.0.folder.path().join("received");
        let mut subscribe = self.client("mosquitto_sub");
        subscribe.args(["-c", "-i", "reader", "-t", filter]);
        let child = subscribe
            .stdout(File::create(&lines).unwrap())
            .spawn()
            .unwrap();
        let subscriber = Subscriber { child, lines };
        eventually(|| self.log().contains("Sending SUBACK to reader"));
        subscriber
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.0.folder.path().join("log")).unwrap()
    }
}

impl Subscriber {
    pub fn messages(&self) -> Vec<Value> {
        whole_lines(&fs::read_to_string(&self.lines).unwrap())
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn whole_lines(text: &str) -> Vec<Value> {
    let lines = text
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    lines.map(|line| line.parse().unwrap()).collect()
}

/// A `[[schedule]]` of `test.skill`.
pub fn schedule(name: &str, rest: &str) -> String {
    format!("[[schedule]]\nname = '{name}'\nskill = 'test.skill'\n{rest}\n")
}

impl Fixture {
    /// Replaces `config.toml`. Beside `tables`, it has the output `log`, which [`Self::messages`] reads.
    pub fn configure(&self, tables: &str) {
        let file = self.path("log.jsonl");
        self.write(
            "home/draft",
            format!("{tables}\n[outputs.log]\nfile = {file:?}\n"),
        );
        fs::rename(self.path("home/draft"), self.path("home/config.toml")).unwrap();
    }

    /// What the output `log` has got from the schedule or trigger `name`.
    pub fn messages(&self, name: &str) -> Vec<Value> {
        let mut all = whole_lines(&fs::read_to_string(self.path("log.jsonl")).unwrap_or_default());
        all.retain(|message| message["name"] == name);
        all
    }
}

impl Served {
    /// Asks it to end, and waits until it has.
    pub fn stop(mut self) {
        kill(Pid::from_raw(self.child.id() as i32), Signal::SIGTERM).unwrap();
        assert!(self.child.wait().unwrap().success());
    }

    /// The value of the metric whose name and labels are `series`, or 0 if there is none yet.
    pub fn metric(&self, series: &str) -> u64 {
        let metrics = self.get("/metrics", &[]).text;
        let value = metrics.lines().find_map(|line| line.strip_prefix(series));
        value.map_or(0, |value| value.trim().parse().unwrap())
    }
}

/// A message's `time`, in milliseconds.
pub fn time_of(message: &Value) -> i64 {
    let time: jiff::Timestamp = message["time"].as_str().unwrap().parse().unwrap();
    time.as_millisecond()
}
