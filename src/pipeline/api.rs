//! The calls that a skill makes through `$SKILL_API`, while it runs.

use tokio_util::sync::CancellationToken;

use super::call::Call;
use super::dispatch;
use super::limiter::PermitId;
use super::request::{Request, Target};
use crate::base::id::SkillName;
use crate::base::text;
use crate::broker::ApiRequest;
use crate::exec::process::missing;
use crate::exec::{Definition, NestedCall};
use crate::result::{CallResult, Code, Denied, Failure};
use crate::store::key_of;

/// Makes the call that `skill` asks for in `api_request`, and replies to it.
pub async fn answer(
    call: &Call<'_>,
    skill: &Definition,
    permit: PermitId,
    api_request: ApiRequest,
    cancel: CancellationToken,
) -> NestedCall {
    let mut request = call.child(skill, Some(permit));
    request.nesting.end_within(Some(api_request.time_left));
    let (target, denied) = match dispatch::read(&api_request.headers, &api_request.body) {
        Err(refusal) => (Target::Refused(None, refusal), None),
        Ok((
            name,
            Request {
                input,
                key,
                confirm,
                ..
            },
        )) => {
            request.input = input;
            // Idempotency keys are scoped to the calling skill, so that it can neither read nor block its caller's
            // calls.
            request.key = key.map(|key| key_of(&(skill.identity(), key)));
            request.confirm = confirm && call.request.confirm;
            allowed_target(skill, name)
        }
    };
    let result = call.make(target, &request, cancel).await;
    let is_nested = call.request.nesting.parent_permit.is_some();
    let hit_inherited_limit =
        is_nested && result.is_any(&[Code::CALL_LIMIT, Code::CALL_CYCLE_DETECTED]);
    let warning = result.changes_warning();
    let _ = api_request
        .reply
        .send(dispatch::response(&without_admin_details(result)));
    NestedCall {
        denied,
        hit_inherited_limit,
        warning,
    }
}

/// A skill may call only those that its manifest lists. Any other is refused, and noted in the skill's own result.
fn allowed_target(skill: &Definition, name: String) -> (Target, Option<Denied>) {
    let refused = |failure: Failure| Target::Refused(None, failure);
    let id = match SkillName::try_from(name.clone()) {
        Ok(name) => name.id,
        Err(reason) => return (refused(Code::SKILL_NOT_FOUND.because(reason)), None),
    };
    if skill.manifest().needs.skills().any(|needed| *needed == id) {
        return (Target::name(name), None);
    }
    let failure = Code::PERMISSION_DENIED
        .because(format!("{} may not call {id}", skill.id()))
        .suggest(format!(
            "List it under needs.skills, and pass --allow-skill {}",
            text::shell_word(id.as_str())
        ));
    let denied = Denied {
        kind: "skill".into(),
        name: id.to_string(),
        flag: None,
    };
    (refused(failure), Some(denied))
}

/// Leaves out what only an admin may see. A skill is no admin, whoever its caller is, and nor is an output.
pub fn without_admin_details(mut result: CallResult) -> CallResult {
    result.stderr.clear();
    result.warnings.clear();
    result.denied.retain(|denied| denied.kind != missing::FILE);
    if let Some(fallback) = &mut result.fallback {
        fallback.alert = None;
    }
    result
}
