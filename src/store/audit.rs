//! The audit log: for each node, a chain in which each record holds the hash of the one before.

use std::collections::BTreeMap;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::tx::{Param, Row, first};
use super::{Attempt, Backend, Filter, Kind, Record, Tx, body, sqlite};
use crate::base::{clock, json};
use crate::config::keeping::Audit;
use crate::result::Failure;

/// About what a record takes beside its text, with its indexes.
const OVERHEAD: i64 = 350;
/// The most records that one call removes.
const MAX_PRUNED: i64 = 2000;

const APPEND: &str =
    "INSERT INTO audit (seq, chain, position, hash, body, attempts) VALUES (?, ?, ?, ?, ?, ?)";
const HEAD: &str =
    "SELECT seq, position, hash FROM audit WHERE chain = ? ORDER BY seq DESC LIMIT 1";
const OLDEST: &str = "SELECT seq, hash, position <= last - ? OR time < ? FROM audit, \
    (SELECT seq AS head, position AS last FROM audit WHERE chain = ? ORDER BY seq DESC LIMIT 1) AS newest \
    WHERE chain = ? AND seq < head ORDER BY seq LIMIT ?";
const END: &str = "DELETE FROM running WHERE execution_id = ?";

/// A record as it is stored.
pub struct Entry {
    pub chain: String,
    pub seq: i64,
    pub hash: String,
    /// The JSON that was hashed.
    pub body: String,
    attempts: Option<String>,
}

/// How far each chain has been read. Nodes commit in any order, so no one number could say that.
pub type Cursor = BTreeMap<String, i64>;

impl Entry {
    pub fn is_intact(&self) -> bool {
        self.hash == hash(&self.body)
    }

    /// Its JSON, with the hash as a last key.
    pub fn line(&self) -> String {
        let open = self.body.strip_suffix('}').unwrap_or(&self.body);
        format!("{open},\"hash\":{}}}", json::to_string(&self.hash))
    }

