//! The audit log: for each node, a chain in which each record holds the hash of the one before.

use std::collections::BTreeMap;

use serde_json::json;

use super::row::{Param, Row, first};
use super::{Attempt, Filter, Kind, Record, Tx};
use crate::base::digest::sha256;
use crate::base::{clock, json};
use crate::config::retention::Audit;
use crate::result::Failure;

/// Roughly how many bytes a record takes beside its text, with its indexes.
const OVERHEAD: i64 = 350;
/// The most records that are pruned at a time.
const MAX_PRUNED: i64 = 2000;

const APPEND: &str = "INSERT INTO audit (seq, chain, position, hash, body, attempts, written) VALUES (?, ?, ?, ?, ?, ?, ?)";
const HEAD: &str =
    "SELECT seq, position, hash FROM audit WHERE chain = ? ORDER BY seq DESC LIMIT 1";
const OLDEST: &str = "SELECT seq, hash, position <= last - ? OR coalesce(written < ?, time < ?) FROM audit, \
    (SELECT seq AS head, position AS last FROM audit WHERE chain = ? ORDER BY seq DESC LIMIT 1) AS newest \
    WHERE chain = ? AND seq < head ORDER BY seq LIMIT ?";

/// A record as it is stored.
pub struct Entry {
    pub chain: String,
    pub seq: i64,
    pub hash: String,
    /// The JSON that was hashed.
    pub body: String,
    attempts: Option<String>,
}

/// The last `seq` that has been read of each chain. Nodes commit in any order, so one number would not do.
pub type Cursor = BTreeMap<String, i64>;

impl Entry {
    pub fn is_intact(&self) -> bool {
        self.hash == sha256(&self.body)
    }

    /// The record's JSON, with the hash added as its last key.
    pub fn line(&self) -> String {
        let open = self.body.strip_suffix('}').unwrap_or(&self.body);
        format!("{open},\"hash\":{}}}", json::to_string(&self.hash))
    }

    /// The parsed record. It is empty if tampering has left the JSON unreadable.
    pub fn record(&self) -> Record {
        serde_json::from_str(&self.body).unwrap_or_default()
    }

    pub fn attempts(&self) -> Vec<Attempt> {
        self.attempts
            .as_ref()
            .and_then(|all| serde_json::from_str(all).ok())
            .unwrap_or_default()
    }
}

