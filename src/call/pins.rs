//! The versions that a flow starts with, for all of its steps and those of the flows among them.

use std::collections::BTreeMap;
use std::sync::Arc;

use semver::Version;

use super::progress::Call;
use super::{Request, Sandbox};
use crate::failure::{Code, Failure};
use crate::skill::plan::Callee;
use crate::skill::{Grants, Skill, Work};

const MAX_PINS: usize = 256;

/// By the name that a step has for it.
#[derive(Debug, Default)]
pub struct Pins(BTreeMap<String, Arc<Skill>>);

impl Pins {
    pub fn get(&self, name: &str) -> Option<&Arc<Skill>> {
        self.0.get(name)
    }

    pub fn versions(&self) -> BTreeMap<String, Version> {
        self.0
            .iter()
            .map(|(name, skill)| (name.clone(), skill.source.manifest.version.0.clone()))
            .collect()
    }

    /// The id of one whose calls must be confirmed.
    pub fn to_confirm(&self) -> Option<&str> {
        self.0
            .values()
            .find(|skill| skill.source.manifest.confirm)
            .map(|skill| skill.id())
    }
}

impl Sandbox {
    /// Loads each, so that a flow does not begin what it could not finish. `earlier` are those of a run that was cut off.
    pub(super) fn pin(
        &self,
        flow: &Skill,
        call: &Call,
        earlier: &BTreeMap<String, Version>,
    ) -> Result<Pins, Failure> {
        let (mut pins, mut names) = (Pins::default(), Vec::new());
        let request = Request {
            confirm: call.request.confirm,
            canary: call.request.canary,
            ..call.child(flow)
        };
        published_steps(flow, &mut names);
        while let Some(name) = names.pop() {
            if pins.0.contains_key(&name) {
                continue;
            } else if pins.0.len() == MAX_PINS {
                return Err(Code::CALL_LIMIT.because(format!(
                    "a flow and the flows in it can name {MAX_PINS} skills at most"
                )));
            }
            let id = name.split('@').next().unwrap_or_default();
            let wanted = earlier
                .get(&name)
                .map_or(name.clone(), |version| format!("{id}@{version}"));
            let mut trial = Call {
                caller: call.caller.clone(),
                ..Call::new(&request, call.cancel.clone())
            };
            let skill = wanted
                .try_into()
                .map_err(|reason: String| Code::SKILL_NOT_FOUND.because(reason))
                .and_then(|wanted| self.named(&wanted, &Grants::new(), &mut trial));
            let skill = skill.map_err(|failure| Failure {
                message: format!(
                    "{} has a step that calls {name}: {}",
                    flow.id(),
                    failure.message
                ),
                ..failure
            })?;
            published_steps(&skill, &mut names);
            pins.0.insert(name, skill);
        }
        Ok(pins)
    }
}

fn published_steps(skill: &Skill, names: &mut Vec<String>) {
    let (Some(plan), Work::Flow(flow)) = (&skill.source.plan, &skill.work) else {
        return;
    };
    for action in plan.actions() {
        if let Callee::Published(name) = &action.skill.value {
            names.push(name.to_string());
        }
    }
    flow.parts
        .values()
        .for_each(|part| published_steps(part, names));
}
