//! The server's log: a line of JSON on stderr for each event. A reader that falls behind loses lines,
//! and holds up no call.

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::base::{clock, json};

const BACKLOG: usize = 4096;
/// Lines are written in batches, so that a call wakes no thread.
const PAUSE: Duration = Duration::from_millis(20);
/// After so many pauses with no line, the writer sleeps until one comes.
const PATIENCE: u32 = 50;
const FLUSH_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Log(SyncSender<Item>);

enum Item {
    Line(Line),
    Flush(oneshot::Sender<()>),
}

struct Line {
    time: i64,
    level: &'static str,
    event: String,
    message: String,
    more: Value,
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

    fn line(&self, level: &'static str, event: &str, message: &str, more: Value) {
        let _ = self.0.try_send(Item::Line(Line {
            time: clock::now(),
            level,
            event: event.into(),
            message: message.into(),
            more,
        }));
    }
}

impl Line {
    fn text(self) -> String {
        let mut line = json!({"time": clock::timestamp(self.time), "level": self.level, "event": self.event, "message": self.message});
        if let (Value::Object(line), Value::Object(more)) = (&mut line, self.more) {
            line.extend(more.into_iter().filter(|(_, value)| !value.is_null()));
        }
        json::harmless(&json::to_string(&line)) + "\n"
    }
}

fn write(items: &Receiver<Item>) {
    let mut next = items.recv().ok();
    while let Some(first) = next {
        let mut text = String::new();
        let mut waiting = Vec::new();
        for item in [first].into_iter().chain(items.try_iter().take(BACKLOG)) {
            match item {
                Item::Line(line) => text += &line.text(),
                Item::Flush(done) => waiting.push(done),
            }
        }
        let _ = io::stderr().write_all(text.as_bytes());
        drop(waiting);
        let soon = (0..PATIENCE).find_map(|_| {
            thread::sleep(PAUSE);
            items.try_recv().ok()
        });
        next = soon.or_else(|| items.recv().ok());
    }
}
