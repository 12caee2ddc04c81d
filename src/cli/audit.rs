//! `sandbox audit` and `sandbox logs`.

use std::io::{BufWriter, Write};

use clap::{Args, Subcommand};
use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use serde_json::{Map, Value, json};

use super::output::{Stdout, eprint_line, print_json, print_line};
use super::table::{self, or_dash};
use super::target::{self, TokenFlag};
use crate::admin::verify::{Heads, verify};
use crate::base::id::VersionSelector;
use crate::base::units::Unit;
use crate::base::{clock, json};
use crate::result::{Code, Failure};
use crate::store::{Entry, Filter, Kind, Record, Tx};

/// How many records a table shows without `--limit`.
const DEFAULT_TABLE_ROWS: u32 = 100;
const DAY_MS: i64 = 86_400_000;

const EXAMPLES: &str = "\
Examples:
  sandbox audit --skill payment.refund --since 7d
  sandbox audit --field transaction_id=tx-17 --json
  sandbox audit export --since 2026-07-01 --until 2026-07-31 > july.jsonl
  sandbox audit verify --head \"$(cat saved-head)\"

A time is 7d or 2h ago, a date, or RFC 3339. Without an offset it is UTC.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Audit {
    /// An ID, ID@VERSION, or the start of ids and a *, as in 'order.*'
    #[arg(long, global = true, value_name = "ID", value_parser = skill)]
    skill: Option<Filter>,
    /// A user's id, a token's name, or operator
    #[arg(long, global = true, value_name = "ID")]
    user: Option<String>,
    /// success, temp_failure, perm_failure, catastrophic, or an error's code
    #[arg(long, global = true, value_name = "S", value_parser = status)]
    status: Option<String>,
    /// Only records of this kind
    #[arg(long, global = true)]
    kind: Option<Kind>,
    /// From this time on
    #[arg(long, global = true, value_name = "TIME", value_parser = |written: &str| time(written, 0))]
    since: Option<i64>,
    /// Before this time, or through this date
    #[arg(long, global = true, value_name = "TIME", value_parser = |written: &str| time(written, DAY_MS))]
    until: Option<i64>,
    /// An audited field of the input; may be repeated
    #[arg(long, global = true, value_name = "K=V", value_parser = field)]
    field: Vec<(String, String)>,
    /// Only calls that fell back, or left a skill unhealthy
    #[arg(long, global = true)]
    alerts: bool,
    /// Only the newest so many [default: 100 in a table, else all]
    #[arg(long, global = true, value_name = "N")]
    limit: Option<u32>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    token: TokenFlag,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Print the records as JSON Lines
    Export,
    /// Check the whole chain, and print its head; exit with 1 if it is broken
    Verify {
        /// What an earlier `verify` printed, to find a cut tail or a rewritten log
        #[arg(long, value_name = "NUMBER:HASH")]
        head: Option<Heads>,
    },
    /// Write what is new to the place that config.toml has for snapshots, as a server does by itself
    #[cfg(feature = "snapshots")]
    Snapshot,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox logs \"$(sandbox exec weather.forecast | jq -r .trace_id)\""
)]
pub struct Logs {
    /// An execution_id or a trace_id
    id: String,
    #[command(flatten)]
    token: TokenFlag,
}

impl Audit {
    pub fn main(self) -> Result<(), Failure> {
        let filter = Filter {
            user: self.user,
            status: self.status,
            kind: self.kind,
            since: self.since,
            until: self.until,
            fields: self.field,
            alerts: self.alerts,
            limit: self.limit,
            ..self.skill.unwrap_or_default()
        };
        if !matches!(self.action, None | Some(Action::Export)) && filter != Filter::default() {
            return Err(
                Code::INVALID_CONFIG.because("that is for the whole log, and takes no filter")
            );
        }
        self.token.with_session(|session| {
            #[cfg(feature = "snapshots")]
            if let Some(Action::Snapshot) = self.action {
                eprint_line(&format!("Wrote {} new records.", session.snapshot()?));
                return Ok(());
            }
            session.read_audit_log(|tx| {
                tx.require_known_skill(&filter)?;
                match &self.action {
                    Some(Action::Verify { head }) => {
                        print_verified(tx, &head.clone().unwrap_or_default(), self.json)
                    }
                    Some(Action::Export) => stream(tx, &filter, ["", "", "\n", ""]),
                    _ if self.json => stream(tx, &filter, ["[", ",\n", "", "]\n"]),
                    _ => list(tx, filter),
                }
            })
        })
    }
}

