//! A skill's id, and the name of one of its published versions.

use std::fmt;

use semver::{Version, VersionReq};
use serde::Deserialize;

use super::text;

const MAX_LENGTH: usize = 128;

/// Segments of `a-z 0-9 _ -`, joined by dots.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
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

/// A skill and a choice among its versions: `ID`, or `ID@` and then a version, a version's prefix, or an alias.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct SkillName {
    pub id: SkillId,
    pub selector: VersionSelector,
    written: String,
}

/// The part of a skill's name after the `@`. A name with no `@` selects `Stable`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VersionSelector {
    Stable,
    Canary,
    Exact(Version),
    /// The highest version in a series, such as 1 or 1.3. With no series, the highest of all.
    Highest(Option<VersionReq>),
}

impl VersionSelector {
    fn parse(written: &str) -> Option<Self> {
        if written.len() > MAX_LENGTH {
            return None;
        }
        let number = match written {
            "stable" => return Some(Self::Stable),
            "canary" => return Some(Self::Canary),
            "latest" => return Some(Self::Highest(None)),
            _ => written.strip_prefix('v').unwrap_or(written),
        };
        if let Ok(version) = number.parse() {
            return Some(Self::Exact(version));
        }
        if !number
            .bytes()
            .all(|byte| byte == b'.' || byte.is_ascii_digit())
        {
            return None;
        }
        let series = format!("={number}").parse().ok()?;
        Some(Self::Highest(Some(series)))
    }

    /// Whether this selects `version`, for a skill that has no other version.
    pub fn matches(&self, version: &Version) -> bool {
        match self {
            Self::Stable | Self::Highest(None) => true,
            Self::Canary => false,
            Self::Exact(exact) => exact == version,
            Self::Highest(Some(series)) => series.matches(version),
        }
    }
}

impl SkillName {
    /// The same skill with another choice of version. It still displays as it was written.
    pub fn with_selector(&self, selector: VersionSelector) -> Self {
        Self {
            selector,
            ..self.clone()
        }
    }

    /// The same choice of version, of the id without its last segment.
    pub fn parent(&self) -> Option<Self> {
        let (parent, _) = self.id.0.rsplit_once('.')?;
        let version = self.written.find('@').map_or("", |at| &self.written[at..]);
        format!("{parent}{version}").try_into().ok()
    }

    /// Whether the name was written with no `@`.
    pub fn is_unversioned(&self) -> bool {
        !self.written.contains('@')
    }
}

impl TryFrom<String> for SkillName {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let (id, suffix) = written.split_once('@').unwrap_or((&written, "stable"));
        let id = SkillId::try_from(id.to_owned())?;
        let selector = VersionSelector::parse(suffix).ok_or_else(|| {
            format!(
                "{:?} is not a version such as 1.3.0 or 1, nor stable, canary or latest",
                text::shorten(suffix, 40)
            )
        })?;
        Ok(Self {
            id,
            selector,
            written,
        })
    }
}

impl fmt::Display for SkillName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.written)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_series_is_the_versions_that_begin_with_it(asked in prop::collection::vec(0..3u64, 1..4), version in [0..3u64, 0..3, 0..3]) {
            let written = asked.iter().map(u64::to_string).collect::<Vec<_>>().join(".");
            let wanted = version.starts_with(&asked);
            let version = Version::new(version[0], version[1], version[2]);
            let found = match SkillName::try_from(format!("a:b@{written}")).unwrap().selector {
                VersionSelector::Exact(exact) => exact == version,
                VersionSelector::Highest(series) => series.unwrap().matches(&version),
                other => panic!("{other:?}"),
            };
            prop_assert_eq!(found, wanted);
        }
    }

    #[test]
    fn what_is_no_version_is_refused() {
        for written in [
            "a@",
            "a@1.x",
            "a@>1",
            "a@1@2",
            "@1",
            "a@newest",
            "a@1.2.3.4",
        ] {
            assert!(
                SkillName::try_from(written.to_owned()).is_err(),
                "{written}"
            );
        }
    }
}
