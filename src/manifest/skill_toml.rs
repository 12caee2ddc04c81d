//! `skill.toml`. The skill's author writes it, so it can describe and ask, but grants nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::command::{Command, Word};
use super::exit_codes::ExitCodes;
use super::needs::Needs;
use super::recovery::{Fallback, HealthCheck, Retry, Sla, window};
use super::template::{Field, Template};
use crate::base::id::SkillId;
use crate::base::limits::Limits;
use crate::base::names::{Argument, Variable};
use crate::base::text;
use crate::result::Level;
use crate::schema;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub id: SkillId,
    #[serde(default)]
    pub version: Version,
    pub command: Command,
    pub name: Option<String>,
    pub description: Option<String>,
    pub boundary: Option<String>,
    #[serde(default)]
    pub tags: Vec<String>,
    #[serde(default)]
    pub examples: Vec<String>,
    #[serde(default)]
    pub side_effects: Vec<String>,
    #[serde(default)]
    pub permissions: Vec<String>,
    #[serde(default)]
    pub idempotent: bool,
    #[serde(default)]
    pub confirm: bool,
    #[serde(default, deserialize_with = "window")]
    pub dedupe: Option<Duration>,
    #[serde(default)]
    pub prestart: bool,
    pub sla: Option<Sla>,
    pub retry: Option<Retry>,
    pub fallback: Option<Fallback>,
    #[serde(default)]
    pub health: HealthCheck,
    #[serde(default)]
    pub env: BTreeMap<Variable, Argument>,
    #[serde(default)]
    pub input: Input,
    #[serde(default)]
    pub output: Output,
    #[serde(default)]
    pub exit_codes: ExitCodes,
    #[serde(default)]
    pub errors: BTreeMap<String, KnownError>,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub needs: Needs,
    /// Whether the caller writes the code that runs. How that ends says nothing of the skill's health.
    #[serde(skip)]
    pub is_callers_code: bool,
}

impl Manifest {
    /// A manifest with every default, and no command. A flow's manifest is built from it.
    pub fn blank(id: SkillId) -> Self {
        Self {
            id,
            version: Version::default(),
            command: Command::default(),
            name: None,
            description: None,
            boundary: None,
            tags: Vec::new(),
            examples: Vec::new(),
            side_effects: Vec::new(),
            permissions: Vec::new(),
            idempotent: false,
            confirm: false,
            dedupe: None,
            prestart: false,
            sla: None,
            retry: None,
            fallback: None,
            health: HealthCheck::default(),
            env: BTreeMap::new(),
            input: Input::default(),
            output: Output::default(),
            exit_codes: ExitCodes::default(),
            errors: BTreeMap::new(),
            limits: Limits::default(),
            needs: Needs::default(),
            is_callers_code: false,
        }
    }

    /// The input's fields that the command and stdin read, once for each mention.
    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        let in_stdin = self.input.stdin.iter().flat_map(Template::fields);
        self.command
            .words
            .iter()
            .flat_map(Word::fields)
            .chain(in_stdin)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Input {
    /// A file's name, or the schema as a table.
    pub schema: Option<Spanned<schema::Written>>,
    pub files: BTreeSet<FileField>,
    /// Without a template, the program's stdin is the whole input.
    pub stdin: Option<Template>,
}

/// A field at the top of the input that holds files.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct FileField(pub String);

impl TryFrom<String> for FileField {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if Field::try_from(name.clone())?.segments().count() > 1 {
            return Err(format!(
                "{name:?} cannot hold files: it is not at the top of the input"
            ));
        }
        Ok(Self(name))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Output {
    pub schema: Option<Spanned<schema::Written>>,
    pub format: Format,
    /// Whether the program starts in a writable folder, whose new files come back.
    pub cwd: bool,
}

/// What a program's stdout is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    #[default]
    Json,
    Text,
}

/// What the manifest says of one of the skill's own error codes.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownError {
    pub level: Option<SkillLevel>,
    pub suggestion: Option<String>,
}

/// The levels that a skill may give its own errors. Only the supervisor may say `catastrophic`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SkillLevel {
    Transient,
    Recoverable,
    Unrecoverable,
}

impl From<SkillLevel> for Level {
    fn from(level: SkillLevel) -> Self {
        match level {
            SkillLevel::Transient => Self::Transient,
            SkillLevel::Recoverable => Self::Recoverable,
            SkillLevel::Unrecoverable => Self::Unrecoverable,
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Version(pub semver::Version);

impl Default for Version {
    fn default() -> Self {
        Self(semver::Version::new(0, 0, 0))
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        match written.parse() {
            Ok(version) if written.len() <= 128 => Ok(Self(version)),
            _ => Err(format!(
                "{:?} is not a version, such as \"1.3.0\"",
                text::shorten(&written, 40)
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::base::document::Document;

    const SAMPLE: &str = "id = \"a:b\"\ncommand = [\"sh\", \"-c\", '''\necho\necho''']\n[env]\nA = \"é\"\n\
        [limits]\nmemory = \"50 MiB\"\n[needs]\nread = [\"/srv\"]\n[errors.X]\nlevel = \"transient\"\n";

    fn parse(bytes: &[u8]) -> Result<String, String> {
        let manifest: Manifest = Document::new("skill.toml", bytes)?.parse()?;
        Ok(format!("{manifest:?}"))
    }

    #[test]
    fn windows_saves_give_the_same_manifest() {
        let clean = parse(SAMPLE.as_bytes()).unwrap();
        let crlf = SAMPLE.replace('\n', "\r\n");
        let marked = format!("\u{feff}{crlf}");
        let wide: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [crlf.as_bytes(), marked.as_bytes(), &wide] {
            assert_eq!(parse(saved).unwrap(), clean);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_complaint_names_the_file(damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
            let mut bytes = SAMPLE.as_bytes().to_vec();
            for (place, byte) in damage {
                *place.get_mut(&mut bytes) = byte;
            }
            if let Err(message) = parse(&bytes) {
                prop_assert!(message.starts_with("skill.toml"), "{}", message);
            }
        }
    }
}
