//! Decides whether a call fits beside those that are running.

use std::fmt;

use super::cores::{self, Load};
use super::demand::{Demand, ServerLimits};
use crate::base::share;

pub struct Running {
    pub demand: Demand,
    pub load: Load,
}

/// Why a call cannot start now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// All of this much is taken.
    Limit(Resource, u64),
    /// The caller has its share.
    Share(Resource),
    Cores,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    ServerCalls,
    SkillCalls,
    CallerCalls,
    Memory,
    Descriptors,
}

impl Resource {
    const ALL: [Self; 5] = [
        Self::ServerCalls,
        Self::SkillCalls,
        Self::CallerCalls,
        Self::Memory,
        Self::Descriptors,
    ];

    /// How much `call` takes of what `demand` asks for.
    fn taken_by(self, call: &Demand, demand: &Demand) -> u64 {
        match self {
            Self::ServerCalls => 1,
            Self::SkillCalls => (call.skill.key == demand.skill.key).into(),
            Self::CallerCalls => (call.caller == demand.caller).into(),
            Self::Memory => call.skill.memory,
            Self::Descriptors => call.skill.descriptors,
        }
    }

    fn capacity(self, demand: &Demand, limits: &ServerLimits) -> u64 {
        match self {
            Self::ServerCalls => limits.max_calls,
            Self::SkillCalls => demand.skill.max_calls,
            Self::CallerCalls => limits.max_caller_calls,
            Self::Memory => limits.memory,
            Self::Descriptors => limits.descriptors,
        }
    }
}

pub fn find<'a>(
    demand: &Demand,
    running: impl Iterator<Item = &'a Running> + Clone,
) -> Option<Obstacle> {
    let is_sibling = |call: &Running| call.demand.parent_permit == demand.parent_permit;
    let shares_parents_permit = demand.parent_permit.is_some() && !running.clone().any(is_sibling);
    let limits = if shares_parents_permit {
        &ServerLimits::NONE
    } else {
        &demand.limits
    };
    let mut used = [0u64; Resource::ALL.len()];
    let mut own = used;
    for Running { demand: call, .. } in running.clone() {
        let is_own = call.caller == demand.caller;
        for (index, resource) in Resource::ALL.into_iter().enumerate() {
            let taken = resource.taken_by(call, demand);
            used[index] = used[index].saturating_add(taken);
            if is_own {
                own[index] = own[index].saturating_add(taken);
            }
        }
    }
    let mut over_share = None;
    for (index, resource) in Resource::ALL.into_iter().enumerate() {
        let capacity = resource.capacity(demand, limits);
        let free = capacity.saturating_sub(used[index]);
        // One call may always run, or a skill with a large limit never would.
        if used[index] > 0 && resource.taken_by(demand, demand) > free {
            return Some(Obstacle::Limit(resource, capacity));
        }
        if is_shared(resource, demand) && !share::allows(own[index], free, capacity) {
            over_share = over_share.or(Some(Obstacle::Share(resource)));
        }
    }
    over_share.or_else(|| {
        let loads = running.map(|call| (&*call.demand.caller, call.load));
        let fits = cores::admits(demand.limits.cores?, &demand.caller, loads);
        (!fits).then_some(Obstacle::Cores)
    })
}

fn is_shared(resource: Resource, demand: &Demand) -> bool {
    match resource {
        Resource::CallerCalls => false,
        Resource::SkillCalls if demand.could_deadlock() => false,
        _ => demand.limits.is_shared,
    }
}

impl Demand {
    /// Whether the calls that hold the skill's permits could be waiting for this call's parent.
    pub fn could_deadlock(&self) -> bool {
        self.parent_permit.is_some() && self.skill.makes_calls
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let name = |resource| match resource {
            Resource::ServerCalls => "the server",
            Resource::SkillCalls => "the skill",
            Resource::CallerCalls => "the caller",
            Resource::Memory => "the server's memory",
            Resource::Descriptors => "the server's file descriptors",
        };
        match *self {
            Self::Limit(resource @ (Resource::Memory | Resource::Descriptors), _) => write!(
                formatter,
                "the calls that are running may need all of {}",
                name(resource)
            ),
            Self::Limit(resource, limit) => write!(
                formatter,
                "{} already has its limit of {limit} calls running",
                name(resource)
            ),
            Self::Share(resource) => write!(
                formatter,
                "the caller's running calls already have its share of {}",
                name(resource)
            ),
            Self::Cores => formatter.write_str("the calls that are running keep every core busy"),
        }
    }
}
