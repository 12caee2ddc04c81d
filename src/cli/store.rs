//! `sandbox store`.

use clap::{Args, Subcommand};

use super::output::eprint_line;
use super::table;
use super::target;
use crate::admin::verify::{Heads, verify};
use crate::pipeline::Storage;
use crate::result::{Code, Failure};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox store move\n\nSANDBOX_STORE, or `store` in config.toml, names the database."
)]
pub struct Store {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Copy the state folder's SQLite store, whole, into the empty PostgreSQL database that is configured
    Move,
}

impl Store {
    pub fn main(self) -> Result<(), Failure> {
        let Action::Move = self.action;
        let supervisor = target::supervisor(Storage::Everything);
        supervisor.host.config()?;
        let unset = || {
            Code::INVALID_CONFIG
                .because("no PostgreSQL store is configured")
                .suggest("Set SANDBOX_STORE, or `store` in config.toml.")
        };
        let store = supervisor
            .store()?
            .map(|store| store.database())
            .filter(|store| store.is_shared())
            .ok_or_else(unset)?;
        let counts = store.import_sqlite(|moved| verify(moved, &Heads::default()).map(drop))?;
        table::print(
            counts
                .into_iter()
                .filter(|(_, rows)| *rows > 0)
                .map(|(table, rows)| [table.into(), rows.to_string()]),
        );
        eprint_line(&format!(
            "The store is now in {store}. The SQLite file can still be read, and takes no more calls."
        ));
        Ok(())
    }
}
