//! One skill, as a search sees it.

use std::collections::BTreeSet;

use crate::base::id::SkillName;
use crate::manifest::blurb::Blurb;

pub struct Entry {
    pub name: SkillName,
    pub description: Option<String>,
    pub blurb: Blurb,
    /// The permissions that a caller must hold to find the skill.
    pub permissions: BTreeSet<String>,
}
