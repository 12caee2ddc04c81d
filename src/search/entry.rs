//! One skill, as a search sees it.

use std::collections::BTreeSet;

use crate::base::id::SkillName;
use crate::manifest::search_metadata::SearchMetadata;

pub struct Entry {
    pub name: SkillName,
    pub description: Option<String>,
    pub search_metadata: SearchMetadata,
    /// The permissions that a caller must hold to find the skill.
    pub permissions: BTreeSet<String>,
}
