//! `[needs]`: the grants that a manifest asks for. Asking grants nothing.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt;
use std::sync::LazyLock;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::grant::{Grant, GrantKind, ValueType};
use crate::base::id::SkillId;
use crate::base::names::{ClientName, HostPath};

#[derive(Debug, Default, Deserialize)]
#[serde(from = "GrantTable")]
pub struct Needs {
    written: Vec<Grant>,
    /// Skills that the supervisor calls for this one: a fallback's target, or a flow's steps.
    pub implied: Vec<SkillId>,
}

impl Needs {
    /// Every grant that the skill needs, the implied skills too, in order of kind.
    pub fn all(&self) -> Vec<Grant> {
        let others = self
            .written
            .iter()
            .filter(|grant| grant.kind() != GrantKind::Skill);
        let skills = self.all_skills().into_iter().cloned().map(Grant::Skill);
        let mut all: Vec<_> = others.cloned().chain(skills).collect();
        all.sort_by_key(Grant::kind);
        all
    }

    /// The skills that the program itself may call, through `$SKILL_API`.
    pub fn skills(&self) -> impl Iterator<Item = &SkillId> {
        self.written.iter().filter_map(|grant| match grant {
            Grant::Skill(id) => Some(id),
            _ => None,
        })
    }

    pub fn all_skills(&self) -> BTreeSet<&SkillId> {
        self.skills().chain(&self.implied).collect()
    }

    pub fn clients(&self) -> impl Iterator<Item = &ClientName> {
        self.written.iter().filter_map(|grant| match grant {
            Grant::Client(name) => Some(name),
            _ => None,
        })
    }

    /// Adds the needs of one of a flow's own skills to the flow's.
    pub fn add(&mut self, more: &Self) {
        for grant in more.all() {
            match grant {
                Grant::Skill(id) if self.implied.contains(&id) => {}
                Grant::Skill(id) => self.implied.push(id),
                grant if self.written.contains(&grant) => {}
                grant => self.written.push(grant),
            }
        }
    }

    /// How many paths and names it lists.
    pub fn count(&self) -> usize {
        let listed = self
            .written
            .iter()
            .filter(|grant| grant.kind().syntax().value != ValueType::Switch);
        listed.count() + self.implied.len()
    }
}

impl From<GrantTable> for Needs {
    fn from(table: GrantTable) -> Self {
        Self {
            written: table.grants,
            implied: Vec::new(),
        }
    }
}

/// A table with a key for each kind of grant: a manifest's `[needs]`, or a policy's `[on_request]`.
#[derive(Default)]
pub struct GrantTable {
    pub grants: Vec<Grant>,
    /// The switches that the table sets to false.
    pub switched_off: Vec<GrantKind>,
}

impl<'de> Deserialize<'de> for GrantTable {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for GrantTable {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut table: A) -> Result<Self, A::Error> {
        static KEYS: LazyLock<Vec<&str>> = LazyLock::new(|| {
            GrantKind::ALL
                .iter()
                .map(|kind| kind.syntax().need)
                .collect()
        });
        while let Some(index) = table.next_key_seed(KeyIndex(&KEYS))? {
            let kind = GrantKind::ALL[index];
            if kind.syntax().value != ValueType::Switch {
                self.grants.extend(table.next_value_seed(List(kind))?);
            } else if table.next_value()? {
                self.grants
                    .push(kind.parse("".as_ref()).map_err(Error::custom)?);
            } else {
                self.switched_off.push(kind);
            }
        }
        Ok(self)
    }
}

/// Reads a table's key, as its index among these keys. Any other key is an error, on that key's line.
pub struct KeyIndex(pub &'static [&'static str]);

impl<'de> DeserializeSeed<'de> for KeyIndex {
    type Value = usize;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<usize, D::Error> {
        let key = String::deserialize(from)?;
        let index = self.0.iter().position(|known| *known == key);
        index.ok_or_else(|| Error::unknown_field(&key, self.0))
    }
}

/// Reads an array of grants of one kind, item by item, so that an error has the item's line.
struct List(GrantKind);

impl<'de> DeserializeSeed<'de> for List {
    type Value = Vec<Grant>;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Vec<Grant>, D::Error> {
        from.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for List {
    type Value = Vec<Grant>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<Grant>, A::Error> {
        let mut grants = Vec::new();
        while let Some(grant) = items.next_element_seed(Item(self.0))? {
            grants.push(grant);
        }
        Ok(grants)
    }
}

struct Item(GrantKind);

impl<'de> DeserializeSeed<'de> for Item {
    type Value = Grant;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Grant, D::Error> {
        let written = String::deserialize(from)?;
        let value: OsString = if self.0.is_path(written.as_ref()) {
            HostPath::try_from(written).map_err(Error::custom)?.0.into()
        } else {
            written.into()
        };
        self.0.parse(&value).map_err(Error::custom)
    }
}
