//! Locking, and the bridges between async code and code that blocks.

use std::any::Any;
use std::io;
use std::panic::resume_unwind;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};
use tokio::task::{JoinError, block_in_place, spawn_blocking};

/// Work on fewer bytes than this takes less time than a hand-over to another thread would save.
const LARGE: usize = 64 << 10;

/// Ignores poisoning: no code panics while it holds a lock on a half-changed value.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs slow `work` on a thread that may block, so that the async threads keep serving other calls.
pub async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match try_offload(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this future.
        Err(_) => std::future::pending().await,
    }
}

/// Like [`offload`], but a panic in `work` is an error.
pub async fn try_offload<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    // Tokio's code for a task is large, and is compiled for each type of task. With these boxes there is one type.
    let work: Box<dyn FnOnce() -> Box<dyn Any + Send> + Send> = Box::new(|| Box::new(work()));
    let value = spawn_blocking(work).await?;
    Ok(*value
        .downcast()
        .expect("the box holds what `work` returned"))
}

/// Like [`offload`], for work whose time grows with the number of `bytes` that it handles.
pub async fn offload_if_large<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes < LARGE {
        work()
    } else {
        offload(work).await
    }
}

/// Runs slow `work` that borrows, or that is in a callback and so cannot be awaited. Where the runtime has other threads,
/// they take over this one's tasks.
pub fn block<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => block_in_place(work),
        _ => work(),
    }
}

/// Blocks until `condition` holds, which is for a lock that cannot be awaited with a timeout. `false` if it never did.
pub fn wait_until(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

/// A runtime with one thread, which drives the sockets and timers of blocking code. That code waits for its futures
/// with [`Handle::block_on`], which panics on an async thread.
pub fn background() -> io::Result<&'static Handle> {
    static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
        Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
    });
    match &*RUNTIME {
        Ok(runtime) => Ok(runtime.handle()),
        Err(error) => Err(io::Error::new(error.kind(), error.to_string())),
    }
}

/// Polls `future` on a new stack if little of the thread's is left. A nested call is polled within its parent's poll, so
/// otherwise a skill could overflow the stack by nesting calls, and end the process.
pub fn with_enough_stack<F: Future + Unpin>(mut future: F) -> impl Future<Output = F::Output> {
    /// More than one call needs. Without optimisation, each temporary value has a place of its own.
    const NEEDED: usize = if cfg!(debug_assertions) {
        1536 << 10
    } else {
        512 << 10
    };
    std::future::poll_fn(move |context| {
        stacker::maybe_grow(NEEDED, 4 * NEEDED, || future.poll_unpin(context))
    })
}
