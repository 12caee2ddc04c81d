//! The calls that a server makes with no client: on a [`schedule`], or for an MQTT message ([`subscription`]). Each
//! schedule, trigger and output has a task, which is replaced when its part of the configuration changes.

mod command;
mod context;
mod deliveries;
mod past_ticks;
mod schedule;
mod subscription;
mod timetable;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::outputs::Outputs;
use super::server::Server;
use crate::base::names::Label;
use context::Context;

/// How soon a task that has panicked is started again.
const RESTART_INTERVAL: Duration = Duration::from_secs(10);

/// A task for each entry in one part of the configuration.
struct Tasks<T>(BTreeMap<Label, Task<T>>);

struct Task<T> {
    /// `None` once the entry has been removed.
    settings: Option<Arc<T>>,
    stop: CancellationToken,
    handle: JoinHandle<()>,
}

/// Runs the configured schedules, triggers and outputs. Returns when the server is closing, their calls have ended, and
/// each result has been delivered or stored.
pub async fn run(server: Arc<Server>) {
    let outputs = Arc::new(Outputs::default());
    let context = |name: &Label, stop| Context {
        server: Arc::clone(&server),
        outputs: Arc::clone(&outputs),
        name: name.clone(),
        stop,
    };
    let mut queues = Tasks(BTreeMap::new());
    let mut schedules = Tasks(BTreeMap::new());
    let mut triggers = Tasks(BTreeMap::new());
    let mut changes = server.skills_generation.subscribe();
    loop {
        if let Ok(config) = server.config() {
            outputs.retain(|name| config.outputs.contains_key(name));
            queues.follow(&config.outputs, &server.closing, |name, output, _| {
                outputs.open(&server, name, output).boxed()
            });
            schedules.follow(
                &config.schedules,
                &server.closing,
                |name, schedule, stop| schedule::run(context(name, stop), schedule).boxed(),
            );
            triggers.follow(&config.triggers, &server.closing, |name, trigger, stop| {
                subscription::run(context(name, stop), trigger).boxed()
            });
        }
        if server
            .closing
            .run_until_cancelled(timeout(RESTART_INTERVAL, changes.changed()))
            .await
            .is_none()
        {
            break;
        }
    }
    schedules.wait().await;
    triggers.wait().await;
    outputs.retain(|_| false);
    queues.wait().await;
}

impl<T: PartialEq> Tasks<T> {
    /// Stops the tasks whose entries have changed or gone, and starts those that are missing. A task begins only when
    /// the one before it with that name has ended, so that their calls and messages keep their order.
    fn follow(
        &mut self,
        entries: &BTreeMap<Label, Arc<T>>,
        closing: &CancellationToken,
        start: impl Fn(&Label, Arc<T>, CancellationToken) -> BoxFuture<'static, ()>,
    ) {
        self.0.retain(|name, task| {
            if task.settings.as_ref() != entries.get(name) {
                task.settings = None;
                task.stop.cancel();
            }
            !task.handle.is_finished()
        });
        for (name, settings) in entries {
            if self.0.get(name).is_some_and(|task| task.settings.is_some()) {
                continue;
            }
            let earlier = self.0.remove(name).map(|task| task.handle);
            let stop = closing.child_token();
            let work = start(name, Arc::clone(settings), stop.clone());
            let handle = tokio::spawn(async move {
                if let Some(earlier) = earlier {
                    let _ = earlier.await;
                }
                work.await;
            });
            let settings = Some(Arc::clone(settings));
            self.0.insert(
                name.clone(),
                Task {
                    settings,
                    stop,
                    handle,
                },
            );
        }
    }

    async fn wait(self) {
        for task in self.0.into_values() {
            let _ = task.handle.await;
        }
    }
}
