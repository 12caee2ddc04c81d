//! Reads a published version's manifest, and puts its grants together.

use std::path::Path;

use crate::base::id::SkillId;
use crate::exec::Host;
use crate::manifest::Source;
use crate::packages;
use crate::policy::Grants;
use crate::policy::access::RUN_CODE;
use crate::result::{Code, Failure};
use crate::store::{Database, Release};

/// A published version's manifest, and its grants under these flags. A version whose files are damaged is refused.
/// This blocks, and may fetch the version's files from PostgreSQL.
pub fn open_release(
    host: &Host,
    database: &Database,
    release: &Release,
    flags: &Grants,
) -> Result<(Source, Grants), Failure> {
    database.check_files(release)?;
    let source = read_release(&database.release_folder(release), release)?;
    Ok((source, grants_of(host, release, flags, &Grants::new())?))
}

/// Reads the manifest of `release`, whose files are in `folder`.
pub fn read_release(folder: &Path, release: &Release) -> Result<Source, Failure> {
    let mut source = Source::read_in(folder, Path::new(&release.manifest))?;
    if release.added.is_some() {
        // A manifest that came with a download does not choose its own name.
        source.manifest.id = id(&release.skill_id)?;
        source.manifest.version.0 = release.version.clone();
    }
    Ok(source)
}

/// `server` has the flags of the server that makes the call, if one does. Only an added skill gets any of those.
pub fn grants_of(
    host: &Host,
    release: &Release,
    flags: &Grants,
    server: &Grants,
) -> Result<Grants, Failure> {
    let config = host.config()?;
    let owner = id(release.owner())?;
    let mut configured = config.settings_of_release(&owner).cloned();
    if release.owner() != release.skill_id
        && let Some(for_script) = config.settings_of_release(&id(&release.skill_id)?)
    {
        configured.get_or_insert_default().add(for_script);
    }
    let grants = flags.for_release(&release.terms, configured.as_ref());
    if release.added.is_none() {
        return Ok(grants);
    }
    Ok(grants.for_added(owner, server))
}

/// `grants` with the release's packages, for running it. Describing it does not need them.
pub fn with_packages(
    host: &Host,
    release: &Release,
    mut grants: Grants,
) -> Result<Grants, Failure> {
    if let Some(id) = release
        .added
        .as_ref()
        .and_then(|added| added.packages.as_ref())
    {
        let restore = format!("To install them: sandbox update {}", release.owner());
        grants.packages =
            Some(packages::find(host, id).map_err(|failure| failure.suggest(restore))?);
    }
    Ok(grants)
}

/// The manifest of a caller's shell command for `skill`. Whoever may not call the skill may not do that either.
pub fn command_for(skill: Source, release: &Release) -> Result<Source, Failure> {
    if release.added.is_none() {
        return Err(Code::SKILL_NOT_FOUND.because(format!(
            "{} is not an added skill, so no command can be run with it",
            release.skill_id
        )));
    }
    let name = Path::new("command.toml");
    let mut source = Source::parse(skill.folder, name, name, include_bytes!("command.toml"))?;
    let manifest = &mut source.manifest;
    if !Path::new("/bin/bash").exists() {
        manifest.command.program = "sh".into();
    }
    manifest.id = skill.manifest.id;
    manifest.version = skill.manifest.version;
    manifest.confirm = skill.manifest.confirm;
    manifest.permissions = skill.manifest.permissions;
    manifest.permissions.push(RUN_CODE.into());
    manifest.is_callers_code = true;
    Ok(source)
}

fn id(stored: &str) -> Result<SkillId, Failure> {
    SkillId::try_from(stored.to_owned()).map_err(|reason| Code::INVALID_MANIFEST.because(reason))
}
