//! `[[rules]]`: what to do when a skill fails with the same error code again and again.

use std::num::NonZeroU16;
use std::time::Duration;

use serde::Deserialize;

use crate::base::id::{SkillId, SkillName};
use crate::base::units::time;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub skill: SkillId,
    pub code: String,
    pub count: NonZeroU16,
    #[serde(deserialize_with = "time")]
    pub within: Duration,
    /// The skill that each call must pass first, while the rule is active.
    pub precheck: Option<SkillName>,
    /// How long the rule stays active once it has fired. The default is `within`.
    #[serde(default, rename = "for", deserialize_with = "time")]
    pub duration: Option<Duration>,
}
