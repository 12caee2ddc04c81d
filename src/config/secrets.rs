//! Secrets by name. Each is read when it is needed, so that a new value takes effect at once.

use std::collections::BTreeMap;
use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::stored_secrets::StoredSecrets;
use crate::base::document::read_small;
use crate::base::mask::Mask;
use crate::base::names::{HostPath, Variable};
use crate::base::text;
use crate::manifest::template::{Piece, Template};

/// Half of the kernel's limit on one environment variable.
pub const MAX_SECRET_BYTES: usize = 64 << 10;

/// Where each secret is kept. One that is not listed is the systemd credential of its name, or else the stored secret, or
/// else the environment variable.
#[derive(Clone, Default, Deserialize)]
#[serde(transparent)]
pub struct Secrets {
    listed: BTreeMap<Variable, Location>,
    #[serde(skip)]
    pub(super) stored: Option<StoredSecrets>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Location {
    Env(String),
    File(HostPath),
    Credential(String),
}

/// Text from `config.toml`, in which `{{NAME}}` stands for a secret.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct WithSecrets(Vec<Segment>);

#[derive(Clone, PartialEq)]
enum Segment {
    Text(String),
    Secret(Variable),
}

/// Where systemd has put this unit's credentials.
pub fn credentials_folder() -> Option<PathBuf> {
    env::var_os("CREDENTIALS_DIRECTORY")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
}

impl Secrets {
    pub fn read(&self, name: &Variable) -> Result<String, String> {
        let variable = |name: &str| {
            env::var(name).map_err(|_| format!("the variable {name} is not set, or is not UTF-8"))
        };
        let value = match self.listed.get(name) {
            Some(Location::Env(name)) => variable(name),
            Some(Location::File(HostPath(path))) => read_file(path),
            Some(Location::Credential(name)) => credentials_folder()
                .ok_or("systemd has passed no credential".into())
                .and_then(|folder| read_file(&folder.join(name))),
            None => match self.file_of(name) {
                Some(path) => read_file(&path),
                None => variable(&name.0),
            },
        };
        value
            .and_then(check)
            .map_err(|reason| format!("cannot read the secret {}: {reason}", name.0))
    }

    /// The systemd credential or the stored secret of this name, if there is one.
    fn file_of(&self, name: &Variable) -> Option<PathBuf> {
        let credential = credentials_folder().map(|folder| folder.join(&name.0));
        let stored = self.stored.as_ref().map(|stored| stored.path(name));
        credential
            .into_iter()
            .chain(stored)
            .find(|path| path.exists())
    }

    /// Whether `[secrets]` says where it is.
    pub fn is_listed(&self, name: &Variable) -> bool {
        self.listed.contains_key(name)
    }

    /// Whether it is anywhere but in a variable of its name, which an agent's client may not pass on.
    pub fn is_kept(&self, name: &Variable) -> bool {
        self.is_listed(name) || self.file_of(name).is_some()
    }

    /// The files that `[secrets]` names.
    pub(super) fn files(&self) -> impl Iterator<Item = &Path> {
        self.listed.values().filter_map(|location| match location {
            Location::File(HostPath(path)) => Some(path.as_path()),
            _ => None,
        })
    }
}

/// Refuses a value that no environment variable could hold.
pub fn check(value: String) -> Result<String, String> {
    match value.len() {
        0 => Err("it is empty".into()),
        1..=MAX_SECRET_BYTES if !value.contains('\0') => Ok(value),
        _ => Err(format!(
            "it holds a NUL, or more than {} KiB",
            MAX_SECRET_BYTES >> 10
        )),
    }
}

/// Drops the line breaks that an editor leaves at the end of a file.
pub fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    Ok(text::decode(bytes)?.trim_end_matches(['\r', '\n']).into())
}

fn read_file(path: &Path) -> Result<String, String> {
    let bytes = File::open(path)
        .and_then(read_small)
        .map_err(|error| format!("{}: {error}", path.display()))?;
    decode(&bytes).map_err(|reason| format!("{} {reason}", path.display()))
}

impl WithSecrets {
    pub fn names(&self) -> impl Iterator<Item = &Variable> {
        self.0.iter().filter_map(|segment| match segment {
            Segment::Secret(name) => Some(name),
            Segment::Text(_) => None,
        })
    }

    /// The text before the first secret, unless it begins with one.
    pub fn leading_text(&self) -> Option<&str> {
        match self.0.first() {
            Some(Segment::Secret(_)) => None,
            Some(Segment::Text(text)) => Some(text),
            None => Some(""),
        }
    }

    /// The text with its secrets filled in. Each of them is added to `mask`.
    pub fn fill(&self, secrets: &Secrets, mask: &mut Mask) -> Result<String, String> {
        let segments = self.0.iter().map(|segment| match segment {
            Segment::Text(text) => Ok(text.clone()),
            Segment::Secret(name) => secrets.read(name).inspect(|value| mask.add(value)),
        });
        segments.collect()
    }
}

impl TryFrom<String> for WithSecrets {
    type Error = &'static str;

    /// The text may be a credential itself, so no error quotes it.
    fn try_from(written: String) -> Result<Self, Self::Error> {
        const SYNTAX: &str = "a secret is written {{NAME}}, with letters, digits and _";
        if written.contains("${") {
            return Err(SYNTAX);
        }
        let segments = Template::try_from(written)
            .map_err(|_| SYNTAX)?
            .0
            .into_iter()
            .map(|piece| match piece {
                Piece::Text(text) => Ok(Segment::Text(text)),
                Piece::Field(name) => Variable::try_from(name.to_string())
                    .map(Segment::Secret)
                    .map_err(|_| SYNTAX),
                Piece::Out => Ok(Segment::Secret(Variable("out".into()))),
                Piece::Client(_) => Err(SYNTAX),
            });
        segments.collect::<Result<_, _>>().map(Self)
    }
}
