//! A call's input, once it has met the skill's schema.

use std::path::PathBuf;

use super::definition::Definition;
use super::files::inputs::{self, Files};
use crate::base::json::Json;
use crate::result::{Code, Failure};
use crate::schema::{Problem, mismatch};

pub struct Input {
    /// With defaults filled in, and with each file as its path under `/in`.
    pub document: Json,
    pub(super) files: Files,
}

impl Input {
    /// `host_files` are those of `--file`, each with the name of its field.
    pub fn new(
        skill: &Definition,
        host_files: &[(String, PathBuf)],
        mut document: Json,
    ) -> Result<Self, Failure> {
        inputs::reserve_fields(skill, host_files, &mut document)?;
        let files = conform(skill, host_files, &mut document);
        let files = files.map_err(|problems| mismatch(Code::INVALID_INPUT, "input", &problems))?;
        files.put_paths(&mut document, "");
        Ok(Self { document, files })
    }

    /// The hash of the document, with each file replaced by the digest of its content.
    pub async fn hash(&self, skill: &Definition) -> Result<String, Failure> {
        self.files.hash(skill, &self.document).await
    }
}

fn conform(
    skill: &Definition,
    host_files: &[(String, PathBuf)],
    input: &mut Json,
) -> Result<Files, Vec<Problem>> {
    if let Some(schema) = &skill.input {
        schema
            .fill_defaults(input)
            .map_err(|problem| vec![problem])?;
    }
    let files = Files::gather(skill, host_files, input).map_err(|problem| vec![problem])?;
    if let Some(schema) = &skill.input {
        schema.check(input)?;
    }
    Ok(files)
}
