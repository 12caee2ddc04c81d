//! The settings of npm.

use std::collections::BTreeMap;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use url::Url;

use super::credentials::basic;
use super::sources::{Connection, Sources, read};

const NPMJS: &str = "https://registry.npmjs.org/";

pub struct NodeSettings {
    pub registry: Url,
    /// The scopes that have a registry of their own, each with its `@`.
    pub scopes: BTreeMap<String, Url>,
    pub connection: Connection,
}

type Values = BTreeMap<String, String>;

impl NodeSettings {
    /// `prefix` is the folder that Node is installed in.
    pub fn read(sources: &Sources, prefix: &Path) -> Result<Self, String> {
        let values = read_values(sources, prefix)?;
        let value = |key: &str| {
            values
                .get(key)
                .map(String::as_str)
                .filter(|value| !["", "null"].contains(value))
        };
        let authorities = [value("cafile"), sources.variable("NODE_EXTRA_CA_CERTS")];
        let proxy = value("https-proxy").or(value("proxy"));
        let mut connection = Connection {
            authorities: authorities
                .into_iter()
                .filter_map(|file| sources.path(file?))
                .collect(),
            proxy: proxy.filter(|proxy| *proxy != "false").map(String::from),
            ..Connection::default()
        };
        if value("strict-ssl") == Some("false") {
            connection.insecure_hosts.push("*".into());
        }
        let mut location = |key: &str, written| {
            let url = sources.location(&format!("npm's {key}"), written)?;
            Ok::<_, String>(connection.credentials.take_from(url))
        };
        let registry = location("registry", value("registry").unwrap_or(NPMJS))?;
        let mut scopes = BTreeMap::new();
        for (key, written) in &values {
            if let Some(scope) = key.strip_suffix(":registry") {
                scopes.insert(scope.into(), location(key, written)?);
            }
        }

        for (key, secret) in values.iter().filter(|(key, _)| key.starts_with("//")) {
            let Some((server, field)) = key.rsplit_once(':') else {
                continue;
            };
            let header = match field {
                "_authToken" => format!("Bearer {secret}"),
                "_auth" => format!("Basic {secret}"),
                "_password" => {
                    let password = BASE64_STANDARD.decode(secret).unwrap_or_default();
                    let user = value(&format!("{server}:username")).unwrap_or_default();
                    basic(user, &String::from_utf8_lossy(&password))
                }
                "certfile" | "keyfile"
                    if registry.as_str().contains(server.trim_end_matches('/')) =>
                {
                    connection.identity.extend(sources.path(secret));
                    continue;
                }
                _ => continue,
            };
            // The key has no scheme. It goes over plain HTTP only where a registry is so configured.
            let mut registries = scopes.values().chain([&registry]);
            let is_plain = registries.any(|url: &Url| {
                url.scheme() == "http" && server.split('/').nth(2) == Some(url.authority())
            });
            let scheme = if is_plain { "http" } else { "https" };
            if let Ok(url) = Url::parse(&format!("{scheme}:{server}")) {
                connection.credentials.add(&url, header);
            }
        }
        Ok(Self {
            registry,
            scopes,
            connection,
        })
    }
}

fn read_values(sources: &Sources, prefix: &Path) -> Result<Values, String> {
    let mut set = Values::new();
    for (name, value) in &sources.0 {
        if name.to_ascii_lowercase().starts_with("npm_config_") && !value.is_empty() {
            let key = &name["npm_config_".len()..];
            let key = if key.starts_with("//") {
                key.into()
            } else {
                key.to_lowercase().replace('_', "-")
            };
            set.insert(key, value.clone());
        }
    }
    let named = |key: &str| sources.path(set.get(key)?);
    let global = match named("globalconfig") {
        Some(file) => vec![file],
        None => vec!["/etc/npmrc".into(), prefix.join("etc/npmrc")],
    };
    let user = named("userconfig").or(sources.path("~/.npmrc"));
    let mut values = Values::new();
    for file in global.into_iter().chain(user) {
        for line in read(&file)?.lines().map(str::trim) {
            if let Some((key, value)) = line.split_once('=')
                && !line.starts_with(['#', ';'])
            {
                let [key, value] = [key, value].map(|part| expand(unquote(part), sources));
                values.insert(key, value);
            }
        }
    }
    values.extend(set);
    Ok(values)
}

/// A value without its quotes, or else without the comment after it.
fn unquote(written: &str) -> &str {
    let written = written.trim();
    let inside = |quote| written.strip_prefix(quote)?.strip_suffix(quote);
    let before_comment = written.split(['#', ';']).next().unwrap_or_default();
    inside('"')
        .or(inside('\''))
        .unwrap_or(before_comment.trim())
}

/// Replaces each `${NAME}`.
fn expand(written: &str, sources: &Sources) -> String {
    let mut parts = written.split("${");
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = part.split_once('}').unwrap_or(("", part));
        expanded += sources
            .variable(name.trim_end_matches('?'))
            .unwrap_or_default();
        expanded += rest;
    }
    expanded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scope_has_its_registry_and_each_registry_its_token() {
        let home = tempfile::tempdir().unwrap();
        let npmrc = "; mirror\r\nregistry = \"https://file.example/npm/\"\r\n@own:registry=https://own.example/ # ours\r\n\
            //own.example/:_authToken=${TOKEN}\r\n";
        std::fs::write(home.path().join(".npmrc"), npmrc).unwrap();
        let variables = [
            ("HOME", home.path().to_str().unwrap()),
            ("TOKEN", "t0ken"),
            ("NPM_CONFIG_REGISTRY", "https://set.example"),
        ];
        let sources = Sources(
            variables
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
        );
        let settings = NodeSettings::read(&sources, home.path()).unwrap();
        let header = |url| settings.connection.credentials.header(url);
        assert_eq!(settings.registry.as_str(), "https://set.example/");
        assert_eq!(header(&settings.scopes["@own"]), Some("Bearer t0ken"));
        assert_eq!(header(&settings.registry), None);
    }
}
