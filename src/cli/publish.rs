//! `sandbox publish`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::grants::GrantFlags;
use super::output::print_line;
use super::target::TokenFlag;
use super::{explain, table};
use crate::admin::Publication;
use crate::result::Failure;

const EXAMPLES: &str = "\
Examples:
  sandbox publish skills/time-convert
  sandbox publish ./refund --allow-client bank --permission payments --audit-field transaction_id
  sandbox publish ./refund --allow-client bank --promote

Each version needs its own grants. It inherits the permissions, audit fields and --share-duplicates of
the stable version and of the one before it.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Publish {
    /// A manifest, a folder of them, or a bundle from `sandbox pack`
    path: PathBuf,
    /// Make it the stable version at once
    #[arg(long)]
    promote: bool,
    /// Publish it even if it would break callers, or replace the grants of this very version
    #[arg(long)]
    force: bool,
    /// A permission that its callers must hold, beside the manifest's; may be repeated
    #[arg(long, value_name = "NAME")]
    permission: Vec<String>,
    /// A field of the input to write to the audit log; may be repeated
    #[arg(long, value_name = "FIELD")]
    audit_field: Vec<String>,
    /// Let one caller's call be a duplicate of another's, and get its result
    #[arg(long)]
    share_duplicates: bool,
    /// Inherit no permission, audit field or --share-duplicates
    #[arg(long)]
    afresh: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    token: TokenFlag,
    #[command(flatten)]
    grants: GrantFlags,
}

impl Publish {
    pub fn main(self) -> Result<u8, Failure> {
        let publication = Publication {
            grants: self.grants.into(),
            permissions: self.permission.into_iter().collect(),
            audit_fields: self.audit_field.into_iter().collect(),
            share_duplicates: self.share_duplicates,
            afresh: self.afresh,
            promote: self.promote,
            force: self.force,
        };
        self.token.with_session(|session| {
            let mut exit = 0;
            let mut all = Vec::new();
            for outcome in session.publish(&self.path, &publication)? {
                match outcome {
                    Err(failure) => exit = exit.max(explain::fail(&failure)),
                    Ok(published) if self.json => all.push(json!({
                        "skill_id": published.release.skill_id,
                        "version": published.release.version,
                        "digest": published.release.digest,
                        "stable": published.is_stable,
                        "notes": published.notes,
                    })),
                    Ok(published) => {
                        print_line(&published.notes[0]);
                        for note in &published.notes[1..] {
                            print_line(&format!("  {note}"));
                        }
                    }
                }
            }
            if self.json {
                table::json(&all)?;
            }
            Ok(exit)
        })
    }
}
