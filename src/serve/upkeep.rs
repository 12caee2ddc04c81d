//! What a server does between calls. One thread looks at the files and the store, several times a second.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::runtime::Handle;

use super::Gateway;
use super::folders::Folders;
use super::watch::probes::Probes;
use super::watch::webhook::Webhook;
use crate::config;
use crate::failure::Failure;
use crate::skill::Grants;
use crate::skill::policy::{self, Policy, PolicyFiles};
use crate::store::{Filter, Kind};

const TICK: Duration = Duration::from_millis(200);
/// A look at large folders is slow, so this many times as long passes between two.
const REST: u32 = 20;

struct Upkeep {
    gateway: Arc<Gateway>,
    folders: Folders,
    next_scan: Instant,
    last_shrink: Instant,
    /// The operator's files, as they were when last read.
    word: Word,
    /// The last record that has been seen.
    seen: i64,
    probes: Probes,
    webhook: Webhook,
}

type Word = (Option<Vec<u8>>, Result<PolicyFiles, String>);

pub fn start(gateway: &Arc<Gateway>, folders: Folders) -> Result<(), Failure> {
    let mut upkeep = Upkeep {
        word: word(gateway, &folders.flags),
        seen: gateway.reader.read(|tx| tx.last_seq())?,
        gateway: Arc::clone(gateway),
        folders,
        next_scan: Instant::now(),
        last_shrink: Instant::now(),
        probes: Probes::default(),
        webhook: Webhook::default(),
    };
    let runtime = Handle::current();
    thread::spawn(move || {
        let (_within, mut trouble) = (runtime.enter(), None);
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

impl Upkeep {
    fn tick(&mut self) -> Result<(), Failure> {
        let gateway = &Arc::clone(&self.gateway);
        let mut changed = self.reread_word();
        let began = Instant::now();
        if changed || began >= self.next_scan {
            changed |= self.folders.refresh(gateway);
            self.next_scan = began + began.elapsed() * REST;
        }
        let config = gateway.sandbox.host.config()?;
        if self.last_shrink.elapsed() >= config.serve.pool_idle {
            self.last_shrink = began;
            gateway.sandbox.shrink();
        }
        // From the log, which has what other processes did too.
        let filter = Filter {
            after: Some(self.seen),
            notable: true,
            ..Filter::default()
        };
        let news = gateway
            .reader
            .read(|tx| Ok((tx.records(&filter)?, tx.last_seq()?)));
        for record in news.iter().flat_map(|(records, _)| records) {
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
            self.webhook.tell(&gateway.log, &config, record);
        }
        if changed {
            gateway.changes.send_replace(());
            self.probes.forget();
        }
        self.seen = news?.1;
        self.probes.run_due(gateway)?;
        gateway.watch.slas.judge(gateway, &config)
    }

    /// Returns whether `config.toml` or a policy file has changed, and still loads.
    fn reread_word(&mut self) -> bool {
        let gateway = &self.gateway;
        let now = word(gateway, &self.folders.flags);
        if std::mem::replace(&mut self.word, now) == self.word {
            return false;
        }
        let reloaded = gateway
            .sandbox
            .host
            .reload_config()
            .map_err(|failure| failure.message);
        self.word = word(gateway, &self.folders.flags);
        if let Err(message) = reloaded.and(self.word.1.clone()) {
            gateway.log.warn("edit_ignored", &message, json!({}));
            return false;
        }
        gateway.sandbox.forget_loaded();
        self.folders.forget();
        gateway.log.info(
            "reloaded",
            "the configuration has been read again",
            json!({}),
        );
        true
    }
}

fn word(gateway: &Gateway, flags: &Grants) -> Word {
    let host = &gateway.sandbox.host;
    let text = host
        .home
        .as_ref()
        .and_then(|home| std::fs::read(home.config.join(config::FILE)).ok());
    let config = host.config().ok();
    let named = config
        .iter()
        .flat_map(|config| config.skills.values())
        .chain([&flags.given]);
    let mut files = PolicyFiles::new();
    let mut policies = named
        .filter_map(|given| given.policy.as_deref())
        .filter(|name| policy::is_file(name));
    let loaded = policies.try_for_each(|name| Policy::load(name, &mut files).map(drop));
    (text, loaded.map(|()| files))
}
