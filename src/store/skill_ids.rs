//! The ids of the skills that the store knows of, so that a query for a misspelt one can be refused.

use super::row::first;
use super::{Filter, Tx};
use crate::base::text;
use crate::result::{Code, Failure};

/// The ids that are published, or have run. This jumps from one id to the next along the log's index. A call of an id
/// that was not found has a record too, but no version.
const KNOWN_IDS: &str = "WITH RECURSIVE logged (id) AS (SELECT min(skill_id) FROM audit UNION ALL \
    SELECT (SELECT min(skill_id) FROM audit WHERE skill_id > logged.id) FROM logged WHERE logged.id IS NOT NULL) \
    SELECT logged.id FROM logged WHERE EXISTS (SELECT 1 FROM audit WHERE skill_id = logged.id AND body ->> 'version' IS NOT NULL) \
    UNION SELECT skill_id FROM aliases UNION SELECT skill_id FROM tallies";

impl Tx<'_> {
    /// Fails if `filter` names a skill, or a prefix, that is in no record and is not published.
    pub fn require_known_skill(&self, filter: &Filter) -> Result<(), Failure> {
        let Some(written) = filter.skill.as_ref().or(filter.skill_prefix.as_ref()) else {
            return Ok(());
        };
        let any_record = Filter {
            skill: filter.skill.clone(),
            skill_prefix: filter.skill_prefix.clone(),
            limit: Some(1),
            ..Filter::default()
        };
        if !self.records(&any_record)?.is_empty() {
            return Ok(());
        }
        let ids = self.all(KNOWN_IDS, &[], first::<String>)?;
        let is_prefix = filter.skill.is_none();
        let is_named = |id: &String| id == written || (is_prefix && id.starts_with(written));
        if ids.iter().any(is_named) {
            return Ok(());
        }
        // Each id, and each of its beginnings that ends with a dot, as in `order.*`.
        let mut names = ids.clone();
        for id in &ids {
            names.extend(
                id.match_indices('.')
                    .map(|(dot, _)| format!("{}*", &id[..=dot])),
            );
        }
        let written = format!("{written}{}", if is_prefix { "*" } else { "" });
        let hint = text::did_you_mean(&written, names.iter().map(String::as_str));
        Err(Code::SKILL_NOT_FOUND.because(format!(
            "no record and no published skill has the id {written:?}{hint}"
        )))
    }
}
