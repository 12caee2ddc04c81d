//! Which of the audit log's records are wanted.

use rusqlite::types::Value;

use super::{Kind, Tx};
use crate::base::clock;

/// The default is all.
#[derive(Clone, Default, PartialEq)]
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
    /// Only those of this chain in this range of `seq`, and of them the oldest if there is a limit.
    pub span: Option<(String, std::ops::RangeInclusive<i64>)>,
    /// No call or probe but one with an alert.
    pub notable: bool,
    /// Chain after chain, each in the order of its `seq`.
    pub by_chain: bool,
    /// Only the newest so many.
    pub limit: Option<u32>,
}

impl Filter {
    /// Its SQL, and the values for that.
    pub(super) fn condition(&self, tx: &Tx) -> (String, Vec<Value>) {
        let simple = [
            ("skill_id = ?", self.skill.clone()),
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
        parts.extend(self.span.clone().map(|(chain, span)| {
            (
                "chain = ? AND seq BETWEEN ? AND ?",
                vec![chain.into(), (*span.start()).into(), (*span.end()).into()],
            )
        }));
        parts.extend(
            self.id
                .clone()
                .map(|id| ("(execution_id = ? OR trace_id = ?)", vec![id.into(); 2])),
        );
        let has_field = tx.either(
            "EXISTS (SELECT 1 FROM json_each(body, '$.fields') WHERE key = ? AND value = ?)",
            "body -> 'fields' ->> CAST(? AS TEXT) = ?",
        );
        parts.extend(
            self.fields
                .iter()
                .cloned()
                .map(|(key, value)| (has_field, vec![key.into(), value.into()])),
        );
        let switches = [
            ("TRUE", true),
            (
                "(body -> 'alert' IS NOT NULL OR body ->> 'kind' = 'rule')",
                self.alerts,
            ),
            (
                "(body -> 'alert' IS NOT NULL OR body ->> 'kind' NOT IN ('call', 'probe'))",
                self.notable,
            ),
        ];
        parts.extend(
            switches
                .into_iter()
                .filter(|(_, is_on)| *is_on)
                .map(|(sql, _)| (sql, Vec::new())),
        );
        let (sql, values): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        (sql.join(" AND "), values.concat())
    }
}
