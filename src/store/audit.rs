//! The audit log: a chain in which each record holds the hash of the one before.

use rusqlite::types::Value as Sql;
use rusqlite::{Row, params, params_from_iter};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{Attempt, Kind, Record, Tx, body};
use crate::config::keeping::Audit;
use crate::failure::Failure;
use crate::{clock, json};

/// About what a record takes beside its text, with its indexes.
const OVERHEAD: i64 = 350;
/// The most records that one call removes.
const MAX_PRUNED: i64 = 2000;

/// A record as it is stored.
pub struct Entry {
    pub seq: i64,
    pub hash: String,
    /// The JSON that was hashed.
    pub body: String,
    attempts: Option<String>,
}

/// Which records are wanted. The default is all.
#[derive(Default)]
pub struct Filter {
    pub skill: Option<String>,
    pub version: Option<String>,
    /// A `user_id`, or a caller.
    pub user: Option<String>,
    /// A status, or a code.
    pub status: Option<String>,
    pub kind: Option<Kind>,
    pub since: Option<i64>,
    pub until: Option<i64>,
    pub fields: Vec<(String, String)>,
    /// An execution's or a trace's.
    pub id: Option<String>,
    pub alerts: bool,
    /// Exactly this `caller`.
    pub caller: Option<String>,
    /// Only those after this `seq`, and of them the oldest if there is a limit.
    pub after: Option<i64>,
    /// No call or probe but one with an alert.
    pub notable: bool,
    /// Only the newest so many.
    pub limit: Option<u32>,
}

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

    pub fn append_call(&self, mut record: Record, attempts: &[Attempt]) -> Result<(), Failure> {
        if [
            Kind::Publish,
            Kind::Promote,
            Kind::Rollback,
            Kind::Deprecate,
            Kind::Remove,
        ]
        .contains(&record.kind)
        {
            self.run("UPDATE edition SET number = number + 1", [])?;
        }
        let (seq, position, prev) = self.head()?.unwrap_or_default();
        (record.seq, record.prev) = (seq + 1, prev);
        let (body, attempts) = (
            json::harmless(&json::to_string(&record)),
            (!attempts.is_empty()).then(|| json::to_string(&attempts)),
        );
        let position =
            position + (body.len() + attempts.as_ref().map_or(0, String::len)) as i64 + OVERHEAD;
        let values = params![record.seq, position, hash(&body), body, attempts];
        self.run("INSERT INTO audit VALUES (?, ?, ?, ?, ?)", values)
            .map(drop)
    }

    /// That of the last record, or 0.
    pub fn last_seq(&self) -> Result<i64, Failure> {
        Ok(self.head()?.map_or(0, |(seq, ..)| seq))
    }

    fn head(&self) -> Result<Option<(i64, i64, String)>, Failure> {
        self.one(
            "SELECT seq, position, hash FROM audit ORDER BY seq DESC LIMIT 1",
            [],
            |row| row.try_into(),
        )
    }

    /// Gives `take` each record that `filter` lets through, oldest first.
    pub fn audit(
        &self,
        filter: &Filter,
        take: impl FnMut(Entry) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (condition, mut values) = filter.condition();
        // In the order of the index that fits, so that the newest few are found without a look at the rest.
        let order = match filter {
            Filter { id: Some(_), .. } => "+seq DESC",
            Filter { after: Some(_), .. } => "seq",
            Filter {
                skill: None,
                since: None,
                until: None,
                ..
            } => "seq DESC",
            _ => "time DESC, seq DESC",
        };
        values.push(filter.limit.map_or(-1, i64::from).into());
        let sql = format!(
            "SELECT seq, hash, body, attempts FROM audit WHERE seq IN \
             (SELECT seq FROM audit WHERE {condition} ORDER BY {order} LIMIT ?) ORDER BY seq"
        );
        let entry = |row: &Row| {
            Ok(Entry {
                seq: row.get(0)?,
                hash: row.get(1)?,
                body: row.get(2)?,
                attempts: row.get(3)?,
            })
        };
        self.each(&sql, params_from_iter(values), entry, take)
    }

    pub fn records(&self, filter: &Filter) -> Result<Vec<Record>, Failure> {
        let mut records = Vec::new();
        self.audit(filter, |entry| {
            records.push(entry.record());
            Ok(())
        })?;
        Ok(records)
    }

    /// Once the oldest record is past a bound, removes those that are near it too, so that this is
    /// seldom done. A record says where the chain now begins.
    pub fn prune(&self, bounds: &Audit) -> Result<(), Failure> {
        let Some((head, size, _)) = self.head()? else {
            return Ok(());
        };
        let (age, most, now) = (
            clock::millis(bounds.max_age),
            bounds.max_size as i64,
            clock::now(),
        );
        let last_within = |count: i64, position: i64, time: i64| {
            // Up to the first that stays: a clock that was wrong can give an old record any time.
            let sql = "SELECT seq, hash, position <= ? OR time < ? FROM audit WHERE seq < ? ORDER BY seq LIMIT ?";
            let values = params![position, clock::timestamp(time), head, count];
            let rows: Vec<(i64, String, bool)> = self.all(sql, values, |row| row.try_into())?;
            Ok::<_, Failure>(rows.into_iter().take_while(|(.., goes)| *goes).last())
        };
        if last_within(1, size - most, now - age - age / 16)?.is_none() {
            return Ok(());
        }
        let Some((seq, hash, _)) = last_within(MAX_PRUNED, size - most + most / 16, now - age)?
        else {
            return Ok(());
        };
        self.run("DELETE FROM audit WHERE seq <= ?", [seq])?;
        self.append(
            Record::new(Kind::Prune, Record::OURSELVES).with(json!({"through": seq, "hash": hash})),
        )
    }

    /// Notes that a call has begun, with the record to write if it never ends.
    pub fn begin(&self, execution_id: &str, if_lost: &Record) -> Result<(), Failure> {
        self.run(
            "INSERT INTO running VALUES (?, ?)",
            [execution_id, &json::to_string(if_lost)],
        )
        .map(drop)
    }

    pub fn end(&self, execution_id: &str) -> Result<(), Failure> {
        self.run("DELETE FROM running WHERE execution_id = ?", [execution_id])
            .map(drop)
    }

    /// Records each call whose supervisor has gone.
    pub fn record_lost_calls(&self) -> Result<(), Failure> {
        for record in self.all("SELECT body FROM running", [], body::<Record>)? {
            let id = record.execution_id.clone().unwrap_or_default();
            if !self.store.is_running(&id)? {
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
        let sql = "INSERT INTO tallies VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET count = count + excluded.count";
        self.run(sql, params![skill_id, version, since, count])
            .map(drop)
    }

    /// Records each tally that is as old as the period.
    pub fn record_tallies(&self, bounds: &Audit) -> Result<(), Failure> {
        let (sql, due) = (
            "DELETE FROM tallies WHERE since <= ? RETURNING *",
            clock::now() - clock::millis(bounds.count_every),
        );
        let tallies: Vec<(String, String, i64, i64)> =
            self.all(sql, [due], |row| row.try_into())?;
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

impl Filter {
    /// Its SQL, and the values for that.
    fn condition(&self) -> (String, Vec<Sql>) {
        let simple = [
            ("skill_id = ?", self.skill.clone()),
            ("body ->> 'caller' = ?", self.caller.clone()),
            (
                "seq > CAST(? AS INTEGER)",
                self.after.map(|seq| seq.to_string()),
            ),
            ("body ->> 'version' = ?", self.version.clone()),
            (
                "? IN (body ->> 'user_id', body ->> 'caller', replace(body ->> 'caller', 'token:', ''))",
                self.user.clone(),
            ),
            (
                "? IN (body ->> 'status', body ->> 'code')",
                self.status.clone(),
            ),
            (
                "body -> 'kind' = ?",
                self.kind.as_ref().map(json::to_string),
            ),
            ("time >= ?", self.since.map(clock::timestamp)),
            ("time < ?", self.until.map(clock::timestamp)),
        ];
        let mut parts: Vec<_> = simple
            .into_iter()
            .filter_map(|(sql, value)| Some((sql, vec![value?])))
            .collect();
        parts.extend(
            self.id
                .iter()
                .map(|id| ("(execution_id = ? OR trace_id = ?)", vec![id.clone(); 2])),
        );
        parts.extend(self.fields.iter().map(|(key, value)| {
            (
                "EXISTS (SELECT 1 FROM json_each(body, '$.fields') WHERE key = ? AND value = ?)",
                vec![key.clone(), value.clone()],
            )
        }));
        parts.push((
            if self.alerts {
                "(body -> 'alert' NOT NULL OR body ->> 'kind' = 'rule')"
            } else {
                "1"
            },
            Vec::new(),
        ));
        parts.extend(self.notable.then_some((
            "(body -> 'alert' NOT NULL OR body ->> 'kind' NOT IN ('call', 'probe'))",
            Vec::new(),
        )));
        let (sql, values): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        (
            sql.join(" AND "),
            values.into_iter().flatten().map(Sql::from).collect(),
        )
    }
}

fn hash(body: &str) -> String {
    hex::encode(Sha256::digest(body))
}
