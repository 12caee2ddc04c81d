//! Locking.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing here panics with a lock held and its value half-changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
