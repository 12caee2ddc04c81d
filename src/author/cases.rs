//! A skill's test cases. The skill's author wrote them, so they may name no file outside its folder.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use toml::Spanned;

use crate::base::document::{Document, to_json};
use crate::base::text;
use crate::manifest::Source;
use crate::manifest::folder::{self, Folder};
use crate::pipeline::Request;
use crate::result::{CallResult, Code, Failure, Status};

/// The most bytes that the files of all of a manifest's cases hold together.
const MAX_FILE_BYTES: u64 = 4 * Request::MAX_INPUT as u64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    case: Vec<Spanned<RawCase>>,
}

/// One `[[case]]` table, as its author wrote it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "struct Written")]
struct RawCase {
    name: Option<String>,
    input: Option<toml::Value>,
    /// The input as JSON, for values that TOML lacks, such as null.
    input_json: Option<String>,
    /// For each file field, a path or a list of them.
    #[serde(default)]
    files: BTreeMap<String, toml::Value>,
    status: Option<String>,
    code: Option<String>,
    payload: Option<toml::Value>,
    contains: Option<toml::Value>,
    outputs: Option<Vec<String>>,
    /// The ids of the steps that a flow runs.
    steps: Option<Vec<String>>,
    /// What the fallback's payload contains.
    fallback: Option<toml::Value>,
}

pub struct Case {
    pub name: String,
    /// The input, as JSON text.
    pub input: String,
    pub expected: Expected,
}

#[derive(Default)]
pub struct Expected {
    pub status: Option<String>,
    pub code: Option<String>,
    pub payload: Option<Value>,
    pub contains: Option<Value>,
    pub outputs: Option<Vec<String>>,
    pub steps: Option<Vec<String>>,
    pub fallback: Option<Value>,
}

/// Reads the test cases beside the manifest. A missing file means no cases.
pub fn read(source: &Source) -> Result<Vec<Case>, Failure> {
    let name = file_name(source);
    let path = source.folder.path.join(&name);
    let invalid = |message| Code::INVALID_MANIFEST.because(message);
    let bytes = match source.folder.read(&name) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        read => {
            read.map_err(|error| invalid(format!("cannot read {}: {error}", path.display())))?
        }
    };
    let document = Document::new(path.to_string_lossy(), &bytes).map_err(invalid)?;
    let File { case } = document.parse().map_err(invalid)?;
    let mut input_files = InputFiles {
        folder: &source.folder,
        bytes_left: MAX_FILE_BYTES,
    };
    let cases = case.into_iter().enumerate().map(|(index, raw)| {
        let span = raw.span();
        let case = raw.into_inner().into_case(index + 1, &mut input_files);
        case.map_err(|reason| invalid(document.at(span, &format!("this case {reason}"))))
    });
    cases.collect()
}

/// The name of the file that holds the test cases of `source`.
fn file_name(source: &Source) -> PathBuf {
    let path = folder::with_plain_extension(&source.path);
    let manifest = path.file_name().unwrap_or_default().to_string_lossy();
    // In a folder with both skill.toml and flow.yaml, the cases of flow.yaml are in flow.tests.toml.
    let endings = folder::NAMES.iter().filter(|ending| {
        **ending == folder::MANIFEST || !source.folder.path.join(folder::MANIFEST).exists()
    });
    match endings.into_iter().find_map(|ending| {
        manifest
            .strip_suffix(ending)
            .filter(|stem| stem.is_empty() || stem.ends_with('.'))
    }) {
        Some(stem) => PathBuf::from(format!("{stem}tests.toml")),
        None => Path::new(&*manifest).with_extension("tests.toml"),
    }
}

impl RawCase {
    fn into_case(self, number: usize, input_files: &mut InputFiles) -> Result<Case, String> {
        let convert = |value: &Option<toml::Value>| value.as_ref().map(to_json).transpose();
        let input = match (convert(&self.input)?, self.input_json) {
            (None, Some(text)) if self.files.is_empty() => text,
            (_, Some(_)) => {
                return Err("has input_json, and so can have neither input nor files".into());
            }
            (input, None) => {
                let mut input = input.unwrap_or_else(|| json!({}));
                for (field, paths) in self.files {
                    let fields = input
                        .as_object_mut()
                        .ok_or("has files, so its input must be a table")?;
                    fields.insert(field, input_files.inline(&paths)?);
                }
                input.to_string()
            }
        };
        let expected = Expected {
            payload: convert(&self.payload)?,
            contains: convert(&self.contains)?,
            outputs: self.outputs,
            steps: self.steps,
            fallback: convert(&self.fallback)?,
            ..Expected::new(self.status, self.code)?
        };
        Ok(Case {
            name: self.name.unwrap_or_else(|| format!("case {number}")),
            input,
            expected,
        })
    }
}

/// Reads the files that cases name, to put their content into the cases' inputs.
struct InputFiles<'a> {
    folder: &'a Folder,
    bytes_left: u64,
}

