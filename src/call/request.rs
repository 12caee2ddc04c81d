//! What a caller asks for.

use serde_json::Value;

use crate::json;

/// One call's input, and who makes it. A [`Value`] converts into one.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub(crate) input: Vec<u8>,
    pub(crate) force: bool,
    pub(crate) confirm: bool,
    pub(crate) user: Option<String>,
}

impl Request {
    /// The most bytes of input.
    pub(crate) const MAX_INPUT: usize = 16 << 20;

    /// A call whose input is this JSON text. Text that is not JSON gives `INVALID_INPUT`, and
    /// nothing at all means `{}`.
    pub fn from_json(text: impl Into<Vec<u8>>) -> Self {
        Self {
            input: text.into(),
            ..Self::default()
        }
    }

    /// Runs the skill even if it is unhealthy. The call then counts as a trial.
    pub fn force(mut self) -> Self {
        self.force = true;
        self
    }

    /// Confirms the call, for a skill whose manifest has `confirm = true`.
    pub fn confirm(mut self) -> Self {
        self.confirm = true;
        self
    }

    /// Says on whose behalf the call is made. The skill sees it as `user_id`.
    pub fn user(mut self, id: impl Into<String>) -> Self {
        self.user = Some(id.into());
        self
    }
}

impl From<Value> for Request {
    fn from(input: Value) -> Self {
        Self::from_json(json::to_string(&input))
    }
}
