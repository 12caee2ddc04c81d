//! `sandbox health`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use serde::Serialize;

use super::grants::GrantFlags;
use super::output::{eprint_line, internal, print_line};
use super::runtime::runtime;
use super::signals::Signals;
use super::table::{self, or_dash};
use super::target::{self, TokenFlag};
use crate::admin::AdminSession;
use crate::base::clock::{self, timestamp};
use crate::manifest::Source;
use crate::manifest::folder::{Folder, find_manifest};
use crate::pipeline::run_until;
use crate::pipeline::{Request, Target};
use crate::policy::Grants;
use crate::registry::{Skill, open_release};
use crate::result::{Code, Failure};
use crate::store::{HealthRecord, HealthState};

const EXAMPLES: &str = "\
Examples:
  sandbox health --json
  sandbox health probe
  sandbox health reset ./report
  sandbox health reset weather.forecast@1.3.0";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Health {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    token: TokenFlag,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Make a skill healthy again
    Reset {
        /// The path of a manifest or of its folder, or an id from the list, with or without its version
        skill: PathBuf,
    },
    /// Call a skill with the probe of its manifest; exit with 1 if one fails
    Probe(Box<Probe>),
}

#[derive(Args)]
struct Probe {
    /// A path or a published id [default: each stable version and canary that has a probe]
    skill: Option<PathBuf>,
    /// Confirm the call, for a skill that asks for that
    #[arg(long)]
    confirm: bool,
    #[command(flatten)]
    grants: GrantFlags,
}

#[derive(Serialize)]
struct Entry {
    skill_id: String,
    version: String,
    health: crate::result::Health,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    timeouts: u32,
    failed_probes: u32,
    /// How many inputs are waiting for their next trial.
    refused_inputs: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    since: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_trial: Option<String>,
}

impl Health {
    pub fn main(self) -> Result<u8, Failure> {
        self.token.with_session(|session| {
            session.require_admin("see or change health")?;
            let records = || session.store.read_or_empty(|tx| tx.all_health());
            match self.action {
                Some(Action::Probe(probe)) => probe.run(session),
                Some(Action::Reset { skill }) => reset(session, records()?, &skill).map(|()| 0),
                None => list(session, records()?, self.json).map(|()| 0),
            }
        })
    }
}

fn list(
    session: &AdminSession,
    records: Vec<(PathBuf, HealthRecord)>,
    as_json: bool,
) -> Result<(), Failure> {
    let entries: Vec<_> = records
        .into_iter()
        .filter_map(|(key, record)| entry(session, &key, record))
        .collect();
    table::list(
        as_json,
        &entries,
        [
            "SKILL",
            "VERSION",
            "HEALTH",
            "CAUSE",
            "NEXT TRIAL",
            "REFUSED INPUTS",
            "PATH",
        ],
        |entry| {
            let [cause, next_trial, path] =
                [&entry.cause, &entry.next_trial, &entry.path].map(|cell| or_dash(cell.as_ref()));
            [
                entry.skill_id.clone(),
                entry.version.clone(),
                entry.health.name().into(),
                cause,
                next_trial,
                entry.refused_inputs.to_string(),
                path,
            ]
        },
    )
}

/// A skill's health as its next call would find it: a change to its folder resets it. `None` if the manifest is gone.
fn entry(session: &AdminSession, key: &Path, mut record: HealthRecord) -> Option<Entry> {
    if key.is_absolute() {
        if !key.exists() {
            return None;
        }
        let folder = Folder::of(key).ok()?;
        if record.state != HealthState::default()
            && folder.digest(session.store.folder()) != record.content_digest
        {
            record.state = HealthState::default();
        }
    }
    let HealthState {
        timeouts,
        probes,
        outage,
        inputs,
        ..
    } = record.state;
    let now = clock::now();
    let refused = inputs
        .iter()
        .filter(|failed| failed.outage.is_in_force(now));
    Some(Entry {
        skill_id: record.skill_id,
        version: record.version,
        health: outage.as_ref().map_or(crate::result::Health::Healthy, |_| {
            crate::result::Health::Unhealthy
        }),
        path: key.is_absolute().then(|| key.to_string_lossy().into()),
        timeouts,
        failed_probes: probes,
        refused_inputs: BTreeSet::from_iter(refused.map(|failed| &failed.input_hash)).len(),
        since: outage.as_ref().map(|outage| timestamp(outage.since)),
        next_trial: outage.as_ref().map(|outage| timestamp(outage.next_trial)),
        cause: outage.map(|outage| outage.cause),
    })
}

