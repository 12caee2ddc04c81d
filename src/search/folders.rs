//! Skills in folders, for `catalog` and `search`, which describe them and never call them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::admin::AdminSession;
use crate::exec::Warmup;
use crate::manifest::Source;
use crate::policy::Grants;
use crate::registry::card::Card;
use crate::registry::{Origin, Skill};
use crate::result::Failure;

/// Makes the session list the skills of these `manifests`, as a server of their folders would. Returns their cards by
/// id. A skill that does not load is left out, with a warning.
pub fn offer(
    session: &AdminSession,
    manifests: &[PathBuf],
    warnings: &mut Vec<String>,
) -> BTreeMap<String, Card> {
    let mut skills = BTreeMap::new();
    let mut cards = BTreeMap::new();
    for path in manifests {
        let reason = match load(session, path) {
            Ok((skill, card)) if !cards.contains_key(skill.id()) => {
                cards.insert(skill.id().to_owned(), card);
                skills.insert(skill.id().to_owned(), Ok(skill));
                continue;
            }
            Ok((skill, _)) => format!("an earlier manifest has the id {}", skill.id()),
            Err(failure) => failure.message.to_string(),
        };
        warnings.push(format!("{} is left out: {reason}", path.display()));
    }
    session.supervisor.registry.served.replace(skills);
    cards
}

/// A skill loads only if it is granted what it asks for. So this one asks for nothing, and its card is made first.
fn load(session: &AdminSession, path: &Path) -> Result<(Skill, Card), Failure> {
    let mut source = Source::read(path)?;
    let grants = Grants::new();
    let granted = grants.decide(&source.manifest.limits, &source.manifest.needs);
    let card = Card::of_source(&source, granted.ok().as_ref());
    drop_requests(&mut source);
    let host = &session.supervisor.host;
    let skill = Skill::load_from(Origin::Path, source, &grants, host, Warmup::OnFirstCall)?;
    Ok((skill, card))
}

fn drop_requests(source: &mut Source) {
    source.manifest.needs = Default::default();
    source.manifest.limits = Default::default();
    source.own_skills.values_mut().for_each(drop_requests);
}
