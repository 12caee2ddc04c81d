//! What a call's input and result take of a server's memory budget. Outside a server nothing is counted.

use crate::base::json::Json;
use crate::base::memory::Reservation;
use crate::flow::{MAX_HELD_BYTES, result_size};
use crate::result::CallResult;

/// A document and its index take up to five times its text. The rest is for the text as it came, and for the program's
/// stdin or the answer.
const DOCUMENT_FACTOR: usize = 10;

/// For a call whose input has this length, until the call ends.
pub fn for_input(length: usize) -> usize {
    DOCUMENT_FACTOR * length
}

/// Counts what a schema's defaults have added to an input that was reserved for with `length` bytes.
pub fn count_defaults(memory: &Reservation, length: usize, filled: &Json) {
    let added = filled.as_text().len().saturating_sub(length);
    memory.add(for_input(added));
}

/// The length of the parts of a result that can be large.
pub fn result_length(result: &CallResult) -> usize {
    let fallback = result
        .fallback
        .iter()
        .flat_map(|fallback| &fallback.payload);
    let documents = result.payload.iter().chain(fallback).map(Json::as_text);
    let files = result
        .files
        .iter()
        .filter_map(|file| file.base64.as_deref());
    documents.chain(files).map(str::len).sum()
}

/// Counts a step's result in `kept`. The flow may drop it later, and never holds more than its own limit.
pub fn count_step(kept: &Reservation, result: &CallResult) {
    kept.add(result_size(result));
    kept.shrink_to(MAX_HELD_BYTES);
}

/// For a stored result that is to be an answer: as it was read, as it is held, and as it is written.
pub fn for_answer(result: &CallResult) -> usize {
    result_size(result) + 2 * result_length(result)
}

/// Gets something from the store whose `size` is known only once it has been read. If the budget has no room for it, it
/// is dropped, and read again when there is.
pub async fn read_stored<T, Read: Future<Output = T>>(
    memory: &Reservation,
    read: impl Fn() -> Read,
    size: fn(&T) -> usize,
) -> T {
    let found = read().await;
    let bytes = size(&found);
    if memory.try_grow_for_work(bytes) {
        return found;
    }
    drop(found);
    memory.grow_for_work(bytes).await;
    read().await
}
