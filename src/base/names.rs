//! Strings that are validated as they are parsed. Manifests, policies and `config.toml` share them.

use std::fmt;
use std::path::{Component, PathBuf};

use sandbox_runner::Syscalls;
use serde::Deserialize;

use super::text;

/// Text that the kernel can pass to a program.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Argument(pub String);

impl TryFrom<String> for Argument {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        if written.contains('\0') {
            return Err("a program cannot be given a NUL character".into());
        }
        Ok(Self(written))
    }
}

/// The name of an environment variable that is not the sandbox's own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Variable(pub String);

impl TryFrom<String> for Variable {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        if name.is_empty() || !name.bytes().all(allowed) {
            // What follows a `=` may be a secret.
            let shown = text::shorten(name.split_inclusive('=').next().unwrap_or_default(), 40);
            Err(format!(
                "{shown:?} is not the name of a variable: use letters, digits and _"
            ))
        } else if name.starts_with("SKILL_") {
            Err(format!(
                "{name} cannot be set: names that begin with SKILL_ are the sandbox's"
            ))
        } else {
            Ok(Self(name))
        }
    }
}

/// An absolute path with no `..`, so that it can be compared with other paths without looking at the host.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct HostPath(pub PathBuf);

impl TryFrom<String> for HostPath {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let path = PathBuf::from(&written);
        let plain = path.components().all(|part| part != Component::ParentDir);
        if !path.is_absolute() || !plain || written.contains(text::is_control) {
            let shown = text::shorten(&written, 200);
            return Err(format!(
                "{shown:?} must be an absolute path with no \"..\", such as \"/srv/data\""
            ));
        }
        Ok(Self(path.components().collect()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct SyscallName(pub String);

impl TryFrom<String> for SyscallName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if Syscalls::is_known(&name) {
            return Ok(Self(name));
        }
        let hint = text::did_you_mean(&name, Syscalls::known());
        Err(format!(
            "unknown system call {:?}{hint}",
            text::shorten(&name, 40)
        ))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct ClientName(String);

impl ClientName {
    /// The environment variable in which a skill finds this client's address.
    pub fn variable(&self) -> String {
        format!("SKILL_CLIENT_{}", self.0.to_uppercase().replace('-', "_"))
    }
}

impl TryFrom<String> for ClientName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if (1..=64).contains(&name.len())
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        {
            return Ok(Self(name));
        }
        Err(format!(
            "{:?} is not the name of a client: use letters, digits, _ and -",
            text::shorten(&name, 40)
        ))
    }
}

impl fmt::Display for ClientName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// The name of a schedule, a trigger or an output. It is safe as a part of an MQTT topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Label(String);

impl Label {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Label {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let allowed = |character: char| character.is_alphanumeric() || "-_.".contains(character);
        if (1..=64).contains(&name.len()) && name.chars().all(allowed) {
            return Ok(Self(name));
        }
        Err(format!(
            "{:?} is not a name: use up to 64 letters, digits, dots, _ and -",
            text::shorten(&name, 40)
        ))
    }
}

impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
