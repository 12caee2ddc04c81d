//! Our entry in an agent's settings for one project. The project may be hostile, and so may the file that is there.

mod agent;
mod entry;

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::Value;

use super::edit::json::{self, JSONC};
use super::edit::{self, SettingsFile};
use crate::base::document::{Document, to_json};
pub use agent::Agent;

const SERVER: &str = "sandbox";

pub struct Settings {
    agent: Agent,
    project: PathBuf,
    file: SettingsFile,
    /// Null if there is none yet.
    old_entry: Value,
    /// The arguments after `mcp` in that entry.
    pub flags: Vec<String>,
}

pub struct Saved {
    pub has_changed: bool,
    /// The keys that the entry had, and that a new one would not.
    pub foreign_keys: Vec<String>,
    pub warnings: Vec<String>,
}

/// The text of a file that has only our entry.
pub fn sample(agent: Agent, flags: &[String]) -> Result<String, String> {
    set(agent, "", &entry::new(agent, flags)?)
}

impl Settings {
    /// `project` is a canonical path.
    pub fn read(agent: Agent, project: &Path) -> Result<Self, String> {
        let user = env::home_dir().and_then(|user| fs::canonicalize(user).ok());
        if user.is_some_and(|user| user.starts_with(project)) {
            return Err("settings in or above your home folder would hold for every project; run this in a project's \
                folder, or use --print"
                .into());
        }
        let path = project.join(agent.file());
        let target = SettingsFile::target_of(&path)?;
        if !target.starts_with(project) {
            return Err(format!(
                "a symlink leads {} out of the project, to {}; remove the link, or use --print and edit that file",
                agent.file(),
                target.display()
            ));
        }
        let file = SettingsFile::read(&path)?;
        let all = parse(agent, &file)?;
        let key = agent.servers_key();
        if !all.is_object() || all.get(key).is_some_and(|servers| !servers.is_object()) {
            return Err(format!(
                "{}: it must be an object, and so must its {key:?}",
                file.name
            ));
        }
        let old_entry = all[key][SERVER].clone();
        let flags = entry::flags_of(&old_entry).ok_or_else(|| {
            format!(
                "{} has a server {SERVER:?} that is not `sandbox mcp`; rename or remove it first",
                file.name
            )
        })?;
        Ok(Self {
            agent,
            project: project.into(),
            file,
            old_entry,
            flags,
        })
    }

    /// Makes the entry run `sandbox mcp` with `flags`.
    pub fn save(&self, flags: &[String]) -> Result<Saved, String> {
        let Self { agent, file, .. } = self;
        let new = entry::new(*agent, flags)?;
        let text = set(*agent, &file.text, &entry::changes(&self.old_entry, &new));
        let text = text.map_err(|reason| format!("{}: {reason}", file.name))?;
        let has_changed = text != file.text;
        if has_changed {
            file.write(&text, 0o666)?;
        }
        let mut warnings = Vec::new();
        if let Some(Err(reason)) = agent.dialect().map(|dialect| json::read(&text, dialect)) {
            warnings.push(format!(
                "the agent cannot read its file until you mend {}:{reason}",
                agent.file()
            ));
        }
        if entry::own_path()?.starts_with(&self.project) {
            warnings.push("this program is inside the project, where a skill could replace it; install it elsewhere".into());
        }
        Ok(Saved {
            has_changed,
            foreign_keys: entry::foreign_keys(&self.old_entry, &new),
            warnings,
        })
    }
}

fn parse(agent: Agent, file: &SettingsFile) -> Result<Value, String> {
    let name = &file.name;
    if agent.dialect().is_some() {
        return json::read(&file.text, JSONC).map_err(|reason| format!("{name}:{reason}"));
    }
    let table: toml::Table = Document::new(name, file.text.as_bytes())?
        .sensitive()
        .parse()?;
    to_json(&table.into()).map_err(|reason| format!("{name} {reason}"))
}

fn set(agent: Agent, text: &str, keys: &Value) -> Result<String, String> {
    let path = [agent.servers_key(), SERVER];
    match agent.dialect() {
        Some(_) => json::set(text, &path, keys),
        None => edit::toml::set(text, &path, keys),
    }
}