fn reset(
    session: &AdminSession,
    records: Vec<(PathBuf, HealthRecord)>,
    skill: &Path,
) -> Result<(), Failure> {
    let keys = if target::is_path(skill) {
        let manifest = find_manifest(skill)?;
        let path = Folder::of(&manifest)
            .map_err(internal)?
            .path
            .join(manifest.file_name().unwrap_or_default());
        let parts = Source::read(&manifest)
            .into_iter()
            .flat_map(|source| source.own_skills.into_values());
        parts.map(|part| part.path).chain([path]).collect()
    } else {
        let name = target::published(skill)?;
        let all = records.into_iter().filter(|(_, record)| {
            name.is_unversioned() && record.skill_id.split('/').next() == Some(name.id.as_str())
        });
        match Vec::from_iter(all.map(|(key, _)| key)) {
            none if none.is_empty() => vec![session.release(&name)?.health_key()],
            all => all,
        }
    };
    session.reset_health(&keys)?;
    eprint_line(&format!("{} is healthy", skill.display()));
    Ok(())
}

impl Probe {
    fn run(self, session: &AdminSession) -> Result<u8, Failure> {
        let flags: Grants = self.grants.into();
        let runtime = runtime()?;
        let signals = Signals::catch().map_err(internal)?;
        let mut exit = 0;
        // Returns `None` if the manifest has no probe.
        let mut probe = |source: &Source, target| {
            let request = Request {
                force: true,
                confirm: self.confirm,
                ..Request::probe(&source.manifest, session.caller.clone())?
            };
            let result = runtime.block_on(run_until(
                session.supervisor,
                target,
                &request,
                signals.wait(),
            ));
            let name = format!("{}@{}", source.manifest.id, source.manifest.version.0);
            let health = or_dash(result.health.map(crate::result::Health::name));
            match &result.error {
                None => print_line(&format!("ok    {name} is {health}")),
                Some(failure) => print_line(&format!("FAIL  {name} is {health}: {failure}")),
            }
            exit |= u8::from(result.error.is_some());
            Some(())
        };
        let no_probe = |name: &Path| {
            Code::INVALID_MANIFEST
                .because(format!("{} has no probe under [health]", name.display()))
        };
        let names = match &self.skill {
            Some(path) if target::is_path(path) => {
                let skill = Skill::load(Source::read(path)?, &flags, &session.supervisor.host)?;
                probe(&skill.definition.source, Target::Loaded(skill.clone()))
                    .ok_or_else(|| no_probe(path))?;
                signals.check()?;
                return Ok(exit);
            }
            Some(name) => vec![name.clone()],
            None => versions_in_use(session)?,
        };
        let found = |name: &PathBuf| {
            session
                .release(&target::published(name)?)
                .map(|release| (release.name(), release))
        };
        let releases: Vec<_> = names.iter().map(found).collect::<Result<_, _>>()?;
        for (name, release) in &releases {
            let (source, _) =
                open_release(&session.supervisor.host, session.store, release, &flags)?;
            if probe(&source, Target::Name(name.clone(), flags.clone())).is_none()
                && self.skill.is_some()
            {
                return Err(no_probe(name.as_ref()));
            }
            signals.check()?;
        }
        Ok(exit)
    }
}

/// The name of each stable version and each canary.
fn versions_in_use(session: &AdminSession) -> Result<Vec<PathBuf>, Failure> {
    let names = session.list(false)?.into_iter().flat_map(|listing| {
        let versions = [listing.stable]
            .into_iter()
            .chain(listing.canary.map(|canary| canary.version));
        versions.map(move |version| format!("{}@{version}", listing.skill_id).into())
    });
    Ok(names.collect())
}
