//! The variables and files that settings are read from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use url::Url;

use super::credentials::Credentials;
use crate::base::document::read_small;
use crate::base::text;

/// This process's variables.
pub struct Sources(pub BTreeMap<String, String>);

/// How to reach an index.
#[derive(Default)]
pub struct Connection {
    pub credentials: Credentials,
    /// PEM files of authorities to trust, beside the system's.
    pub authorities: Vec<PathBuf>,
    /// PEM files with the client's certificate and key.
    pub identity: Vec<PathBuf>,
    /// A proxy to use in place of `$HTTPS_PROXY`.
    pub proxy: Option<String>,
    /// The hosts whose certificates are not checked, each with or without a port. `*` is every host.
    pub insecure_hosts: Vec<String>,
}

impl Sources {
    pub fn of_this_process() -> Self {
        let variables = env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self(variables.collect())
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        let value = self.0.get(name)?.trim();
        (!value.is_empty()).then_some(value)
    }

    /// `None` for a relative path, which would be taken from the current folder.
    pub fn path(&self, written: &str) -> Option<PathBuf> {
        let path = match written.strip_prefix("~/") {
            Some(rest) => Path::new(self.variable("HOME")?).join(rest),
            None => written.into(),
        };
        path.is_absolute().then_some(path)
    }

    pub fn path_in(&self, variable: &str) -> Option<PathBuf> {
        self.path(self.variable(variable)?)
    }

    /// The places of a configuration file, from the system's to the user's.
    pub fn config_files(&self, name: &str) -> Vec<PathBuf> {
        let system = self.variable("XDG_CONFIG_DIRS").unwrap_or("/etc/xdg");
        let user = self.path_in("XDG_CONFIG_HOME").or(self.path("~/.config"));
        let folders = system.rsplit(':').filter_map(|folder| self.path(folder));
        folders
            .chain(user)
            .map(|folder| folder.join(name))
            .collect()
    }

    /// An index's URL, or a folder. `setting` is named in an error, and the value is not: it may hold a password.
    pub fn location(&self, setting: &str, written: &str) -> Result<Url, String> {
        let url = match self.path(written) {
            Some(path) => Url::from_file_path(path).ok(),
            None => Url::parse(written).ok(),
        };
        url.filter(|url| ["http", "https", "file"].contains(&url.scheme()))
            .ok_or_else(|| format!("{setting} must be an http or https URL, or an absolute path"))
    }
}

/// The text of a file of settings, which is empty if there is no such file.
pub fn read(path: &Path) -> Result<String, String> {
    let fail = |reason: String| format!("cannot read {}: {reason}", path.display());
    let bytes = match fs::File::open(path) {
        Ok(file) if path != Path::new("/dev/null") => {
            read_small(file).map_err(|error| fail(error.to_string()))?
        }
        // An unreadable file must not send us to the public index. A folder that we cannot enter is not ours.
        Err(error) if error.kind() != io::ErrorKind::NotFound && path.exists() => {
            return Err(fail(error.to_string()));
        }
        _ => Vec::new(),
    };
    let decoded = text::decode(&bytes).map_err(|reason| fail(format!("it {reason}")))?;
    Ok(decoded.replace("\r\n", "\n"))
}
