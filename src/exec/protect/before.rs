//! Notes what the frozen paths are before a call, and what they should be after it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::marks::Marks;
use super::overlap::{Baseline, Other, Published};
use super::search::Search;
use super::snapshot::{self, Snapshot};
use crate::base::clock;
use crate::base::units::Unit;
use crate::manifest::grant::GrantKind;
use crate::result::{Code, Failure};
use crate::workspace::git;

/// How often a snapshot is tried, if the files change while it is taken.
const MAX_TRIES: usize = 5;
/// How long a program with no timeout is taken to have run, if its supervisor is killed.
const ASSUMED_RUN: Duration = Duration::from_secs(86_400);
const START_SLACK_SECONDS: i64 = 5;

pub struct Before {
    /// What was there, and may stay if nothing touches it.
    pub seen: Snapshot,
    /// What should be there. It differs from `seen` by what other calls have changed.
    pub baseline: Baseline,
}

impl Before {
    /// Also publishes the baseline to other calls.
    pub fn note(
        search: &Search,
        marks: &Marks,
        is_mounted: bool,
        timeout: Option<Duration>,
    ) -> Result<(Self, io::Result<Published>), Failure> {
        let (mut seen, others) = observe(marks, is_mounted)?;
        let ends = clock::now().saturating_add(clock::millis(timeout.unwrap_or(ASSUMED_RUN)));
        let mut baseline = Baseline {
            write_grants: marks.write_grants().map(Into::into).collect(),
            snapshot: seen.clone(),
            is_mounted,
            until: ends / 1000 + START_SLACK_SECONDS,
        };
        let published = others.and_then(|others| {
            for other in &others {
                match other.abandoned {
                    None => adopt(&mut baseline, &other.baseline, search, marks),
                    Some(_) => inherit(&mut baseline, &mut seen, &other.baseline, search),
                }
            }
            let published = baseline.publish()?;
            for other in others {
                let mut grants = other.baseline.write_grants.iter();
                if let Some(file) = other.abandoned
                    && grants.all(|grant| marks.lets_write(grant.as_ref()))
                {
                    let _ = std::fs::remove_file(file);
                }
            }
            Ok(published)
        });
        Ok((Self { seen, baseline }, published))
    }
}

/// Whether `path`, which is in a frozen folder, is not compared.
pub fn is_exempt(marks: &Marks, path: &Path) -> bool {
    git::is_sample_hook(path)
        || marks.is_hidden(path)
        || marks.write_grants().any(|grant| grant == path)
}

/// Takes the snapshot, and reads the baselines of the other calls. A call that ends before that reading has taken its
/// changes back by the second snapshot, and one that begins after it had made none by the first.
fn observe(marks: &Marks, is_mounted: bool) -> Result<(Snapshot, io::Result<Vec<Other>>), Failure> {
    let take = || {
        if is_mounted {
            Snapshot::shallow(marks.frozen())
        } else {
            Snapshot::deep(marks.frozen(), |path| is_exempt(marks, path))
        }
        .map_err(cannot_copy)
    };
    let mut first = take()?;
    for _ in 0..MAX_TRIES {
        let others = Baseline::others();
        let second = take()?;
        if second.0.keys().eq(first.0.keys()) && (is_mounted || second == first) {
            return Ok((second, others));
        }
        first = second;
    }
    Err(Code::BUSY.because("the protected paths in a write grant keep changing"))
}

/// Changes `ours` wherever `other`, which began earlier, knows better.
fn adopt(ours: &mut Baseline, other: &Baseline, search: &Search, marks: &Marks) {
    let theirs = other.snapshot.0.keys().map(Path::new);
    let theirs =
        theirs.filter(|path| search.protected.frozen.matches(path) && marks.must_freeze(path));
    for top in marks.frozen().chain(theirs) {
        let has_copy = !other.is_mounted && !ours.is_mounted;
        let is_new = other.snapshot.get(top).is_none();
        let is_ours_alone = is_new && search.protected.read_only.iter().any(|part| part == top);
        if other.guards(top) && (is_new || has_copy) && !is_ours_alone {
            ours.snapshot.replace(top, &other.snapshot);
        }
    }
}

/// Takes over the work of a call whose supervisor was killed: what changed while that call could run counts as changed
/// by this one.
fn inherit(ours: &mut Baseline, seen: &mut Snapshot, dead: &Baseline, search: &Search) {
    if dead.is_mounted != ours.is_mounted {
        return;
    }
    seen.0.retain(|name, entry| {
        let path = Path::new(name);
        let before = dead.snapshot.get(path);
        let was_writable =
            |part: &PathBuf| path.starts_with(part) && dead.snapshot.get(part).is_none();
        let is_suspect = dead.guards(path)
            && entry.changed.0 <= dead.until
            && !(dead.is_mounted && before.is_some())
            && !search.protected.read_only.iter().any(was_writable);
        if is_suspect {
            ours.snapshot.0.remove(name);
            ours.snapshot
                .0
                .extend(before.map(|before| (name.clone(), before.clone())));
        }
        !is_suspect
    });
}

fn cannot_copy(error: io::Error) -> Failure {
    if error.kind() != io::ErrorKind::FileTooLarge {
        return Code::START_FAILED.because(format!(
            "cannot read the protected paths in a write grant: {error}"
        ));
    }
    let flag = GrantKind::Write.flag(&error.to_string());
    Code::ISOLATION_UNAVAILABLE
        .because(format!(
            "without user namespaces, this host keeps {error} read-only by comparing it with a copy, and can copy at most {} in {} files",
            Unit::Size.show(snapshot::MAX_BYTES),
            snapshot::MAX_ENTRIES,
        ))
        .suggest(format!(
            "Give the whole with --allow-read, and only a part with --allow-write. Or, if you trust it with that, add: {flag}. `sandbox doctor` says how to get user namespaces."
        ))
}
