//! Serves `$SKILL_API` for one attempt. The pipeline answers each request, through a function that it hands down.

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::Receiver;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::broker::ApiRequest;
use crate::result::Denied;

const MAX_DENIED: usize = 32;

/// Makes the call that a skill asks for, and replies to the skill. The token cancels that call.
pub type AnswerApi<'a> =
    &'a (dyn Fn(ApiRequest, CancellationToken) -> BoxFuture<'a, NestedCall> + Sync);

/// What one of a skill's own calls adds to the skill's result.
pub struct NestedCall {
    /// The requested skill, if the calling skill is not allowed to call it.
    pub denied: Option<Denied>,
    /// Whether the nested call was refused for a nesting limit that the skill's parent calls may have used up.
    pub hit_inherited_limit: bool,
    /// Says so if the nested call changed the workspace.
    pub warning: Option<String>,
}

/// The sum of every [`NestedCall`] in one attempt.
#[derive(Default)]
pub struct NestedCalls {
    pub denied: Vec<Denied>,
    pub warnings: Vec<String>,
    pub hit_inherited_limit: bool,
}

/// Answers requests until `ended`, which cancels the calls that are still running. Returns when those are recorded.
/// No call gets time beyond `deadline`.
pub async fn serve(
    mut requests: Receiver<ApiRequest>,
    answer: AnswerApi<'_>,
    deadline: Option<Instant>,
    ended: &CancellationToken,
) -> NestedCalls {
    let mut running = FuturesUnordered::new();
    let mut calls = NestedCalls::default();
    loop {
        tokio::select! {
            biased;
            Some(call) = running.next() => calls.add(call),
            () = ended.cancelled(), if !ended.is_cancelled() => {}
            Some(mut request) = requests.recv(), if !ended.is_cancelled() => {
                if let Some(deadline) = deadline {
                    request.time_left = request.time_left.min(deadline - Instant::now());
                }
                running.push(answer(request, ended.clone()));
            }
            else => return calls,
        }
    }
}

impl NestedCalls {
    fn add(&mut self, call: NestedCall) {
        self.hit_inherited_limit |= call.hit_inherited_limit;
        self.warnings.extend(call.warning);
        if let Some(denied) = call.denied
            && self.denied.len() < MAX_DENIED
            && !self.denied.contains(&denied)
        {
            self.denied.push(denied);
        }
    }
}
