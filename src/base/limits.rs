//! The resource limits of a call. Manifests, policies and flags all use these names and units.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::de::{Deserializer, Error as _, MapAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

use super::text;
use super::units::{Rate, Unit};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    Timeout,
    Cpu,
    Memory,
    OpenFiles,
    Processes,
    Disk,
    DiskGrowth,
    Output,
    OutputFiles,
    Connections,
    Concurrency,
}

impl Limit {
    pub const ALL: [Self; 11] = [
        Self::Timeout,
        Self::Cpu,
        Self::Memory,
        Self::OpenFiles,
        Self::Processes,
        Self::Disk,
        Self::DiskGrowth,
        Self::Output,
        Self::OutputFiles,
        Self::Connections,
        Self::Concurrency,
    ];

    /// The limit's key in TOML. A release's grants are stored under these keys, so they must not change.
    pub fn key(self) -> &'static str {
        match self {
            Self::Timeout => "timeout",
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::OpenFiles => "open_files",
            Self::Processes => "processes",
            Self::Disk => "disk",
            Self::DiskGrowth => "disk_growth",
            Self::Output => "output",
            Self::OutputFiles => "output_files",
            Self::Connections => "connections",
            Self::Concurrency => "concurrency",
        }
    }

    /// The limit's command-line flag, without the leading dashes.
    pub fn flag(self) -> &'static str {
        match self {
            Self::OpenFiles => "open-files",
            Self::DiskGrowth => "disk-growth",
            Self::OutputFiles => "output-files",
            _ => self.key(),
        }
    }

    pub fn unit(self) -> Unit {
        match self {
            Self::Timeout | Self::Cpu => Unit::Time,
            Self::Memory | Self::Disk | Self::DiskGrowth | Self::Output => Unit::Size,
            Self::OpenFiles
            | Self::Processes
            | Self::OutputFiles
            | Self::Connections
            | Self::Concurrency => Unit::Count,
        }
    }

    /// Refuses an amount so small that nothing could run. That includes zero, which some tools take to mean no limit.
    pub fn check(self, amount: u64) -> Result<u64, String> {
        let min = match self {
            Self::Connections => 0,
            Self::OpenFiles => 8,
            Self::Memory => 4 << 20,
            Self::Disk | Self::DiskGrowth => 64 << 10,
            _ => 1,
        };
        if amount < min {
            return Err(format!(
                "{} must be at least {}",
                self.key(),
                self.unit().show(min)
            ));
        }
        Ok(amount)
    }
}

/// A set of limits, any of which may be unset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    amounts: BTreeMap<Limit, u64>,
    pub rate: Option<Rate>,
}

/// The [`Limit::DiskGrowth`] of a policy that sets none.
pub const DEFAULT_DISK_GROWTH: u64 = 1 << 30;

/// The key of the rate limit, which is the only limit that is not a single number.
pub const RATE: &str = "rate";

/// A key of `[limits]`. `None` is [`RATE`].
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Key(pub Option<Limit>);

impl TryFrom<String> for Key {
    type Error = String;

    fn try_from(key: String) -> Result<Self, String> {
        let known = Limit::ALL.map(Limit::key).into_iter().chain([RATE]);
        match Limit::ALL.into_iter().find(|limit| limit.key() == key) {
            None if key != RATE => Err(format!(
                "unknown key {:?}{}",
                text::shorten(&key, 40),
                text::did_you_mean(&key, known)
            )),
            limit => Ok(Self(limit)),
        }
    }
}

impl Limits {
    pub fn get(&self, limit: Limit) -> Option<u64> {
        self.amounts.get(&limit).copied()
    }

    /// The amount of a limit that is known to be set, as all are once a policy has been applied. It is 0 if unset.
    pub fn amount(&self, limit: Limit) -> u64 {
        self.get(limit).unwrap_or(0)
    }

    pub fn time(&self, limit: Limit) -> Option<Duration> {
        self.get(limit).map(Duration::from_millis)
    }

    pub fn show(&self, limit: Limit) -> String {
        limit.unit().show(self.amount(limit))
    }

    pub fn set(&mut self, limit: Limit, amount: u64) {
        self.amounts.insert(limit, amount);
    }

    pub fn remove(&mut self, limit: Limit) {
        self.amounts.remove(&limit);
    }

    /// Overrides these limits with each one that is set in `other`.
    pub fn overlay(&mut self, other: &Self) {
        self.amounts.extend(&other.amounts);
        self.rate = other.rate.or(self.rate);
    }

    /// The key and value of each limit that is set, as a user would write them.
    pub fn written(&self) -> impl Iterator<Item = (&'static str, String)> {
        let amounts = self
            .amounts
            .keys()
            .map(|limit| (limit.key(), self.show(*limit)));
        amounts.chain(self.rate.map(|rate| (RATE, rate.to_string())))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Limit, u64)> {
        self.amounts.iter().map(|(limit, amount)| (*limit, *amount))
    }
}

impl Serialize for Limits {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.written())
    }
}

impl<'de> Deserialize<'de> for Limits {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Limits {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a table of limits")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut table: A) -> Result<Self, A::Error> {
        while let Some(Key(limit)) = table.next_key()? {
            let Some(limit) = limit else {
                self.rate = Some(table.next_value()?);
                continue;
            };
            let amount = table.next_value_seed(limit.unit())?;
            self.set(limit, limit.check(amount).map_err(A::Error::custom)?);
        }
        Ok(self)
    }
}
