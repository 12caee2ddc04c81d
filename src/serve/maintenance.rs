//! What a server does between calls. One thread, which may block, polls the files and the store several times a second.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use tokio::runtime::Handle;
use tracing::{info, warn};

use super::folders::Folders;
use super::server::Server;
use super::telemetry::alerts::Alerts;
use super::telemetry::probes::Probes;
use crate::config;
use crate::policy::Grants;
use crate::policy::access::Caller;
use crate::policy::file::{self, Policy, PolicyFiles};
use crate::result::Failure;
use crate::store::{Cursor, Entry, Filter, Kind};

const TICK: Duration = Duration::from_millis(200);
/// A scan of large folders is slow, so the interval between scans is this many times as long as the last one took.
const SCAN_INTERVAL_FACTOR: u32 = 20;
const MAX_AUDIT_INTERVAL: Duration = Duration::from_secs(60);
/// The kinds of record after which the set of skills may have changed.
const REGISTRY_CHANGES: [Kind; 7] = [
    Kind::Publish,
    Kind::Promote,
    Kind::Rollback,
    Kind::Canary,
    Kind::CanaryWithdrawn,
    Kind::Deprecate,
    Kind::Remove,
];

struct Maintenance {
    server: Arc<Server>,
    folders: Folders,
    next_scan: Instant,
    last_shrink: Instant,
    /// `config.toml` and the policy files, as they were last read.
    config_text: Option<Vec<u8>>,
    policies: PolicyFiles,
    /// How far the audit log has been read.
    cursor: Cursor,
    probes: Probes,
    alerts: Alerts,
}

/// Starts the maintenance thread, which runs until the server closes.
pub fn start(server: &Arc<Server>, folders: Folders) -> Result<(), Failure> {
    let maintenance = Maintenance {
        config_text: read_config_text(server),
        policies: read_policies(server, &folders.flags),
        cursor: server.database.read(|tx| tx.chain_ends())?,
        server: Arc::clone(server),
        folders,
        next_scan: Instant::now(),
        last_shrink: Instant::now(),
        probes: Probes::default(),
        alerts: Alerts::default(),
    };
    let runtime = Handle::current();
    thread::spawn(move || {
        let _entered = runtime.enter();
        maintenance.run();
    });
    Ok(())
}

/// Takes the audit log's snapshots, and applies retention to the chains of nodes that have gone. Both can be slow, so
/// they are not part of a tick.
pub async fn maintain_audit_log(server: Arc<Server>) {
    loop {
        let done = server.with_session(Caller::ourselves(), |session| {
            let bounds = &session.supervisor.host.config()?.audit;
            #[cfg(feature = "snapshots")]
            session.snapshot_if_due()?;
            if session.store.is_shared() {
                session.store.write(|tx| tx.prune_all(bounds))
            } else {
                Ok(())
            }
        });
        if let Err(failure) = done.await {
            warn!(
                event = "keeping_failed",
                code = failure.code,
                "{}",
                failure.message
            );
        }
        let snapshot_period = server
            .config()
            .ok()
            .and_then(|config| Some(config.audit.snapshots.as_ref()?.every));
        let interval = match snapshot_period {
            // A quarter of the period, so that no snapshot is very late.
            Some(period) => (period / 4).clamp(TICK, MAX_AUDIT_INTERVAL),
            None => MAX_AUDIT_INTERVAL,
        };
        tokio::time::sleep(interval).await;
    }
}

impl Maintenance {
    /// An error that repeats from tick to tick is logged once.
    fn run(mut self) {
        let mut last_error = None;
        while !self.server.closing.is_cancelled() {
            let error = self.tick().err().map(|failure| failure.message);
            if let Some(message) = &error
                && error != last_error
            {
                warn!(event = "upkeep_failed", "{message}");
            }
            last_error = error;
            thread::sleep(TICK);
        }
    }

    fn tick(&mut self) -> Result<(), Failure> {
        let server = &Arc::clone(&self.server);
        let mut changed = self.reload_config();
        let began = Instant::now();
        if changed || began >= self.next_scan {
            changed |= self.folders.refresh(server);
            self.next_scan = began + began.elapsed() * SCAN_INTERVAL_FACTOR;
        }
        let config = server.config()?;
        if self.last_shrink.elapsed() >= config.serve.pool_idle {
            self.last_shrink = began;
            server.supervisor.registry.shrink();
        }
        // The audit log also tells what other processes have done.
        let filter = Filter {
            notable: true,
            ..Filter::default()
        };
        let entries = server
            .database
            .read(|tx| tx.entries_after(&mut self.cursor, &filter));
        for record in entries.iter().flatten().map(Entry::record) {
            changed |= REGISTRY_CHANGES.contains(&record.kind);
            self.alerts.send(&server.database, &config, &record);
        }
        if changed {
            server
                .skills_generation
                .send_modify(|generation| *generation += 1);
            self.probes.invalidate();
        }
        // A store that cannot be read ends the tick only now, so that changes to the files are still announced.
        entries?;
        self.probes.run_due(server)?;
        server.telemetry.slas.evaluate(&server.supervisor, &config)
    }

    /// If `config.toml` or a policy file has changed, unloads the skills, whose grants may differ, and returns true.
    fn reload_config(&mut self) -> bool {
        let supervisor = &self.server.supervisor;
        let flags = &self.folders.flags;
        let log_ignored = |failure: &Failure| warn!(event = "edit_ignored", "{}", failure.message);

        let old_text = mem::replace(&mut self.config_text, read_config_text(&self.server));
        let config_changed = old_text != self.config_text
            && supervisor
                .host
                .reload_config()
                .inspect_err(log_ignored)
                .is_ok();
        let old_policies = mem::replace(&mut self.policies, read_policies(&self.server, flags));
        if !config_changed && old_policies == self.policies {
            return false;
        }
        supervisor.registry.unload_published();
        supervisor.host.broker.clear_clients();
        if flags
            .decide_without_manifest()
            .inspect_err(log_ignored)
            .is_ok()
        {
            self.folders.invalidate();
        }
        info!(event = "reloaded", "the configuration has been read again");
        true
    }
}

fn read_config_text(server: &Server) -> Option<Vec<u8>> {
    let home = server.supervisor.host.home.as_ref()?;
    fs::read(home.config.join(config::FILE)).ok()
}

/// The text of each policy file that is in use, whether or not it loads.
fn read_policies(server: &Server, flags: &Grants) -> PolicyFiles {
    let config = server.config().ok();
    let mut files = PolicyFiles::new();
    let named = config
        .iter()
        .flat_map(|config| config.skills.values())
        .chain([&flags.settings]);
    for name in named
        .filter_map(|given| given.policy.as_deref())
        .filter(|name| file::is_file(name))
    {
        let _ = Policy::load(name, &mut files);
    }
    files
}
