//! Resolves a call's target to a loaded skill, or to that skill's standby.

use std::time::Instant;

use super::call::Call;
use super::report::Subject;
use super::request::{Purpose, Target};
use crate::base::id::{SkillName, VersionSelector};
use crate::exec::Definition;
use crate::manifest::SkillLabel;
use crate::registry::{Choice, Lookup, Resolution, Skill};
use crate::result::{Code, Failure};

pub struct Resolved {
    /// The skill that takes the call.
    pub skill: Skill,
    /// The skill that was asked for, if `skill` is its standby.
    pub primary: Option<Skill>,
    pub at: Instant,
}

impl Resolved {
    fn new(skill: Skill, primary: Option<Skill>) -> Self {
        Self {
            skill,
            primary,
            at: Instant::now(),
        }
    }

    /// The skill that was asked for. Claims and rules are this one's, so that a standby's calls count as its primary's.
    pub fn requested(&self) -> &Definition {
        &self.primary.as_ref().unwrap_or(&self.skill).definition
    }
}

/// The subject is returned even if the call is refused, so that its record says who asked for what. Nothing is loaded
/// for a caller who is not `authenticated`.
pub async fn resolve(
    call: &Call<'_>,
    target: Target,
    authenticated: Result<(), Failure>,
) -> (Subject, Result<Resolved, Failure>) {
    let is_command = matches!(target, Target::Command(..));
    match target {
        Target::Loaded(skill) => {
            let named = SkillLabel {
                id: skill.id().into(),
                ..skill.definition.source.label()
            };
            (
                subject_of(named),
                authenticated.map(|()| Resolved::new(skill, None)),
            )
        }
        Target::Refused(named, refusal) => (
            named.map(subject_of).unwrap_or_default(),
            authenticated.and(Err(refusal)),
        ),
        Target::Name(written, flags) | Target::Command(written, flags) => {
            let name = SkillName::try_from(written).map_err(|reason| {
                Code::SKILL_NOT_FOUND
                    .because(reason)
                    .suggest("For a folder, write its path with a slash, as in ./NAME")
            });
            let mut subject = Subject {
                skill_id: name.as_ref().ok().map(|name| name.id.to_string()),
                ..Subject::default()
            };
            let resolved = match authenticated.and(name) {
                Ok(name) => {
                    let lookup = Lookup {
                        is_command,
                        ..call.lookup(name, flags)
                    };
                    by_name(call, lookup, &mut subject).await
                }
                Err(refusal) => Err(refusal),
            };
            (subject, resolved)
        }
    }
}

fn subject_of(named: SkillLabel) -> Subject {
    Subject {
        choice: Choice::of_path(&named),
        skill_id: Some(named.id),
        standby_for: None,
    }
}

async fn by_name(
    call: &Call<'_>,
    lookup: Lookup,
    subject: &mut Subject,
) -> Result<Resolved, Failure> {
    let registry = &call.supervisor.registry;
    let store = call.supervisor.store()?;
    let name = lookup.name.clone();
    let flags = lookup.flags.clone();
    let Resolution { choice, skill } = registry.resolve(store, lookup).await;
    subject.choice = choice;
    let skill = skill?;
    let Some(standby) = standby(call, &name, &skill.definition) else {
        return Ok(Resolved::new(skill, None));
    };
    call.caller
        .require(skill.definition.permissions(), &format!("call {}", name.id))?;
    subject.standby_for = subject.skill_id.replace(standby.id.to_string());
    let Resolution {
        mut choice,
        skill: standby,
    } = registry.resolve(store, call.lookup(standby, flags)).await;
    choice.version = choice.version.or(subject.choice.version.take());
    subject.choice = choice;
    Ok(Resolved::new(standby?, Some(skill)))
}

/// Only an ordinary call for the stable version goes to a standby. A flow keeps the versions that it began with.
fn standby(call: &Call, name: &SkillName, skill: &Definition) -> Option<SkillName> {
    let request = call.request;
    if name.selector != VersionSelector::Stable
        || request.purpose != Purpose::Ordinary
        || request.nesting.pins.is_some()
        || skill.manifest().is_callers_code
    {
        return None;
    }
    call.supervisor
        .registry
        .standbys
        .get(name.id.as_str(), &skill.version().to_string())
}
