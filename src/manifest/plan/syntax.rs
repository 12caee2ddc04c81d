//! The keys of a flow's file, as they are written.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::time::Duration;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::types::Callee;
use crate::base::id::SkillId;
use crate::base::units::Unit;
use crate::manifest::recovery::{Backoff, Retry, window};
use crate::manifest::skill_toml::Version;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub name: SkillId,
    #[serde(default)]
    pub version: Version,
    pub title: Option<String>,
    pub description: Option<String>,
    pub boundary: Option<String>,
    #[serde(default)]
    pub tags: Vec<String>,
    #[serde(default)]
    pub examples: Vec<String>,
    #[serde(default)]
    pub side_effects: Vec<String>,
    #[serde(default)]
    pub permissions: Vec<String>,
    #[serde(default)]
    pub confirm: bool,
    #[serde(default, deserialize_with = "window")]
    pub dedupe: Option<Duration>,
    pub deadline: Option<Time>,
    pub input_schema: Option<Spanned<Value>>,
    pub output_schema: Option<Spanned<Value>>,
    pub steps: Spanned<Vec<WrittenStep>>,
    pub output: Option<Spanned<Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WrittenStep {
    pub id: Spanned<String>,
    pub skill: Spanned<Callee>,
    pub input: Option<Spanned<Value>>,
    pub timeout: Option<Time>,
    pub retry_policy: Option<Spanned<RetryPolicy>>,
    pub needs: Option<Spanned<Vec<String>>>,
    pub when: Option<Spanned<Value>>,
    pub on_success: Option<Spanned<String>>,
    pub on_failure: Option<Spanned<Routes>>,
    #[serde(default)]
    pub recovers: bool,
    pub undo: Option<Spanned<NameOr<WrittenAction>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WrittenAction {
    pub skill: Spanned<Callee>,
    pub input: Option<Spanned<Value>>,
    pub timeout: Option<Time>,
    pub retry_policy: Option<Spanned<RetryPolicy>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RetryPolicy {
    pub max_attempts: Option<NonZeroU32>,
    pub backoff: Option<Backoff>,
    pub delay: Option<Time>,
}

/// A duration, written as a number of milliseconds or with a unit.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Time(pub Duration);

pub type Routes = NameOr<BTreeMap<String, Spanned<String>>>;

/// A value that is written either as a plain name or as a mapping.
pub enum NameOr<T> {
    Name(String),
    Mapping(T),
}

impl From<RetryPolicy> for Retry {
    fn from(policy: RetryPolicy) -> Self {
        let default = Self::default();
        Self {
            max_attempts: policy.max_attempts.unwrap_or(default.max_attempts),
            backoff: policy.backoff.unwrap_or(default.backoff),
            delay: policy.delay.map_or(default.delay, |time| time.0),
        }
    }
}

impl TryFrom<String> for Time {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let unit = if written.bytes().all(|byte| byte.is_ascii_digit()) {
            "ms"
        } else {
            ""
        };
        match Unit::Time.parse(&[&written, unit].concat())? {
            0 => Err("a time must be at least 1ms".into()),
            millis => Ok(Self(Duration::from_millis(millis))),
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for NameOr<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
            type Value = NameOr<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a name or a mapping")
            }

            fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
                Ok(NameOr::Name(name.into()))
            }

            fn visit_map<A: MapAccess<'de>>(self, keys: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(keys)).map(NameOr::Mapping)
            }
        }
        from.deserialize_any(Visitor(PhantomData))
    }
}
