//! Secrets by name. Each is read when it is needed, so that a new value takes effect at once.

use std::collections::BTreeMap;
use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::base::document::read_small;
use crate::base::mask::Mask;
use crate::base::names::{HostPath, Variable};
use crate::base::text;
use crate::manifest::template::{Piece, Template};

/// Half of the kernel's limit on one environment variable.
const MAX_SECRET_BYTES: usize = 64 << 10;

/// Where each secret is kept. One that is not listed is the systemd credential, or else the environment variable, of
/// the same name.
#[derive(Clone, Default, Deserialize)]
pub struct Secrets(BTreeMap<Variable, Location>);

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Location {
    Env(String),
    File(HostPath),
    Credential(String),
}

/// Text from `config.toml`, in which `{{NAME}}` stands for a secret.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct WithSecrets(Vec<Segment>);

#[derive(Clone)]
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
        let credential = |name: &str| Some(credentials_folder()?.join(name));
        let variable = |name: &str| {
            env::var(name).map_err(|_| format!("the variable {name} is not set, or is not UTF-8"))
        };
        let value = match self.0.get(name) {
            Some(Location::Env(name)) => variable(name),
            Some(Location::File(HostPath(path))) => read_file(path),
            Some(Location::Credential(name)) => credential(name)
                .ok_or("systemd has passed no credential".into())
                .and_then(|path| read_file(&path)),
            None => credential(&name.0)
                .filter(|path| path.exists())
                .map_or_else(|| variable(&name.0), |path| read_file(&path)),
        };
        let checked = value.and_then(|value| match value.len() {
            0 => Err("it is empty".into()),
            1..=MAX_SECRET_BYTES if !value.contains('\0') => Ok(value),
            _ => Err(format!(
                "it holds a NUL, or more than {} KiB",
                MAX_SECRET_BYTES >> 10
            )),
        });
        checked.map_err(|reason| format!("cannot read the secret {}: {reason}", name.0))
    }

    /// The files that hold secrets.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.0.values().filter_map(|location| match location {
            Location::File(HostPath(path)) => Some(path.as_path()),
            _ => None,
        })
    }
}

/// Drops the line breaks that an editor leaves at the end of the file.
fn read_file(path: &Path) -> Result<String, String> {
    let bytes = File::open(path)
        .and_then(read_small)
        .map_err(|error| format!("{}: {error}", path.display()))?;
    let text = text::decode(&bytes).map_err(|reason| format!("{} {reason}", path.display()))?;
    Ok(text.trim_end_matches(['\r', '\n']).into())
}

impl WithSecrets {
    pub fn names(&self) -> impl Iterator<Item = &Variable> {
        self.0.iter().filter_map(|segment| match segment {
            Segment::Secret(name) => Some(name),
            Segment::Text(_) => None,
        })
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
            });
        segments.collect::<Result<_, _>>().map(Self)
    }
}
