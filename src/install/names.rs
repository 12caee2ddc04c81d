//! Whether a skill may have the id that it gives itself. Callers and grants go by the id, so a download must not take one
//! that means something else here.

use std::collections::BTreeMap;
use std::path::Path;

use super::address::{self, is_same_source};
use crate::admin::AdminSession;
use crate::base::id::SkillId;
use crate::config::{self, Config};
use crate::result::{Code, Failure};
use crate::store::{Added, Origin, Release};

/// The stable release of each published skill, by its id.
pub struct Taken(pub BTreeMap<String, Release>);

impl Taken {
    pub fn read(session: &AdminSession) -> Result<Self, Failure> {
        session.store.read_or_empty(|tx| {
            let mut all = BTreeMap::new();
            for (id, aliases) in tx.all_aliases()? {
                all.extend(tx.release(&id, &aliases.stable)?.map(|stable| (id, stable)));
            }
            Ok(Self(all))
        })
    }

    /// The added skills, without those that are deprecated.
    pub fn added(&self) -> impl Iterator<Item = (&Release, &Added)> {
        let in_use = self.0.values().filter(|release| !release.deprecated);
        in_use.filter_map(|release| Some((release, release.added.as_ref()?)))
    }

    /// The release that the skill at `path` of `origin` would follow, if it was added before.
    pub fn claim(
        &self,
        id: &SkillId,
        origin: &Origin,
        path: &str,
        config: &Config,
    ) -> Result<Option<&Release>, Failure> {
        let refuse = |reason: String| Err(refusal(&reason, origin, path));
        let is_ours = |added: &Added| {
            let is_same_folder = Path::new(&added.origin.source).join(&added.path)
                == Path::new(&origin.source).join(path);
            is_same_source(&added.origin, origin)
                || (is_same_folder && origin.source.starts_with('/'))
        };
        let id = id.as_str();
        if let Some(release) = self.0.get(id) {
            return match &release.added {
                Some(added) if is_ours(added) => Ok(Some(release)),
                _ => refuse(format!("the name {id} is taken by {}", describe(release))),
            };
        }
        let plain = without_separators(id);
        for (other, release) in &self.0 {
            if without_separators(other) == plain {
                return refuse(format!(
                    "the name {id} is too like {other}, {}",
                    describe(release)
                ));
            }
            if let Some(added) = &release.added
                && id
                    .strip_prefix(other)
                    .is_some_and(|rest| rest.starts_with('.'))
                && (!is_ours(added) || added.script_ids().any(|script| script == id))
            {
                return refuse(format!(
                    "the name {id} would pass for a script of {other}, {}",
                    describe(release)
                ));
            }
        }
        let mut configured = config.skills.iter();
        if configured.any(|(other, settings)| other.as_str() == id && settings.path.is_none()) {
            return refuse(format!(
                "{} has settings for {id}, which a download does not get by taking that name",
                config::FILE
            ));
        }
        Ok(None)
    }
}

/// The failure for a skill whose name is not free, with the way to add it all the same.
pub fn refusal(reason: &str, origin: &Origin, path: &str) -> Failure {
    Code::CHANGE_REFUSED.because(reason).suggest(format!(
        "To add it under another name: sandbox add {} --prefix WORD",
        address::arguments(origin, path)
    ))
}

/// Ids that differ only in these are easily taken for each other.
pub fn without_separators(id: &str) -> String {
    id.replace(['-', '_', '.'], "")
}

fn describe(release: &Release) -> String {
    match &release.added {
        Some(added) => format!("a skill that was added from {}", added.origin.source),
        None => "a published skill".into(),
    }
}
