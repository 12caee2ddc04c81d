//! `sandbox client`.

use std::collections::BTreeSet;
use std::path::Path;

use clap::{Args, Subcommand};
use hyper::Method;
use hyper::header::HeaderValue;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::output::{eprint_line, print_line, warn};
use super::secret::config_folder;
use super::table;
use crate::base::mask::Mask;
use crate::base::names::ClientName;
use crate::config::clients::Client as Settings;
use crate::config::{Config, client_edits};
use crate::result::{Code, Failure};

const EXAMPLES: &str = "\
Examples:
  sandbox secret set CRM_TOKEN
  sandbox client add crm https://crm.example.com/v1 --header 'Authorization: Bearer {{CRM_TOKEN}}'
  sandbox client add db tcp://db.internal:5432

A skill that is granted the client crm sends its requests to $SKILL_CLIENT_CRM, and never sees the secret.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Client {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Add a client to config.toml
    Add(Add),
    /// List the clients, with the names of their secrets
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Take a client out of config.toml
    Remove { name: String },
}

#[derive(Args)]
#[command(after_help = EXAMPLES)]
struct Add {
    name: String,
    /// An http:// or https:// URL, or tcp://HOST:PORT
    url: String,
    /// A header to add to each request, in which {{NAME}} stands for a secret; may be repeated
    #[arg(long, short = 'H', value_name = "'NAME: VALUE'")]
    header: Vec<String>,
    /// The same for a query parameter
    #[arg(long, value_name = "NAME=VALUE")]
    query: Vec<String>,
    /// Allow only this method; may be repeated
    #[arg(long, value_delimiter = ',')]
    method: Vec<String>,
    /// Allow only this path, which may end in *; may be repeated
    #[arg(long)]
    path: Vec<String>,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    url: String,
    secrets: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    methods: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    paths: Option<Vec<String>>,
}

impl Client {
    pub fn main(self) -> Result<(), Failure> {
        let invalid = |message| Code::INVALID_CONFIG.because(message);
        let folder = config_folder().map_err(invalid)?;
        match self.action {
            Action::Add(add) => add.run(&folder).map_err(invalid),
            Action::List { json } => list(&Config::read(&folder).map_err(invalid)?, json),
            Action::Remove { name } => {
                let name = ClientName::try_from(name).map_err(invalid)?;
                client_edits::remove(&folder, &name).map_err(invalid)?;
                print_line(&format!("The client {name} is removed."));
                Ok(())
            }
        }
    }
}

impl Add {
    fn run(self, folder: &Path) -> Result<(), String> {
        let name = ClientName::try_from(self.name.clone())?;
        let config = client_edits::add(folder, &name, &self.keys()?)?;
        print_line(&format!(
            "The client {name} is added. A skill with --allow-client {name} finds it at ${}.",
            name.variable()
        ));
        let secrets = config.clients.get(&name).map(Settings::secrets);
        for secret in BTreeSet::from_iter(secrets.into_iter().flatten()) {
            if !config.secrets.is_kept(secret) {
                eprint_line(&format!(
                    "Next, store its secret: sandbox secret set {}",
                    secret.0
                ));
            }
        }
        Ok(())
    }

    /// The client's table. An argument may hold a credential, so no error quotes one.
    fn keys(&self) -> Result<Value, String> {
        let mut keys = match self.url.strip_prefix("tcp://") {
            Some(target) => json!({"tcp": target}),
            None => json!({"url": self.url}),
        };
        if !self.header.is_empty() {
            keys["headers"] = pairs(&self.header, "--header", ":")?;
        }
        if !self.query.is_empty() {
            keys["query"] = pairs(&self.query, "--query", "=")?;
        }
        let mut methods = self.method.iter();
        if let Some(bad) = methods.find(|method| method.parse::<Method>().is_err()) {
            return Err(format!("{bad:?} is not a method, such as GET"));
        }
        if !self.method.is_empty() {
            keys["methods"] = self.method.iter().map(|name| name.to_uppercase()).collect();
        }
        if !self.path.is_empty() {
            keys["paths"] = json!(self.path);
        }
        Ok(keys)
    }
}

/// The table for the arguments of `flag`, each a name and a value with `separator` between them.
fn pairs(arguments: &[String], flag: &str, separator: &str) -> Result<Value, String> {
    let mut table = Map::new();
    for argument in arguments {
        let pair = argument.split_once(separator);
        let (name, value) = pair.unwrap_or_default();
        let name = name.trim();
        let value = value.trim();
        if name.is_empty() || value.is_empty() || HeaderValue::try_from(value).is_err() {
            return Err(format!("{flag} takes NAME{separator}VALUE, on one line"));
        }
        if table
            .keys()
            .any(|other: &String| other.eq_ignore_ascii_case(name))
        {
            return Err(format!("{flag} {name} is given twice"));
        }
        if is_credential(name, value) {
            warn(&format!(
                "{flag} {name} seems to hold a credential, which will be in config.toml as it is; \
                write {{{{NAME}}}} in its place, and run: sandbox secret set NAME"
            ));
        }
        table.insert(name.into(), value.into());
    }
    Ok(table.into())
}

fn is_credential(name: &str, value: &str) -> bool {
    let mut mask = Mask::default();
    // A scheme such as `Bearer` comes before the credential.
    mask.add_variable(name, value.rsplit(' ').next().unwrap_or_default());
    !value.contains("{{") && mask.is_in(value.as_bytes())
}

fn list(config: &Config, json: bool) -> Result<(), Failure> {
    let entries = config.clients.iter().map(|(name, client)| {
        let (url, methods, paths) = match client {
            Settings::Tcp(target) => (format!("tcp://{target}"), None, None),
            Settings::Http(http) => (
                http.url.to_string(),
                http.methods.clone(),
                http.paths.clone(),
            ),
        };
        Entry {
            name: name.to_string(),
            secrets: client.secrets().iter().map(|name| name.0.clone()).collect(),
            url,
            methods,
            paths,
        }
    });
    let or_any =
        |list: &Option<Vec<String>>| list.as_ref().map_or("any".into(), |list| list.join(", "));
    table::list(
        json,
        &Vec::from_iter(entries),
        ["NAME", "URL", "METHODS", "PATHS", "SECRETS"],
        |entry| {
            [
                entry.name.clone(),
                entry.url.clone(),
                or_any(&entry.methods),
                or_any(&entry.paths),
                Vec::from_iter(entry.secrets.iter().cloned()).join(", "),
            ]
        },
    )
}
