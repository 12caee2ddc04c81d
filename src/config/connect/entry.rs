//! The keys of our entry among an agent's servers.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::{Map, Value, json};

use super::Agent;
use crate::config::home::Home;

const PROGRAM: &str = "sandbox";
/// These may hold a credential, so an entry only names them.
const PRIVATE_VARIABLES: [&str; 4] = [
    "SANDBOX_TOKEN",
    "SANDBOX_STORE",
    "SANDBOX_REDIS",
    "SANDBOX_NODE",
];
/// Codex gives a server only `PATH`, `HOME` and a few more, where the others pass these on.
const NETWORK_VARIABLES: [&str; 10] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];
/// Codex's own default can end a call before our limit does. Ours should, as its answer has the output so far.
const CODEX_TIMEOUT_SECONDS: u64 = 3600;

/// The arguments after `mcp` in `old`, which is null if there is no entry yet. `None` if it starts something else.
pub fn flags_of(old: &Value) -> Option<Vec<String>> {
    if old.is_null() {
        return Some(Vec::new());
    }
    let command = old["command"].as_str()?;
    let arguments: Vec<String> = serde_json::from_value(old["args"].clone()).ok()?;
    let (subcommand, flags) = arguments.split_first()?;
    let is_ours = Path::new(command).ends_with(PROGRAM) || starts_us(command);
    let is_local = ["url", "httpUrl"].iter().all(|key| old.get(key).is_none());
    (is_ours && is_local && subcommand == "mcp").then(|| flags.into())
}

/// The keys that a new entry has.
pub fn new(agent: Agent, flags: &[String]) -> Result<Value, String> {
    let mut entry = json!({});
    if !matches!(agent, Agent::Codex | Agent::Gemini) {
        entry["type"] = "stdio".into();
    }
    entry["command"] = if !agent.is_editor() && starts_us(PROGRAM) {
        PROGRAM.into()
    } else {
        text_of(&own_path()?)?
    };
    entry["args"] = json!([&["mcp".into()], flags].concat());
    let mut variables = home_variables()?;
    let is_set = |name: &&str| env::var_os(name).is_some_and(|value| !value.is_empty());
    let private = PRIVATE_VARIABLES.into_iter().filter(is_set);
    if agent == Agent::Codex {
        entry["tool_timeout_sec"] = CODEX_TIMEOUT_SECONDS.into();
        let names = Vec::from_iter(private.chain(NETWORK_VARIABLES.into_iter().filter(is_set)));
        if !names.is_empty() {
            entry["env_vars"] = names.into();
        }
    } else {
        let prefix = if agent.is_editor() { "env:" } else { "" };
        variables.extend(private.map(|name| (name.into(), format!("${{{prefix}{name}}}").into())));
    }
    if !variables.is_empty() {
        entry["env"] = variables.into();
    }
    Ok(entry)
}

/// What to set in `old` to bring it up to `new`. Only the arguments, and a command that is not this program, are
/// replaced.
pub fn changes(old: &Value, new: &Value) -> Value {
    let mut changes = missing(old, new).unwrap_or_else(|| json!({}));
    if !old["command"].as_str().is_some_and(starts_us) {
        changes["command"] = new["command"].clone();
    }
    changes["args"] = new["args"].clone();
    changes
}

/// The parts of `new` that `old` lacks. An array comes whole, with the old items first.
fn missing(old: &Value, new: &Value) -> Option<Value> {
    match (old, new) {
        (Value::Null, _) => Some(new.clone()),
        (Value::Object(_), Value::Object(keys)) => {
            let each = keys
                .iter()
                .filter_map(|(key, new)| Some((key, missing(&old[key], new)?)));
            Some(each.collect())
        }
        (Value::Array(old), Value::Array(new)) => {
            let added = new.iter().filter(|item| !old.contains(item));
            Some(old.iter().chain(added).cloned().collect())
        }
        _ => None,
    }
}

/// The keys of `old` that `new` does not have with the same value. Their values are left out, as one may be a secret.
pub fn foreign_keys(old: &Value, new: &Value) -> Vec<String> {
    let mut keys = Vec::new();
    for (key, value) in old.as_object().into_iter().flatten() {
        if value.is_object() {
            let inner = foreign_keys(value, &new[key]);
            keys.extend(inner.iter().map(|inner| format!("{key}.{inner}")));
        } else if *value != new[key] && !["command", "args"].contains(&key.as_str()) {
            keys.push(key.clone());
        }
    }
    keys
}

/// The variables that lead the server to this command's folders, if those are not the default ones.
fn home_variables() -> Result<Map<String, Value>, String> {
    let mut variables = Map::new();
    let Some(home) = Home::find() else {
        return Ok(variables);
    };
    if home.state == home.config {
        variables.insert("SANDBOX_HOME".into(), text_of(&home.state)?);
        return Ok(variables);
    }
    for (name, folder, default) in [
        ("XDG_CONFIG_HOME", &home.config, ".config"),
        ("XDG_STATE_HOME", &home.state, ".local/state"),
    ] {
        let base = folder.parent().unwrap_or(folder);
        if env::home_dir().is_none_or(|user| user.join(default) != base) {
            variables.insert(name.into(), text_of(base)?);
        }
    }
    Ok(variables)
}

pub fn own_path() -> Result<PathBuf, String> {
    env::current_exe().map_err(|error| format!("cannot find this program's path: {error}"))
}

/// Whether `command` is this program, in whichever folder an agent runs it.
fn starts_us(command: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = if command.contains('/') {
        Some(command.into())
    } else {
        let mut candidates = env::split_paths(&path).map(|folder| folder.join(command));
        candidates.find(|file| file.is_file())
    };
    let real = found
        .filter(|file| file.is_absolute())
        .and_then(|file| fs::canonicalize(file).ok());
    real.is_some() && real == own_path().ok()
}

fn text_of(path: &Path) -> Result<Value, String> {
    let text = path.to_str().map(Value::from);
    text.ok_or_else(|| format!("the path {} is not UTF-8", path.display()))
}
