//! Decides what `add` and `update` would do. Nothing is changed yet.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::candidate::{Candidate, Exclusions, Named};
use super::fetch::Downloads;
use super::listed::Listed;
use super::names::{self, Taken, without_separators};
use super::stored::Stored;
use super::{address, changes};
use crate::admin::AdminSession;
use crate::base::id::SkillId;
use crate::base::text;
use crate::bundle;
use crate::exec;
use crate::packages::{self, Lock};
use crate::policy::Grants;
use crate::result::{Code, Failure};
use crate::store::{Added, Origin, Release};

/// It holds the fetched files, so it must outlive its plans.
pub struct Planner<'a> {
    pub(super) session: &'a AdminSession<'a>,
    pub(super) taken: Taken,
    downloads: Downloads,
    exclusions: Exclusions,
    /// Tells the operator what is happening.
    say: &'a dyn Fn(&str),
}

#[derive(Default)]
pub struct Selection {
    /// The skills to take. If there is none, all are.
    pub names: Vec<String>,
    /// Packages to give them, beside those that they ask for and those that they were given before.
    pub with: Vec<String>,
    /// Packages that they were given before, and are not to have.
    pub without: Vec<String>,
    /// Whether to choose the packages' versions again, though the requirements are the same.
    pub resolves_again: bool,
}

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The skills that are as they should be.
    pub unchanged: Vec<Release>,
    /// The skills that cannot be taken, each with its id or its path.
    pub refused: Vec<(String, Failure)>,
    pub notes: Vec<String>,
}

/// One skill to store, and to make stable.
pub struct Step {
    pub added: Added,
    /// The version that it follows.
    pub current: Option<Release>,
    /// How it differs from that version. The operator must agree to these.
    pub changes: Vec<String>,
    pub(super) candidate: Candidate,
    pub(super) packages: Packages,
    /// Whether it is stored even if its packages cannot be installed. A version that works is not given up for that.
    pub(super) may_lack_packages: bool,
}

/// Which packages a step installs.
pub(super) enum Packages {
    ToResolve,
    Locked(Lock),
    /// The skill wants some, and the lock file that it comes from has none.
    NotInLockFile,
}

impl<'a> Planner<'a> {
    pub fn new(session: &'a AdminSession<'a>, say: &'a dyn Fn(&str)) -> Result<Self, Failure> {
        session.require_admin("add skills")?;
        session.store.check()?;
        let on_wait = || say("Waiting for another add, update or sync to end");
        let downloads = Downloads::open(session.store.folder(), on_wait)?;
        let private = session.supervisor.host.private_folders();
        Ok(Self {
            session,
            taken: Taken::read(session)?,
            downloads,
            exclusions: Exclusions {
                private: private.iter().map(|path| exec::resolve(path)).collect(),
                hidden: Grants::new().decide_without_manifest()?.protected.hidden,
            },
            say,
        })
    }

    pub fn add(&self, origin: &Origin, selection: &Selection) -> Result<Plan, Failure> {
        let mut listed = self.list(origin, None)?;
        if listed.skills.is_empty() && listed.broken.is_empty() {
            let failure = Code::SKILL_NOT_FOUND.because(format!(
                "{} holds no SKILL.md, skill.toml or flow.yaml",
                origin.source
            ));
            return Err(listed
                .notes
                .pop()
                .into_iter()
                .fold(failure, Failure::suggest));
        }
        if !selection.names.is_empty() {
            listed.keep_only(&selection.names, origin)?;
        }
        // Of several with one name, the one that was added before keeps it.
        listed.skills.sort_by_key(|skill| {
            self.added(&skill.id)
                .is_none_or(|added| added.path != skill.path)
        });

        let mut plan = Plan {
            refused: listed.broken,
            notes: listed.notes,
            ..Plan::default()
        };
        let mut first_of = BTreeMap::<String, (String, String)>::new();
        for skill in listed.skills {
            let label = skill.id.to_string();
            let step = self
                .step(skill, origin, &listed.commit, selection, &plan)
                .and_then(|step| {
                    let Added {
                        name, path, digest, ..
                    } = &step.added;
                    check_has_not_moved(&step, &listed.top)?;
                    let first = first_of.entry(without_separators(name));
                    match first.or_insert_with(|| (path.clone(), digest.clone())) {
                        (first, _) if first == path && !plan.has(name) => Ok(Some(step)),
                        (first, same) if first != path && same == digest => Ok(None),
                        (first, _) => Err(names::refusal(
                            &format!(
                                "{path:?} and {first:?} have that name, and the latter keeps it"
                            ),
                            origin,
                            path,
                        )),
                    }
                });
            match step {
                Ok(Some(mut step)) => {
                    if step
                        .current
                        .as_ref()
                        .is_some_and(|current| current.deprecated)
                    {
                        step.changes
                            .push("It is deprecated, and would be in use again.".into());
                    }
                    self.schedule(step, &mut plan);
                }
                Ok(None) => {}
                Err(failure) => plan.refused.push((label, failure)),
            }
        }
        Ok(plan)
    }