impl Logs {
    pub fn main(self) -> Result<(), Failure> {
        let filter = Filter {
            id: Some(self.id.trim().to_lowercase()),
            ..Filter::default()
        };
        let mut lines = Vec::new();
        self.token.with_session(|session| {
            session.read_audit_log(|tx| {
                tx.audit(&filter, |entry| {
                    lines.extend(attempt_lines(&entry));
                    Ok(())
                })
            })
        })?;
        if lines.is_empty() {
            return Err(Code::RECORD_NOT_FOUND.because(format!(
                "no record has the execution_id or trace_id {:?}",
                self.id
            )));
        }
        lines.sort_by_key(|line| line.get("time").map(ToString::to_string));
        lines.iter().for_each(|line| print_json(line, false));
        Ok(())
    }
}

/// One object for each attempt of a call, with the call's own fields. A call with no attempt gets one with its status.
fn attempt_lines(entry: &Entry) -> Vec<Map<String, Value>> {
    let record = entry.record();
    let call = json!({
        "time": record.time,
        "execution_id": record.execution_id,
        "trace_id": record.trace_id,
        "skill_id": record.skill_id,
        "version": record.version,
    });
    let mut attempts: Vec<_> = entry
        .attempts()
        .iter()
        .map(|attempt| json!(attempt))
        .collect();
    if attempts.is_empty() {
        attempts.push(json!({"status": record.status, "code": record.code, "duplicate_of": record.duplicate_of}));
    }
    let line = |attempt: &Value| {
        [&call, attempt]
            .into_iter()
            .filter_map(Value::as_object)
            .flatten()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    };
    attempts.iter().map(line).collect()
}

fn print_verified(tx: &Tx, saved: &Heads, as_json: bool) -> Result<(), Failure> {
    let verified = verify(tx, saved)?;
    if as_json {
        return table::json(
            &json!({"records": verified.records, "pruned": verified.pruned, "head": verified.heads.to_string()}),
        );
    }
    if verified.pruned > 0 {
        eprint_line(&format!(
            "By its own word, retention has removed the first {} records.",
            verified.pruned
        ));
    }
    eprint_line(&match verified.heads.0.len() {
        ..=1 => format!(
            "The chain of {} records is intact. Keep its head elsewhere, for --head:",
            verified.records
        ),
        chains => format!(
            "The {chains} chains of {} records are intact. Keep their heads elsewhere, for --head:",
            verified.records
        ),
    });
    print_line(&verified.heads.to_string());
    Ok(())
}

/// Prints each record as JSON. The four strings go before all records, between two, after each, and after all.
fn stream(
    tx: &Tx,
    filter: &Filter,
    [before, between, after_each, after]: [&str; 4],
) -> Result<(), Failure> {
    let mut out = BufWriter::new(Stdout);
    let mut separator = "";
    let mut written = write!(out, "{before}");
    let read = tx.audit(filter, |entry| {
        written = write!(
            out,
            "{separator}{}{after_each}",
            json::escape_controls(&entry.line())
        );
        separator = between;
        written
            .as_ref()
            .map(drop)
            .map_err(|_| Code::CANCELLED.because("the output was closed"))
    });
    if written.is_ok() {
        read?;
    }
    // `Stdout` remembers a write that has failed.
    let _ = write!(out, "{after}");
    Ok(())
}

fn list(tx: &Tx, filter: Filter) -> Result<(), Failure> {
    let has_default_limit = filter.limit.is_none();
    let records = tx.records(&Filter {
        limit: filter.limit.or(Some(DEFAULT_TABLE_ROWS)),
        ..filter
    })?;
    table::list(
        false,
        &records,
        [
            "TIME",
            "KIND",
            "WHO",
            "SKILL",
            "VERSION",
            "STATUS",
            "MS",
            "EXECUTION",
            "DETAILS",
        ],
        row,
    )?;
    if has_default_limit && records.len() == DEFAULT_TABLE_ROWS as usize {
        eprint_line(&format!(
            "These are the newest {DEFAULT_TABLE_ROWS}. --limit and --json give more."
        ));
    }
    Ok(())
}

