//! Selects records of the audit log.

use rusqlite::types::Value;

use super::{Kind, Tx};
use crate::base::clock;

/// The default matches every record.
#[derive(Clone, Default, PartialEq)]
pub struct Filter {
    pub skill: Option<String>,
    /// What the skill's id begins with.
    pub skill_prefix: Option<String>,
    pub version: Option<String>,
    /// A `user_id`, or a caller.
    pub user: Option<String>,
    /// A status, or a code.
    pub status: Option<String>,
    pub kind: Option<Kind>,
    pub since: Option<i64>,
    pub until: Option<i64>,
    pub fields: Vec<(String, String)>,
    /// An execution id or a trace id.
    pub id: Option<String>,
    /// Only records that have an alert, and those of rules that fired.
    pub alerts: bool,
    /// Exactly this `caller`.
    pub caller: Option<String>,
    /// Only this chain's records in this range of `seq`. With a `limit`, the oldest of them.
    pub span: Option<(String, std::ops::RangeInclusive<i64>)>,
    /// Leaves out calls and probes, unless they have an alert.
    pub notable: bool,
    /// Orders the records by chain, and then by `seq`.
    pub by_chain: bool,
    /// Only this many of the newest records.
    pub limit: Option<u32>,
}

impl Filter {
    /// The SQL condition, and its parameters.
    pub(super) fn condition(&self, tx: &Tx) -> (String, Vec<Value>) {
        let simple = [
            ("skill_id = ?", self.skill.clone()),
            ("skill_id >= ?", self.skill_prefix.clone()),
            (
                "skill_id < ?",
                self.skill_prefix
                    .as_ref()
                    .map(|prefix| format!("{prefix}{}", char::MAX)),
            ),
            ("body ->> 'caller' = ?", self.caller.clone()),
            ("body ->> 'version' = ?", self.version.clone()),
            (
                "? IN (body ->> 'user_id', body ->> 'caller', replace(body ->> 'caller', 'token:', ''))",
                self.user.clone(),
            ),
            (
                "? IN (body ->> 'status', body ->> 'code')",
                self.status.clone(),
            ),
            ("body ->> 'kind' = ?", self.kind.map(Kind::name)),
            ("time >= ?", self.since.map(clock::timestamp)),
            ("time < ?", self.until.map(clock::timestamp)),
        ];
        let mut parts: Vec<(_, Vec<Value>)> = simple
            .into_iter()
            .filter_map(|(sql, value)| Some((sql, vec![value?.into()])))
            .collect();
        if let Some((chain, span)) = &self.span {
            let values = vec![
                chain.clone().into(),
                (*span.start()).into(),
                (*span.end()).into(),
            ];
            parts.push(("chain = ? AND seq BETWEEN ? AND ?", values));
        }
        if let Some(id) = &self.id {
            parts.push((
                "(execution_id = ? OR trace_id = ?)",
                vec![id.clone().into(); 2],
            ));
        }
        let has_field = tx.by_backend(
            "EXISTS (SELECT 1 FROM json_each(body, '$.fields') WHERE key = ? AND value = ?)",
            "body -> 'fields' ->> CAST(? AS TEXT) = ?",
        );
        for (key, value) in &self.fields {
            parts.push((has_field, vec![key.clone().into(), value.clone().into()]));
        }
        // The condition must not be empty.
        parts.push(("TRUE", Vec::new()));
        if self.alerts {
            let sql = "(body -> 'alert' IS NOT NULL OR body ->> 'kind' = 'rule')";
            parts.push((sql, Vec::new()));
        }
        if self.notable {
            let sql = "(body -> 'alert' IS NOT NULL OR body ->> 'kind' NOT IN ('call', 'probe'))";
            parts.push((sql, Vec::new()));
        }
        let (sql, values): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        (sql.join(" AND "), values.concat())
    }
}
