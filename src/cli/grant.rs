//! `sandbox grant`.

use clap::Args;

use super::grants::GrantFlags;
use super::output::{print_line, warn};
use super::target::{self, TokenFlag};
use crate::admin::{AdminSession, GrantChange};
use crate::base::id::SkillName;
use crate::manifest::grant::Grant as Granted;
use crate::policy::Grants;
use crate::result::{Code, Failure};

const EXAMPLES: &str = "\
Examples:
  sandbox grant citations --allow-host api.crossref.org:443
  sandbox grant citations --revoke --allow-host api.crossref.org:443
  sandbox grant citations --revoke       Take away everything
  sandbox grant citations                List what it has

An added skill keeps its grants when it is updated. A version from `publish` passes none on to the next.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Grant {
    /// An added skill, a published ID, or ID@VERSION
    #[arg(value_name = "NAME", value_parser = target::name)]
    skill: SkillName,
    /// Take these grants away, or all if none is named
    #[arg(long)]
    revoke: bool,
    #[command(flatten)]
    token: TokenFlag,
    #[command(flatten)]
    grants: GrantFlags,
}

impl Grant {
    pub fn main(self) -> Result<(), Failure> {
        let grants = Grants::from(self.grants);
        self.token.with_session(|session| {
            session.require_admin("see or change a skill's grants")?;
            let change = match (self.revoke, grants == Grants::new()) {
                (false, true) => None,
                (false, false) => Some(GrantChange::Give(session.checked_terms(&grants)?)),
                (true, true) => Some(GrantChange::RevokeAll),
                (true, false) => {
                    let terms = grants.to_terms();
                    Some(GrantChange::Revoke(
                        terms.map_err(|message| Code::INVALID_CONFIG.because(message))?,
                    ))
                }
            };
            let release = match &change {
                Some(change) => session.grant(&self.skill, change)?,
                None => session.release(&self.skill)?,
            };
            let configured = session.supervisor.host.config()?;
            let configured = configured.settings_of_release(&self.skill.id);
            let stored = release.terms.grants.flags();
            if stored.is_empty() {
                print_line(&format!("{} is granted nothing", self.skill));
            } else {
                print_line(&format!("{} is granted: {}", self.skill, stored.join(" ")));
            }
            let more = configured.map(|settings| settings.flags());
            if let Some(more) = more.filter(|flags| !flags.is_empty()) {
                print_line(&format!("config.toml gives it: {}", more.join(" ")));
            }
            if !self.revoke {
                warn_of_unset_secrets(session, &grants)?;
            }
            Ok(())
        })
    }
}

/// A call fails while a secret that it is granted cannot be read.
pub fn warn_of_unset_secrets(session: &AdminSession, grants: &Grants) -> Result<(), Failure> {
    let config = session.supervisor.host.config()?;
    for grant in grants.settings.grants().unwrap_or_default() {
        if let Granted::Secret(name) = grant
            && let Err(reason) = config.secrets.read(&name)
        {
            warn(&format!(
                "{reason}. To store it: sandbox secret set {}",
                name.0
            ));
        }
    }
    Ok(())
}