fn row(record: &Record) -> [String; 9] {
    let who = match &record.user_id {
        Some(user) if record.caller.strip_prefix("token:") != Some(user) => {
            format!("{user} ({})", record.caller)
        }
        _ => record.caller.clone(),
    };
    let given = record
        .details
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value.is_null() && **value != false && **value != json!([]));
    let details = record
        .fields
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .chain(given.map(|(key, value)| format!("{key}={value}")));
    let marks = [
        record.duplicate_of.as_ref().map(|_| "duplicate".into()),
        record
            .fallback
            .as_ref()
            .map(|tier| format!("fallback={tier}")),
        record.path.clone(),
    ];
    [
        record.time.clone(),
        record.kind.name(),
        who,
        or_dash(record.skill_id.as_ref()),
        or_dash(record.version.as_ref()),
        or_dash(record.code.as_ref().or(record.status.as_ref())),
        or_dash(record.duration_ms.map(f64::round)),
        or_dash(record.execution_id.as_ref()),
        Vec::from_iter(details.chain(marks.into_iter().flatten())).join(" "),
    ]
}

/// Parses a time, to milliseconds since the epoch. A date with no time of day gets `date_offset_ms` added.
fn time(written: &str, date_offset_ms: i64) -> Result<i64, &'static str> {
    let written = written.trim();
    let civil = || {
        Offset::UTC
            .to_timestamp(written.parse::<DateTime>().ok()?)
            .ok()
    };
    let is_date = written.len() <= "2026-07-01".len() && written.parse::<Date>().is_ok();
    let absolute = written
        .parse()
        .ok()
        .or_else(civil)
        .map(|time| time.as_millisecond() + if is_date { date_offset_ms } else { 0 });
    let ago =
        || Some(clock::now() - Unit::Time.parse(written.trim_end_matches("ago")).ok()? as i64);
    absolute
        .or_else(ago)
        .ok_or("write a time such as 7d, 2026-07-01 or 2026-07-01T09:00:00+02:00")
}

fn skill(written: &str) -> Result<Filter, String> {
    if let Some(prefix) = written.strip_suffix('*') {
        return Ok(Filter {
            skill_prefix: Some(prefix.into()),
            ..Filter::default()
        });
    }
    let name = target::name(written)?;
    let version = match &name.selector {
        VersionSelector::Exact(version) => Some(version.to_string()),
        _ if name.is_unversioned() => None,
        _ => return Err("write an id, or one with a whole version such as @1.3.0".into()),
    };
    Ok(Filter {
        skill: Some(name.id.to_string()),
        version,
        ..Filter::default()
    })
}

/// Refuses a misspelt status, which would otherwise silently match no record.
fn status(written: &str) -> Result<String, String> {
    let is_code = !written.contains(|letter: char| letter.is_lowercase());
    match crate::base::text::nearest(written, crate::result::Status::NAMES) {
        Some(near) if near != written && !is_code => Err(format!("did you mean {near}?")),
        _ => Ok(written.into()),
    }
}

fn field(written: &str) -> Result<(String, String), &'static str> {
    written
        .split_once('=')
        .map(|(key, value)| (key.into(), value.into()))
        .ok_or("write it as in transaction_id=tx-17")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_read_as_people_type_them() {
        let nine = time("2026-07-01T09:00:00Z", DAY_MS).unwrap();
        for written in [
            "2026-07-01 09:00",
            "2026-07-01T11:00:00+02:00",
            " 2026-07-01t09:00:00.000z",
        ] {
            assert_eq!(time(written, DAY_MS), Ok(nine), "{written}");
        }
        assert_eq!(
            [time("2026-07-01", 0), time("2026-06-30", DAY_MS)],
            [Ok(nine - DAY_MS * 9 / 24); 2]
        );
        assert!((clock::now() - 7 * DAY_MS - time("7 days ago", 0).unwrap()).abs() < DAY_MS);
        assert!(time("01/07/2026", 0).is_err() && time("7", 0).is_err());
    }
}