impl InputFiles<'_> {
    fn inline(&mut self, paths: &toml::Value) -> Result<Value, String> {
        let path = match paths {
            toml::Value::Array(paths) => {
                return paths.iter().map(|path| self.inline(path)).collect();
            }
            path => Path::new(
                path.as_str()
                    .ok_or("must give each file as a path in the skill's folder")?,
            ),
        };
        let mut content = Vec::new();
        let read = self
            .folder
            .file(path)
            .and_then(|file| file.take(self.bytes_left + 1).read_to_end(&mut content));
        let size = read.map_err(|error| format!("cannot read {path:?}: {error}"))?;
        let too_large = || {
            format!(
                "brings the cases' files to more than {} MiB",
                MAX_FILE_BYTES >> 20
            )
        };
        self.bytes_left = self
            .bytes_left
            .checked_sub(size as u64)
            .ok_or_else(too_large)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Ok(match String::from_utf8(content) {
            Ok(text) => json!({"name": name, "text": text}),
            Err(binary) => {
                json!({"name": name, "base64": BASE64_STANDARD.encode(binary.as_bytes())})
            }
        })
    }
}

impl Expected {
    /// With neither a status nor a code, success is expected. An error completes a sentence that begins "this case".
    pub fn new(status: Option<String>, code: Option<String>) -> Result<Self, String> {
        if let Some(status) = status
            .as_ref()
            .filter(|status| !Status::NAMES.contains(&status.as_str()))
        {
            return Err(format!(
                "has the status {status:?}; it can be {}",
                Status::NAMES.join(", ")
            ));
        }
        Ok(Self {
            status: status.or_else(|| code.is_none().then(|| "success".into())),
            code,
            ..Self::default()
        })
    }

    /// Whether the case would pass if its input were refused with `INVALID_INPUT`.
    pub fn may_be_refused(&self) -> bool {
        match &self.code {
            Some(code) => code == Code::INVALID_INPUT.name,
            None => self.status.as_deref() == Some("perm_failure"),
        }
    }

    /// Checks `result`. An error says how it differs from what is expected.
    pub fn check(&self, result: &CallResult) -> Result<(), String> {
        let got = || {
            result
                .error
                .as_ref()
                .map_or("success".into(), Failure::to_string)
        };
        let code = result.error.as_ref().map(|error| &error.code);
        let status = self
            .status
            .as_ref()
            .filter(|status| result.status.name() != **status);
        if let Some(wanted) = status.or(self.code.as_ref().filter(|wanted| Some(*wanted) != code)) {
            return Err(format!("expected {wanted}, got {}", got()));
        }
        for (wanted, strictness) in [
            (&self.payload, Match::Exact),
            (&self.contains, Match::Contains),
        ] {
            if let Some(wanted) = wanted {
                let payload = result
                    .payload
                    .as_ref()
                    .ok_or_else(|| format!("expected a payload, got {}", got()))?;
                strictness.compare(wanted, payload, "payload")?;
            }
        }
        if let Some(wanted) = &self.steps {
            check_steps(wanted, result)?;
        }
        if let Some(wanted) = &self.fallback {
            let given = result
                .fallback
                .as_ref()
                .and_then(|fallback| fallback.payload.as_ref());
            Match::Contains.compare(
                wanted,
                given.ok_or("expected a fallback, got none")?,
                "fallback",
            )?;
        }
        let made: Vec<_> = result.files.iter().map(|file| &file.name).collect();
        match &self.outputs {
            Some(wanted)
                if wanted.len() != made.len() || !made.iter().all(|name| wanted.contains(name)) =>
            {
                Err(format!("expected the files {wanted:?}, got {made:?}"))
            }
            _ => Ok(()),
        }
    }
}

/// Compares the steps that a flow ran with `wanted`. Skipped steps do not count.
fn check_steps(wanted: &[String], result: &CallResult) -> Result<(), String> {
    let run = Vec::from_iter(
        result
            .steps
            .iter()
            .filter(|step| step.status != "skipped")
            .map(|step| step.id.clone()),
    );
    if run != wanted {
        return Err(format!("expected the steps {wanted:?}, got {run:?}"));
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Match {
    Exact,
    /// An object may have more keys, and a string more text around it.
    Contains,
}

impl Match {
    fn compare(self, wanted: &Value, got: &Value, path: &str) -> Result<(), String> {
        let same = match (wanted, got) {
            (Value::Object(wanted), Value::Object(got)) => {
                for (key, wanted) in wanted {
                    let path = format!("{path}/{key}");
                    self.compare(
                        wanted,
                        got.get(key).ok_or_else(|| format!("{path} is missing"))?,
                        &path,
                    )?;
                }
                let extra = got
                    .keys()
                    .find(|key| self == Self::Exact && !wanted.contains_key(*key));
                return extra.map_or(Ok(()), |key| {
                    Err(format!(
                        "{path}/{} was not expected",
                        text::shorten(key, 100)
                    ))
                });
            }
            (Value::Array(wanted), Value::Array(got)) if wanted.len() == got.len() => {
                let mut pairs = wanted.iter().zip(got).enumerate();
                return pairs.try_for_each(|(index, (wanted, got))| {
                    self.compare(wanted, got, &format!("{path}/{index}"))
                });
            }
            (Value::String(wanted), Value::String(got)) if self == Self::Contains => {
                got.contains(wanted)
            }
            // TOML's floats are doubles, and 2 is as good as 2.0.
            (Value::Number(wanted), Value::Number(got)) if wanted.is_f64() || got.is_f64() => {
                wanted.as_f64() == got.as_f64()
            }
            _ => wanted == got,
        };
        if same {
            return Ok(());
        }
        let [wanted, got] =
            [wanted, got].map(|value| text::shorten(&value.to_string(), 300).into_owned());
        Err(format!("{path}: expected {wanted}, got {got}"))
    }
}
