//! Roles: names that stand for several permissions.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::policy::access::ADMIN;

const BUILT_IN: [(&str, &[&str]); 5] = [
    ("read_only", &[]),
    ("read_write", &["read_only"]),
    ("external_read", &[]),
    ("external_write", &["external_read"]),
    (ADMIN, &[]),
];

#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, Vec<String>>")]
pub struct Roles(BTreeMap<String, Vec<String>>);

impl TryFrom<BTreeMap<String, Vec<String>>> for Roles {
    type Error = String;

    fn try_from(roles: BTreeMap<String, Vec<String>>) -> Result<Self, String> {
        match BUILT_IN.iter().find(|(name, _)| roles.contains_key(*name)) {
            Some((name, _)) => Err(format!(
                "the role {name} is built in; give yours another name"
            )),
            None => Ok(Self(roles)),
        }
    }
}

impl Roles {
    /// `names`, and every permission and role that they include, directly or through other roles.
    pub fn expand(&self, names: &BTreeSet<String>) -> BTreeSet<String> {
        let mut held = BTreeSet::new();
        let mut next = Vec::from_iter(names.iter().map(String::as_str));
        while let Some(name) = next.pop() {
            if held.insert(name.to_owned()) {
                next.extend(self.0.get(name).into_iter().flatten().map(String::as_str));
                next.extend(
                    BUILT_IN
                        .iter()
                        .filter(|(role, _)| *role == name)
                        .flat_map(|(_, members)| *members),
                );
            }
        }
        held
    }
}
