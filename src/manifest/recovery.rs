//! What a manifest says about failing: `[retry]`, `[fallback]`, `[health]` and `[sla]`.

use std::num::NonZeroU32;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::json_template::JsonTemplate;
use super::template::Template;
use crate::base::document::to_json;
use crate::base::id::SkillName;
use crate::base::units::time;

const MAX_WINDOW: Duration = Duration::from_secs(31 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retry {
    /// The first attempt counts.
    pub max_attempts: NonZeroU32,
    #[serde(deserialize_with = "time")]
    pub delay: Duration,
    pub backoff: Backoff,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backoff {
    Exponential,
    Fixed,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            max_attempts: NonZeroU32::MIN.saturating_add(3),
            delay: Duration::from_millis(100),
            backoff: Backoff::Exponential,
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fallback {
    /// How old the caller's last good result may be.
    #[serde(deserialize_with = "time")]
    pub cache: Option<Duration>,
    pub skill: Option<SkillName>,
    pub payload: Option<Spanned<JsonTemplate>>,
    pub user_message: Option<Template>,
    pub next_actions: Option<Vec<String>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HealthCheck {
    pub probe: Option<Probe>,
    /// How often a server runs the probe.
    #[serde(deserialize_with = "time")]
    pub every: Option<Duration>,
}

/// What a skill promises of its calls over a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sla {
    #[serde(deserialize_with = "time")]
    pub p95: Option<Duration>,
    pub availability: Option<Fraction>,
    #[serde(deserialize_with = "time")]
    pub window: Option<Duration>,
}

/// A number from 0 to 1. It can also be written as a percentage, such as `"99.9%"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Fraction(pub f64);

impl TryFrom<toml::Value> for Fraction {
    type Error = &'static str;

    fn try_from(written: toml::Value) -> Result<Self, Self::Error> {
        let percentage = |text: &str| text.strip_suffix('%')?.trim().parse::<f64>().ok();
        let fraction = match written {
            toml::Value::Float(number) => Some(number),
            toml::Value::Integer(number) => Some(number as f64),
            toml::Value::String(text) => percentage(&text).map(|percent| percent / 100.0),
            _ => None,
        };
        fraction
            .filter(|fraction| (0.0..=1.0).contains(fraction))
            .map(Self)
            .ok_or("this must be a share, such as 0.999 or \"99.9%\"")
    }
}

/// An input on which the skill should succeed, as JSON.
#[derive(Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Probe(pub String);

impl TryFrom<toml::Value> for Probe {
    type Error = String;

    fn try_from(written: toml::Value) -> Result<Self, String> {
        to_json(&written)
            .map(|input| Self(input.to_string()))
            .map_err(|reason| format!("the probe {reason}"))
    }
}

/// For `deserialize_with` on `dedupe`. The window is capped because a claim takes up the operator's disk for as long as
/// it lasts.
pub fn window<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let window: Duration = time(from)?;
    if window > MAX_WINDOW {
        return Err(serde::de::Error::custom("dedupe can be 31 days at most"));
    }
    Ok(Some(window))
}
