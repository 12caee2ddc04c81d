//! Reads the audit log as it grows, and notices when it has become another log, as it does when the store is restored.

use super::row::first;
use super::{Cursor, Entry, Filter, Tx};
use crate::base::clock;
use crate::result::Failure;

pub struct LogFollower {
    cursor: Cursor,
    /// The hash of each record in `cursor`.
    hashes: Vec<Option<String>>,
    /// When the log was last read, by the wall clock.
    time: i64,
}

pub struct News {
    pub entries: Vec<Entry>,
    /// Whether the log is not the one that was last read. Anything in the store may then have changed.
    pub is_other_log: bool,
}

impl LogFollower {
    /// Starts at the log's end.
    pub fn new(tx: &Tx) -> Result<Self, Failure> {
        Self::at(tx, tx.chain_ends()?)
    }

    fn at(tx: &Tx, cursor: Cursor) -> Result<Self, Failure> {
        Ok(Self {
            hashes: hashes(tx, &cursor)?,
            cursor,
            time: clock::now(),
        })
    }

    /// The records that match `filter` and are new since the last time.
    pub fn read(&mut self, tx: &Tx, filter: &Filter) -> Result<News, Failure> {
        let is_other_log = self.is_other_log(tx)?;
        let mut filter = filter.clone();
        let mut cursor = self.cursor.clone();
        if is_other_log {
            // What that log already held is no news.
            filter.since = Some(self.time);
            cursor.clear();
        }
        let entries = tx.entries_after(&mut cursor, &filter)?;
        *self = Self::at(tx, cursor)?;
        Ok(News {
            entries,
            is_other_log,
        })
    }

    fn is_other_log(&self, tx: &Tx) -> Result<bool, Failure> {
        let found = hashes(tx, &self.cursor)?;
        for ((chain, seq), (found, known)) in self.cursor.iter().zip(found.iter().zip(&self.hashes))
        {
            let is_pruned = || Ok(tx.chain_head(chain)?.is_some_and(|(last, ..)| last > *seq));
            if found != known && (found.is_some() || !is_pruned()?) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn hashes(tx: &Tx, cursor: &Cursor) -> Result<Vec<Option<String>>, Failure> {
    let sql = "SELECT hash FROM audit WHERE chain = ? AND seq = ?";
    cursor
        .iter()
        .map(|(chain, seq)| tx.one(sql, &[chain, seq], first))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Database, Kind, Record};

    fn append(database: &Database, caller: &str, time: i64) {
        let record = Record {
            time: clock::timestamp(time),
            ..Record::new(Kind::Call, caller)
        };
        database.write(|tx| tx.append(record)).unwrap();
    }

    #[test]
    fn of_a_shorter_or_a_longer_log_only_the_new_records_are_news() {
        for length in [1, 3, 5] {
            let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
            let [one, other] = folders
                .each_ref()
                .map(|folder| Database::sqlite(folder.path().into()));
            (0..2).for_each(|_| append(&one, "one", 0));
            (0..length).for_each(|_| append(&other, "other", 0));
            let mut follower = one.read(LogFollower::new).unwrap();
            let mut read = |database: &Database| {
                let news = database
                    .read(|tx| follower.read(tx, &Filter::default()))
                    .unwrap();
                let callers = news.entries.iter().map(|entry| entry.record().caller);
                (Vec::from_iter(callers).join(" "), news.is_other_log)
            };
            append(&one, "first", 0);
            assert_eq!(read(&one), ("first".into(), false));
            append(&other, "second", clock::now() + 60_000);
            assert_eq!(read(&other), ("second".into(), true));
            append(&other, "third", 0);
            assert_eq!(read(&other), ("third".into(), false));
        }
    }
}
