//! What a server does between calls. One thread, which may block, polls the files and the store several times a second.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tracing::warn;

use super::folders::Folders;
use super::server::Server;
use super::telemetry::alerts::Alerts;
use super::telemetry::probes::Probes;
use crate::policy::access::Caller;
use crate::result::Failure;
use crate::store::{Entry, Filter, Kind, LogFollower};

const TICK: Duration = Duration::from_millis(200);
/// By then each schedule that runs often has loaded its skill, and made its connections.
const LOADING_TIME: Duration = Duration::from_secs(5);
const MAX_AUDIT_INTERVAL: Duration = Duration::from_secs(60);
/// The kinds of record after which the set of skills may have changed.
const REGISTRY_CHANGES: [Kind; 8] = [
    Kind::Publish,
    Kind::Grant,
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
    last_shrink: Instant,
    /// When the server started or its skills changed, until the code that this took has been released.
    loaded: Option<Instant>,
    log: LogFollower,
    probes: Probes,
    alerts: Alerts,
}

/// Starts the maintenance thread, which runs until the server closes.
pub fn start(server: &Arc<Server>, folders: Folders) -> Result<(), Failure> {
    let maintenance = Maintenance {
        log: server.database.read(LogFollower::new)?,
        server: Arc::clone(server),
        folders,
        last_shrink: Instant::now(),
        loaded: Some(Instant::now()),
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
        let mut changed = self.folders.refresh(server);
        let config = server.config()?;
        if self.last_shrink.elapsed() >= config.serve.pool_idle {
            self.last_shrink = Instant::now();
            if !server.supervisor.registry.shrink() {
                server.database.release_memory();
                sandbox_runner::release_idle_memory();
            }
        }
        // The audit log also tells what other processes have done.
        let filter = Filter {
            notable: true,
            ..Filter::default()
        };
        let news = server.database.read(|tx| self.log.read(tx, &filter));
        changed |= news.as_ref().is_ok_and(|news| news.is_other_log);
        for record in news
            .iter()
            .flat_map(|news| &news.entries)
            .map(Entry::record)
        {
            changed |= REGISTRY_CHANGES.contains(&record.kind);
            self.alerts.send(&server.database, &config, &record);
        }
        if changed {
            server
                .skills_generation
                .send_modify(|generation| *generation += 1);
            self.probes.invalidate();
            self.loaded = Some(Instant::now());
        }
        if self
            .loaded
            .take_if(|loaded| loaded.elapsed() >= LOADING_TIME)
            .is_some()
        {
            sandbox_runner::release_idle_memory();
        }
        // An error ends the tick only now. Changes to the files must still be announced, and a standby must still end.
        let probed = news.and_then(|_| self.probes.run_due(server));
        let evaluated = server.telemetry.slas.evaluate(&server.supervisor, &config);
        probed.and(evaluated)
    }
}
