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
    /// What the call's last attempt was refused.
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

    /// From its JSON. Serde cannot read a number of any precision through `flatten`.
    #[cfg(feature = "redis")]
    pub fn read(text: &str) -> Option<Self> {
        let denied =
            serde_json::from_value(text.parse::<serde_json::Value>().ok()?["denied"].take());
        Some(Self {
            record: serde_json::from_str(text).ok()?,
            denied: denied.unwrap_or_default(),
        })
    }

    /// What `caller` may see of it, if anything. An alert has the hashes of others' inputs.
    pub fn shown_to(mut self, caller: &Caller) -> Option<Self> {
        if !caller.is_admin() {
            (self.record.alert, self.record.path) = (None, None);
        }
        (caller.is_admin() || self.record.caller == caller.name).then_some(self)
    }
}
