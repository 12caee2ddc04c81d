//! Decides what `sync` would do to make this machine match a lock file.

use std::collections::BTreeMap;

use super::address;
use super::listed::Listed;
use super::lock_file::Locked;
use super::plan::{Packages, Plan, Planner, Selection, Step};
use super::stored::Stored;
use crate::base::text;
use crate::result::{Code, Failure};
use crate::store::Added;

impl Planner<'_> {
    /// How this machine differs from `locked`, in a sentence that begins with the skill's id. Nothing is fetched.
    pub fn difference(&self, Locked { added: wanted, .. }: &Locked) -> Option<String> {
        let release = self
            .taken
            .0
            .get(&wanted.name)
            .filter(|release| !release.deprecated);
        let Some((release, added)) =
            release.and_then(|release| Some((release, release.added.as_ref()?)))
        else {
            return Some(format!("{} is not added", wanted.name));
        };
        let what = if added.digest != wanted.digest {
            "has other files"
        } else if added.packages != wanted.packages || added.with != wanted.with {
            "has other packages"
        } else if added.origin != wanted.origin
            || added.commit != wanted.commit
            || added.path != wanted.path
        {
            "is from another source or commit"
        } else if !self.is_usable(release) {
            "has files or packages that are missing or damaged"
        } else {
            return None;
        };
        Some(format!("{} {what}", wanted.name))
    }

    /// The ids of the added skills that the lock file lacks.
    pub fn extra(&self, locked: &[Locked]) -> Vec<String> {
        let names = self.taken.added().map(|(_, added)| added.name.clone());
        names
            .filter(|name| locked.iter().all(|skill| skill.added.name != *name))
            .collect()
    }

    pub fn sync(&self, locked: &[Locked]) -> Plan {
        let mut plan = Plan::default();
        let mut by_commit = BTreeMap::<_, Vec<_>>::new();
        for skill in locked {
            match self.difference(skill) {
                Some(_) => by_commit
                    .entry((&skill.added.origin, &skill.added.commit))
                    .or_default()
                    .push(skill),
                None => plan
                    .unchanged
                    .extend(self.taken.0.get(&skill.added.name).cloned()),
            }
        }
        for ((origin, commit), skills) in by_commit {
            match self.list(origin, commit.as_deref()) {
                Ok(mut listed) => {
                    for skill in skills {
                        match self.locked_step(skill, &mut listed, &plan) {
                            Ok(step) => plan.steps.push(step),
                            Err(failure) => plan.refused.push((skill.added.name.clone(), failure)),
                        }
                    }
                }
                Err(failure) => {
                    let names = Vec::from_iter(skills.iter().map(|skill| skill.added.name.clone()));
                    plan.refused.push((text::some_of(&names), failure));
                }
            }
        }
        plan
    }

    fn locked_step(
        &self,
        Locked {
            added: wanted,
            lock,
        }: &Locked,
        listed: &mut Listed,
        plan: &Plan,
    ) -> Result<Step, Failure> {
        let selection = Selection {
            with: wanted.with.clone(),
            ..Selection::default()
        };
        let mut step = self.step(
            listed.take(wanted)?,
            &wanted.origin,
            &listed.commit,
            &selection,
            plan,
        )?;
        if step.added.digest != wanted.digest {
            return Err(Code::CHANGE_REFUSED
                .because(format!(
                    "its files in {} are not those that were locked",
                    wanted.origin.source
                ))
                .suggest(
                    "If that change is meant, `sandbox add` it, and write the lock file again.",
                ));
        }
        step.added = Added {
            scripts: step.added.scripts,
            ..wanted.clone()
        };
        let is_incomplete =
            lock.is_empty() && !step.candidate.packages.requirements.names().is_empty();
        step.may_lack_packages = is_incomplete;
        step.packages = if is_incomplete {
            Packages::NotInLockFile
        } else {
            Packages::Locked(lock.clone())
        };

        // A lock file can name any package, whatever the skill asks for.
        let stored = step
            .current
            .as_ref()
            .and_then(|current| Stored::read(self.session, current).ok());
        let had = stored
            .and_then(|stored| stored.lock)
            .unwrap_or_default()
            .pins();
        let new = Vec::from_iter(lock.pins().difference(&had).cloned());
        if !new.is_empty() {
            let line = format!("The lock file gives it {}.", new.join(", "));
            step.candidate.notes.push(line.clone());
            step.changes.push(line);
        }
        if let Some(before) = step
            .current
            .as_ref()
            .and_then(|current| current.added.as_ref())
        {
            if before.packages != wanted.packages && new.is_empty() {
                step.changes.push(
                    "It would lose packages, or get other files of the same versions.".into(),
                );
            }
            if before.origin != wanted.origin {
                step.changes.push(format!(
                    "Its updates would come from {}.",
                    address::arguments(&wanted.origin, &wanted.origin.under)
                ));
            }
        }
        // A lock file is meant to be followed. Only where a change would come into grants is the operator asked.
        if self.grants_of(&step).is_empty() {
            step.changes.clear();
        }
        Ok(step)
    }

    /// The flags for what the skill is granted now, and so would keep.
    pub fn grants_of(&self, step: &Step) -> Vec<String> {
        let Some(current) = &step.current else {
            return Vec::new();
        };
        let mut flags = current.terms.grants.flags();
        if let Ok(config) = self.session.supervisor.host.config() {
            flags.extend(
                config
                    .settings_of_release(&step.candidate.id)
                    .into_iter()
                    .flat_map(|settings| settings.flags()),
            );
        }
        flags
    }
}
