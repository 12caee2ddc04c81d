//! What `SKILL` and `--token` mean, for every command.

use std::path::Path;

use clap::Args;
use sandbox_runner::Runner;

use crate::admin::AdminSession;
use crate::base::id::SkillName;
use crate::config::home::Home;
use crate::manifest::Source;
use crate::manifest::folder::find_manifests;
pub use crate::manifest::folder::is_path;
use crate::pipeline::{Storage, Supervisor};
use crate::policy::Grants;
use crate::policy::access::Credential;
use crate::registry::{open_release, with_packages};
use crate::result::{Code, Failure};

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

    pub fn with_session<T>(
        &self,
        work: impl FnOnce(&AdminSession) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        work(&AdminSession::new(
            &supervisor(Storage::Everything),
            &self.credential(),
        )?)
    }
}

/// A supervisor on this user's state folder and configuration.
pub fn supervisor(storage: Storage) -> Supervisor {
    Supervisor::new(Home::find(), Runner::new(), storage)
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
pub type SourceWithGrants = (Source, Grants);

/// Reads each manifest at the path `skill`, or the manifest of the published version that it names.
pub fn sources(
    skill: &Path,
    flags: &Grants,
    token: &TokenFlag,
) -> Result<Vec<Result<SourceWithGrants, Failure>>, Failure> {
    if is_path(skill) {
        return Ok(find_manifests(skill)?
            .iter()
            .map(|path| Ok((Source::read(path)?, flags.clone())))
            .collect());
    }
    token.with_session(|session| {
        // Only an admin may: the caller will run the skill or show its grants, and neither leaves a record.
        session.require_admin("check or test a published skill")?;
        let host = &session.supervisor.host;
        let release = session.release(&published(skill)?)?;
        let opened = open_release(host, session.store, &release, flags);
        Ok(vec![opened.and_then(|(source, grants)| {
            Ok((source, with_packages(host, &release, grants)?))
        })])
    })
}