    /// Each source is fetched once. One that cannot be does not stop the others.
    pub fn update(&self, selection: &Selection) -> Result<Plan, Failure> {
        let mut by_origin = BTreeMap::<_, Vec<_>>::new();
        for added in self.to_update(&selection.names)? {
            by_origin.entry(&added.origin).or_default().push(added);
        }
        let mut plan = Plan::default();
        for (origin, wanted) in by_origin {
            let mut listed = match self.list(origin, None) {
                Ok(listed) => listed,
                Err(failure) => {
                    let names = Vec::from_iter(wanted.iter().map(|added| added.name.clone()));
                    plan.refused.push((text::some_of(&names), failure));
                    continue;
                }
            };
            for added in wanted {
                let step = listed
                    .take(added)
                    .and_then(|skill| self.step(skill, origin, &listed.commit, selection, &plan));
                match step {
                    Ok(step) => self.schedule(step, &mut plan),
                    Err(failure) => plan.refused.push((added.name.clone(), failure)),
                }
            }
            let others = listed
                .skills
                .iter()
                .filter(|skill| self.added(&skill.id).is_none());
            let others = Vec::from_iter(others.map(|skill| skill.id.to_string()));
            if selection.names.is_empty() && !others.is_empty() {
                plan.notes.push(format!(
                    "{} has skills that are not added: {}",
                    origin.source,
                    text::some_of(&others)
                ));
            }
        }
        Ok(plan)
    }

    fn to_update(&self, names: &[String]) -> Result<Vec<&Added>, Failure> {
        let all = self.taken.added().map(|(_, added)| added);
        let all =
            Vec::from_iter(all.filter(|added| names.is_empty() || names.contains(&added.name)));
        match names
            .iter()
            .find(|name| all.iter().all(|added| added.name != **name))
        {
            None => Ok(all),
            Some(name)
                if self
                    .taken
                    .0
                    .get(name)
                    .is_some_and(|release| release.deprecated) =>
            {
                Err(Code::SKILL_NOT_FOUND
                    .because(format!("{name} is deprecated"))
                    .suggest(format!("To have it back: sandbox deprecate --undo {name}")))
            }
            Some(name) => {
                let hint =
                    text::did_you_mean(name, self.taken.added().map(|(_, added)| &*added.name));
                Err(Code::SKILL_NOT_FOUND
                    .because(format!("no added skill is called {name:?}{hint}")))
            }
        }
    }

    fn added(&self, id: &SkillId) -> Option<&Added> {
        self.taken.0.get(id.as_str())?.added.as_ref()
    }

    pub(super) fn list(&self, origin: &Origin, commit: Option<&str>) -> Result<Listed, Failure> {
        let verb = if bundle::is_bundle(origin.source.as_ref()) {
            "Unpacking"
        } else if origin.source.starts_with('/') {
            "Reading the folder"
        } else {
            "Fetching"
        };
        (self.say)(&format!(
            "{verb} {}",
            address::arguments(origin, &origin.under)
        ));
        Listed::read(
            self.downloads.fetch(origin, commit)?,
            origin,
            &self.exclusions.private,
        )
    }

