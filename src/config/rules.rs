//! `[[rules]]`: what is done when a skill keeps giving an error.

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
    /// The skill that each call must pass first, while the rule holds.
    pub precheck: Option<SkillName>,
    /// How long it holds once it has fired. By default, as long as its window.
    #[serde(default, rename = "for", deserialize_with = "time")]
    pub lasts: Option<Duration>,
}
