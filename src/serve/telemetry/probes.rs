//! Runs each skill's probe at its interval, and sooner while the skill is unhealthy.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;

use crate::admin::catalog::Origin;
use crate::base::clock;
use crate::base::id::{SkillName, VersionSelector};
use crate::config::Config;
use crate::config::schedules::Timing;
use crate::manifest::Source;
use crate::pipeline::{Purpose, Request};
use crate::policy::Grants;
use crate::policy::access::{Caller, Credential};
use crate::policy::file::RecoveryCaps;
use crate::registry::open_release;
use crate::result::Failure;
use crate::serve::server::Server;
use crate::store::HealthState;

const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Probes {
    /// `None` until the skills have been listed, and again after they have changed.
    planned: Option<Vec<Probe>>,
    /// By `ID@VERSION`: when the probe last started, or else when it was first planned, and the task of its last call.
    last: HashMap<String, (Instant, Option<JoinHandle<()>>)>,
}

struct Probe {
    name: String,
    /// The skill's id, if this is the version that the id alone names.
    stable_of: Option<String>,
    health_key: PathBuf,
    input: String,
    interval: Duration,
}

impl Probes {
    pub fn invalidate(&mut self) {
        self.planned = None;
    }

    /// Blocks on the store, but does not wait for the probes that it starts.
    pub fn run_due(&mut self, server: &Arc<Server>) -> Result<(), Failure> {
        let planned = match &self.planned {
            Some(planned) => planned,
            None => self.planned.insert(plan(server)?),
        };
        let config = server.config()?;
        for probe in planned.iter().filter(|probe| !probe.is_polled(&config)) {
            let (started, call) = self
                .last
                .entry(probe.name.clone())
                .or_insert((Instant::now(), None));
            let health = server.database.read(|tx| tx.health(&probe.health_key))?;
            let state = health.map(|health| health.state).unwrap_or_default();
            let is_due = probe.is_due(&state, started.elapsed(), clock::now());
            if is_due && call.as_ref().is_none_or(JoinHandle::is_finished) {
                let request = Request {
                    credential: Credential::Known(Caller::ourselves()),
                    purpose: Purpose::Probe,
                    ..Request::from_json(&*probe.input)
                };
                let server = Arc::clone(server);
                let name = probe.name.clone();
                *started = Instant::now();
                *call = Some(tokio::spawn(async move {
                    drop(server.call(name, request, &server.closing).await)
                }));
            }
        }
        Ok(())
    }
}

impl Probe {
    /// `elapsed` is the time since it last started.
    fn is_due(&self, state: &HealthState, elapsed: Duration, now: i64) -> bool {
        // A probe that is refused before it runs leaves the trial due, so even trials need a minimum interval.
        let interval = match &state.outage {
            Some(outage) => self
                .interval
                .min(Duration::from_millis(outage.wait as u64 / 2)),
            None => self.interval,
        };
        let own_failures = state.inputs.iter().filter(|failed| failed.is_probe);
        let mut waits = own_failures
            .map(|failed| &failed.outage)
            .chain(&state.outage);
        elapsed >= interval && !waits.any(|outage| outage.is_in_force(now))
    }

    /// Whether a schedule calls this version at least as often. Its ticks then show as much, and write less to the disk.
    fn is_polled(&self, config: &Config) -> bool {
        config.schedules.values().any(|schedule| {
            schedule.skill.selector == VersionSelector::Stable
                && self.stable_of.as_deref() == Some(schedule.skill.id.as_str())
                && matches!(schedule.timing, Timing::Every(period) if period <= self.interval)
        })
    }

    /// `None` if the skill has no probe, or needs confirmation: nobody is there to confirm a probe.
    fn new(
        source: &Source,
        is_stable: bool,
        health_key: PathBuf,
        caps: RecoveryCaps,
    ) -> Option<Self> {
        let manifest = &source.manifest;
        if manifest.confirm {
            return None;
        }
        let input = manifest.health.probe.as_ref()?.0.clone();
        let interval = manifest.health.every.unwrap_or(DEFAULT_INTERVAL);
        Some(Self {
            name: format!("{}@{}", manifest.id, manifest.version.0),
            stable_of: is_stable.then(|| manifest.id.to_string()),
            health_key,
            input,
            interval: interval.max(caps.min_probe_every),
        })
    }
}

/// The probes of each stable version, each canary and each skill in the served folders.
fn plan(server: &Server) -> Result<Vec<Probe>, Failure> {
    let session = server.session(Caller::ourselves());
    let mut planned = Vec::new();
    for listing in session.list(false)? {
        let canary = listing.canary.and_then(|canary| {
            SkillName::try_from(format!("{}@{}", listing.skill_id, canary.version)).ok()
        });
        let stable = match listing.origin {
            Origin::Published(release) => *release,
            Origin::Served(skill) => {
                planned.extend(Probe::new(
                    &skill.definition.source,
                    true,
                    skill.definition.health_key().to_owned(),
                    skill.definition.granted.recovery,
                ));
                continue;
            }
        };
        for release in canary
            .and_then(|name| session.release(&name).ok())
            .into_iter()
            .chain([stable])
            .filter(|release| release.probed)
        {
            let Ok((source, grants)) = open_release(
                &server.supervisor.host,
                session.store,
                &release,
                &Grants::new(),
            ) else {
                continue;
            };
            let caps = grants
                .decide_without_manifest()
                .map_or_else(|_| RecoveryCaps::default(), |granted| granted.recovery);
            planned.extend(Probe::new(
                &source,
                release.version == listing.stable,
                release.health_key(),
                caps,
            ));
        }
    }
    Ok(planned)
}
