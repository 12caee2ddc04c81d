//! Outputs: where the results of schedules and triggers go. Each has a task, [`queue`], which delivers its messages in
//! order through a [`sink`], and keeps in the store those that have to wait.

mod delivery;
mod file;
mod http;
mod mqtt;
mod queue;
mod sink;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use serde::Serialize;
use tokio::sync::mpsc;

use super::server::Server;
use crate::base::json;
use crate::base::names::Label;
use crate::base::sync::lock;
use crate::config::outputs::Output;
use crate::pipeline::without_admin_details;
use crate::result::CallResult;
use crate::store::Message;
use queue::{Entry, Queue};

/// The way to each output's task. A task ends when it can get no more messages, and has none left in memory.
#[derive(Default)]
pub struct Outputs(Mutex<BTreeMap<Label, mpsc::UnboundedSender<Entry>>>);

#[derive(Serialize)]
struct Body<'a> {
    name: &'a str,
    #[serde(flatten)]
    result: CallResult,
}

impl Outputs {
    /// The task for an output. It gets the messages that are sent from now on.
    pub fn open(
        &self,
        server: &Arc<Server>,
        name: &Label,
        output: Arc<Output>,
    ) -> impl Future<Output = ()> + use<> {
        let (sender, arrivals) = mpsc::unbounded_channel();
        lock(&self.0).insert(name.clone(), sender);
        Queue::new(Arc::clone(server), name.clone(), output, arrivals).run()
    }

    /// Closes each output but those for which `is_kept` holds.
    pub fn retain(&self, is_kept: impl Fn(&Label) -> bool) {
        lock(&self.0).retain(|name, _| is_kept(name));
    }

    /// Sends a result of the schedule or trigger `name`. The future, which need not be awaited, completes when each
    /// output has delivered the message or stored it.
    pub fn send(
        &self,
        name: &Label,
        to: &BTreeSet<Label>,
        result: CallResult,
    ) -> impl Future<Output = ()> + use<> {
        let mut settled = Vec::new();
        if !to.is_empty() {
            let message = Message {
                id: result.execution_id.clone(),
                name: name.to_string(),
                body: json::to_string(&Body {
                    name: name.as_str(),
                    result: without_admin_details(result),
                }),
            };
            let senders = lock(&self.0);
            for sender in to.iter().filter_map(|output| senders.get(output)) {
                let (entry, is_settled) = Entry::new(message.clone());
                let _ = sender.send(entry);
                settled.push(is_settled);
            }
        }
        async { _ = join_all(settled).await }
    }
}
