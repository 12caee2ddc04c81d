//! Whether this caller may make this call.

use super::call::Call;
use super::resolve::Resolved;
use crate::exec::Definition;
use crate::policy::access::ADMIN;
use crate::result::{Code, Failure};

/// A call that goes to a standby must be allowed for both skills.
pub fn all(call: &Call, resolved: &Resolved) -> Result<(), Failure> {
    let mut skills = resolved.primary.iter().chain([&resolved.skill]);
    skills.try_for_each(|skill| one(call, &skill.definition))
}

pub fn one(call: &Call, skill: &Definition) -> Result<(), Failure> {
    call.caller
        .require(skill.permissions(), &format!("call {}", skill.id()))?;
    call.caller
        .require(call.request.force.then_some(ADMIN), "force a call")?;
    if skill.manifest().confirm && !call.request.confirm {
        return Err(unconfirmed(skill.id()));
    }
    Ok(())
}

pub fn unconfirmed(subject: &str) -> Failure {
    Code::CONFIRMATION_REQUIRED
        .because(format!("{subject} must be confirmed for each call"))
        .suggest("If this call is what the user wants, repeat it with --confirm.")
}
