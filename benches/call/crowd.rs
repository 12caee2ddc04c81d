//! A store with many skills and a long log, made from copies of one real skill's rows.

use std::path::Path;
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, params};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use uuid::Uuid;

pub const SKILLS: u32 = 10_000;
pub const RECORDS: u32 = 1_000_000;
/// The records are spread evenly over this long, up to now.
const SPAN: Duration = Duration::from_secs(30 * 86_400);
/// One record in this many is of the real skill.
const BUSY: u32 = 10;

/// The store in `home` has one published skill, and its last record is a call of that.
pub fn fill(home: &Path) -> rusqlite::Result<()> {
    let mut store = Connection::open(home.join("state.db"))?;
    store.execute_batch("PRAGMA cache_size = -1000000")?;
    let tx = store.transaction()?;
    add_skills(&tx)?;
    let last = "SELECT seq, position, hash, body, attempts FROM audit ORDER BY seq DESC";
    let (seq, mut position, mut hash, body, attempts): (u32, i64, String, String, String) =
        tx.query_row(last, [], |row| row.try_into())?;
    let mut record = body.parse::<Value>().unwrap();
    let start = SystemTime::now() - SPAN;
    let busy = record["skill_id"].clone();
    let mut insert = tx.prepare(
        "INSERT INTO audit (seq, position, hash, body, attempts) VALUES (?, ?, ?, ?, ?)",
    )?;
    for number in 1..=RECORDS {
        record["seq"] = json!(seq + number);
        record["time"] =
            json!(humantime::format_rfc3339_millis(start + SPAN / RECORDS * number).to_string());
        record["skill_id"] = if number % BUSY == 0 {
            busy.clone()
        } else {
            json!(format!("other.{}", number % SKILLS))
        };
        record["execution_id"] = json!(Uuid::now_v7().to_string());
        record["trace_id"] = json!(Uuid::new_v4().simple().to_string());
        record["prev"] = json!(hash);
        let body = record.to_string();
        (hash, position) = (hex::encode(Sha256::digest(&body)), position + 1000);
        insert.execute(params![seq + number, position, hash, body, attempts])?;
    }
    drop(insert);
    tx.commit()
}

/// To a store that has one.
pub fn add_skills(tx: &Connection) -> rusqlite::Result<()> {
    tx.execute_batch(&format!(
        "CREATE TEMP TABLE ids AS WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {SKILLS}) SELECT 'other.' || i AS id FROM n;
         INSERT INTO releases SELECT id, version, digest, json_set(body, '$.skill_id', id) FROM releases, ids;
         INSERT INTO aliases SELECT id, body FROM aliases, ids;
         INSERT INTO health SELECT CAST(id || '@0.0.0' AS BLOB), json_set(body, '$.skill_id', id) FROM health, ids"
    ))
}
