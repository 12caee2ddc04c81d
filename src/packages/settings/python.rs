//! The settings of pip and uv. Variables win over files, and uv's over pip's.

use std::collections::BTreeMap;
use std::path::PathBuf;

use toml::{Table, Value};
use url::Url;

use super::credentials::basic;
use super::sources::{Connection, Sources, read};

const PYPI: &str = "https://pypi.org/simple/";
/// uv's variables, each with pip's name for the setting. A later one wins.
const UV_VARIABLES: [(&str, &str); 8] = [
    ("UV_INDEX_URL", "index-url"),
    ("UV_DEFAULT_INDEX", "index-url"),
    ("UV_EXTRA_INDEX_URL", "extra-index-url"),
    ("UV_INDEX", "index"),
    ("UV_FIND_LINKS", "find-links"),
    ("UV_NO_INDEX", "no-index"),
    ("UV_INSECURE_HOST", "trusted-host"),
    ("SSL_CLIENT_CERT", "client-cert"),
];

pub struct PythonSettings {
    /// A project comes from the first of these that has it, so a public one cannot stand in for a private one.
    pub indexes: Vec<Url>,
    /// Pages and folders that list wheels of any project.
    pub find_links: Vec<Url>,
    pub connection: Connection,
}

/// Each setting's words, under pip's name for it. An index may be written `NAME=URL`.
type Values = BTreeMap<String, Vec<String>>;

impl PythonSettings {
    pub fn read(sources: &Sources) -> Result<Self, String> {
        let values = read_values(sources)?;
        let words = |key: &str| values.get(key).cloned().unwrap_or_default();
        let path = |key| sources.path(&words(key).join(" "));
        let mut connection = Connection {
            authorities: [path("cert"), sources.path_in("REQUESTS_CA_BUNDLE")]
                .into_iter()
                .flatten()
                .collect(),
            identity: Vec::from_iter(path("client-cert")),
            proxy: words("proxy").pop(),
            insecure_hosts: words("trusted-host"),
            ..Connection::default()
        };
        let mut locations = |keys: &[&str]| {
            let mut urls = Vec::new();
            for key in keys {
                for word in words(key) {
                    urls.push(location(sources, key, &word, &mut connection)?);
                }
            }
            Ok::<_, String>(urls)
        };
        let mut indexes = locations(&["index", "extra-index-url", "index-url"])?;
        let find_links = locations(&["find-links"])?;
        let is_on = |word: &String| ["1", "true", "yes", "on"].contains(&&*word.to_lowercase());
        if words("no-index").iter().any(is_on) {
            indexes.clear();
        }
        if let Some(netrc) = sources.path_in("NETRC").or(sources.path("~/.netrc")) {
            let urls = indexes.iter().chain(&find_links);
            connection.credentials.add_netrc(&read(&netrc)?, urls);
        }
        Ok(Self {
            indexes,
            find_links,
            connection,
        })
    }
}

/// The URL in `word`. Its credential, or that in uv's variables for its name, goes into `connection`.
fn location(
    sources: &Sources,
    key: &str,
    word: &str,
    connection: &mut Connection,
) -> Result<Url, String> {
    let named = word.split_once('=').filter(|(name, _)| !name.contains('/'));
    let (name, written) = named.unwrap_or(("", word));
    let url = sources.location(&format!("the {key} of pip or uv"), written)?;
    let url = connection.credentials.take_from(url);
    let name = name.to_uppercase().replace(['-', '.'], "_");
    let [user, password] =
        ["USERNAME", "PASSWORD"].map(|part| sources.variable(&format!("UV_INDEX_{name}_{part}")));
    if user.or(password).is_some() {
        let header = basic(user.unwrap_or_default(), password.unwrap_or_default());
        connection.credentials.add(&url, header);
    }
    Ok(url)
}

fn read_values(sources: &Sources) -> Result<Values, String> {
    let mut values = Values::from([("index-url".into(), vec![PYPI.into()])]);
    let mut pip_files = sources.config_files("pip/pip.conf");
    let users = pip_files.pop();
    pip_files.push("/etc/pip.conf".into());
    match sources.path_in("PIP_CONFIG_FILE") {
        Some(file) if file.as_os_str() == "/dev/null" => pip_files.clear(),
        Some(file) if file.exists() => pip_files.push(file),
        _ => pip_files.extend(sources.path("~/.pip/pip.conf").into_iter().chain(users)),
    }
    let pip_texts: Vec<_> = pip_files
        .iter()
        .map(|file| read(file))
        .collect::<Result<_, _>>()?;
    for section in ["global", "install"] {
        values.extend(pip_texts.iter().flat_map(|text| pip_section(text, section)));
    }

    for file in uv_files(sources) {
        let table = read(&file)?.parse().map_err(|error: toml::de::Error| {
            format!("cannot read {}: {}", file.display(), error.message())
        })?;
        add_uv_table(&mut values, &table);
    }

    for (name, value) in &sources.0 {
        if let Some(key) = name.strip_prefix("PIP_")
            && !value.trim().is_empty()
        {
            values.insert(key.to_lowercase().replace('_', "-"), split(value));
        }
    }
    for (name, key) in UV_VARIABLES {
        if let Some(value) = sources.variable(name) {
            let separator = if key == "find-links" { "," } else { " " };
            values.insert(key.into(), split(&value.replace(separator, " ")));
        }
    }
    Ok(values)
}

