//! The messages that wait for an output, in order.

use super::Tx;
use super::row::first;
use crate::result::Failure;

/// Roughly how many bytes a row takes beside its body, with its index.
const OVERHEAD: i64 = 150;
/// A full outbox drops this share of its room at once, so that it has to say so only now and then.
const DROPPED_SHARE: i64 = 16;

/// A call's result, on its way to an output.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// The call's `execution_id`.
    pub id: String,
    /// The schedule or the trigger that made the call.
    pub name: String,
    /// One line of JSON.
    pub body: String,
}

/// A message's place in its outbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position(i64);

impl Message {
    fn size(&self) -> i64 {
        self.body.len() as i64 + OVERHEAD
    }
}

impl Tx<'_> {
    /// Adds `message` at the end of `output`'s outbox.
    pub fn add_message(&self, output: &str, message: &Message) -> Result<Position, Failure> {
        self.lock("outbox", output)?;
        let position = self.outbox_end(output)? + message.size();
        self.run(
            "INSERT INTO outbox VALUES (?, ?, ?, ?, ?)",
            &[
                &output,
                &position,
                &message.id,
                &message.name,
                &message.body,
            ],
        )?;
        Ok(Position(position))
    }

    /// If the outbox holds more than `max_bytes`, or the disk is nearly full, drops its oldest messages. The newest
    /// always stays. Returns how many it dropped.
    pub fn trim_outbox(&self, output: &str, max_bytes: u64) -> Result<usize, Failure> {
        let size = self.outbox_size(output)? as i64;
        let room = if size > max_bytes as i64 {
            max_bytes as i64
        } else if self.nearly_full_disk()?.is_some() {
            size
        } else {
            return Ok(0);
        };
        let end = self.outbox_end(output)?;
        let start = end - (room - room / DROPPED_SHARE);
        let first_kept = format!(
            "SELECT position FROM outbox WHERE output = ? AND position - octet_length(body) - {OVERHEAD} >= ? \
            ORDER BY position LIMIT 1"
        );
        let first_kept = self.one(&first_kept, &[&output, &start], first::<i64>)?;
        self.run(
            "DELETE FROM outbox WHERE output = ? AND position < ?",
            &[&output, &first_kept.unwrap_or(end)],
        )
    }

    /// The oldest message, and those after it that end within `bytes` of its end.
    pub fn oldest_messages(
        &self,
        output: &str,
        bytes: u32,
    ) -> Result<Vec<(Position, Message)>, Failure> {
        let sql = "SELECT position, id, name, body FROM outbox WHERE output = ? \
            AND position <= (SELECT min(position) FROM outbox WHERE output = ?) + ? ORDER BY position";
        self.all(sql, &[&output, &output, &bytes], |row| {
            let message = Message {
                id: row.get(1)?,
                name: row.get(2)?,
                body: row.get(3)?,
            };
            Ok((Position(row.get(0)?), message))
        })
    }

    /// An empty outbox counts from zero again, so a position alone could be a later message's.
    pub fn remove_message(&self, output: &str, at: Position, id: &str) -> Result<(), Failure> {
        self.lock("outbox", output)?;
        let sql = "DELETE FROM outbox WHERE output = ? AND position = ? AND id = ?";
        self.run(sql, &[&output, &at.0, &id]).map(drop)
    }

    /// How many bytes the messages for `output` take.
    pub fn outbox_size(&self, output: &str) -> Result<u64, Failure> {
        let start = format!(
            "SELECT position - octet_length(body) - {OVERHEAD} FROM outbox WHERE output = ? ORDER BY position LIMIT 1"
        );
        let start = self.one(&start, &[&output], first::<i64>)?;
        Ok((self.outbox_end(output)? - start.unwrap_or(0)) as u64)
    }

    fn outbox_end(&self, output: &str) -> Result<i64, Failure> {
        let sql = "SELECT max(position) FROM outbox WHERE output = ?";
        let end = self.one(sql, &[&output], first::<Option<i64>>)?;
        Ok(end.flatten().unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::store::Database;

    const MAX_BYTES: u64 = 5000;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..Default::default() })]

        /// A step adds a message of that length, or else delivers the oldest.
        #[test]
        fn an_outbox_keeps_the_newest_in_order_within_its_bound(
            steps in prop::collection::vec(prop::option::weighted(0.7, prop_oneof![9 => 0..900usize, 1 => 4000..7000usize]), 0..60),
        ) {
            let folder = tempfile::tempdir().unwrap();
            let mut expected = VecDeque::new();
            Database::sqlite(folder.path().into()).write(|tx| {
                tx.add_message("other", &Message { id: "o".into(), name: "n".into(), body: "kept".into() })?;
                for (number, step) in steps.into_iter().enumerate() {
                    if let Some(length) = step {
                        let message = Message { id: number.to_string(), name: "n".into(), body: "x".repeat(length) };
                        tx.add_message("out", &message)?;
                        expected.push_back(message);
                        let was_full = tx.outbox_size("out")? > MAX_BYTES;
                        let dropped = tx.trim_outbox("out", MAX_BYTES)?;
                        assert!(dropped < expected.len() && (was_full || dropped == 0));
                        expected.drain(..dropped);
                    } else if let Some((at, message)) = tx.oldest_messages("out", 0)?.pop() {
                        tx.remove_message("out", at, &message.id)?;
                        assert_eq!(expected.pop_front(), Some(message));
                    }
                    let stored = tx.oldest_messages("out", u32::MAX)?;
                    assert!(stored.iter().map(|(_, message)| message).eq(&expected));
                    let size = tx.outbox_size("out")?;
                    assert_eq!(size as i64, expected.iter().map(Message::size).sum::<i64>());
                    assert!(size <= MAX_BYTES || expected.len() == 1);
                }
                assert_eq!(tx.oldest_messages("other", 0)?.len(), 1);
                Ok(())
            }).unwrap();
        }
    }
}
