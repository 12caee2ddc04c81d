//! Where each of the operator's rules stands. `call::rules` decides what that becomes.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Tx, body};
use crate::base::json;
use crate::result::Failure;

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Streak {
    /// Of the errors that count towards its firing, the oldest first.
    pub times: VecDeque<i64>,
    /// When it last fired.
    pub fired: Option<i64>,
}

impl Tx<'_> {
    pub fn streak(&self, rule: &str) -> Result<Streak, Failure> {
        self.lock("streak", rule)?;
        Ok(self
            .one("SELECT body FROM streaks WHERE rule = ?", &[&rule], body)?
            .unwrap_or_default())
    }

    pub fn set_streak(&self, rule: &str, streak: &Streak) -> Result<(), Failure> {
        self.run(
            "INSERT INTO streaks VALUES (?, ?) ON CONFLICT (rule) DO UPDATE SET body = excluded.body",
            &[&rule, &json::to_string(streak)],
        )
        .map(drop)
    }
}
