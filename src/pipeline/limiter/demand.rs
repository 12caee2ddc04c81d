//! What a call asks the limiter for, and the limits that it is held to.

use std::time::Duration;

use crate::base::limits::Limit;
use crate::base::units::Rate;
use crate::config::serve::Serve;
use crate::exec::{Activity, Definition};
use crate::pipeline::capacity::Capacity;

/// The supervisor's descriptors for one running program, at most, but for its devices and its network.
const PROGRAM_DESCRIPTORS: u64 = 8;

pub type PermitId = u64;

/// The limits under `[serve]` in `config.toml`, and those of the host. Outside a server they are [`Self::NONE`].
#[derive(Clone, Copy)]
pub struct ServerLimits {
    /// Whether there may be several callers, of whom each gets only a share.
    pub is_shared: bool,
    pub cores: Option<usize>,
    pub max_calls: u64,
    pub memory: u64,
    pub descriptors: u64,
    pub rate: Option<Rate>,
    pub max_caller_calls: u64,
    pub caller_rate: Option<Rate>,
    pub queue: u64,
    pub queue_timeout: Duration,
}

impl ServerLimits {
    pub const NONE: Self = Self {
        is_shared: false,
        cores: None,
        max_calls: u64::MAX,
        memory: u64::MAX,
        descriptors: u64::MAX,
        rate: None,
        max_caller_calls: u64::MAX,
        caller_rate: None,
        queue: 0,
        queue_timeout: Duration::ZERO,
    };

    pub fn new(serve: &Serve, capacity: &Capacity) -> Self {
        Self {
            is_shared: true,
            cores: Some(capacity.cores),
            max_calls: serve.concurrency.get().into(),
            memory: serve.memory.unwrap_or(capacity.machine_memory / 4 * 3),
            descriptors: capacity.call_descriptors,
            rate: serve.rate,
            max_caller_calls: serve
                .caller
                .concurrency
                .map_or(u64::MAX, |limit| limit.get().into()),
            caller_rate: serve.caller.rate,
            queue: serve.queue as u64,
            queue_timeout: serve.queue_wait,
        }
    }
}

#[derive(Clone)]
pub struct Demand {
    pub skill: SkillDemand,
    /// A token is one caller, whichever users it acts for.
    pub caller: String,
    pub limits: ServerLimits,
    pub parent_permit: Option<PermitId>,
    /// An undo must get its try, so no rate applies to it.
    pub is_undo: bool,
    pub activity: Activity,
}

/// The part of a demand that is the same for each call of a skill.
#[derive(Clone)]
pub struct SkillDemand {
    pub key: String,
    pub max_calls: u64,
    pub rate: Option<Rate>,
    pub memory: u64,
    pub descriptors: u64,
    pub makes_calls: bool,
}

impl SkillDemand {
    pub fn of(skill: &Definition) -> Self {
        let granted = &skill.granted;
        let limits = &granted.limits;
        // Each of a program's connections has a socket on either side of the broker.
        let network = match granted.egress_ports() {
            0 => 0,
            _ => limits.amount(Limit::Connections).saturating_mul(2),
        };
        let descriptors = PROGRAM_DESCRIPTORS + granted.devices.len() as u64;
        Self {
            key: skill.health_key().to_string_lossy().into(),
            max_calls: limits.amount(Limit::Concurrency),
            rate: limits.rate,
            memory: limits.amount(Limit::Memory),
            descriptors: descriptors.saturating_add(network),
            makes_calls: skill.is_flow() || granted.api,
        }
    }
}
