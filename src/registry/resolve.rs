//! Decides which version a name means for one call, and loads it.

use std::sync::{Arc, OnceLock};

use semver::Version;

use super::cache::{Cache, LoadedAs};
use super::canary;
use super::release::{command_for, grants_of, read_release, with_packages};
use super::served::{Served, Standbys};
use super::skill::{Origin, Skill};
use crate::base::id::{SkillName, VersionSelector};
use crate::base::sync::offload;
use crate::exec::{Host, Published, Warmup};
use crate::manifest::SkillLabel;
use crate::policy::Grants;
use crate::policy::access::Caller;
use crate::result::{Code, Failure};
use crate::store::{Aliases, FolderId, Release, Store, Tx};

pub struct Registry {
    host: Arc<Host>,
    cache: Cache,
    pub served: Served,
    pub standbys: Standbys,
    /// In a server, its flags.
    pub server_flags: OnceLock<Grants>,
}

/// A skill's name, and the facts about its call that decide which version the name resolves to.
#[derive(Clone)]
pub struct Lookup {
    pub name: SkillName,
    pub caller: Caller,
    /// The operator's flags for this call, which add to the version's terms.
    pub flags: Grants,
    /// Whether the caller brings a shell command, to run in place of the skill's own program.
    pub is_command: bool,
    pub wants_canary: bool,
    pub is_confirmed: bool,
    /// The version that the call's flow began with.
    pub pinned: Option<Version>,
    pub warmup: Warmup,
}

pub struct Resolution {
    pub choice: Choice,
    pub skill: Result<Skill, Failure>,
}

/// The version that a name resolved to. The call's record has this even if the skill then fails to load.
#[derive(Clone, Default)]
pub struct Choice {
    pub version: Option<String>,
    /// The digest of a published skill's folder.
    pub digest: Option<String>,
    /// The path of any other skill's manifest.
    pub path: Option<String>,
    /// Set if there is a canary, and this call counts in its comparison with `stable`.
    pub comparison: Option<Comparison>,
    /// If the stable version is on trial, the id that the registry has it under.
    pub on_trial: Option<String>,
    /// The versions of `stable` and of the canary at that moment.
    aliases: Option<(Version, Option<Version>)>,
}

/// How a call was routed to `stable` or to the canary.
#[derive(Clone, Copy, PartialEq)]
pub enum Comparison {
    /// The canary's share decided.
    Assigned,
    /// Its caller asked for the canary.
    Requested,
}

/// The releases that a lookup may resolve to.
struct Candidates {
    aliases: Aliases,
    named: Release,
    /// The canary, if this call falls to its share and the caller may call it.
    canary: Option<Release>,
}

impl Registry {
    /// `capacity` is how many published skills stay loaded with no call running.
    pub fn new(host: Arc<Host>, capacity: usize) -> Self {
        Self {
            host,
            cache: Cache::new(capacity),
            served: Served::default(),
            standbys: Standbys::default(),
            server_flags: OnceLock::new(),
        }
    }

    pub async fn resolve(&self, store: Option<&Store>, lookup: Lookup) -> Resolution {
        let mut choice = Choice::default();
        let skill = self.find(store, Arc::new(lookup), &mut choice).await;
        Resolution { choice, skill }
    }

    /// A served folder cannot shadow a published id.
    async fn find(
        &self,
        store: Option<&Store>,
        lookup: Arc<Lookup>,
        choice: &mut Choice,
    ) -> Result<Skill, Failure> {
        let name = &lookup.name;
        let Some(store) = store else {
            return Err(Code::SKILL_NOT_FOUND.because(format!(
                "{name} is an id, and there is no registry without a state folder"
            )));
        };
        // Only an admin is told why a folder does not load.
        let served = self.served.get(name.id.as_str());
        if let Some(served) = served.filter(|served| served.is_ok() || lookup.caller.is_admin())
            && !lookup.is_command
        {
            let id = name.id.clone();
            if store
                .look_up(move |tx| tx.aliases(id.as_str()))
                .await?
                .is_none()
            {
                let skill = served?;
                if !name.selector.matches(skill.definition.version()) {
                    return Err(Code::SKILL_NOT_FOUND.because(format!("there is no {name}")));
                }
                *choice = Choice::of_path(&skill.definition.source.label());
                return Ok(skill);
            }
        }
        self.find_published(store, lookup, choice).await
    }

