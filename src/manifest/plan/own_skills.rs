//! The rules for a flow's own skills: those that its steps name by a path in its folder.

use std::collections::BTreeSet;

use crate::base::limits::Limit;
use crate::manifest::skill_toml::Manifest;

const MAX_SKILLS: usize = 100;
const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 4;
const MAX_NEEDS: usize = 256;

/// Bounds the work of reading a flow's own skills. The flows that are nested in it share the same budget.
#[derive(Default)]
pub struct Budget {
    skills: usize,
    bytes: usize,
}

impl Budget {
    /// Counts one more skill, which is nested in `depth` flows, before it is read.
    pub fn admit(&mut self, depth: usize) -> Result<(), String> {
        self.skills += 1;
        if self.skills > MAX_SKILLS || self.bytes > MAX_BYTES || depth > MAX_DEPTH {
            return Err(format!(
                "a flow can have {MAX_SKILLS} skills of its own, in {MAX_DEPTH} levels and 1MiB of manifests"
            ));
        }
        Ok(())
    }

    /// Counts a manifest's `bytes`. `None` is a manifest that did not load, which may have been as slow to read as any.
    pub fn charge(&mut self, bytes: Option<usize>) {
        self.bytes += bytes.unwrap_or(MAX_BYTES / 4);
    }
}

pub fn check_needs(skill: &Manifest) -> Result<(), String> {
    if skill.needs.count() > MAX_NEEDS {
        return Err(format!("it has more than {MAX_NEEDS} needs"));
    }
    Ok(())
}

/// Makes `flow` ask for all that its own `skill` asks for.
pub fn merge(flow: &mut Manifest, skill: &Manifest) {
    flow.needs.add(&skill.needs);
    flow.errors.extend(skill.errors.clone());
    flow.confirm |= skill.confirm;
    let effects = BTreeSet::from_iter(flow.side_effects.iter().chain(&skill.side_effects).cloned());
    flow.side_effects = Vec::from_iter(effects);
    for (limit, amount) in skill.limits.iter() {
        if limit != Limit::Concurrency {
            flow.limits
                .set(limit, amount.max(flow.limits.amount(limit)));
        }
    }
}
