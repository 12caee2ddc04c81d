//! `config.toml`: the operator's word on this machine.

pub mod clients;
pub mod keeping;
pub mod roles;
pub mod rules;
pub mod search;
pub mod secrets;
pub mod serve;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use serde::Deserialize;
use toml::Spanned;

use crate::skill::document::{Document, read_small};
use crate::skill::grants::Given;
use crate::skill::id::SkillId;
use crate::skill::manifest::HostPath;
use clients::{Client, ClientName};
use keeping::{Audit, Results};
use roles::Roles;
use rules::Rule;
use search::Search;
use secrets::Secrets;
use serve::Serve;

pub const FILE: &str = "config.toml";

#[derive(Default)]
pub struct Config {
    pub cgroup: Option<HostPath>,
    pub secrets: Secrets,
    pub clients: BTreeMap<ClientName, Client>,
    pub roles: Roles,
    pub audit: Audit,
    pub results: Results,
    pub serve: Serve,
    pub rules: Vec<Rule>,
    pub search: Option<Search>,
    /// More for each published skill.
    pub skills: BTreeMap<SkillId, Given>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Written {
    cgroup: Option<HostPath>,
    secrets: Secrets,
    clients: BTreeMap<ClientName, Spanned<clients::Written>>,
    roles: Roles,
    audit: Audit,
    results: Results,
    serve: Serve,
    rules: Vec<Rule>,
    search: Option<Search>,
    skills: BTreeMap<SkillId, Spanned<Given>>,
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
        let Written {
            cgroup,
            secrets,
            clients: written,
            roles,
            audit,
            results,
            serve,
            rules,
            search,
            skills,
        } = document.parse()?;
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
            cgroup,
            secrets,
            clients,
            roles,
            audit,
            results,
            serve,
            rules,
            search,
            skills,
        })
    }
}
