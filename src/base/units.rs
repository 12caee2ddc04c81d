//! Sizes, times and counts, as people type them.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::{self, DeserializeSeed, Deserializer, Visitor};

use super::text;

/// Far beyond any real limit, and small enough that sums of a few never overflow.
pub const MAX_AMOUNT: u64 = 1 << 44;

/// What an amount measures. The amount itself is in bytes, milliseconds or units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Size,
    Time,
    Count,
}

impl Unit {
    pub fn parse(self, written: &str) -> Result<u64, String> {
        let shown = text::shorten(written, 40);
        let written = written.trim().to_lowercase();
        let (name, example) = self.description();
        let lacks_unit = written.starts_with(|first: char| first == '+' || first.is_ascii_digit())
            && written.parse::<f64>().is_ok();
        let amount = match self {
            Self::Size | Self::Time if lacks_unit => {
                let (one, other) = if self == Self::Size {
                    ("MiB", "KiB")
                } else {
                    ("s", "ms")
                };
                return Err(format!(
                    "{shown} needs a unit, such as \"{shown}{one}\" or \"{shown}{other}\""
                ));
            }
            // A lone letter is binary, as it is to Docker, the JVM and dd.
            Self::Size if written.ends_with(['k', 'm', 'g', 't']) => {
                parse_bytes(&format!("{written}ib"))
            }
            Self::Size => parse_bytes(&written),
            Self::Time => humantime::parse_duration(&written)
                .ok()
                .map(|time| time.as_millis()),
            Self::Count => written.parse().ok(),
        };
        match amount.map(u64::try_from) {
            None => Err(format!("{shown:?} is not {name}, such as {example}")),
            Some(Ok(amount @ ..=MAX_AMOUNT)) => Ok(amount),
            Some(_) => Err(format!("{shown:?} is too large")),
        }
    }

    /// `amount` in the largest unit that gives it exactly, so that `parse` gives it back.
    pub fn show(self, amount: u64) -> String {
        let units: &[(u64, &str)] = match self {
            Self::Size => &[
                (1 << 30, "GiB"),
                (1_000_000_000, "GB"),
                (1 << 20, "MiB"),
                (1_000_000, "MB"),
                (1 << 10, "KiB"),
                (1000, "KB"),
                (1, "B"),
            ],
            Self::Time => &[(1000, "s"), (1, "ms")],
            Self::Count => &[],
        };
        let exact = units.iter().find(|(size, _)| amount.is_multiple_of(*size));
        exact.map_or_else(
            || amount.to_string(),
            |(size, name)| format!("{}{name}", amount / size),
        )
    }

    fn description(self) -> (&'static str, &'static str) {
        match self {
            Self::Size => ("a size", "\"50MB\" or \"1.5GiB\""),
            Self::Time => ("a time", "\"10s\" or \"500ms\""),
            Self::Count => ("a whole number", "8"),
        }
    }
}

/// A number of events per period, such as `10/s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Rate {
    pub count: u32,
    pub period: Duration,
}

impl TryFrom<String> for Rate {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let parse = |(count, period): (&str, &str)| {
            let millis = Unit::Time
                .parse(period)
                .or_else(|_| Unit::Time.parse(&format!("1{}", period.trim())));
            let count = count.trim().parse().ok()?;
            let millis = millis.ok()?;
            (count > 0 && millis > 0).then(|| Self {
                count,
                period: Duration::from_millis(millis),
            })
        };
        let rate = written.split_once('/').and_then(parse);
        rate.ok_or_else(|| {
            format!(
                "{:?} is not a rate, such as \"10/s\" or \"100/5min\"",
                text::shorten(&written, 40)
            )
        })
    }
}

impl Rate {
    pub fn slower(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, |rate| rate.period / rate.count)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{}/{}",
            self.count,
            Unit::Time.show(self.period.as_millis() as u64)
        )
    }
}

fn parse_bytes(written: &str) -> Option<u128> {
    written.parse().ok().map(|ByteSize(bytes)| bytes.into())
}

impl<'de> DeserializeSeed<'de> for Unit {
    type Value = u64;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<u64, D::Error> {
        from.deserialize_any(self)
    }
}

impl Visitor<'_> for Unit {
    type Value = u64;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (name, example) = self.description();
        write!(formatter, "{name}, such as {example}")
    }

    fn visit_str<E: de::Error>(self, written: &str) -> Result<u64, E> {
        self.parse(written).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<u64, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<u64, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<u64, E> {
        self.visit_str(&number.to_string())
    }
}

/// For `deserialize_with`, on a `Duration` or an optional one.
pub fn time<'de, D: Deserializer<'de>, T: From<Duration>>(from: D) -> Result<T, D::Error> {
    Unit::Time
        .deserialize(from)
        .map(|millis| Duration::from_millis(millis).into())
}

/// For `deserialize_with`, on a number of bytes or an optional one.
pub fn size<'de, D: Deserializer<'de>, T: From<u64>>(from: D) -> Result<T, D::Error> {
    Unit::Size.deserialize(from).map(T::from)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn amounts_read_as_people_type_them() {
        let sizes = [
            ("50MB", 50_000_000),
            ("50 MiB", 50 << 20),
            ("50m", 50 << 20),
            (" 1.5g ", 3 << 29),
            ("50 mb", 50_000_000),
        ];
        for (written, bytes) in sizes {
            assert_eq!(Unit::Size.parse(written), Ok(bytes), "{written}");
        }
        for (written, millis) in [
            ("1.5s", 1500),
            ("2 minutes", 120_000),
            ("5M", 300_000),
            ("1m 30s", 90_000),
        ] {
            assert_eq!(Unit::Time.parse(written), Ok(millis), "{written}");
        }
    }

    #[test]
    fn what_is_ambiguous_is_refused_with_an_example() {
        assert_eq!(
            Unit::Size.parse("50").unwrap_err(),
            r#"50 needs a unit, such as "50MiB" or "50KiB""#
        );
        assert_eq!(
            Unit::Time.parse("1.5").unwrap_err(),
            r#"1.5 needs a unit, such as "1.5s" or "1.5ms""#
        );
        for written in ["1,5GB", "-1MB", "", "+50", "MB", "99999999999999999999GB"] {
            assert!(Unit::Size.parse(written).is_err(), "{written}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_shown_parses_back(number in 0..1u64 << 14, scale in prop::sample::select(&[1, 1000, 1 << 20, 1 << 30])) {
            for unit in [Unit::Size, Unit::Time, Unit::Count] {
                prop_assert_eq!(unit.parse(&unit.show(number * scale)), Ok(number * scale));
            }
        }

        #[test]
        fn any_text_is_an_amount_in_range_or_an_error(written in r"[0-9.]{0,24} ?[a-zA-Zµ]{0,4}|\PC*") {
            for unit in [Unit::Size, Unit::Time, Unit::Count] {
                prop_assert!(unit.parse(&written).unwrap_or(0) <= MAX_AMOUNT);
            }
        }
    }
}