    /// One that has been tampered with may come out empty.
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
        if [
            Kind::Publish,
            Kind::Promote,
            Kind::Rollback,
            Kind::Deprecate,
            Kind::Remove,
        ]
        .contains(&record.kind)
        {
            self.next_edition()?;
        }
        self.append_to(self.store.node(), record, attempts)
    }

    fn append_to(
        &self,
        chain: &str,
        mut record: Record,
        attempts: &[Attempt],
    ) -> Result<(), Failure> {
        let (seq, position, prev) = self.head(chain)?.unwrap_or_default();
        (record.seq, record.node, record.prev) = (seq + 1, chain.into(), prev);
        let body = json::harmless(&json::to_string(&record));
        let attempts = (!attempts.is_empty()).then(|| json::to_string(&attempts));
        let position =
            position + (body.len() + attempts.as_ref().map_or(0, String::len)) as i64 + OVERHEAD;
        self.run(
            APPEND,
            &[
                &record.seq,
                &chain,
                &position,
                &hash(&body),
                &body,
                &attempts,
            ],
        )
        .map(drop)
    }

    /// The `seq`, the position and the hash of a chain's last record.
    pub fn head(&self, chain: &str) -> Result<Option<(i64, i64, String)>, Failure> {
        self.one(HEAD, &[&chain], |row| {
            Ok((row.get(0)?, row.get(1)?, row.get(2)?))
        })
    }

    /// Where each chain ends now.
    pub fn ends(&self) -> Result<Cursor, Failure> {
        // From name to name along the index, so that no chain is read through.
        let several = "WITH RECURSIVE names (name) AS (SELECT min(chain) FROM audit UNION ALL \
            SELECT (SELECT min(chain) FROM audit WHERE chain > name) FROM names WHERE name IS NOT NULL) \
            SELECT name, (SELECT max(seq) FROM audit WHERE chain = name) FROM names WHERE name IS NOT NULL";
        let sql = self.either(
            "SELECT chain, seq FROM audit ORDER BY seq DESC LIMIT 1",
            several,
        );
        Ok(self
            .all(sql, &[], |row| Ok((row.get(0)?, row.get(1)?)))?
            .into_iter()
            .collect())
    }

    /// The records after `cursor` that `filter` lets through, up to its limit for each chain. The cursor moves past them.
    pub fn news(&self, cursor: &mut Cursor, filter: &Filter) -> Result<Vec<Entry>, Failure> {
        let mut news = Vec::new();
        let mut moved = cursor.clone();
        for (chain, end) in self.ends()? {
            let seen = moved.entry(chain.clone()).or_default();
            let before = news.len();
            if *seen < end {
                self.audit(
                    &Filter {
                        span: Some((chain, *seen + 1..=end)),
                        ..filter.clone()
                    },
                    |entry| {
                        news.push(entry);
                        Ok(())
                    },
                )?;
            }
            let is_cut = filter
                .limit
                .is_some_and(|limit| news.len() - before == limit as usize);
            *seen = news
                .last()
                .filter(|_| is_cut)
                .map_or(end, |entry: &Entry| entry.seq);
        }
        *cursor = moved;
        Ok(news)
    }

    /// Gives `take` each record that `filter` lets through, oldest first.
    pub fn audit(
        &self,
        filter: &Filter,
        take: impl FnMut(Entry) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let ((condition, mut values), row) = (filter.condition(self), self.either("seq", "id"));
        // In the order of the index that fits, so that the newest few are found without a look at the rest.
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
        if let (super::Link::Postgres(session), None, None) =
            (self.link, filter.limit, &filter.span)
        {
            session.be_patient();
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
            self.either("seq", "chain, seq")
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
            take,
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

    /// Once the oldest record of this node's chain is past a bound, removes those that are near it too, so that this is
    /// seldom done. A record says where the chain now begins.
    pub fn prune(&self, bounds: &Audit) -> Result<(), Failure> {
        self.prune_chain(self.store.node(), bounds)
    }

    /// The same for every chain that nobody is writing, as a node that has gone prunes nothing.
    pub fn prune_all(&self, bounds: &Audit) -> Result<(), Failure> {
        for chain in self.ends()?.keys().filter(|_| self.store.is_shared()) {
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
        let age = clock::millis(bounds.max_age);
        let most = bounds.max_size as i64;
        let now = clock::now();
        let last_within = |count: i64, size: i64, time: i64| {
            // Up to the first that stays: a clock that was wrong can give an old record any time.
            let rows: Vec<(i64, String, Option<bool>)> = self.all(
                OLDEST,
                &[&size, &clock::timestamp(time), &chain, &chain, &count],
                |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)),
            )?;
            Ok::<_, Failure>(
                rows.into_iter()
                    .take_while(|(.., goes)| *goes == Some(true))
                    .last(),
            )
        };
        if last_within(1, most, now - age - age / 16)?.is_none() {
            return Ok(());
        }
        let Some((seq, hash, _)) = last_within(MAX_PRUNED, most - most / 16, now - age)? else {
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

    /// Notes that a call has begun, with the record to write if it never ends.
    pub fn begin(&self, execution_id: &str, if_lost: &Record) -> Result<(), Failure> {
        self.run(
            "INSERT INTO running VALUES (?, ?)",
            &[&execution_id, &json::to_string(if_lost)],
        )
        .map(drop)
    }

    pub fn end(&self, execution_id: &str) -> Result<(), Failure> {
        self.run(END, &[&execution_id]).map(drop)
    }

    /// Whether any process has its lease.
    pub fn is_running(&self, execution_id: &str) -> Result<bool, Failure> {
        match &self.store.backend {
            Backend::Sqlite(_) => sqlite::lease::is_held(&self.store.folder, execution_id)
                .map_err(|error| self.store.failed(error)),
            #[cfg(feature = "postgres")]
            Backend::Postgres(postgres) => {
                let is_free = || {
                    self.one(
                        "SELECT pg_try_advisory_xact_lock_shared(hashtextextended(?, 0))",
                        &[&execution_id],
                        first,
                    )
                };
                Ok(postgres.holds(execution_id) || is_free()? == Some(false))
            }
        }
    }

    /// Records each call whose supervisor has gone.
    pub fn record_lost_calls(&self) -> Result<(), Failure> {
        let unleased = "SELECT body FROM running WHERE pg_try_advisory_xact_lock_shared(hashtextextended(execution_id, 0)) FOR UPDATE SKIP LOCKED";
        for record in self.all(
            self.either("SELECT body FROM running", unleased),
            &[],
            body::<Record>,
        )? {
            let id = record.execution_id.clone().unwrap_or_default();
            if !self.is_running(&id)? {
                self.end(&id)?;
                self.append(record)?;
            }
        }
        Ok(())
    }

    pub fn tally(
        &self,
        skill_id: &str,
        version: &str,
        since: i64,
        count: u32,
    ) -> Result<(), Failure> {
        self.lock("tallies", "")?;
        let sql = "INSERT INTO tallies VALUES (?, ?, ?, ?) ON CONFLICT (skill_id, version) DO UPDATE SET count = tallies.count + excluded.count";
        self.run(sql, &[&skill_id, &version, &since, &count])
            .map(drop)
    }

    /// Records each tally that is as old as the period.
    pub fn record_tallies(&self, bounds: &Audit) -> Result<(), Failure> {
        self.lock("tallies", "")?;
        let sql = "DELETE FROM tallies WHERE since <= ? RETURNING *";
        let due = clock::now() - clock::millis(bounds.count_every);
        let tallies: Vec<(String, String, i64, i64)> = self.all(sql, &[&due], |row| {
            Ok((row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?))
        })?;
        tallies
            .into_iter()
            .try_for_each(|(skill_id, version, since, count)| {
                let record = Record::new(Kind::Count, Record::OURSELVES).about(&skill_id, version);
                self.append(
                    record.with(json!({"successes": count, "since": clock::timestamp(since)})),
                )
            })
    }
}

fn hash(body: &str) -> String {
    hex::encode(Sha256::digest(body))
}
