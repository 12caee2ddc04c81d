//! Carries out a plan: installs each skill's packages, and then stores the skill.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::needs::Needs;
use super::plan::{Packages, Step};
use super::stored::Stored;
use crate::admin::{AdminSession, NewVersion};
use crate::base::json;
use crate::base::sync::lock;
use crate::packages::{self, Installer, Lock, Options};
use crate::policy::Terms;
use crate::result::{Code, Failure};
use crate::store::Release;

/// How many skills are installed at once. Most of the time goes to waiting for the package index.
const THREADS: usize = 3;

pub struct Applied {
    pub release: Release,
    /// The version that was stable before.
    pub previous: Option<Release>,
    pub needs: Needs,
    /// The names of the packages that it asks for.
    pub packages: Vec<String>,
    /// Why it has none of them. Its instructions are of use without.
    pub packages_failure: Option<Failure>,
    /// The imports that no package provides.
    pub suggested: Vec<String>,
    pub notes: Vec<String>,
}

/// Gives `report` each skill's id and outcome as it is done. A skill that fails does not stop the others.
pub fn apply(
    session: &AdminSession,
    steps: Vec<Step>,
    grants: &Terms,
    options: Options,
    report: impl FnMut(&str, Result<Applied, Failure>) + Send,
) -> Result<(), Failure> {
    let installer = Installer::new(&session.supervisor.host, options)?;
    let steps = Mutex::new(steps.into_iter());
    let report = Mutex::new(report);
    let next = || lock(&steps).next();
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                while let Some(step) = next() {
                    let id = step.added.name.clone();
                    let applied = apply_one(session, &installer, step, grants);
                    lock(&report)(&id, applied);
                }
            });
        }
    });
    drop(installer);
    remove_unused_packages(session)
}

fn apply_one(
    session: &AdminSession,
    installer: &Installer,
    step: Step,
    grants: &Terms,
) -> Result<Applied, Failure> {
    let Step {
        mut added,
        current,
        mut candidate,
        packages,
        may_lack_packages,
        ..
    } = step;
    let mut notes = std::mem::take(&mut candidate.notes);
    notes.append(&mut candidate.packages.notes);
    let requirements = &candidate.packages.requirements;
    let install = || -> Result<Lock, Failure> {
        let lock = match packages {
            Packages::Locked(lock) => lock,
            Packages::NotInLockFile => {
                return Err(Code::CHANGE_REFUSED.because("the lock file has none of them"));
            }
            Packages::ToResolve => {
                let (lock, left_out) = installer.resolve(requirements)?;
                notes.extend(left_out);
                lock
            }
        };
        if !lock.is_empty() {
            installer.build(&lock)?;
        }
        Ok(lock)
    };
    let (lock, packages_failure) = match install() {
        Ok(lock) => (Some(lock), None),
        Err(failure) if may_lack_packages => (None, Some(failure)),
        Err(failure) => return Err(failure),
    };
    added.packages = lock.as_ref().filter(|lock| !lock.is_empty()).map(Lock::id);
    let stored = Stored {
        needs: candidate.needs.clone(),
        requirements: requirements.clone(),
        lock,
    };
    let version = NewVersion {
        added,
        manifest: &candidate.manifest,
        manifest_path: &candidate.manifest_path,
        follows: current.as_ref(),
        grants,
    };
    let release = session.store_added(version, |to| {
        candidate.write(to, (&Stored::path(), &json::to_string(&stored)))
    })?;
    Ok(Applied {
        release,
        previous: current,
        packages: stored.requirements.names(),
        needs: stored.needs,
        packages_failure,
        suggested: candidate.packages.suggested,
        notes,
    })
}

/// Removes the environments that no version of any skill has.
pub fn remove_unused_packages(session: &AdminSession) -> Result<(), Failure> {
    packages::remove_unused(&session.supervisor.host, || {
        let releases = session.store.read_or_empty(|tx| tx.all_releases())?;
        let in_use = releases
            .into_iter()
            .filter_map(|release| release.added?.packages);
        Ok(BTreeSet::from_iter(in_use))
    })
}
