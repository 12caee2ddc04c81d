//! From a credential and a name to a caller and a loaded skill.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use super::progress::Call;
use super::{Purpose, Sandbox, canary};
use crate::failure::{Code, Failure};
use crate::skill::id::{SkillName, Which};
use crate::skill::{Grants, Named, Published, Skill, Source, Start};
use crate::store::{Aliases, Release, Store, Tx};
use crate::sync::lock;

/// Past this many, the published skills that have no call running are unloaded. A server goes by time.
const MAX_LOADED: usize = 32;

/// What a call is for.
pub enum Target<'a> {
    Loaded(&'a Skill),
    /// One that is shared, and is not in the registry.
    Held(Arc<Skill>),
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
pub type Loaded = Mutex<HashMap<String, (Grants, Arc<Skill>)>>;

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
            Target::Held(skill) => {
                name(
                    call,
                    Named {
                        id: skill.id().into(),
                        ..skill.source.named()
                    },
                );
                known.map(|()| Resolved::Shared(skill))?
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
                let mut skill = self.named(&name, flags, call)?;
                if let Some(standby) = self.standby(&name, call) {
                    call.caller
                        .require(skill.permissions(), &format!("call {}", name.id))?;
                    (call.result.standby_for, call.result.skill_id) =
                        (Some(name.id.to_string()), Some(standby.id.to_string()));
                    (call.record.path, call.record.digest) = (None, None);
                    let standby = self.named(&standby, flags, call)?;
                    call.primary = Some(std::mem::replace(&mut skill, standby));
                }
                Resolved::Shared(skill)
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

    /// For a call that has been given its version.
    fn standby(&self, name: &SkillName, call: &Call) -> Option<SkillName> {
        let (version, standby) = lock(&self.service.get()?.standbys)
            .get(name.id.as_str())
            .cloned()?;
        let switches = name.which == Which::Stable
            && call.request.purpose == Purpose::Ordinary
            && call.request.nesting.pins.is_none();
        (switches && call.result.version == Some(version)).then_some(standby)
    }

    /// A served folder cannot shadow a published id.
    pub(super) fn named(
        &self,
        name: &SkillName,
        flags: &Grants,
        call: &mut Call,
    ) -> Result<Arc<Skill>, Failure> {
        let served = self.served_as(name.id.as_str());
        let is_published =
            |store: &Store| store.read(|tx| Ok(tx.aliases(name.id.as_str())?.is_some()));
        match served.filter(|served| served.is_ok() || call.caller.is_admin()) {
            Some(skill) if !self.store()?.map_or(Ok(false), is_published)? => {
                let skill = skill?;
                if !name.which.fits(&skill.source.manifest.version.0) {
                    return Err(Code::SKILL_NOT_FOUND.because(format!("there is no {name}")));
                }
                self::name(call, skill.source.named());
                Ok(skill)
            }
            _ => self.published(name, flags, call),
        }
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
        let chosen = store.read(|tx| choose(tx, name, call));
        let found = chosen.as_ref().map(|(aliases, named, _)| (aliases, named));
        self.check_guess(store, name, found.ok());
        let (aliases, named, canary) = chosen?;
        let is_compared =
            aliases.canary.is_some() && matches!(name.which, Which::Stable | Which::Canary);
        call.compared = is_compared.then_some(name.which == Which::Stable && !call.request.canary);
        call.aliases = Some(aliases.in_use());
        let confirmed = call.request.confirm;
        // A flow loads all of its steps' skills, and may call few of them.
        let start = if call.request.nesting.lender.is_some() {
            Start::Cold
        } else {
            Start::Warm
        };
        let mut load = |release: &Release| {
            call.result.version = Some(release.version.to_string());
            call.record.digest = Some(release.digest.clone());
            // Why a skill will not load is not for those who may not call it.
            let refused = call
                .caller
                .require(&release.permissions, &format!("call {}", name.id));
            self.load_release(store, &aliases.lineage, release, flags, start)
                .map_err(|failure| refused.err().unwrap_or(failure))
        };
        let Some(canary) = canary else {
            return load(&named);
        };
        match load(&canary) {
            Ok(skill) if confirmed || !skill.source.manifest.confirm => Ok(skill),
            Ok(_) => load(&named),
            Err(failure) if failure.is(Code::STORE_UNAVAILABLE) => Err(failure),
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

    /// Whether a server would still give `call` this skill, with these grants.
    pub(super) fn is_current(&self, skill: &Skill, call: &Call) -> Result<bool, Failure> {
        let (Some(published), Some(store)) = (&skill.published, self.store()?) else {
            return Ok(self
                .served()
                .iter()
                .any(|served| std::ptr::eq(&**served, skill)));
        };
        let (aliases, release) = store.read(|tx| {
            Ok((
                tx.aliases(skill.id())?,
                tx.release(skill.id(), &skill.source.manifest.version.0)?,
            ))
        })?;
        Ok(lock(&self.loaded)
            .values()
            .any(|(_, loaded)| std::ptr::eq(&**loaded, skill))
            && aliases.map(|aliases| aliases.in_use()) == call.aliases
            && release.is_some_and(|release| release.terms == published.terms))
    }

    /// A version's manifest, and its grants under these flags.
    pub(crate) fn open_release(
        &self,
        store: &Store,
        release: &Release,
        flags: &Grants,
    ) -> Result<(Source, Grants), Failure> {
        let source = Source::read(&store.manifest(release)?).map_err(|failure| {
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

    pub(super) fn load_release(
        &self,
        store: &Store,
        lineage: &str,
        release: &Release,
        flags: &Grants,
        start: Start,
    ) -> Result<Arc<Skill>, Failure> {
        let published = Published {
            lineage: lineage.into(),
            digest: release.digest.clone(),
            manifest: release.manifest.clone(),
            terms: release.terms.clone(),
        };
        let mut loaded = lock(&self.loaded);
        if let Some((its_flags, skill)) = loaded.get(&release.name())
            && (its_flags, skill.published.as_ref()) == (flags, Some(&published))
        {
            return Ok(Arc::clone(skill));
        }
        let (source, grants) = self.open_release(store, release, flags)?;
        let skill = Arc::new(Skill::load_as(
            source,
            Some(published),
            &grants,
            &self.host,
            start,
        )?);
        if loaded.len() >= MAX_LOADED && self.service.get().is_none() {
            unload_idle(&mut loaded);
        }
        loaded.insert(release.name(), (flags.clone(), Arc::clone(&skill)));
        Ok(skill)
    }
}

/// Keeps only the skills that have a call running.
pub fn unload_idle(loaded: &mut HashMap<String, (Grants, Arc<Skill>)>) {
    loaded.retain(|_, (_, skill)| Arc::strong_count(skill) > 1);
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
    if let Some(pinned) = call
        .request
        .nesting
        .pins
        .as_ref()
        .and_then(|pins| pins.get(&name.to_string()))
    {
        let named = tx.find(
            &name.with(Which::Exact(pinned.source.manifest.version.0.clone())),
            &aliases,
        )?;
        return Ok((aliases, named, None));
    }
    let named = tx.find(name, &aliases)?;
    let takes = |canary: &&_| {
        name.which == Which::Stable
            && (call.request.canary
                || canary::takes(canary, &named.skill_id, call.caller.user.as_deref()))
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
