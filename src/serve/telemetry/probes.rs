//! Probes, each at its interval, and at once when an unhealthy skill's trial is due.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;

use crate::admin::catalogue::Origin;
use crate::base::clock;
use crate::base::id::SkillName;
use crate::manifest::Source;
use crate::pipeline::{Purpose, Request};
use crate::policy::Grants;
use crate::policy::access::{Caller, Credential};
use crate::policy::file::RecoveryCaps;
use crate::registry::open_release;
use crate::result::Failure;
use crate::serve::Gateway;

const USUAL_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Probes {
    /// `None` until the skills have been looked through.
    planned: Option<Vec<Probe>>,
    /// By name: when it was last started, and that call.
    last: HashMap<String, (Instant, Option<JoinHandle<()>>)>,
}

struct Probe {
    name: String,
    health_key: PathBuf,
    input: String,
    every: Duration,
}

impl Probes {
    pub fn forget(&mut self) {
        self.planned = None;
    }

    pub fn run_due(&mut self, gateway: &Arc<Gateway>) -> Result<(), Failure> {
        let planned = match &self.planned {
            Some(planned) => planned,
            None => self.planned.insert(plan(gateway)?),
        };
        for probe in planned {
            let (started, call) = self
                .last
                .entry(probe.name.clone())
                .or_insert((Instant::now(), None));
            let outage = gateway
                .reader
                .read(|tx| tx.health(&probe.health_key))?
                .and_then(|health| health.state.outage);
            // A probe that is refused before it runs leaves the trial due.
            let pause = outage.as_ref().map_or(probe.every, |outage| {
                probe
                    .every
                    .min(Duration::from_millis(outage.wait as u64 / 2))
            });
            let is_due = started.elapsed() >= pause
                && outage.is_none_or(|outage| outage.next_trial <= clock::now());
            if is_due && call.as_ref().is_none_or(JoinHandle::is_finished) {
                let request = Request {
                    credential: Credential::Known(Caller::ourselves()),
                    purpose: Purpose::Probe,
                    ..Request::from_json(&*probe.input)
                };
                let gateway = Arc::clone(gateway);
                let name = probe.name.clone();
                *started = Instant::now();
                *call = Some(tokio::spawn(async move {
                    drop(gateway.call(name, request, &gateway.closing).await)
                }));
            }
        }
        Ok(())
    }
}

/// For each stable version, canary and folder. Nobody is there to confirm a probe.
fn plan(gateway: &Gateway) -> Result<Vec<Probe>, Failure> {
    let probe = |source: &Source, health_key, caps: RecoveryCaps| {
        let manifest = Some(&source.manifest).filter(|manifest| !manifest.confirm)?;
        let input = manifest.health.probe.as_ref()?.0.clone();
        let every = manifest.health.every.unwrap_or(USUAL_EVERY);
        Some(Probe {
            name: format!("{}@{}", manifest.id, manifest.version.0),
            health_key,
            input,
            every: every.max(caps.min_probe_every),
        })
    };
    let session = gateway.session(Caller::ourselves());
    let mut planned = Vec::new();
    for listing in session.list(false)? {
        let canary = listing.canary.and_then(|canary| {
            SkillName::try_from(format!("{}@{}", listing.skill_id, canary.version)).ok()
        });
        let stable = match listing.origin {
            Origin::Published(release) => *release,
            Origin::Served(skill) => {
                planned.extend(probe(
                    &skill.definition.source,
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
            let opened = open_release(
                &gateway.supervisor.host,
                session.store,
                &release,
                &Grants::new(),
            );
            let opened = opened.map(|(source, grants)| {
                (
                    source,
                    grants
                        .unasked()
                        .map_or_else(|_| RecoveryCaps::default(), |granted| granted.recovery),
                )
            });
            planned.extend(
                opened
                    .ok()
                    .and_then(|(source, caps)| probe(&source, release.health_key(), caps)),
            );
        }
    }
    Ok(planned)
}