impl Tx<'_> {
    pub fn append(&self, record: Record) -> Result<(), Failure> {
        self.append_call(record, &[])
    }

    pub fn append_call(&self, record: Record, attempts: &[Attempt]) -> Result<(), Failure> {
        if matches!(
            record.kind,
            Kind::Publish
                | Kind::Grant
                | Kind::Promote
                | Kind::Rollback
                | Kind::Deprecate
                | Kind::Remove
        ) {
            self.bump_catalog_revision()?;
        }
        self.append_to(self.node(), record, attempts)
    }

    fn append_to(
        &self,
        chain: &str,
        mut record: Record,
        attempts: &[Attempt],
    ) -> Result<(), Failure> {
        let (seq, position, prev) = self.chain_head(chain)?.unwrap_or_default();
        record.seq = seq + 1;
        record.node = chain.into();
        record.prev = prev;
        let body = json::escape_controls(&json::to_string(&record));
        let attempts = (!attempts.is_empty()).then(|| json::to_string(&attempts));
        let position =
            position + (body.len() + attempts.as_ref().map_or(0, String::len)) as i64 + OVERHEAD;
        self.run(
            APPEND,
            &[
                &record.seq,
                &chain,
                &position,
                &sha256(&body),
                &body,
                &attempts,
                &self.now()?.latest,
            ],
        )
        .map(drop)
    }

    /// The `seq`, the position and the hash of a chain's last record.
    pub fn chain_head(&self, chain: &str) -> Result<Option<(i64, i64, String)>, Failure> {
        self.one(HEAD, &[&chain], |row| {
            Ok((row.get(0)?, row.get(1)?, row.get(2)?))
        })
    }

    /// The last `seq` of each chain.
    pub fn chain_ends(&self) -> Result<Cursor, Failure> {
        // This jumps from one chain's name to the next along the index, so that no chain is scanned.
        let all_chains = "WITH RECURSIVE names (name) AS (SELECT min(chain) FROM audit UNION ALL \
            SELECT (SELECT min(chain) FROM audit WHERE chain > name) FROM names WHERE name IS NOT NULL) \
            SELECT name, (SELECT max(seq) FROM audit WHERE chain = name) FROM names WHERE name IS NOT NULL";
        let sql = self.by_backend(
            "SELECT chain, seq FROM audit ORDER BY seq DESC LIMIT 1",
            all_chains,
        );
        Ok(self
            .all(sql, &[], |row| Ok((row.get(0)?, row.get(1)?)))?
            .into_iter()
            .collect())
    }

    /// The records after `cursor` that match `filter`, up to its limit for each chain. Advances the cursor past them.
    pub fn entries_after(
        &self,
        cursor: &mut Cursor,
        filter: &Filter,
    ) -> Result<Vec<Entry>, Failure> {
        let mut entries = Vec::new();
        let mut advanced = cursor.clone();
        for (chain, end) in self.chain_ends()? {
            let seen = advanced.entry(chain.clone()).or_default();
            let before = entries.len();
            if *seen < end {
                self.audit(
                    &Filter {
                        span: Some((chain, *seen + 1..=end)),
                        ..filter.clone()
                    },
                    |entry| {
                        entries.push(entry);
                        Ok(())
                    },
                )?;
            }
            let hit_limit = filter
                .limit
                .is_some_and(|limit| entries.len() - before == limit as usize);
            *seen = match entries.last() {
                Some(last) if hit_limit => last.seq,
                _ => end,
            };
        }
        *cursor = advanced;
        Ok(entries)
    }

    /// Passes each record that matches `filter` to `visit`, oldest first.
    pub fn audit(
        &self,
        filter: &Filter,
        visit: impl FnMut(Entry) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (condition, mut values) = filter.condition(self);
        // The column that orders the records of all chains.
        let row = self.by_backend("seq", "id");
        // Order by the index that fits the filter, so that the newest few are found without a scan of the rest.
        let order = match filter {
            Filter { id: Some(_), .. } => format!("{row} + 0 DESC"),
            Filter { span: Some(_), .. } => "seq".into(),
            Filter {
                skill: None,
                since: None,
                until: None,
                ..
            } => format!("{row} DESC"),
            _ => format!("time DESC, {row} DESC"),
        };
        let wanted = match filter.limit {
            Some(_) => format!(
                "{row} IN (SELECT {row} FROM audit WHERE {condition} ORDER BY {order} LIMIT ?)"
            ),
            None => condition,
        };
        values.extend(filter.limit.map(Into::into));
        #[cfg(feature = "postgres")]
        if let super::tx::Connection::Postgres { session, .. } = self.connection
            && filter.limit.is_none()
            && filter.span.is_none()
        {
            session.use_long_timeout();
        }
        let entry = |row: &Row| {
            Ok(Entry {
                chain: row.get(0)?,
                seq: row.get(1)?,
                hash: row.get(2)?,
                body: row.get(3)?,
                attempts: row.get(4)?,
            })
        };
        let order = if filter.by_chain {
            self.by_backend("seq", "chain, seq")
        } else {
            row
        };
        let sql = format!(
            "SELECT chain, seq, hash, body, attempts FROM audit WHERE {wanted} ORDER BY {order}"
        );
        self.each(
            &sql,
            &Vec::from_iter(values.iter().map(|value| value as &dyn Param)),
            entry,
            visit,
        )
    }

    pub fn records(&self, filter: &Filter) -> Result<Vec<Record>, Failure> {
        let mut records = Vec::new();
        self.audit(filter, |entry| {
            records.push(entry.record());
            Ok(())
        })?;
        Ok(records)
    }

    /// Prunes this node's chain once its oldest record is past a bound. It then also removes the records that are near
    /// the bound, so that pruning is rare. A `prune` record says where the chain now begins.
    pub fn prune(&self, bounds: &Audit) -> Result<(), Failure> {
        self.prune_chain(self.node(), bounds)
    }

    /// Prunes every chain that no node is writing now, because a node that has gone cannot prune its own. It does
    /// nothing on SQLite.
    pub fn prune_all(&self, bounds: &Audit) -> Result<(), Failure> {
        let chains = self.chain_ends()?;
        if !self.is_shared() {
            return Ok(());
        }
        for chain in chains.keys() {
            if self.one(
                "SELECT pg_try_advisory_xact_lock(hashtextextended(?, 0))",
                &[&format!("chain {chain}")],
                first,
            )? == Some(true)
            {
                self.prune_chain(chain, bounds)?;
            }
        }
        Ok(())
    }

    fn prune_chain(&self, chain: &str, bounds: &Audit) -> Result<(), Failure> {
        let max_age = clock::millis(bounds.max_age);
        let max_size = match self.nearly_full_disk()? {
            // A log that takes less than half of the disk is not what fills it, and no other file may push it out.
            Some(disk) => bounds.max_size.min(disk / 2),
            None => bounds.max_size,
        } as i64;
        let now = self.now()?;
        let last_prunable = |count: i64, size: i64, age: i64| {
            // A record from format 1 has only its time by the wall clock, so both clocks must find it old.
            let time = clock::timestamp(now.earliest.min(now.wall) - age);
            let rows: Vec<(i64, String, Option<bool>)> = self.all(
                OLDEST,
                &[&size, &(now.earliest - age), &time, &chain, &chain, &count],
                |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)),
            )?;
            Ok::<_, Failure>(
                rows.into_iter()
                    .take_while(|(.., is_prunable)| *is_prunable == Some(true))
                    .last(),
            )
        };
        if last_prunable(1, max_size, max_age + max_age / 16)?.is_none() {
            return Ok(());
        }
        let Some((seq, hash, _)) = last_prunable(MAX_PRUNED, max_size - max_size / 16, max_age)?
        else {
            return Ok(());
        };
        self.run(
            "DELETE FROM audit WHERE chain = ? AND seq <= ?",
            &[&chain, &seq],
        )?;
        self.append_to(
            chain,
            Record::new(Kind::Prune, Record::OURSELVES).with(json!({"through": seq, "hash": hash})),
            &[],
        )
    }
}
