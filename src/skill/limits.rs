//! The limits of a call, as manifests, policies and flags all spell them.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::de::{Deserializer, Error as _, MapAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

use super::units::Unit;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
pub enum Limit {
    Timeout,
    Cpu,
    Memory,
    OpenFiles,
    Processes,
    Disk,
    Output,
    OutputFiles,
    Connections,
    Concurrency,
}

impl Limit {
    pub const ALL: [Self; 10] = [
        Self::Timeout,
        Self::Cpu,
        Self::Memory,
        Self::OpenFiles,
        Self::Processes,
        Self::Disk,
        Self::Output,
        Self::OutputFiles,
        Self::Connections,
        Self::Concurrency,
    ];

    /// Its key in TOML.
    pub fn key(self) -> &'static str {
        match self {
            Self::Timeout => "timeout",
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::OpenFiles => "open_files",
            Self::Processes => "processes",
            Self::Disk => "disk",
            Self::Output => "output",
            Self::OutputFiles => "output_files",
            Self::Connections => "connections",
            Self::Concurrency => "concurrency",
        }
    }

    /// Its flag, without the dashes in front.
    pub fn flag(self) -> &'static str {
        match self {
            Self::OpenFiles => "open-files",
            Self::OutputFiles => "output-files",
            _ => self.key(),
        }
    }

    pub fn unit(self) -> Unit {
        match self {
            Self::Timeout | Self::Cpu => Unit::Time,
            Self::Memory | Self::Disk | Self::Output => Unit::Size,
            Self::OpenFiles
            | Self::Processes
            | Self::OutputFiles
            | Self::Connections
            | Self::Concurrency => Unit::Count,
        }
    }

    /// Refuses an amount under which nothing could run. To some tools zero means no limit.
    pub fn check(self, amount: u64) -> Result<u64, String> {
        let least = match self {
            Self::Connections => 0,
            Self::OpenFiles => 8,
            Self::Memory => 4 << 20,
            Self::Disk => 64 << 10,
            _ => 1,
        };
        if amount < least {
            return Err(format!(
                "{} must be at least {}",
                self.key(),
                self.unit().show(least)
            ));
        }
        Ok(amount)
    }
}

/// An amount for each limit that has one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits(BTreeMap<Limit, u64>);

impl Limits {
    pub fn get(&self, limit: Limit) -> Option<u64> {
        self.0.get(&limit).copied()
    }

    /// For a limit that must have an amount, as after a policy has filled them all in.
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
        self.0.insert(limit, amount);
    }

    pub fn lift(&mut self, limit: Limit) {
        self.0.remove(&limit);
    }

    /// Takes on every amount that `other` has.
    pub fn overlay(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Limit, u64)> {
        self.0.iter().map(|(limit, amount)| (*limit, *amount))
    }
}

impl Serialize for Limits {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.0.keys().map(|limit| (limit.key(), self.show(*limit))))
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
        while let Some(limit) = table.next_key::<Limit>()? {
            let amount = table.next_value_seed(limit.unit())?;
            self.set(limit, limit.check(amount).map_err(A::Error::custom)?);
        }
        Ok(self)
    }
}
