//! The connections to one database.

use std::sync::{Mutex, MutexGuard};

use crate::base::sync::lock;

/// At most two connections, each opened on first use. So a read never waits behind a write, which may be waiting for
/// another process, and a command that does one thing at a time opens only one.
pub struct Connections<C> {
    main: Mutex<Option<C>>,
    spare: Mutex<Option<C>>,
}

impl<C> Connections<C> {
    pub fn new() -> Self {
        Self {
            main: Mutex::new(None),
            spare: Mutex::new(None),
        }
    }

    pub fn for_writing(&self) -> MutexGuard<'_, Option<C>> {
        lock(&self.main)
    }

    /// The main connection if it is free, or else the spare one.
    pub fn for_reading(&self) -> MutexGuard<'_, Option<C>> {
        self.main.try_lock().unwrap_or_else(|_| lock(&self.spare))
    }
}
