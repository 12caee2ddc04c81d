//! Adding a client to `config.toml`, and removing one.

use std::fs::File;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::clients::{Client, Written};
use super::edit::{self, SettingsFile};
use super::{Config, FILE};
use crate::base::document::{Document, reword, to_json};
use crate::base::folders::create_private;
use crate::base::names::ClientName;
use crate::base::text::did_you_mean;

const TABLE: &str = "clients";

/// Writes `[clients.NAME]` with `keys`. It is no error if the same client is there already.
pub fn add(folder: &Path, name: &ClientName, keys: &Value) -> Result<Config, String> {
    let name = name.to_string();
    // This comes first, as an error in the edited text would name a line that the file does not have.
    Written::deserialize(keys)
        .map_err(|error| format!("the client {name}: {}", reword(&error.to_string())))
        .and_then(|written| {
            Client::try_from(written).map_err(|reason| format!("the client {name} {reason}"))
        })?;
    change(folder, |text, clients| match clients.get(&name) {
        Some(old) if old == keys => Ok(text.into()),
        Some(_) => Err(format!(
            "there is another client {name} already; to replace it, first run: sandbox client remove {name}"
        )),
        None => edit::toml::set(text, &[TABLE, &name], keys),
    })
}

pub fn remove(folder: &Path, name: &ClientName) -> Result<Config, String> {
    let name = name.to_string();
    change(folder, |text, clients| {
        if clients.get(&name).is_none() {
            let known = clients.as_object().into_iter().flat_map(|all| all.keys());
            let hint = did_you_mean(&name, known.map(String::as_str));
            return Err(format!("there is no client {name}{hint}"));
        }
        edit::toml::remove(text, &[TABLE, &name])
    })
}

/// `edit` gets the file's text and its clients. What it returns is written only if it is a valid configuration.
fn change(
    folder: &Path,
    edit: impl FnOnce(&str, &Value) -> Result<String, String>,
) -> Result<Config, String> {
    // Without the lock, two commands at once would lose one's change.
    let _lock = create_private(folder)
        .and_then(|()| File::open(folder))
        .and_then(|lock| lock.lock().map(|()| lock))
        .map_err(|error| format!("cannot use {}: {error}", folder.display()))?;
    let file = SettingsFile::read(&folder.join(FILE))?;
    let document = Document::new(&file.name, file.text.as_bytes())?.sensitive();
    let clients = document.parse::<toml::Table>()?.get(TABLE).map(to_json);
    let clients = clients
        .transpose()
        .map_err(|reason| format!("{} {reason}", file.name))?;
    let text = edit(&file.text, &clients.unwrap_or_default())?;
    let config = Config::parse(folder, text.as_bytes())?;
    if text != file.text {
        file.write(&text, 0o600)?;
    }
    Ok(config)
}
