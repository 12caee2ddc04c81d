//! From a credential and a name to a caller and a loaded skill.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};

use super::progress::Call;
use super::{Sandbox, canary};
use crate::failure::{Code, Failure};
use crate::skill::id::{SkillName, Which};
use crate::skill::{Grants, Named, Published, Skill, Source};
use crate::store::{Aliases, Release, Store, Tx};

/// Past this many, the published skills that have no call running are unloaded.
const MAX_LOADED: usize = 32;

/// What a call is for.
pub enum Target<'a> {
    Loaded(&'a Skill),
    /// A name in the registry, with the operator's flags for this call.
    Published(&'a str, &'a Grants),
    /// One that its door had to refuse, with its name if its manifest could be read.
    Refused(Option<Named>, Failure),
}

pub enum Resolved<'a> {
    Lent(&'a Skill),
    Shared(Arc<Skill>),
}

/// Published skills that are ready for another call, by `ID@VERSION`.
#[derive(Default)]
pub struct Loaded(Mutex<HashMap<String, (Grants, Arc<Skill>)>>);

impl Sandbox {
    pub(super) fn resolve<'a>(
        &self,
        target: Target<'a>,
        call: &mut Call,
    ) -> Result<Resolved<'a>, Failure> {
        // Whatever is refused, its record says who asked for what.
        let known = self.identify(call);
        let skill = match target {
            Target::Loaded(skill) => {
                name(call, skill.source.named());
                known.map(|()| Resolved::Lent(skill))?
            }
            Target::Published(written, flags) => {
                let name = SkillName::try_from(written.to_owned());
                call.result.skill_id = name.as_ref().ok().map(|name| name.id.to_string());
                known?;
                let name = name.map_err(|reason| {
                    Code::SKILL_NOT_FOUND
                        .because(reason)
                        .suggest("For a folder, write its path with a slash, as in ./NAME")
                })?;
                Resolved::Shared(self.published(&name, flags, call)?)
            }
            Target::Refused(named, refusal) => {
                named.into_iter().for_each(|named| name(call, named));
                return known.and(Err(refusal));
            }
        };
        call.result.limits = skill.granted.limits.clone();
        Ok(skill)
    }

    fn identify(&self, call: &mut Call) -> Result<(), Failure> {
        call.caller.authenticate(
            &call.request.credential,
            self.store()?,
            &self.host.config()?.roles,
        )?;
        call.request
            .user
            .as_ref()
            .map_or(Ok(()), |user| call.caller.act_as(user))
    }

    fn published(
        &self,
        name: &SkillName,
        flags: &Grants,
        call: &mut Call,
    ) -> Result<Arc<Skill>, Failure> {
        let stateless = || {
            Code::SKILL_NOT_FOUND.because(format!(
                "{name} is an id, and there is no registry without a state folder"
            ))
        };
        let store = self.store()?.ok_or_else(stateless)?;
        let (aliases, named, canary) = store.read(|tx| choose(tx, name, call))?;
        let is_compared =
            aliases.canary.is_some() && matches!(name.which, Which::Stable | Which::Canary);
        call.compared = is_compared.then_some(name.which == Which::Stable);
        let confirmed = call.request.confirm;
        let mut load = |release: &Release| {
            call.result.version = Some(release.version.to_string());
            call.record.digest = Some(release.digest.clone());
            // Why a skill will not load is not for those who may not call it.
            let refused = call
                .caller
                .require(&release.permissions, &format!("call {}", name.id));
            self.load_release(store, &aliases, release, flags)
                .map_err(|failure| refused.err().unwrap_or(failure))
        };
        let Some(canary) = canary else {
            return load(&named);
        };
        match load(&canary) {
            Ok(skill) if confirmed || !skill.source.manifest.confirm => Ok(skill),
            Ok(_) => load(&named),
            Err(failure) => {
                let (stable, reason) = (
                    load(&named)?,
                    format!("it would not load: {}", failure.code),
                );
                store
                    .write(|tx| canary::withdraw(tx, &canary.skill_id, &canary.version, reason))?;
                Ok(stable)
            }
        }
    }

    /// A version's manifest, and its grants under these flags.
    pub(crate) fn open_release(
        &self,
        store: &Store,
        release: &Release,
        flags: &Grants,
    ) -> Result<(Source, Grants), Failure> {
        let source = Source::read(&store.manifest(release)).map_err(|failure| {
            Code::INVALID_MANIFEST
                .because(failure.message)
                .suggest(format!(
                    "Publish {} again, to restore its files.",
                    release.name()
                ))
        })?;
        let grants = flags.over(
            &release.terms,
            self.host.config()?.skills.get(&source.manifest.id),
        );
        Ok((source, grants))
    }

    fn load_release(
        &self,
        store: &Store,
        aliases: &Aliases,
        release: &Release,
        flags: &Grants,
    ) -> Result<Arc<Skill>, Failure> {
        let published = Published {
            lineage: aliases.lineage.clone(),
            digest: release.digest.clone(),
            terms: release.terms.clone(),
        };
        let mut loaded = self.loaded.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((its_flags, skill)) = loaded.get(&release.name())
            && (its_flags, skill.published.as_ref()) == (flags, Some(&published))
        {
            return Ok(Arc::clone(skill));
        }
        let (source, grants) = self.open_release(store, release, flags)?;
        let mut skill = Skill::load(source, &grants, &self.host)?;
        skill.published = Some(published);
        let skill = Arc::new(skill);
        if loaded.len() >= MAX_LOADED {
            loaded.retain(|_, (_, skill)| Arc::strong_count(skill) > 1);
        }
        loaded.insert(release.name(), (flags.clone(), Arc::clone(&skill)));
        Ok(skill)
    }
}

/// The version that `name` means, and the canary if this call falls to its share and may call it.
fn choose(
    tx: &Tx,
    name: &SkillName,
    call: &Call,
) -> Result<(Aliases, Release, Option<Release>), Failure> {
    let aliases = if call.caller.is_admin() {
        tx.known(&name.id)?
    } else {
        tx.known_quietly(&name.id)?
    };
    let named = tx.find(name, &aliases)?;
    let takes = |canary: &&_| {
        name.which == Which::Stable
            && canary::takes(canary, &named.skill_id, call.caller.user.as_deref())
    };
    let canary = aliases
        .canary
        .as_ref()
        .filter(takes)
        .map(|canary| tx.release(&named.skill_id, &canary.version));
    let canary = canary.transpose()?.flatten().filter(|canary| {
        canary
            .permissions
            .iter()
            .all(|name| call.caller.holds(name))
    });
    Ok((aliases, named, canary))
}

fn name(call: &mut Call, Named { id, version, path }: Named) {
    (call.result.skill_id, call.result.version, call.record.path) =
        (Some(id), Some(version), Some(path));
}

impl Deref for Resolved<'_> {
    type Target = Skill;

    fn deref(&self) -> &Skill {
        match self {
            Self::Lent(skill) => skill,
            Self::Shared(skill) => skill,
        }
    }
}
