//! Fixes the versions that a flow runs with, before its first step.

use std::collections::BTreeMap;

use semver::Version;

use super::call::Call;
use super::nesting::Pins;
use crate::base::id::SkillName;
use crate::exec::Warmup;
use crate::manifest::plan::Callee;
use crate::policy::Grants;
use crate::registry::{Lookup, Skill, Work};
use crate::result::{Code, Failure};

const MAX_PINS: usize = 256;

/// Loads each published skill that the flow can reach, so that the flow does not begin what it could not finish.
/// `earlier` has the versions of a run that was cut off.
pub async fn pin(
    call: &Call<'_>,
    flow: &Skill,
    earlier: &BTreeMap<String, Version>,
) -> Result<Pins, Failure> {
    let mut pins = Pins::new();
    let mut names = Vec::new();
    add_published_steps(flow, &mut names);
    while let Some(name) = names.pop() {
        if pins.contains_key(&name) {
            continue;
        } else if pins.len() == MAX_PINS {
            return Err(Code::CALL_LIMIT.because(format!(
                "a flow and the flows in it can name {MAX_PINS} skills at most"
            )));
        }
        let id = name.split('@').next().unwrap_or_default();
        let wanted = earlier
            .get(&name)
            .map_or(name.clone(), |version| format!("{id}@{version}"));
        let skill = load(call, wanted).await.map_err(|failure| Failure {
            message: format!(
                "{} has a step that calls {name}: {}",
                flow.id(),
                failure.message
            ),
            ..failure
        })?;
        add_published_steps(&skill, &mut names);
        pins.insert(name, skill);
    }
    Ok(pins)
}

pub fn versions(pins: &Pins) -> BTreeMap<String, Version> {
    pins.iter()
        .map(|(name, skill)| (name.clone(), skill.definition.version().clone()))
        .collect()
}

async fn load(call: &Call<'_>, name: String) -> Result<Skill, Failure> {
    let name = SkillName::try_from(name).map_err(|reason| Code::SKILL_NOT_FOUND.because(reason))?;
    // A flow may call few of its steps, so no sandbox is built yet.
    let lookup = Lookup {
        pinned: None,
        warmup: Warmup::OnFirstCall,
        ..call.lookup(name, Grants::new())
    };
    call.supervisor
        .registry
        .resolve(call.supervisor.store()?, lookup)
        .await
        .skill
}

fn add_published_steps(skill: &Skill, names: &mut Vec<String>) {
    let (Some(plan), Work::Flow(flow)) = (&skill.definition.source.plan, &*skill.work) else {
        return;
    };
    for action in plan.actions() {
        if let Callee::Published(name) = &action.skill.value {
            names.push(name.to_string());
        }
    }
    for own in flow.own_skills.values() {
        add_published_steps(own, names);
    }
}