    pub(super) fn step(
        &self,
        skill: Named,
        origin: &Origin,
        commit: &Option<String>,
        selection: &Selection,
        plan: &Plan,
    ) -> Result<Step, Failure> {
        let before = self.added(&skill.id);
        let with = selection.packages_after(before.map_or(&[], |added| &added.with))?;
        let config = self.session.supervisor.host.config()?;
        let candidate = skill.read_rest(&with, &self.exclusions, &config.trust)?;
        let added = Added {
            name: candidate.id.to_string(),
            origin: origin.clone(),
            commit: commit.clone(),
            path: candidate.path.clone(),
            digest: candidate.contents.digest(),
            scripts: candidate.scripts.clone(),
            with,
            packages: None,
        };
        let current =
            self.taken
                .claim(&added, plan.steps.iter().map(|step| &step.added), &config)?;
        let changes = match (current, before) {
            (Some(current), Some(before)) if before.digest != added.digest => {
                changes::describe(self.session, current, &candidate)
            }
            _ => Vec::new(),
        };
        let stored = current.and_then(|release| Stored::read(self.session, release).ok());
        let may_lack_packages =
            current.is_none() || stored.as_ref().is_some_and(|stored| stored.lock.is_none());
        let is_resolved = |stored: &Stored| {
            stored.requirements == candidate.packages.requirements && !selection.resolves_again
        };
        let lock = stored.filter(is_resolved).and_then(|stored| stored.lock);
        let packages = lock.map_or(Packages::ToResolve, Packages::Locked);
        Ok(Step {
            added,
            current: current.cloned(),
            changes,
            candidate,
            packages,
            may_lack_packages,
        })
    }

    /// A skill whose files are the same needs a step all the same if it must be restored, or is to follow another branch.
    fn schedule(&self, step: Step, plan: &mut Plan) {
        let is_same = |release: &&Release| {
            let is_same = |before: &Added| {
                before.digest == step.added.digest
                    && before.origin == step.added.origin
                    && before.path == step.added.path
            };
            release.added.as_ref().is_some_and(is_same)
                && matches!(step.packages, Packages::Locked(_))
                && self.is_usable(release)
        };
        match step.current.as_ref().filter(is_same) {
            Some(release) => plan.unchanged.push(release.clone()),
            None => plan.steps.push(step),
        }
    }

    pub(super) fn is_usable(&self, release: &Release) -> bool {
        let mut packages = release.added.iter().flat_map(|added| &added.packages);
        !release.deprecated
            && self.session.store.check_files(release).is_ok()
            && packages.all(|id| packages::is_built(&self.session.supervisor.host, id))
    }
}

impl Selection {
    /// The packages that the operator has then named for a skill, for which they had named `before`.
    fn packages_after(&self, before: &[String]) -> Result<Vec<String>, Failure> {
        if let Some(absent) = self
            .without
            .iter()
            .find(|package| !before.contains(package))
        {
            let had = if before.is_empty() {
                "none".into()
            } else {
                before.join(", ")
            };
            return Err(Code::CHANGE_REFUSED.because(format!(
                "--without takes a package as --with gave it, and {absent:?} is not one of: {had}"
            )));
        }
        let kept = before
            .iter()
            .filter(|package| !self.without.contains(package));
        Ok(BTreeSet::from_iter(kept.chain(&self.with).cloned())
            .into_iter()
            .collect())
    }
}

impl Plan {
    fn has(&self, name: &str) -> bool {
        self.steps.iter().any(|step| step.added.name == name)
            || self
                .unchanged
                .iter()
                .any(|release| release.skill_id == name)
    }
}

/// Another folder of the same source does not get a skill's name, and with it its grants, while the first is there.
fn check_has_not_moved(step: &Step, top: &Path) -> Result<(), Failure> {
    let Added {
        name, origin, path, ..
    } = &step.added;
    let Some(before) = step
        .current
        .as_ref()
        .and_then(|release| release.added.as_ref())
    else {
        return Ok(());
    };
    let was_searched = Path::new(&before.path).starts_with(&origin.under);
    let is_elsewhere = address::is_same_source(&before.origin, origin) && before.path != *path;
    if is_elsewhere
        && (!was_searched || top.join(&before.path).join("SKILL.md").exists())
        && before.digest != step.added.digest
    {
        let reason = format!(
            "the name {name} is taken by {:?} of the same source",
            before.path
        );
        return Err(names::refusal(&reason, origin, path));
    }
    Ok(())
}
