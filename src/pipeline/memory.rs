//! What a call's input and result take of a server's memory budget. Outside a server nothing is counted.

use crate::base::json::{Json, MAX_VALUES};
use crate::base::memory::{REQUEST_BYTES, Reservation};
use crate::flow::{MAX_HELD_BYTES, result_size};
use crate::result::CallResult;

/// While an input is parsed, filled with defaults and checked, it takes up to this many times its text.
const CHECK_FACTOR: usize = 10;
/// A document's index takes up to four times its text, and up to sixteen bytes for each value.
const INDEX_FACTOR: usize = 4;
const MAX_INDEX_BYTES: usize = 16 * MAX_VALUES;

/// The most that a call holds of an input of this length while it runs: the text as it came, and the document.
pub fn for_input(length: usize) -> usize {
    2 * length + MAX_INDEX_BYTES.min(INDEX_FACTOR * length)
}

/// Waits for what checking an input takes beyond [`for_input`]. It is reserved apart and briefly, because it may need the
/// overdraft, which a call that then sleeps must not keep from others.
pub async fn reserve_for_check(memory: &Reservation, length: usize) -> Reservation {
    let checking = memory.part();
    checking
        .grow_for_work(CHECK_FACTOR * length - for_input(length))
        .await;
    checking
}

/// Counts what a checked input of `length` bytes really holds. Its files have moved out of the document, and are no
/// longer than the text that they came in.
pub fn count_input(memory: &Reservation, length: usize, document: &Json) {
    memory.set(REQUEST_BYTES + length + document.size().max(length));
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
