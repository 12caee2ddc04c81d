//! What `SKILL` and `--token` mean, for every command.

use std::path::Path;

use clap::Args;

use crate::Sandbox;
use crate::access::Credential;
use crate::admin::Desk;
use crate::failure::{Code, Failure};
use crate::skill::folder::find_manifests;
pub use crate::skill::folder::is_path;
use crate::skill::id::SkillName;
use crate::skill::{Grants, Source};

#[derive(Args)]
pub struct TokenFlag {
    /// Act with this token's permissions, and not as the operator
    #[arg(long, global = true, env = "SANDBOX_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

impl TokenFlag {
    pub fn credential(&self) -> Credential {
        self.token
            .clone()
            .map_or(Credential::Operator, Credential::Token)
    }

    pub fn at_desk<T>(&self, work: impl FnOnce(&Desk) -> Result<T, Failure>) -> Result<T, Failure> {
        work(&Desk::new(&Sandbox::new(), &self.credential())?)
    }
}

pub fn name(written: &str) -> Result<SkillName, String> {
    written.to_owned().try_into()
}

pub fn published(skill: &Path) -> Result<SkillName, Failure> {
    name(&skill.to_string_lossy()).map_err(|reason| {
        Code::SKILL_NOT_FOUND
            .because(reason)
            .suggest("For a folder, write its path with a slash, as in ./NAME")
    })
}

/// A manifest with its grants.
pub type Opened = Result<(Source, Grants), Failure>;

/// Each one at a path, or a published version's.
pub fn sources(skill: &Path, flags: &Grants, token: &TokenFlag) -> Result<Vec<Opened>, Failure> {
    if is_path(skill) {
        return Ok(find_manifests(skill)?
            .iter()
            .map(|path| Ok((Source::read(path)?, flags.clone())))
            .collect());
    }
    token.at_desk(|desk| {
        // These commands would run it, or show its grants, with no record.
        desk.require_admin("check or test a published skill")?;
        Ok(vec![desk.sandbox.open_release(
            desk.store,
            &desk.release(&published(skill)?)?,
            flags,
        )])
    })
}
