//! How a candidate differs from the version that was added, in lines for the operator.

use std::collections::BTreeSet;

use super::candidate::Candidate;
use super::stored::Stored;
use crate::admin::AdminSession;
use crate::author::asks;
use crate::result::{Code, Failure};
use crate::store::package::snapshot::Snapshot;
use crate::store::{Added, Release};

const MAX_FILES: usize = 200;

pub fn describe(session: &AdminSession, old: &Release, new: &Candidate) -> Vec<String> {
    compare(session, old, new)
        .unwrap_or_else(|failure| vec![format!("It cannot be compared, as {}", failure.message)])
}

fn compare(session: &AdminSession, old: &Release, new: &Candidate) -> Result<Vec<String>, Failure> {
    let source = session.source(old)?;
    let stored = Stored::read(session, old)?;
    let before = Snapshot::scan(&source.folder, &[source.folder.path.join(Added::FOLDER)]);
    let before = before.and_then(|files| files.contents());
    let before = before.map_err(|error| Code::STORE_UNAVAILABLE.because(error.to_string()))?;

    let mut lines = Vec::new();
    for path in BTreeSet::from_iter(before.files().chain(new.contents.files())) {
        let change = match (before.get(path), new.contents.get(path)) {
            (None, _) => "added   ",
            (_, None) => "deleted ",
            (before, after) if before != after => "modified",
            _ => continue,
        };
        lines.push(format!("{change}  {}", path.display()));
    }
    if lines.is_empty() {
        lines.push("Only empty folders have changed.".into());
    } else if lines.len() > MAX_FILES {
        let more = lines.split_off(MAX_FILES).len();
        lines.push(format!("and {more} more files"));
    }

    let needs = new.needs.beyond(&stored.needs).describe();
    lines.extend(needs.map(|needs| format!("It now seems to need {needs}.")));
    let asked = asks::more(&source.manifest, &new.manifest);
    let has_own_program = !new.generated.contains_key(&new.manifest_path);
    if has_own_program && !asked.is_empty() {
        lines.push(format!("It now asks to {}.", asked.join("; ")));
    }
    if has_own_program != old.has_own_program() {
        let now = if has_own_program { "now" } else { "no longer" };
        lines.push(format!("It {now} comes with its own manifest."));
    }
    let had = stored.requirements.names();
    let mut packages = new.packages.requirements.names();
    packages.retain(|name| !had.contains(name));
    if !packages.is_empty() {
        lines.push(format!(
            "It now wants the packages {}.",
            packages.join(", ")
        ));
    }
    Ok(lines)
}
