//! The server's log: a line of JSON on stderr for each event. A reader that falls behind loses lines,
//! and holds up no call.

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::{clock, json};

const BACKLOG: usize = 4096;
/// Lines are written in batches, so that a call wakes no thread.
const PAUSE: Duration = Duration::from_millis(20);
const FLUSH_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Log(SyncSender<Item>);

enum Item {
    Line(Value),
    Flush(oneshot::Sender<()>),
}

impl Log {
    pub fn start() -> Self {
        let (sender, items) = mpsc::sync_channel(BACKLOG);
        thread::spawn(move || write(&items));
        Self(sender)
    }

    /// `more` is an object, whose keys join the line's unless they are null.
    pub fn info(&self, event: &str, message: &str, more: Value) {
        self.line("info", event, message, more);
    }

    pub fn warn(&self, event: &str, message: &str, more: Value) {
        self.line("warn", event, message, more);
    }

    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = self.0.try_send(Item::Flush(done));
        let _ = tokio::time::timeout(FLUSH_WAIT, flushed).await;
    }

    fn line(&self, level: &str, event: &str, message: &str, more: Value) {
        let mut line = json!({"time": clock::timestamp(clock::now()), "level": level, "event": event, "message": message});
        if let (Value::Object(line), Value::Object(more)) = (&mut line, more) {
            line.extend(more.into_iter().filter(|(_, value)| !value.is_null()));
        }
        let _ = self.0.try_send(Item::Line(line));
    }
}

fn write(items: &Receiver<Item>) {
    while let Ok(first) = items.recv() {
        let (mut text, mut waiting) = (String::new(), Vec::new());
        for item in [first].into_iter().chain(items.try_iter().take(BACKLOG)) {
            match item {
                Item::Line(line) => text.extend([&json::harmless(&json::to_string(&line)), "\n"]),
                Item::Flush(done) => waiting.push(done),
            }
        }
        let _ = io::stderr().write_all(text.as_bytes());
        drop(waiting);
        thread::sleep(PAUSE);
    }
}
