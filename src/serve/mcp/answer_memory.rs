//! What a tool's answer takes of the server's memory budget.

use std::time::Duration;

use crate::base::memory::Reservation;
use crate::pipeline::memory::result_length;
use crate::result::CallResult;

/// How long a session keeps an answer, for a client that has lost its stream and resumes it.
pub const RESUME_TIME: Duration = Duration::from_secs(10);
/// The MCP library takes structured content only as a tree, in which a value or a key takes up to this much.
const TREE_BYTES_PER_NODE: usize = 200;
/// For the rest of the result, which is a tree too.
const META_BYTES: usize = 8 << 10;

/// Waits for the memory of the answer that will be made of `result`: its text, and its structured content.
pub async fn reserve(memory: &Reservation, result: &CallResult, is_in_session: bool) {
    let structured = result.payload.iter().filter(|payload| payload.is_object());
    let nodes: usize = structured
        .map(|payload| payload.root().descendants().len())
        .sum();
    let bytes = META_BYTES + 2 * result_length(result) + nodes * TREE_BYTES_PER_NODE;
    if !is_in_session {
        return memory.grow_for_work(bytes).await;
    }
    let kept = memory.part();
    kept.grow_for_work(bytes).await;
    tokio::spawn(async move {
        tokio::time::sleep(RESUME_TIME).await;
        drop(kept);
    });
}
