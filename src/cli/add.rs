//! `sandbox add` and `sandbox update`.

use clap::Args;

use super::grant::warn_of_unset_secrets;
use super::grants::GrantFlags;
use super::installing::{self, ApplyFlags};
use super::output::eprint_line;
use super::target::TokenFlag;
use crate::admin::GrantChange;
use crate::base::id::SkillId;
use crate::base::units::Unit;
use crate::install::requirements::check_extra;
use crate::install::{Planner, Selection, address};
use crate::packages::Options;
use crate::policy::share::CREDENTIALS;
use crate::policy::{Grants, Terms};
use crate::result::{Code, Failure};
use crate::store::Origin;

const ADD_EXAMPLES: &str = "\
Examples:
  sandbox add acme/skills                        Every skill in a GitHub repository
  sandbox add acme/skills#v2 --skill citations   One of them, at a tag
  sandbox add ./citations --with pandas          A folder, with one more package
  sandbox mcp --workspace .                      Then give them to an agent

It runs none of a skill's code, and grants only what you pass.";

#[derive(Args)]
#[command(after_help = ADD_EXAMPLES)]
pub struct Add {
    /// A folder, a bundle, a git URL, OWNER/REPO[/PATH] on GitHub, or an OCI reference; #REF picks a branch, tag or commit
    source: String,
    /// Add only this skill; may be repeated
    #[arg(long, value_name = "NAME")]
    skill: Vec<String>,
    /// Search only this folder of the source
    #[arg(long, value_name = "DIR")]
    path: Option<String>,
    /// Begin each id with this, to part two skills of one name
    #[arg(long, value_name = "WORD", value_parser = |word: &str| SkillId::try_from(word.trim_end_matches('.').to_owned()))]
    prefix: Option<SkillId>,
    #[command(flatten)]
    packages: PackageFlags,
    #[command(flatten)]
    apply: ApplyFlags,
    #[command(flatten)]
    token: TokenFlag,
    #[command(flatten)]
    grants: GrantFlags,
}

const UPDATE_EXAMPLES: &str = "\
Examples:
  sandbox update                           Show what has changed, and ask
  sandbox update citations --yes
  sandbox update citations --with pandas   Give it one more package

`sandbox rollback NAME` undoes an update.";

#[derive(Args)]
#[command(after_help = UPDATE_EXAMPLES)]
pub struct Update {
    /// [default: every added skill]
    #[arg(value_name = "NAME")]
    skills: Vec<String>,
    #[command(flatten)]
    packages: PackageFlags,
    #[command(flatten)]
    apply: ApplyFlags,
    #[command(flatten)]
    token: TokenFlag,
}

#[derive(Args)]
struct PackageFlags {
    /// Install this Python package too, or npm:NAME for Node; may be repeated
    #[arg(long, value_name = "PACKAGE", value_parser = check_extra)]
    with: Vec<String>,
    /// Take back a package that --with gave
    #[arg(long, value_name = "PACKAGE", value_parser = check_extra)]
    without: Vec<String>,
    /// Choose the packages' versions again, though the skill asks for the same
    #[arg(long)]
    upgrade_packages: bool,
    /// The most that one skill's Python packages may download [default: 500MB]
    #[arg(long, value_name = "SIZE", value_parser = |size: &str| Unit::Size.parse(size))]
    max_size: Option<u64>,
}

impl PackageFlags {
    fn options(&self, apply: &ApplyFlags) -> Options {
        let mut options = apply.options();
        options.max_size = self.max_size.unwrap_or(options.max_size);
        options
    }

    fn selection(self, names: Vec<String>, apply: &ApplyFlags) -> Selection {
        Selection {
            names,
            with: self.with,
            without: self.without,
            resolves_again: self.upgrade_packages
                || self.max_size.is_some()
                || apply.min_age.is_some(),
        }
    }
}

impl Add {
    pub fn main(self) -> Result<u8, Failure> {
        let origin = self
            .origin()
            .map_err(|reason| Code::INVALID_CONFIG.because(reason))?;
        let grants = Grants::from(self.grants);
        let options = self.packages.options(&self.apply);
        let selection = self.packages.selection(self.skill, &self.apply);
        self.token.with_session(|session| {
            let planner = Planner::new(session, &eprint_line)?;
            let terms = session.checked_terms(&grants)?;
            let mut plan = planner.add(&origin, &selection)?;
            if selection.names.is_empty() && plan.steps.len() + plan.unchanged.len() > 1 {
                refuse_credentials(&grants)?;
            }
            warn_of_unset_secrets(session, &grants)?;
            for release in &mut plan.unchanged {
                if grants != Grants::new() {
                    let name = release.skill_id.clone().try_into();
                    let name = name.map_err(|reason| Code::INTERNAL.because(reason))?;
                    *release = session.grant(&name, &GrantChange::Give(terms.clone()))?;
                }
            }
            installing::carry_out(session, &planner, plan, &terms, options, &self.apply)
        })
    }

    fn origin(&self) -> Result<Origin, String> {
        let mut origin = address::parse(&self.source)?;
        let path = self.path.iter().flat_map(|path| path.split('/'));
        let parts = origin.under.split('/').chain(path);
        origin.under = Vec::from_iter(parts.filter(|part| !["", "."].contains(part))).join("/");
        origin.prefix = self.prefix.as_ref().map(SkillId::to_string);
        address::check(&origin)?;
        Ok(origin)
    }
}

/// A source chooses its own skills, so among several a credential goes only to those that the operator names.
fn refuse_credentials(grants: &Grants) -> Result<(), Failure> {
    let all = grants.settings.grants().unwrap_or_default();
    let Some(credential) = all.iter().find(|grant| CREDENTIALS.contains(&grant.kind())) else {
        return Ok(());
    };
    let flag = credential.kind().flag(&credential.value());
    Err(Code::INVALID_CONFIG
        .because(format!(
            "{flag} would reach every skill of this source, so nothing was added"
        ))
        .suggest(format!(
            "Add them without it, and then: sandbox grant NAME {flag}"
        )))
}

impl Update {
    pub fn main(self) -> Result<u8, Failure> {
        if self.skills.is_empty()
            && !(self.packages.with.is_empty() && self.packages.without.is_empty())
        {
            return Err(
                Code::INVALID_CONFIG.because("--with and --without need the name of a skill")
            );
        }
        let options = self.packages.options(&self.apply);
        let selection = self.packages.selection(self.skills, &self.apply);
        self.token.with_session(|session| {
            let planner = Planner::new(session, &eprint_line)?;
            let plan = planner.update(&selection)?;
            installing::carry_out(
                session,
                &planner,
                plan,
                &Terms::default(),
                options,
                &self.apply,
            )
        })
    }
}
