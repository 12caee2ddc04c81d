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

/// Half of what the kernel allows one variable.
const MAX_SECRET: usize = 64 << 10;

/// Where each is kept. One that is not listed is a systemd credential or a variable of its own name.
#[derive(Clone, Default, Deserialize)]
pub struct Secrets(BTreeMap<Variable, Place>);

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Place {
    Env(String),
    File(HostPath),
    Credential(String),
}

/// Text of the operator's, in which `{{NAME}}` stands for a secret.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct WithSecrets(Vec<Part>);

#[derive(Clone)]
enum Part {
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
            Some(Place::Env(name)) => variable(name),
            Some(Place::File(HostPath(path))) => read_file(path),
            Some(Place::Credential(name)) => credential(name)
                .ok_or("systemd has passed no credential".into())
                .and_then(|path| read_file(&path)),
            None => credential(&name.0)
                .filter(|path| path.exists())
                .map_or_else(|| variable(&name.0), |path| read_file(&path)),
        };
        let checked = value.and_then(|value| match value.len() {
            0 => Err("it is empty".into()),
            1..=MAX_SECRET if !value.contains('\0') => Ok(value),
            _ => Err(format!(
                "it holds a NUL, or more than {} KiB",
                MAX_SECRET >> 10
            )),
        });
        checked.map_err(|reason| format!("cannot read the secret {}: {reason}", name.0))
    }

    /// The files that hold one.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.0.values().filter_map(|place| match place {
            Place::File(HostPath(path)) => Some(path.as_path()),
            _ => None,
        })
    }
}

/// An editor's final line break is no part of a secret.
fn read_file(path: &Path) -> Result<String, String> {
    let bytes = File::open(path)
        .and_then(read_small)
        .map_err(|error| format!("{}: {error}", path.display()))?;
    let text = text::decode(&bytes).map_err(|reason| format!("{} {reason}", path.display()))?;
    Ok(text.trim_end_matches(['\r', '\n']).into())
}

impl WithSecrets {
    pub fn names(&self) -> impl Iterator<Item = &Variable> {
        self.0.iter().filter_map(|part| match part {
            Part::Secret(name) => Some(name),
            Part::Text(_) => None,
        })
    }

    /// Each secret that goes in is added to `mask`.
    pub fn fill(&self, secrets: &Secrets, mask: &mut Mask) -> Result<String, String> {
        let parts = self.0.iter().map(|part| match part {
            Part::Text(text) => Ok(text.clone()),
            Part::Secret(name) => secrets.read(name).inspect(|value| mask.add(value)),
        });
        parts.collect()
    }
}

impl TryFrom<String> for WithSecrets {
    type Error = &'static str;

    /// The text may be a credential itself, so no error quotes it.
    fn try_from(written: String) -> Result<Self, Self::Error> {
        const FORM: &str = "a secret is written {{NAME}}, with letters, digits and _";
        if written.contains("${") {
            return Err(FORM);
        }
        let parts = Template::try_from(written)
            .map_err(|_| FORM)?
            .0
            .into_iter()
            .map(|piece| match piece {
                Piece::Text(text) => Ok(Part::Text(text)),
                Piece::Field(name) => Variable::try_from(name.to_string())
                    .map(Part::Secret)
                    .map_err(|_| FORM),
                Piece::Out => Ok(Part::Secret(Variable("out".into()))),
            });
        parts.collect::<Result<_, _>>().map(Self)
    }
}