    async fn find_published(
        &self,
        store: &Store,
        lookup: Arc<Lookup>,
        choice: &mut Choice,
    ) -> Result<Skill, Failure> {
        let shared = Arc::clone(&lookup);
        let Candidates {
            aliases,
            named,
            canary,
        } = store.look_up(move |tx| candidates(tx, &shared)).await?;
        choice.aliases = Some(aliases.in_use());
        // A call with its own flags or its own command can fail for those.
        let is_as_published = lookup.flags == Grants::new() && !lookup.is_command;
        if aliases.trial.is_some() && named.version == aliases.stable && is_as_published {
            choice.on_trial = Some(named.owner().into());
        }
        choice.comparison = match lookup.name.selector {
            _ if aliases.canary.is_none() => None,
            VersionSelector::Stable if !lookup.wants_canary => Some(Comparison::Assigned),
            VersionSelector::Stable | VersionSelector::Canary => Some(Comparison::Requested),
            VersionSelector::Exact(_) | VersionSelector::Highest(_) => None,
        };
        let Some(canary) = canary else {
            return self.load(store, &aliases, named, &lookup, choice).await;
        };
        let version = canary.version.clone();
        match self.load(store, &aliases, canary, &lookup, choice).await {
            Ok(skill) if lookup.is_confirmed || !skill.definition.manifest().confirm => Ok(skill),
            Ok(_) => self.load(store, &aliases, named, &lookup, choice).await,
            Err(failure) if failure.is(Code::STORE_UNAVAILABLE) => Err(failure),
            Err(failure) => {
                let stable = self.load(store, &aliases, named, &lookup, choice).await?;
                let reason = format!("it would not load: {}", failure.code);
                store
                    .write(move |tx| {
                        canary::withdraw(tx, lookup.name.id.as_str(), &version, reason)
                    })
                    .await?;
                Ok(stable)
            }
        }
    }

    async fn load(
        &self,
        store: &Store,
        aliases: &Aliases,
        release: Release,
        lookup: &Lookup,
        choice: &mut Choice,
    ) -> Result<Skill, Failure> {
        choice.version = Some(release.version.to_string());
        choice.digest = Some(release.digest.clone());
        let published = Published {
            lineage: aliases.lineage.clone(),
            digest: release.digest.clone(),
            manifest: release.manifest.clone(),
            terms: release.terms.clone(),
        };
        let load = || async {
            let host = Arc::clone(&self.host);
            let folder = store.database().release_folder(&release);
            let release = release.clone();
            let origin = Origin::Published(Box::new(published.clone()));
            let server_flags = self.server_flags.get().cloned().unwrap_or_default();
            let Lookup {
                flags,
                warmup,
                is_command,
                ..
            } = lookup.clone();
            offload(move || {
                let mut source = read_release(&folder, &release)?;
                if is_command {
                    source = command_for(source, &release)?;
                }
                let grants = grants_of(&host, &release, &flags, &server_flags)?;
                let grants = with_packages(&host, &release, grants)?;
                Skill::load_from(origin, source, &grants, &host, warmup)
            })
            .await
        };
        let loaded = match check_files(store, &release).await {
            Ok(folder) => {
                let loaded_as = LoadedAs {
                    flags: lookup.flags.clone(),
                    published: published.clone(),
                    folder,
                };
                let mut key = release.name();
                if lookup.is_command {
                    key += " command";
                }
                self.cache.get_or_load(key, loaded_as, load).await
            }
            Err(failure) => Err(failure),
        };
        loaded.or_else(|failure| {
            // A caller who may not call the skill is not told why it does not load.
            lookup
                .caller
                .require(&release.permissions, &format!("call {}", lookup.name.id))?;
            Err(failure)
        })
    }

