//! What a server does between calls. One thread looks at the files and the store, several times a second.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::runtime::Handle;

use super::Gateway;
use super::folders::Folders;
use super::telemetry::probes::Probes;
use super::telemetry::webhook::Webhook;
use crate::config;
use crate::policy::Grants;
use crate::policy::access::Caller;
use crate::policy::file::{self, Policy, PolicyFiles};
use crate::result::Failure;
use crate::store::{Cursor, Entry, Filter, Kind};

const TICK: Duration = Duration::from_millis(200);
/// A look at large folders is slow, so this many times as long passes between two.
const REST: u32 = 20;

struct Upkeep {
    gateway: Arc<Gateway>,
    folders: Folders,
    next_scan: Instant,
    last_shrink: Instant,
    /// The operator's files, as they were when last read.
    config: Option<Vec<u8>>,
    policies: PolicyFiles,
    seen: Cursor,
    probes: Probes,
    webhook: Webhook,
}

pub fn start(gateway: &Arc<Gateway>, folders: Folders) -> Result<(), Failure> {
    let mut upkeep = Upkeep {
        config: config_text(gateway),
        policies: policies(gateway, &folders.flags),
        seen: gateway.reader.read(|tx| tx.ends())?,
        gateway: Arc::clone(gateway),
        folders,
        next_scan: Instant::now(),
        last_shrink: Instant::now(),
        probes: Probes::default(),
        webhook: Webhook::default(),
    };
    let runtime = Handle::current();
    thread::spawn(move || {
        let _within = runtime.enter();
        let mut trouble = None;
        while !upkeep.gateway.closing.is_cancelled() {
            let failure = upkeep.tick().err().map(|failure| failure.message);
            if let Some(message) = failure.as_ref().filter(|_| failure != trouble) {
                upkeep.gateway.log.warn("upkeep_failed", message, json!({}));
            }
            trouble = failure;
            thread::sleep(TICK);
        }
    });
    Ok(())
}

/// Retention for the chains of nodes that have gone, and snapshots. They can be slow, so they are no part of a tick.
pub async fn keep_log(gateway: Arc<Gateway>) {
    const LOOK: Duration = Duration::from_secs(60);
    loop {
        let kept = gateway.look(Caller::ourselves(), |session| {
            let bounds = &session.supervisor.host.config()?.audit;
            #[cfg(feature = "snapshots")]
            session.snapshot_if_due()?;
            if session.store.is_shared() {
                session.store.write(|tx| tx.prune_all(bounds))
            } else {
                Ok(())
            }
        });
        if let Err(failure) = kept.await {
            gateway.log.warn(
                "keeping_failed",
                &failure.message,
                json!({"code": failure.code}),
            );
        }
        // A part of the period, so that a snapshot is not late by much.
        let every = gateway
            .supervisor
            .host
            .config()
            .ok()
            .and_then(|config| Some(config.audit.snapshots.as_ref()?.every));
        tokio::time::sleep(every.map_or(LOOK, |every| (every / 4).clamp(TICK, LOOK))).await;
    }
}

impl Upkeep {
    fn tick(&mut self) -> Result<(), Failure> {
        let gateway = &Arc::clone(&self.gateway);
        let mut changed = self.reread_word();
        let began = Instant::now();
        if changed || began >= self.next_scan {
            changed |= self.folders.refresh(gateway);
            self.next_scan = began + began.elapsed() * REST;
        }
        let config = gateway.supervisor.host.config()?;
        if self.last_shrink.elapsed() >= config.serve.pool_idle {
            self.last_shrink = began;
            gateway.supervisor.registry.shrink();
        }
        // From the log, which has what other processes did too.
        let filter = Filter {
            notable: true,
            ..Filter::default()
        };
        let news = gateway.reader.read(|tx| tx.news(&mut self.seen, &filter));
        for record in news.iter().flatten().map(Entry::record) {
            changed |= [
                Kind::Publish,
                Kind::Promote,
                Kind::Rollback,
                Kind::Canary,
                Kind::CanaryWithdrawn,
                Kind::Deprecate,
                Kind::Remove,
            ]
            .contains(&record.kind);
            self.webhook.tell(gateway, &config, &record);
        }
        if changed {
            gateway.changes.send_modify(|count| *count += 1);
            self.probes.forget();
        }
        news?;
        self.probes.run_due(gateway)?;
        gateway.watch.slas.judge(gateway, &config)
    }

    /// Returns whether `config.toml` or a policy file has changed.
    fn reread_word(&mut self) -> bool {
        let gateway = &self.gateway;
        let flags = &self.folders.flags;
        let ignore = |failure: &Failure| {
            gateway
                .log
                .warn("edit_ignored", &failure.message, json!({}))
        };
        let text = config_text(gateway);
        let reloaded = std::mem::replace(&mut self.config, text) != self.config
            && gateway
                .supervisor
                .host
                .reload_config()
                .inspect_err(ignore)
                .is_ok();
        if std::mem::replace(&mut self.policies, policies(gateway, flags)) == self.policies
            && !reloaded
        {
            return false;
        }
        gateway.supervisor.registry.unload_published();
        gateway.supervisor.host.broker.forget();
        if flags.unasked().inspect_err(ignore).is_ok() {
            self.folders.forget();
        }
        gateway.log.info(
            "reloaded",
            "the configuration has been read again",
            json!({}),
        );
        true
    }
}

fn config_text(gateway: &Gateway) -> Option<Vec<u8>> {
    std::fs::read(
        gateway
            .supervisor
            .host
            .home
            .as_ref()?
            .config
            .join(config::FILE),
    )
    .ok()
}

/// The text of each policy file that is in use, whether or not it loads.
fn policies(gateway: &Gateway, flags: &Grants) -> PolicyFiles {
    let config = gateway.supervisor.host.config().ok();
    let mut files = PolicyFiles::new();
    let named = config
        .iter()
        .flat_map(|config| config.skills.values())
        .chain([&flags.given]);
    for name in named
        .filter_map(|given| given.policy.as_deref())
        .filter(|name| file::is_file(name))
    {
        let _ = Policy::load(name, &mut files);
    }
    files
}
