//! `config.toml`: the operator's word on this machine.

pub mod clients;
pub mod home;
pub mod keeping;
pub mod roles;
pub mod rules;
pub mod search;
pub mod secrets;
pub mod serve;

use std::collections::BTreeMap;
use std::fs::File;
use std::mem::take;
use std::path::Path;

use serde::Deserialize;
use toml::Spanned;

use crate::base::document::{Document, read_small};
use crate::base::id::SkillId;
use crate::base::mask::Mask;
use crate::base::names::{ClientName, HostPath};
use crate::policy::grants::Given;
use crate::result::{Code, Failure};
use clients::Client;
use keeping::{Audit, Results};
use roles::Roles;
use rules::Rule;
use search::Search;
use secrets::{Secrets, WithSecrets};
use serve::Serve;

pub const FILE: &str = "config.toml";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub cgroup: Option<HostPath>,
    /// The URLs of PostgreSQL and Redis, and this machine's name among those that share them.
    pub store: Option<WithSecrets>,
    pub redis: Option<WithSecrets>,
    pub node: Option<String>,
    pub secrets: Secrets,
    #[serde(skip)]
    pub clients: BTreeMap<ClientName, Client>,
    pub roles: Roles,
    pub audit: Audit,
    pub results: Results,
    pub serve: Serve,
    pub rules: Vec<Rule>,
    pub search: Option<Search>,
    /// More for each published skill.
    #[serde(skip)]
    pub skills: BTreeMap<SkillId, Given>,
    /// Those two, until they have been checked.
    #[serde(rename = "clients")]
    written_clients: BTreeMap<ClientName, Spanned<clients::Written>>,
    #[serde(rename = "skills")]
    written_skills: BTreeMap<SkillId, Spanned<Given>>,
}

impl Config {
    /// The one in `folder`, or an empty one if there is none.
    pub fn read(folder: &Path) -> Result<Self, String> {
        let path = folder.join(FILE);
        if path.symlink_metadata().is_err() {
            return Ok(Self::default());
        }
        let bytes = File::open(&path).and_then(read_small);
        let bytes = bytes.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let document = Document::new(path.to_string_lossy(), &bytes)?.unquoted();
        let mut config: Self = document.parse()?;
        let written = take(&mut config.written_clients);
        let skills = take(&mut config.written_skills);
        let mut clients = BTreeMap::<ClientName, _>::new();
        for (name, written) in written {
            let span = written.span();
            let client = match clients
                .keys()
                .find(|other| other.variable() == name.variable())
            {
                Some(other) => Err(format!("would have the same variable as {other}")),
                None => Client::try_from(written.into_inner()),
            };
            clients.insert(
                name.clone(),
                client
                    .map_err(|reason| document.at(span, &format!("the client {name} {reason}")))?,
            );
        }
        for given in skills.values() {
            // It would be taken from the current folder, which may be a skill's.
            if let Some(path) = given.get_ref().relative_path() {
                return Err(
                    document.at(given.span(), &format!("{path:?} must be an absolute path"))
                );
            }
        }
        let skills = skills
            .into_iter()
            .map(|(id, given)| (id, given.into_inner()))
            .collect();
        Ok(Self {
            clients,
            skills,
            ..config
        })
    }

    /// The variable if it is set and not empty, or else what the file has in its place.
    pub fn setting(
        &self,
        variable: &str,
        written: Option<&WithSecrets>,
    ) -> Result<Option<String>, Failure> {
        let set = std::env::var_os(variable)
            .filter(|value| !value.is_empty())
            .map(|value| Ok(value.to_string_lossy().trim().into()));
        let value =
            set.or_else(|| written.map(|text| text.fill(&self.secrets, &mut Mask::default())));
        value
            .transpose()
            .map_err(|message| Code::INVALID_CONFIG.because(message))
    }
}
