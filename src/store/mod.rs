//! The state that outlasts a call, shared by every process: one SQLite file in the state folder, or a PostgreSQL
//! database. Callers get a transaction, [`Tx`], and make their decisions within it. No code outside this module writes
//! SQL, and the SQL here runs on both back ends.
//!
//! Most rows hold a Rust value as JSON. Each field and variant of such a type has an explicit `#[serde(rename)]`, so
//! that a rename in Rust cannot lose data. Keep the fields in their order too: the audit chain hashes a record's text.

mod added;
mod audit;
mod checked_folders;
mod claims;
mod connections;
mod counts;
mod database;
mod disk;
mod error;
mod exclusive;
mod filter;
mod follower;
mod health;
mod integrity;
mod jobs;
mod key;
mod once;
mod outbox;
pub mod package;
#[cfg(feature = "postgres")]
mod postgres;
mod record;
mod registry;
mod release_check;
mod release_folders;
mod results;
mod row;
mod rules;
mod running;
mod skill_ids;
mod sqlite;
mod threads;
mod time;
mod tokens;
mod tx;
mod vectors;

pub use added::{Added, Origin};
pub use audit::{Cursor, Entry};
pub use checked_folders::FolderId;
pub use claims::Claim;
pub use database::{Database, Lease};
pub use error::no_state_folder;
pub use exclusive::ExclusiveLock;
pub use filter::Filter;
pub use follower::LogFollower;
pub use health::{FailedInput, HealthRecord, HealthState, Outage, Suspect, Trial};
pub use jobs::Job;
pub use key::key_of;
pub use outbox::{Message, Position};
pub use record::{Alert, Attempt, Kind, Record};
pub use registry::{Aliases, Canary, LatencySample, Release, VersionTrial, Withdrawn};
pub use release_folders::ReleaseFolders;
pub use rules::RuleState;
pub use threads::Store;
pub use time::Now;
#[cfg(test)]
pub use time::simulated;
pub use tokens::{Lapse, Token};
pub use tx::Tx;
