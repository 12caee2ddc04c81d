//! What a call's input and result take of a server's memory budget. Outside a server nothing is counted.

use crate::base::json::Json;
use crate::base::memory::Reservation;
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
    let files = result.files.iter().filter_map(|file| file.base64.as_ref());
    let documents = documents(result).map(|document| document.as_text().len());
    documents.chain(files.map(String::len)).sum()
}

/// The memory that those parts hold, with the documents' indexes.
pub fn result_size(result: &CallResult) -> usize {
    result_length(result) + documents(result).map(Json::index_size).sum::<usize>()
}

fn documents(result: &CallResult) -> impl Iterator<Item = &Json> {
    let fallback = result
        .fallback
        .iter()
        .flat_map(|fallback| &fallback.payload);
    result.payload.iter().chain(fallback)
}

/// Gets something from the store whose size is known only once it has been read. If the budget has no room for it, it is
/// dropped, and read again when there is. `stored` is the result within it, if it has one.
pub async fn read_stored<T, Read: Future<Output = T>>(
    memory: &Reservation,
    read: impl Fn() -> Read,
    stored: fn(&T) -> Option<&CallResult>,
) -> T {
    let found = read().await;
    let Some(result) = stored(&found) else {
        return found;
    };
    let bytes = result_size(result) + 2 * result_length(result);
    if memory.try_grow_for_work(bytes) {
        return found;
    }
    drop(found);
    memory.grow_for_work(bytes).await;
    read().await
}
