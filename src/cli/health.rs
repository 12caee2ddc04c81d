//! `sandbox health`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use serde::Serialize;

use super::{exec, internal, say, table};
use crate::call::health::timestamp;
use crate::failure::{Code, Failure};
use crate::home::Home;
use crate::json;
use crate::skill::folder::{Folder, find_manifest};
use crate::store::{self, HealthRecord, Standing, Store};

const EXAMPLES: &str = "\
Examples:
  sandbox health --json
  sandbox health reset ./report";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Health {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Make a skill healthy again
    Reset {
        /// The path of a manifest or of its folder, or an id from the list
        skill: PathBuf,
    },
}

#[derive(Serialize)]
struct Entry {
    skill_id: String,
    version: String,
    health: &'static str,
    path: String,
    timeouts: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    since: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_trial: Option<String>,
}

impl Health {
    pub fn main(self) -> Result<(), Failure> {
        let home = Home::find().ok_or_else(store::homeless)?;
        let store = Store::new(home.state);
        let records = if store.exists() {
            store.all_health()?
        } else {
            Vec::new()
        };
        if let Some(Action::Reset { skill }) = self.action {
            return reset(&store, &records, &skill);
        }
        let entries: Vec<_> = records
            .into_iter()
            .filter_map(|(path, record)| entry(&store, &path, record))
            .collect();
        let printed = if self.json {
            json::print(io::stdout(), &entries, io::stdout().is_terminal())
        } else {
            print(entries)
        };
        printed.or_else(|error| {
            if error.kind() == io::ErrorKind::BrokenPipe {
                Ok(())
            } else {
                Err(internal(error))
            }
        })
    }
}

/// What the next call would find. `None` for a skill that is no longer there.
fn entry(store: &Store, path: &Path, record: HealthRecord) -> Option<Entry> {
    let folder = Folder::of(path).ok().filter(|_| path.exists())?;
    let stands = record.standing != Standing::default()
        && folder.digest(store.folder()) == record.content_digest;
    let Standing { timeouts, outage } = if stands {
        record.standing
    } else {
        Standing::default()
    };
    Some(Entry {
        skill_id: record.skill_id,
        version: record.version,
        health: if outage.is_some() {
            "unhealthy"
        } else {
            "healthy"
        },
        path: path.to_string_lossy().into(),
        timeouts,
        since: outage.as_ref().map(|outage| timestamp(outage.since)),
        next_trial: outage.as_ref().map(|outage| timestamp(outage.next_trial)),
        cause: outage.map(|outage| outage.cause),
    })
}

fn print(entries: Vec<Entry>) -> io::Result<()> {
    let heading = ["SKILL", "VERSION", "HEALTH", "CAUSE", "NEXT TRIAL", "PATH"].map(String::from);
    let rows = entries.into_iter().map(|entry| {
        let [cause, next_trial] =
            [entry.cause, entry.next_trial].map(|cell| cell.unwrap_or_else(|| "-".into()));
        [
            entry.skill_id,
            entry.version,
            entry.health.into(),
            cause,
            next_trial,
            entry.path,
        ]
    });
    table::print(std::iter::once(heading).chain(rows))
}

fn reset(store: &Store, records: &[(PathBuf, HealthRecord)], skill: &Path) -> Result<(), Failure> {
    let path = match exec::as_path(skill) {
        Ok(path) => {
            let manifest = find_manifest(path)?;
            Some(
                Folder::of(&manifest)
                    .map_err(internal)?
                    .path
                    .join(manifest.file_name().unwrap_or_default()),
            )
        }
        Err(_) => None,
    };
    let id = skill.to_string_lossy().replace(':', ".");
    let named = |(known, record): &&(PathBuf, HealthRecord)| {
        path.as_ref()
            .map_or(record.skill_id == id, |path| path == known)
    };
    let found: Vec<_> = records.iter().filter(named).collect();
    if found.is_empty() && path.is_none() {
        return Err(Code::SKILL_NOT_FOUND.because(format!("no skill with the id {id:?} has run")));
    }
    for (path, _) in found {
        store.forget_health(path)?;
    }
    say(&format!("{} is healthy", skill.display()));
    Ok(())
}
