//! Locking, and waiting for the network from code that is not async.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError, mpsc};

use tokio::runtime::{Builder, Runtime};

use crate::failure::{Code, Failure};

/// Nothing here panics with a lock held and its value half-changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(any(feature = "postgres", feature = "redis"))]
thread_local! {
    /// Whether this thread is one of a server's. Any other runtime may be one whose threads cannot be handed over.
    pub static SERVES: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Runs `work`, which waits for the network. On a server's thread, its other tasks move to another meanwhile.
#[cfg(any(feature = "postgres", feature = "redis"))]
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    if SERVES.get() {
        tokio::task::block_in_place(work)
    } else {
        work()
    }
}

/// Runs `work` on a thread that is kept for this, and waits for it. The caller may be in any runtime, or in none.
pub fn aside<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, Failure> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
        Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
    });
    let runtime = RUNTIME
        .as_ref()
        .map_err(|error| Code::INTERNAL.because(error.to_string()))?;
    let (done, wait) = mpsc::sync_channel(1);
    runtime.spawn(async move { _ = done.send(work.await) });
    wait.recv()
        .map_err(|error| Code::INTERNAL.because(error.to_string()))
}
