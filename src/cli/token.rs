//! `sandbox token`.

use std::collections::BTreeSet;
use std::time::Duration;

use clap::{Args, Subcommand};
use serde::Serialize;

use super::output::{eprint_line, print_line};
use super::period::period;
use super::table::{self, or_dash};
use super::target::TokenFlag;
use crate::base::clock;
use crate::result::Failure;

const EXAMPLES: &str = "\
Examples:
  sandbox token create agent --permission external_read --permission payments --expires 30d
  SANDBOX_TOKEN=sbx_... sandbox exec payment.refund --input @refund.json
  sandbox token revoke agent

The roles read_only, read_write, external_read, external_write and admin are built in.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Token {
    #[command(flatten)]
    token: TokenFlag,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Make a token, and print it this once
    Create {
        /// Who will hold it
        name: String,
        /// A permission or a role; may be repeated
        #[arg(
            long,
            visible_alias = "role",
            value_name = "NAME",
            value_delimiter = ','
        )]
        permission: Vec<String>,
        /// How long it lasts, such as 30d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = period)]
        expires: Option<Duration>,
    },
    /// List the tokens, without their secrets
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// End a token at once
    Revoke { name: String },
}

#[derive(Serialize)]
struct Entry {
    name: String,
    state: &'static str,
    permissions: BTreeSet<String>,
    created: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires: Option<String>,
}

impl Token {
    pub fn main(self) -> Result<(), Failure> {
        self.token.with_session(|session| match self.action {
            Action::Create {
                name,
                permission,
                expires,
            } => {
                let secret = session.create_token(
                    &name,
                    permission.iter().map(|name| name.trim().into()).collect(),
                    expires,
                )?;
                print_line(&secret);
                eprint_line("Keep it now: only its hash is stored.");
                Ok(())
            }
            Action::Revoke { name } => session
                .revoke_token(&name)
                .map(|()| print_line(&format!("{name} is revoked"))),
            Action::List { json } => {
                let entries = session
                    .token_states()?
                    .into_iter()
                    .map(|(token, lapse)| Entry {
                        state: lapse.map_or("active", Into::into),
                        created: clock::timestamp(token.created),
                        expires: token.expires.map(clock::timestamp),
                        name: token.name,
                        permissions: token.permissions,
                    });
                table::list(
                    json,
                    &Vec::from_iter(entries),
                    ["NAME", "STATE", "CREATED", "EXPIRES", "PERMISSIONS"],
                    |entry| {
                        let permissions =
                            Vec::from_iter(entry.permissions.iter().cloned()).join(", ");
                        [
                            entry.name.clone(),
                            entry.state.into(),
                            entry.created.clone(),
                            or_dash(entry.expires.as_ref()),
                            permissions,
                        ]
                    },
                )
            }
        })
    }
}
