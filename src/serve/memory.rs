//! What a request reserves of the server's memory budget before it is served.

use crate::base::memory::Reservation;
use crate::config::serve::Serve;
use crate::result::{Code, Failure};

/// For a request that lists skills or records, until its answer has been put together.
pub const LISTING_BYTES: usize = 1 << 20;

/// Waits for `bytes` more for a request that has not begun any work, as long as a call may wait in the queue.
pub async fn admit(memory: &Reservation, bytes: usize, serve: &Serve) -> Result<(), Failure> {
    let grown = tokio::time::timeout(serve.queue_wait, memory.grow_for_request(bytes)).await;
    grown.map_err(|_| {
        Code::BUSY.because("other requests hold the server memory that this one needs")
    })
}
