//! Enforces protected paths. Before each call the granted folders are searched for them (`search`), and what is found
//! is marked in the call's view (`marks`). What the kernel cannot keep from changing is copied (`before`), compared
//! afterwards, and taken back (`take_back`).

mod before;
mod marks;
mod no_follow;
mod overlap;
mod search;
mod snapshot;
mod take_back;

pub use marks::Marks;
pub use search::Search;
pub use take_back::TakeBack;