fn split(value: &str) -> Vec<String> {
    value.split_whitespace().map(String::from).collect()
}

fn uv_files(sources: &Sources) -> Vec<PathBuf> {
    match sources.path_in("UV_CONFIG_FILE") {
        Some(file) => vec![file],
        None if matches!(sources.variable("UV_NO_CONFIG"), Some("1" | "true")) => Vec::new(),
        None => [
            vec!["/etc/uv/uv.toml".into()],
            sources.config_files("uv/uv.toml"),
        ]
        .concat(),
    }
}

/// One section of a `pip.conf`, in which a value goes on over the lines that are indented further.
fn pip_section(text: &str, wanted: &str) -> Values {
    let mut values = Values::new();
    let mut section = "";
    let mut last: Option<(String, usize)> = None;
    for line in text.lines() {
        let content = line.trim();
        let indent = line.len() - line.trim_start().len();
        if content.is_empty() || content.starts_with(['#', ';']) {
            continue;
        } else if let Some((key, _)) = last.as_ref().filter(|(_, own)| indent > *own) {
            values
                .entry(key.clone())
                .or_default()
                .extend(split(content));
        } else if let Some(name) = content.strip_prefix('[') {
            section = name.trim_end_matches(']');
            last = None;
        } else if section == wanted
            && let Some((key, value)) = content.split_once(['=', ':'])
        {
            let key = key.trim().to_lowercase().replace('_', "-");
            values.insert(key.clone(), split(value));
            last = Some((key, indent));
        }
    }
    values
}

fn add_uv_table(values: &mut Values, table: &Table) {
    let word = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), String::from)
    };
    for (key, ours) in [
        ("index-url", "index-url"),
        ("extra-index-url", "extra-index-url"),
        ("find-links", "find-links"),
        ("no-index", "no-index"),
        ("allow-insecure-host", "trusted-host"),
        ("https-proxy", "proxy"),
    ] {
        match table.get(key) {
            Some(Value::Array(items)) => {
                values.insert(ours.into(), items.iter().map(word).collect())
            }
            Some(value) => values.insert(ours.into(), vec![word(value)]),
            None => None,
        };
    }
    let indexes = table.get("index").and_then(Value::as_array);
    for index in indexes.into_iter().flatten().rev() {
        let field = |key| index.get(key).map(word).unwrap_or_default();
        let written = format!("{}={}", field("name"), field("url"));
        if field("default") == "true" {
            values.insert("index-url".into(), vec![written]);
        } else if field("explicit") != "true" {
            let key = if field("format") == "flat" {
                "find-links"
            } else {
                "index"
            };
            values.entry(key.into()).or_default().insert(0, written);
        }
    }
    if let Some(Value::Table(pip)) = table.get("pip") {
        add_uv_table(values, pip);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn variables_win_over_files_and_uv_over_pip() {
        let home = tempfile::tempdir().unwrap();
        let [pip, uv] = ["pip.conf", "uv.toml"].map(|name| home.path().join(name));
        let conf = "\u{feff}[global]\r\nindex_url = https://me:pw@pip.example/simple\r\nextra-index-url =\r\n  https://a.example\r\n\
            # why\r\n  https://b.example\r\n[search]\r\nindex-url = https://no.example\r\n";
        fs::write(&pip, conf).unwrap();
        let read = |more: &[(&str, &str)]| {
            let files = [
                ("PIP_CONFIG_FILE", pip.to_str().unwrap()),
                ("UV_CONFIG_FILE", uv.to_str().unwrap()),
            ];
            let variables = files
                .iter()
                .chain(more)
                .map(|&(name, value)| (name.into(), value.into()));
            PythonSettings::read(&Sources(variables.collect()))
        };
        let hosts = |more: &[(&str, &str)]| {
            let indexes = read(more).unwrap().indexes;
            indexes
                .iter()
                .map(|url| url.authority().replace(".example", ""))
                .collect::<Vec<_>>()
        };
        assert_eq!(hosts(&[]), ["a", "b", "pip"]);

        let indexes = "[[index]]\nname = 'own'\nurl = 'https://uv.example'\ndefault = true\n\
            [[index]]\nurl = 'https://no.example'\nexplicit = true\n[[index]]\nurl = 'https://c.example'";
        fs::write(&uv, indexes).unwrap();
        assert_eq!(hosts(&[]), ["c", "a", "b", "uv"]);
        assert_eq!(hosts(&[("PIP_INDEX_URL", "https://set.example")])[3], "set");
        assert!(hosts(&[("PIP_NO_INDEX", "yes")]).is_empty());
        let named = read(&[("UV_INDEX_OWN_PASSWORD", "pw")]).unwrap();
        assert_eq!(
            named.connection.credentials.header(&named.indexes[3]),
            Some(&*basic("", "pw"))
        );

        let error = read(&[("PIP_INDEX_URL", "me:hunter2@relative")])
            .err()
            .unwrap();
        assert!(
            error.contains("index-url") && !error.contains("hunter2"),
            "{error}"
        );
    }
}
