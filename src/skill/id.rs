//! A skill's id.

use std::fmt;

use serde::Deserialize;

use crate::text;

const MAX_LENGTH: usize = 128;

/// Segments of `a-z 0-9 _ -`, joined by dots.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct SkillId(String);

impl SkillId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for SkillId {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let id = written.replace(':', ".");
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
        let is_segment = |segment: &str| !segment.is_empty() && segment.bytes().all(allowed);
        if id.len() <= MAX_LENGTH && id.split('.').all(is_segment) {
            return Ok(Self(id));
        }
        Err(format!(
            "{:?} is not an id: use up to {MAX_LENGTH} of a-z, 0-9, _ and -, in segments joined \
             by dots, such as \"weather.forecast\"",
            text::shorten(&written, MAX_LENGTH),
        ))
    }
}

impl fmt::Display for SkillId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
