//! The state of each of the operator's rules. `pipeline::rules` decides how it changes.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::Tx;
use super::row::body;
use crate::base::json;
use crate::result::Failure;

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct RuleState {
    /// The times of the errors that count towards firing the rule, oldest first.
    #[serde(rename = "times")]
    pub times: VecDeque<i64>,
    /// When the rule last fired.
    #[serde(rename = "fired")]
    pub fired: Option<i64>,
}

impl Tx<'_> {
    pub fn rule_state(&self, rule: &str) -> Result<RuleState, Failure> {
        self.lock("streak", rule)?;
        Ok(self
            .one("SELECT body FROM streaks WHERE rule = ?", &[&rule], body)?
            .unwrap_or_default())
    }

    pub fn set_rule_state(&self, rule: &str, streak: &RuleState) -> Result<(), Failure> {
        self.run(
            "INSERT INTO streaks VALUES (?, ?) ON CONFLICT (rule) DO UPDATE SET body = excluded.body",
            &[&rule, &json::to_string(streak)],
        )
        .map(drop)
    }
}
