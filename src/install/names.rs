//! Whether a skill may have the id that it gives itself. Callers and grants go by the id, so a download must not take one
//! that means something else here.

use std::collections::BTreeMap;
use std::path::Path;

use super::address::{self, is_same_source};
use crate::admin::AdminSession;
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

    /// The release that `new` would follow, if it was added before. `planned` are the skills that are about to be added.
    pub fn claim<'a>(
        &'a self,
        new: &Added,
        planned: impl Iterator<Item = &'a Added>,
        config: &Config,
    ) -> Result<Option<&'a Release>, Failure> {
        let refuse = |reason: String| Err(refusal(&reason, &new.origin, &new.path));
        let current = self.0.get(&new.name);
        let before = current.and_then(|release| release.added.as_ref());
        if current.is_some() && !before.is_some_and(|before| is_from_one_source(before, new)) {
            let name = &new.name;
            let failure = refusal(
                &format!("the name {name} is taken by {}", describe(before)),
                &new.origin,
                &new.path,
            );
            let other_way = failure.suggestion.clone().unwrap_or_default();
            return Err(failure.suggest(format!(
                "To replace that one, first: sandbox remove {name} --all. {other_way}"
            )));
        }
        // The ids that it has already were free when it got them.
        let had = Vec::from_iter(before.into_iter().flat_map(ids));
        for id in ids(new).filter(|id| !had.contains(id)) {
            if config
                .skills
                .keys()
                .any(|configured| configured.as_str() == id)
            {
                return refuse(format!(
                    "{} has settings for {id}, which a download does not get by taking that name",
                    config::FILE
                ));
            }
        }
        let published = self
            .0
            .iter()
            .map(|(id, release)| (id, release.added.as_ref()));
        let others = published.chain(planned.map(|added| (&added.name, Some(added))));
        for (id, other) in others.filter(|(id, _)| **id != new.name) {
            if let Some(clash) = clash(new, &had, id, other) {
                return refuse(format!("{clash} {id}, {}", describe(other)));
            }
        }
        Ok(current)
    }
}

/// Why `new` could be taken for the skill `id`, in words that come before that id. `other` is set if that was added.
fn clash(new: &Added, had: &[String], id: &str, other: Option<&Added>) -> Option<String> {
    let name = &new.name;
    if let Some(script) = id
        .strip_prefix(&format!("{name}."))
        .filter(|script| new.scripts.contains_key(*script))
        && !had.iter().any(|own| own == id)
    {
        return Some(format!("its script {script} would have the id of"));
    } else if had.contains(name) {
        return None;
    } else if without_separators(name) == without_separators(id) {
        return Some(format!("the name {name} is too like"));
    }
    let script = name.strip_prefix(&format!("{id}."))?;
    let is_confusing = other
        .is_some_and(|other| !is_from_one_source(other, new) || other.scripts.contains_key(script));
    is_confusing.then(|| format!("the name {name} would pass for a script of"))
}

fn ids(added: &Added) -> impl Iterator<Item = String> {
    added.script_ids().chain([added.name.clone()])
}

/// A skill's own folder, and a folder above it, count as one source.
fn is_from_one_source(one: &Added, other: &Added) -> bool {
    let folder = |added: &Added| Path::new(&added.origin.source).join(&added.path);
    is_same_source(&one.origin, &other.origin)
        || (one.origin.source.starts_with('/') && folder(one) == folder(other))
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

fn describe(added: Option<&Added>) -> String {
    match added {
        Some(added) => format!("a skill that was added from {}", added.origin.source),
        None => "a published skill".into(),
    }
}
