//! Checks the database itself.

use super::row::{body, first};
use super::{Claim, Tx};
use crate::result::{Code, Failure};

impl Tx<'_> {
    /// Checks SQLite's pages and indexes, and that the rows on which calls depend can be read and fit together.
    pub fn check_integrity(&self) -> Result<(), Failure> {
        let damaged = |what: String| {
            Code::STORE_UNAVAILABLE.because(format!("the database is damaged: {what}"))
        };
        if !self.is_shared() {
            let said = self.all("PRAGMA integrity_check(3)", &[], first::<String>)?;
            if said != ["ok"] {
                return Err(damaged(said.join("; ").replace('\n', " ")));
            }
        }
        for (id, aliases) in self.all_aliases()? {
            let releases = self.releases(&id)?;
            let (stable, canary) = aliases.in_use();
            for version in canary.into_iter().chain([stable]) {
                if !releases.iter().any(|release| release.version == version) {
                    return Err(damaged(format!(
                        "{id}@{version} is in use, and is not there"
                    )));
                }
            }
        }
        self.tokens()?;
        self.all_health()?;
        self.each("SELECT body FROM claims", &[], body::<Claim>, |_| Ok(()))
    }
}
