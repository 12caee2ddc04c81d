//! What an answer takes of the server's memory budget.

use std::time::Duration;

use super::context::{Context, http_header, memory};
use crate::pipeline::memory::result_length;
use crate::result::CallResult;

/// How long a session keeps an answer, for a client that has lost its stream and resumes it.
pub const RESUME_TIME: Duration = Duration::from_secs(10);
/// The MCP library takes structured content only as a tree, in which a value or a key takes up to this much.
const TREE_BYTES_PER_NODE: usize = 200;
/// For the rest of the result, which is a tree too.
const META_BYTES: usize = 8 << 10;
/// A file is held as it was read, as text or base64, and as it is written, where a control character takes six bytes.
const FILE_FACTOR: usize = 8;

/// For the answer that will be made of `result`: its text, and its structured content.
pub fn for_result(result: &CallResult) -> usize {
    let structured = result.payload.iter().filter(|payload| payload.is_object());
    let nodes: usize = structured
        .map(|payload| payload.root().descendants().len())
        .sum();
    META_BYTES + 2 * result_length(result) + nodes * TREE_BYTES_PER_NODE
}

/// For a file of this size that is read into an answer.
pub fn for_file(size: u64) -> usize {
    size as usize * FILE_FACTOR
}

/// For a file of this size that is decoded as text, where a byte that is not valid takes three.
pub fn for_text(size: u64) -> usize {
    size as usize * 4
}

/// For an image of this size, which is held in base64 and then written.
pub fn for_media(size: u64) -> usize {
    size as usize * 3
}

/// Waits for `bytes`, and holds them as long as the answer is held.
pub async fn reserve(context: &Context, bytes: usize) {
    let memory = memory(context);
    if http_header(context, "mcp-session-id").is_none() {
        return memory.grow_for_work(bytes).await;
    }
    let kept = memory.part();
    kept.grow_for_work(bytes).await;
    tokio::spawn(async move {
        tokio::time::sleep(RESUME_TIME).await;
        drop(kept);
    });
}
