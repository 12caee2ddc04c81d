//! What a fleet of servers and workers shares through Redis Streams: the bus for events, and the queue for jobs. The
//! store is the source of truth for both, so whatever Redis loses or misses can be sent again.

mod connection;
mod events;
pub mod worker;

pub use connection::Redis;
pub use events::{Subscription, relay_events};
