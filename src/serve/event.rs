//! A record of the audit log, as a server shows it.

use schemars::JsonSchema;
use serde::Serialize;

use crate::policy::access::Caller;
use crate::store::{Entry, Record};

/// A record of the audit log.
#[derive(Serialize, JsonSchema)]
pub struct Event {
    #[serde(flatten)]
    pub record: Record,
    /// What the sandbox denied to the call's last attempt.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    denied: Vec<String>,
}

impl Event {
    pub fn of(entry: &Entry) -> Self {
        Self {
            record: entry.record(),
            denied: entry
                .attempts()
                .pop()
                .map(|last| last.denied)
                .unwrap_or_default(),
        }
    }

    /// Parses an event in two steps, because serde cannot read an arbitrary-precision number through `flatten`.
    #[cfg(feature = "redis")]
    pub fn parse(text: &str) -> Option<Self> {
        let denied =
            serde_json::from_value(text.parse::<serde_json::Value>().ok()?["denied"].take());
        Some(Self {
            record: serde_json::from_str(text).ok()?,
            denied: denied.unwrap_or_default(),
        })
    }

    /// The part of the event that `caller` may see, if any. An alert holds the hashes of other callers' inputs.
    pub fn shown_to(mut self, caller: &Caller) -> Option<Self> {
        if !caller.is_admin() {
            self.record.alert = None;
            self.record.path = None;
        }
        (caller.is_admin() || self.record.caller == caller.name).then_some(self)
    }
}
