//! `config.toml`: the operator's settings for this machine.

pub mod client_edits;
pub mod clients;
pub mod connect;
pub mod edit;
pub mod home;
pub mod outputs;
pub mod remote;
pub mod retention;
pub mod roles;
pub mod rules;
pub mod schedules;
pub mod search;
pub mod secrets;
pub mod serve;
pub mod stored_secrets;
pub mod triggers;

use std::collections::BTreeMap;
use std::fs::File;
use std::mem::take;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;

use crate::base::document::{Document, read_small};
use crate::base::id::SkillId;
use crate::base::mask::Mask;
use crate::base::names::{ClientName, HostPath, Label};
use crate::manifest::Source;
use crate::policy::settings::SkillSettings;
use crate::policy::{Grants, share};
use crate::result::{Code, Failure};
use clients::Client;
use outputs::Outputs;
use retention::{Audit, Results};
use roles::Roles;
use rules::Rule;
use schedules::Schedule;
use search::Search;
use secrets::{Secrets, WithSecrets};
use serve::Serve;
use stored_secrets::StoredSecrets;
use triggers::Trigger;

pub const FILE: &str = "config.toml";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub cgroup: Option<HostPath>,
    /// The URL of PostgreSQL.
    pub store: Option<WithSecrets>,
    /// The URL of Redis.
    pub redis: Option<WithSecrets>,
    /// This machine's name among those that share the store.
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
    pub trust: Trust,
    /// Settings for published skills, and for the skill at each one's `path`.
    #[serde(skip)]
    pub skills: BTreeMap<SkillId, SkillSettings>,
    #[serde(skip)]
    pub outputs: Outputs,
    #[serde(skip)]
    pub schedules: BTreeMap<Label, Arc<Schedule>>,
    #[serde(skip)]
    pub triggers: BTreeMap<Label, Arc<Trigger>>,
    /// The fields that are skipped above, as the file has them. [`Self::read`] validates them and leaves these empty.
    #[serde(rename = "outputs")]
    written_outputs: BTreeMap<Label, Spanned<outputs::Written>>,
    #[serde(rename = "schedule")]
    written_schedules: Vec<Spanned<schedules::Written>>,
    #[serde(rename = "trigger")]
    written_triggers: Vec<Spanned<triggers::Written>>,
    #[serde(rename = "clients")]
    written_clients: BTreeMap<ClientName, Spanned<clients::Written>>,
    #[serde(rename = "skills")]
    written_skills: BTreeMap<SkillId, Spanned<SkillSettings>>,
}

/// `[trust]`
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trust {
    /// Files of SSH public keys. If there is any, only a skill that one of the keys has signed is taken in.
    pub keys: Vec<HostPath>,
}

impl Config {
    /// Reads `config.toml` in `folder`. With no such file, every setting has its default.
    pub fn read(folder: &Path) -> Result<Self, String> {
        let path = folder.join(FILE);
        if path.symlink_metadata().is_err() {
            let mut config = Self::default();
            config.secrets.stored = Some(StoredSecrets::new(folder));
            return Ok(config);
        }
        let bytes = File::open(&path).and_then(read_small);
        let bytes = bytes.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        Self::parse(folder, &bytes)
    }

    /// The configuration that `bytes` would give as the file in `folder`.
    fn parse(folder: &Path, bytes: &[u8]) -> Result<Self, String> {
        let document = Document::new(folder.join(FILE).to_string_lossy(), bytes)?.sensitive();
        let mut config: Self = document.parse()?;
        config.secrets.stored = Some(StoredSecrets::new(folder));
        config.clients = validate_clients(take(&mut config.written_clients), &document)?;
        config.skills = validate_skills(take(&mut config.written_skills), &document)?;
        config.outputs = outputs::validate(take(&mut config.written_outputs), &document)?;
        config.schedules = schedules::validate(
            take(&mut config.written_schedules),
            &config.outputs,
            &document,
        )?;
        config.triggers = triggers::validate(
            take(&mut config.written_triggers),
            &config.outputs,
            &config.schedules,
            &document,
        )?;
        Ok(config)
    }

    /// The files with a secret or a private key that this configuration names. No skill may see them.
    pub fn secret_files(&self) -> impl Iterator<Item = &Path> {
        let of_outputs = self.outputs.values().filter_map(|output| output.tls());
        let of_triggers = self.triggers.values().map(|trigger| &trigger.broker.tls);
        let identities = of_outputs.chain(of_triggers).flat_map(|tls| &tls.identity);
        let keys = identities.map(|identity| identity.key.0.as_path());
        self.secrets.files().chain(keys)
    }

    /// What a skill that is loaded from a path gets under these flags. Any manifest can claim any id, so the settings
    /// for its id apply only if their `path` is this skill's.
    pub fn grants_at_path(&self, source: &Source, flags: &Grants) -> Grants {
        match self.skills.get(&source.manifest.id) {
            Some(settings) if is_for(settings, &source.path) => flags.with_configured(settings),
            _ => flags.clone(),
        }
    }

    /// The settings for a published skill with this id. Those that have a `path` are for that folder alone.
    pub fn settings_of_release(&self, id: &SkillId) -> Option<&SkillSettings> {
        self.skills
            .get(id)
            .filter(|settings| settings.path.is_none())
    }

    /// A warning, if there are settings for this skill's id that it does not get.
    pub fn unapplied_settings(&self, source: &Source) -> Option<String> {
        let id = source.manifest.id.as_str();
        let settings = self.skills.get(&source.manifest.id)?;
        let place = share::place_of(&source.path).to_string_lossy();
        let reason = match &settings.path {
            _ if is_for(settings, &source.path) || is_only_by_id(settings) => return None,
            Some(path) => format!("its path is {}", path.display()),
            None => format!(
                "any folder could claim that id. If it is meant for this one, add: path = {}",
                toml::Value::from(&*place)
            ),
        };
        Some(format!(
            "[skills.{id:?}] in {FILE} does not apply to {place}, as {reason}"
        ))
    }

    /// Whether any skill's settings have this manifest as their `path`.
    pub fn names(&self, manifest: &Path) -> bool {
        let mut all = self.skills.values();
        all.any(|settings| is_for(settings, manifest))
    }

    /// The environment `variable` if it is set and not empty, or else `written` with its secrets filled in.
    pub fn env_or(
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

fn is_for(settings: &SkillSettings, manifest: &Path) -> bool {
    let path = settings.path.as_ref();
    path.is_some_and(|path| share::is_at(manifest, path))
}

/// Whether `settings` has only keys that give a skill nothing, and so hold for any skill with the id.
fn is_only_by_id(settings: &SkillSettings) -> bool {
    settings.flags().is_empty() && settings.health == Default::default()
}

fn validate_clients(
    written: BTreeMap<ClientName, Spanned<clients::Written>>,
    document: &Document,
) -> Result<BTreeMap<ClientName, Client>, String> {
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
        let client =
            client.map_err(|reason| document.at(span, &format!("the client {name} {reason}")))?;
        clients.insert(name, client);
    }
    Ok(clients)
}

fn validate_skills(
    written: BTreeMap<SkillId, Spanned<SkillSettings>>,
    document: &Document,
) -> Result<BTreeMap<SkillId, SkillSettings>, String> {
    let mut skills = BTreeMap::new();
    for (id, grants) in written {
        // A relative path would be resolved against the current folder, which may be a skill's.
        if let Some(path) = grants.get_ref().relative_path() {
            return Err(document.at(grants.span(), &format!("{path:?} must be an absolute path")));
        }
        skills.insert(id, grants.into_inner());
    }
    Ok(skills)
}
