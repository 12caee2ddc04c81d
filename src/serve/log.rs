//! The server's log: a `tracing` subscriber that writes a line of JSON on stderr for each event. A thread of its own
//! does the writing, so a reader that falls behind loses lines and holds up no call.
//!
//! `info!(event = "loaded", skill_id = id, "serving {id}")` gives the keys `time`, `level`, `event` and `message`, and
//! then the other fields in their order. A field that is `None` is left out. `tracing` has no arrays or objects, so
//! those are passed as JSON text under a name that ends in `.json`: `hits.json = %json!(ids)` gives the key `hits`.

use std::fmt::Debug;
use std::io::{self, Write};
use std::iter;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tokio::sync::oneshot;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::base::{clock, json};

/// With this many lines unwritten, new ones are dropped.
const MAX_BACKLOG: usize = 4096;
/// While lines keep coming, the writer polls for them, so that a call need not wake its thread.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// After this many polls with no line, the writer sleeps until one comes.
const MAX_IDLE_POLLS: u32 = 50;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

struct JsonLog(SyncSender<Item>);

enum Item {
    Line(Line),
    /// The sender is dropped once the lines before it are written.
    Flush(oneshot::Sender<()>),
}

struct Line {
    time: i64,
    level: Level,
    fields: Map<String, Value>,
}

/// Makes this log the subscriber of the whole process, unless it has one already.
pub fn install() {
    let (sender, items) = mpsc::sync_channel(MAX_BACKLOG);
    if tracing::subscriber::set_global_default(JsonLog(sender)).is_ok() {
        thread::spawn(move || write_lines(&items));
    }
}

/// Waits until the lines so far are written, or for [`FLUSH_TIMEOUT`].
pub async fn flush() {
    let sender = tracing::dispatcher::get_default(|current| {
        current.downcast_ref::<JsonLog>().map(|log| log.0.clone())
    });
    if let Some(sender) = sender {
        let (done, flushed) = oneshot::channel();
        let _ = sender.try_send(Item::Flush(done));
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, flushed).await;
    }
}

impl Subscriber for JsonLog {
    /// Only this crate's events are logged. Those of a dependency, such as `rmcp`, can quote a request and its secrets.
    fn enabled(&self, metadata: &Metadata) -> bool {
        let is_ours = metadata.target().split("::").next() == Some(env!("CARGO_CRATE_NAME"));
        is_ours && metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
    }

    fn event(&self, event: &Event) {
        // `tracing`'s macros ask `enabled` first, but code that dispatches an event itself need not.
        if !self.enabled(event.metadata()) {
            return;
        }
        let mut line = Line {
            time: clock::now(),
            level: *event.metadata().level(),
            fields: Map::new(),
        };
        event.record(&mut line);
        let _ = self.0.try_send(Item::Line(line));
    }

    // No span is enabled, so the rest have nothing to do.
    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field.name(), value);
    }

    /// The message comes this way, and so does each field that is written with `%`.
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let text = format!("{value:?}");
        match field.name().strip_suffix(".json") {
            Some(name) => self.add(name, text.parse().unwrap_or(Value::String(text))),
            None => self.add(field.name(), text),
        }
    }
}

impl Line {
    fn add(&mut self, name: &str, value: impl Into<Value>) {
        let value = value.into();
        if !value.is_null() {
            self.fields.insert(name.into(), value);
        }
    }

    fn into_text(self) -> String {
        let level = self.level.as_str().to_ascii_lowercase();
        // A key keeps its place when its value is replaced, so these four come first.
        let mut line = json!({"time": clock::timestamp(self.time), "level": level, "event": "", "message": ""});
        for (name, value) in self.fields {
            line[name] = value;
        }
        json::escape_controls(&json::to_string(&line)) + "\n"
    }
}

fn write_lines(items: &Receiver<Item>) {
    let mut next = items.recv().ok();
    while let Some(first) = next {
        let mut text = String::new();
        let mut flushes = Vec::new();
        for item in iter::once(first).chain(items.try_iter().take(MAX_BACKLOG)) {
            match item {
                Item::Line(line) => text += &line.into_text(),
                Item::Flush(done) => flushes.push(done),
            }
        }
        let _ = io::stderr().write_all(text.as_bytes());
        drop(flushes);
        let polled = (0..MAX_IDLE_POLLS).find_map(|_| {
            thread::sleep(POLL_INTERVAL);
            items.try_recv().ok()
        });
        next = polled.or_else(|| items.recv().ok());
    }
}

#[cfg(test)]
mod tests {
    use tracing::{debug, info, warn};

    use super::*;

    /// The lines that `work` logs while nothing reads them, each from after its time.
    fn logged(work: impl FnOnce()) -> Vec<String> {
        let (sender, items) = mpsc::sync_channel(MAX_BACKLOG);
        tracing::subscriber::with_default(JsonLog(sender), work);
        let lines = items.try_iter().map(|item| {
            let Item::Line(line) = item else {
                panic!("nothing flushes")
            };
            let text = line.into_text();
            assert!(text.starts_with(r#"{"time":""#), "{text}");
            text.split_once(',').unwrap().1.trim_end().to_owned()
        });
        lines.collect()
    }

    #[test]
    fn fields_keep_their_order_and_their_json_types() {
        let lines = logged(|| {
            warn!(
                event = "call",
                path = %12,
                user_id = None::<&str>,
                attempts = 2_u32,
                duration_ms = 1.0,
                hits.json = %json!(["a", {"b": null}]),
                warnings.json = %json!(null),
                "a\u{9b}\n"
            );
        });
        let start = r#""level":"warn","event":"call","message":"a\u009b\n""#;
        let rest = r#""path":"12","attempts":2,"duration_ms":1.0,"hits":["a",{"b":null}]}"#;
        assert_eq!(lines, [format!("{start},{rest}")]);
    }

    #[test]
    fn only_this_crates_events_are_logged() {
        let lines = logged(|| {
            warn!(target: "rmcp::service", "a secret");
            warn!(target: "sandbox_other", "a secret");
            debug!("a detail");
            info!(event = "ours", "kept");
        });
        assert_eq!(
            lines,
            [r#""level":"info","event":"ours","message":"kept"}"#]
        );
    }

    #[test]
    fn a_full_backlog_drops_lines_and_does_not_block() {
        let lines = logged(|| (0..MAX_BACKLOG + 1).for_each(|_| info!(event = "call", "success")));
        assert_eq!(lines.len(), MAX_BACKLOG);
    }
}
