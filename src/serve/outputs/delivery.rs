//! How an attempt to deliver messages can end, at every kind of destination.

use std::time::Duration;

/// How long a destination has to take one message.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Why a message was not delivered.
pub enum Undelivered {
    /// It may be, later.
    Failed(String),
    /// The destination will never take this message. It may take the next.
    Rejected(String),
}

/// The first message that was not delivered, by its index. Those after it count as not delivered either.
pub type Sent = Result<(), (usize, Undelivered)>;
