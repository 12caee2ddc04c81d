//! The folder in which programs work, as a transaction.
//!
//! A call gets a private copy of the folder, which is kept between calls (`checkout`). The copy is brought up to date
//! before the program starts (`refresh`). Afterwards its differences become a change set (`capture`, `change_set`),
//! which is applied whole or not at all (`transaction`, `roll_back`). `history` is the operator's way to the change
//! sets.

mod capture;
mod change_set;
mod checkout;
mod diff;
mod differences;
mod displace;
pub mod git;
mod git_index;
mod handle;
mod history;
mod index;
mod journal;
mod kept;
mod pending;
mod plan;
mod refresh;
mod roll_back;
mod rules;
mod secrets;
mod step;
#[cfg(test)]
mod tests;
mod transaction;
mod tree;
mod walk;
mod write;

pub use checkout::{Checkout, Slot};
pub use handle::Workspace;
pub use history::{Recorded, Wanted};
pub use pending::{Concluded, Pending};
pub use rules::Rules;
pub use transaction::recover_all;
