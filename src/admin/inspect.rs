//! Checks all that is stored: the database, the audit log and each published file.

use std::collections::HashSet;

use serde::Serialize;

use super::session::AdminSession;
use super::verify::{Heads, verify};
use crate::result::{Code, Failure};
use crate::store::Filter;

const RESTORE: &str = "Keep a copy of the store as it is, and restore it from a backup.";

/// The outcome of one check.
#[derive(Serialize)]
pub struct Finding {
    /// `store`, `audit log`, `registry` or `ID@VERSION`.
    pub subject: String,
    pub ok: bool,
    pub details: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl Finding {
    fn new(subject: impl Into<String>, outcome: Result<String, Failure>) -> Self {
        let ok = outcome.is_ok();
        let (details, remedy) = match outcome {
            Ok(details) => (details, None),
            Err(failure) => (failure.message, failure.suggestion),
        };
        Self {
            subject: subject.into(),
            ok,
            details,
            remedy,
        }
    }
}

impl AdminSession<'_> {
    /// A check that fails does not stop the others. `saved` are heads that the audit log must still have.
    pub fn inspect(&self, saved: &Heads) -> Result<Vec<Finding>, Failure> {
        self.require_admin("verify the store")?;
        if !self.store.exists() {
            let none = Code::STORE_UNAVAILABLE
                .because(format!("there is none in {}", self.store))
                .suggest(
                    "If there should be one, check SANDBOX_HOME, or restore it from a backup.",
                );
            return Ok(vec![Finding::new("store", Err(none))]);
        }
        if self.store.is_shared() {
            // A database that is down is not damaged.
            self.store.check()?;
        }
        let store = self.store.read(|tx| tx.check_integrity());
        let store = store
            .map(|()| self.store.to_string())
            .map_err(|failure| failure.suggest(RESTORE));
        let mut findings = vec![Finding::new("store", store), self.inspect_log(saved)];

        let releases = self
            .store
            .read(|tx| tx.all_releases())
            .and_then(|releases| {
                // Publishing writes a record, so files with neither a release nor a record have lost their database.
                let has_records = self.store.read(|tx| {
                    Ok(!tx
                        .records(&Filter {
                            limit: Some(1),
                            ..Filter::default()
                        })?
                        .is_empty())
                })?;
                if releases.is_empty() && !has_records && self.store.has_release_folders() {
                    return Err(Code::STORE_UNAVAILABLE
                        .because("there are published files, but the database is empty"));
                }
                Ok(releases)
            });
        let releases = releases.unwrap_or_else(|failure| {
            findings.push(Finding::new("registry", Err(failure.suggest(RESTORE))));
            Vec::new()
        });
        let mut whole = HashSet::new();
        for release in &releases {
            let outcome = if whole.contains(&release.digest) {
                Ok(())
            } else {
                self.store.verify_files(release)
            };
            if outcome.is_ok() {
                whole.insert(&release.digest);
            }
            let details =
                outcome.map(|()| format!("its files have the digest {:.12}", release.digest));
            findings.push(Finding::new(release.name(), details));
        }
        Ok(findings)
    }

    fn inspect_log(&self, saved: &Heads) -> Finding {
        let outcome = match self.store.read_or_empty(|tx| verify(tx, saved)) {
            Ok(log) => Ok(format!(
                "{} records, with the head {}",
                log.records, log.heads
            )),
            Err(failure) if failure.is(Code::AUDIT_BROKEN) && failure.suggestion.is_some() => {
                Err(failure)
            }
            Err(failure) => Err(failure.suggest(RESTORE)),
        };
        Finding::new("audit log", outcome)
    }
}
