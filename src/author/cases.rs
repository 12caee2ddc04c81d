//! A skill's test cases. They are its author's, so they name no file outside its folder.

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
const MAX_FILES: u64 = 4 * Request::MAX_INPUT as u64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    case: Vec<Spanned<Written>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    name: Option<String>,
    input: Option<toml::Value>,
    /// For what TOML cannot say, such as null.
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
    /// JSON.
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

/// The cases beside `source`. There are none if it has no such file.
pub fn read(source: &Source) -> Result<Vec<Case>, Failure> {
    let manifest = source
        .path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    // Where a folder has both, the cases of flow.yaml are in flow.tests.toml.
    let endings = folder::NAMES.iter().filter(|ending| {
        **ending == folder::MANIFEST || !source.folder.path.join(folder::MANIFEST).exists()
    });
    let name = match endings.into_iter().find_map(|ending| {
        manifest
            .strip_suffix(ending)
            .filter(|stem| stem.is_empty() || stem.ends_with('.'))
    }) {
        Some(stem) => PathBuf::from(format!("{stem}tests.toml")),
        None => Path::new(&*manifest).with_extension("tests.toml"),
    };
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
    let mut samples = Samples {
        folder: &source.folder,
        budget: MAX_FILES,
    };
    let cases = case.into_iter().enumerate().map(|(index, written)| {
        let span = written.span();
        let case = written.into_inner().into_case(index + 1, &mut samples);
        case.map_err(|reason| invalid(document.at(span, &format!("this case {reason}"))))
    });
    cases.collect()
}

impl Written {
    fn into_case(self, number: usize, samples: &mut Samples) -> Result<Case, String> {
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
                    fields.insert(field, samples.inline(&paths)?);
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

struct Samples<'a> {
    folder: &'a Folder,
    budget: u64,
}

impl Samples<'_> {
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
            .and_then(|file| file.take(self.budget + 1).read_to_end(&mut content));
        let size = read.map_err(|error| format!("cannot read {path:?}: {error}"))?;
        let too_much = || {
            format!(
                "brings the cases' files to more than {} MiB",
                MAX_FILES >> 20
            )
        };
        self.budget = self.budget.checked_sub(size as u64).ok_or_else(too_much)?;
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
    /// With neither, it is success. An error completes a sentence that begins with the case.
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

    /// Whether `INVALID_INPUT` would pass.
    pub fn may_be_refused(&self) -> bool {
        match &self.code {
            Some(code) => code == Code::INVALID_INPUT.name,
            None => self.status.as_deref() == Some("perm_failure"),
        }
    }

    /// An error says how `result` differs.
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
        for (wanted, strictness) in [(&self.payload, Match::Whole), (&self.contains, Match::Part)] {
            if let Some(wanted) = wanted {
                let payload = result
                    .payload
                    .as_ref()
                    .ok_or_else(|| format!("expected a payload, got {}", got()))?;
                strictness.compare(wanted, payload, "payload")?;
            }
        }
        self.steps
            .as_ref()
            .map_or(Ok(()), |wanted| check_steps(wanted, result))?;
        if let Some(wanted) = &self.fallback {
            let given = result
                .fallback
                .as_ref()
                .and_then(|fallback| fallback.payload.as_ref());
            Match::Part.compare(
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

/// Those that were skipped do not count.
fn check_steps(wanted: &[String], result: &CallResult) -> Result<(), String> {
    let run = Vec::from_iter(
        result
            .steps
            .iter()
            .filter(|step| step.status != "skipped")
            .map(|step| step.id.clone()),
    );
    (run == wanted)
        .then_some(())
        .ok_or_else(|| format!("expected the steps {wanted:?}, got {run:?}"))
}

#[derive(Clone, Copy, PartialEq)]
enum Match {
    Whole,
    /// An object may have more keys, and a string more text around it.
    Part,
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
                    .find(|key| self == Self::Whole && !wanted.contains_key(*key));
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
            (Value::String(wanted), Value::String(got)) if self == Self::Part => {
                got.contains(wanted)
            }
            // TOML's floats are doubles, and 2 is as good as 2.0.
            (Value::Number(wanted), Value::Number(got)) if wanted.is_f64() || got.is_f64() => {
                wanted.as_f64() == got.as_f64()
            }
            _ => wanted == got,
        };
        let [wanted, got] =
            [wanted, got].map(|value| move || text::shorten(&value.to_string(), 300).into_owned());
        same.then_some(())
            .ok_or_else(|| format!("{path}: expected {}, got {}", wanted(), got()))
    }
}