    /// What `release` gets under these flags and the server's.
    pub fn grants_of(&self, release: &Release, flags: &Grants) -> Result<Grants, Failure> {
        grants_of(
            &self.host,
            release,
            flags,
            self.server_flags.get().unwrap_or(&Grants::new()),
        )
    }

    /// Whether a call that was given `skill` a while ago would still get it now, with the same grants.
    pub async fn is_current(
        &self,
        store: Option<&Store>,
        skill: &Skill,
        choice: &Choice,
    ) -> Result<bool, Failure> {
        let (Some(published), Some(store)) = (&skill.definition.published, store) else {
            return Ok(self.served.all().iter().any(|served| served.is(skill)));
        };
        let definition = Arc::clone(&skill.definition);
        let read = store.read(move |tx| {
            let name = SkillName::try_from(definition.id().to_owned());
            let name = name.map_err(|reason| Code::INTERNAL.because(reason))?;
            let owner = tx.owner_of(&name)?;
            let id = owner.id.as_str();
            Ok((tx.aliases(id)?, tx.release(id, definition.version())?))
        });
        let (aliases, release) = read.await?;
        Ok(self.cache.contains(skill)
            && aliases.map(|aliases| aliases.in_use()) == choice.aliases
            && release.is_some_and(|release| release.terms == published.terms))
    }

    /// Closes the sandboxes that no call has needed since the last time, and unloads the published skills that then
    /// have none. Returns whether any skill is still in use.
    pub fn shrink(&self) -> bool {
        let mut is_in_use = self.cache.shrink();
        for skill in self.served.all() {
            is_in_use |= skill.shrink();
        }
        is_in_use
    }

    /// After a reload of `config.toml`, drop every cached version: its grants may have changed.
    pub fn unload_published(&self) {
        self.cache.clear();
    }
}

impl Choice {
    /// For a skill that is not published.
    pub fn of_path(named: &SkillLabel) -> Self {
        Self {
            version: Some(named.version.clone()),
            path: Some(named.path.clone()),
            ..Self::default()
        }
    }
}

async fn check_files(store: &Store, release: &Release) -> Result<FolderId, Failure> {
    if let Some(folder) = store.database().check_few_files(release) {
        return Ok(folder);
    }
    // On PostgreSQL the check may download the files, which must not take a connection that other calls need.
    let database = store.database().with_new_connections();
    let release = release.clone();
    offload(move || database.check_files(&release)).await
}

fn candidates(tx: &Tx, lookup: &Lookup) -> Result<Candidates, Failure> {
    let caller = &lookup.caller;
    let name = &tx.owner_of(&lookup.name)?;
    // A command is for the whole skill, whichever of its scripts the caller has named.
    let part = if lookup.is_command {
        &name.id
    } else {
        &lookup.name.id
    };
    let aliases = if caller.is_admin() {
        tx.require_aliases(&name.id)?
    } else {
        tx.require_aliases_without_hint(&name.id)?
    };
    if let Some(pinned) = &lookup.pinned {
        let named = tx
            .find_release(
                &name.with_selector(VersionSelector::Exact(pinned.clone())),
                &aliases,
            )?
            .part(part.as_str())?;
        return Ok(Candidates {
            aliases,
            named,
            canary: None,
        });
    }
    let named = tx.find_release(name, &aliases)?.part(part.as_str())?;
    let canary = match &aliases.canary {
        Some(canary)
            if name.selector == VersionSelector::Stable
                && (lookup.wants_canary
                    || canary::takes_call(canary, &named.skill_id, caller.user.as_deref())) =>
        {
            tx.release(&named.skill_id, &canary.version)?
        }
        _ => None,
    };
    let canary = canary.filter(|canary| canary.permissions.iter().all(|name| caller.holds(name)));
    Ok(Candidates {
        aliases,
        named,
        canary,
    })
}
