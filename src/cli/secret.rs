//! `sandbox secret`.

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::output::{print_line, warn};
use super::{prompt, table};
use crate::base::names::Variable;
use crate::config::home::Home;
use crate::config::secrets::{self, MAX_SECRET_BYTES};
use crate::config::stored_secrets::StoredSecrets;
use crate::config::{self, Config};
use crate::result::{Code, Failure};

const EXAMPLES: &str = "\
Examples:
  sandbox secret set CRM_TOKEN                  Asks for the value, and does not show it
  sandbox secret set CRM_TOKEN < token.txt

A client uses it as {{CRM_TOKEN}}, and --allow-secret CRM_TOKEN gives it to a skill.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Secret {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Store a secret. Its value comes from stdin, or from a prompt
    Set {
        name: String,
        // Taken only to be refused, as clap's own error would quote it.
        #[arg(hide = true, allow_hyphen_values = true)]
        value: Vec<String>,
    },
    /// List the names of the stored secrets
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Delete a stored secret
    Remove { name: String },
}

impl Secret {
    pub fn main(self) -> Result<(), Failure> {
        self.action
            .run()
            .map_err(|message| Code::INVALID_CONFIG.because(message))
    }
}

impl Action {
    fn run(self) -> Result<(), String> {
        let folder = config_folder()?;
        let stored = StoredSecrets::new(&folder);
        match self {
            Self::Set { name, value } => {
                if !value.is_empty() || name.contains('=') {
                    return Err("a secret's value cannot be an argument, which other users and the shell's \
                        history can see; give only its name, and then type the value or pipe it in"
                        .into());
                }
                let name = Variable::try_from(name)?;
                let value = read_value(&name)
                    .map_err(|reason| format!("the secret {} is not set: {reason}", name.0))?;
                stored.set(&name, &value)?;
                print_line(&format!("The secret {} is stored.", name.0));
                if Config::read(&folder).is_ok_and(|config| config.secrets.is_listed(&name)) {
                    warn(&format!(
                        "it is not used until you take {} out of [secrets] in {}",
                        name.0,
                        config::FILE
                    ));
                }
            }
            Self::List { json } => {
                let names = Vec::from_iter(stored.names()?.into_iter().map(|name| name.0));
                if json {
                    return table::json(&names).map_err(|failure| failure.message.to_string());
                }
                for name in &names {
                    print_line(name);
                }
            }
            Self::Remove { name } => {
                let name = Variable::try_from(name)?;
                stored.remove(&name)?;
                print_line(&format!("The secret {} is removed.", name.0));
            }
        }
        Ok(())
    }
}

pub fn config_folder() -> Result<PathBuf, String> {
    let home = Home::find().ok_or("there is no folder for the configuration; set SANDBOX_HOME")?;
    Ok(home.config)
}

fn read_value(name: &Variable) -> Result<String, String> {
    let bytes = if io::stdin().is_terminal() {
        prompt::hidden_line(&format!(
            "Type or paste the value of {}, and press Enter. It is not shown.",
            name.0
        ))
    } else {
        // UTF-16 takes twice the bytes. What is cut off here is too long in any encoding.
        let mut stdin = io::stdin().take(4 * MAX_SECRET_BYTES as u64);
        let mut bytes = Vec::new();
        stdin.read_to_end(&mut bytes).map(|_| bytes)
    };
    let bytes = bytes.map_err(|error| error.to_string())?;
    secrets::check(secrets::decode(&bytes).map_err(|reason| format!("it {reason}"))?)
}
