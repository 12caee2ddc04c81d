//! A manifest or a flow's file, read and not yet granted anything.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use toml::Spanned;

use super::folder::{self, Folder};
use super::json_template::Absent;
use super::plan::{self, Plan};
use super::skill_toml::Manifest;
use crate::base::document::Document;
use crate::base::json::Json;
use crate::result::{Code, Failure};
use crate::schema::{self, Schema};

/// The most placeholders and file fields in a manifest. Each costs a look through its schema.
const MAX_FIELDS: usize = 256;

/// A manifest that has been read, and where it is.
pub struct Source {
    pub manifest: Manifest,
    pub folder: Folder,
    /// The manifest's path in the canonical folder.
    pub path: PathBuf,
    pub document: Document,
    /// If it is a flow.
    pub plan: Option<Plan>,
    /// A flow's own skills, by their paths as its steps write them.
    pub parts: BTreeMap<String, Source>,
}

/// What a skill that is run by its path is known by.
#[derive(Clone)]
pub struct Named {
    pub id: String,
    pub version: String,
    pub path: String,
}

impl Source {
    pub fn named(&self) -> Named {
        Named {
            id: self.manifest.id.to_string(),
            version: self.manifest.version.0.to_string(),
            path: self.path.to_string_lossy().into(),
        }
    }

    pub fn read(path: &Path) -> Result<Self, Failure> {
        let mut source = Self::read_alone(path)?;
        plan::parts::read(&mut source, &mut plan::parts::Reading::default());
        Ok(source)
    }

    /// Without a flow's own skills.
    pub(super) fn read_alone(path: &Path) -> Result<Self, Failure> {
        let named = folder::find_manifest(path)?;
        let invalid = |message| Code::INVALID_MANIFEST.because(message);
        let unreadable = |error| invalid(format!("cannot read {}: {error}", named.display()));
        let folder = Folder::of(&named).map_err(unreadable)?;
        let name = Path::new(named.file_name().unwrap_or_default());
        let bytes = folder.read(name).map_err(unreadable)?;
        let document = Document::new(named.to_string_lossy(), &bytes).map_err(invalid)?;
        let (manifest, plan) = if folder::is_flow(name) {
            plan::read(&document).map(|(manifest, plan)| (manifest, Some(plan)))
        } else {
            program(&document, &named).map(|manifest| (manifest, None))
        }
        .map_err(invalid)?;
        Ok(Self {
            manifest,
            plan,
            parts: BTreeMap::new(),
            path: folder.path.join(name),
            folder,
            document,
        })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.document.text == other.document.text
    }

    pub fn input_schema(&self) -> Result<Option<Schema>, Failure> {
        self.schema(self.manifest.input.schema.as_ref())
    }

    pub fn output_schema(&self) -> Result<Option<Schema>, Failure> {
        self.schema(self.manifest.output.schema.as_ref())
    }

    /// A static fallback cannot fail, so it must meet the schema even with nothing to fill it.
    pub fn blank_fallback(&self, output: Option<&Schema>) -> Result<Option<Json>, Failure> {
        let Some(stencil) = self
            .manifest
            .fallback
            .as_ref()
            .and_then(|fallback| fallback.payload.as_ref())
        else {
            return Ok(None);
        };
        let blank = stencil
            .get_ref()
            .fill(&|_| None, Absent::Blank)
            .and_then(|blank| match output.map(|schema| schema.check(&blank)) {
                Some(Err(problems)) => Err(format!(
                    "must meet the output's schema, even with every placeholder empty: {}",
                    problems[0]
                )),
                _ => Ok(Some(blank)),
            });
        blank.map_err(|reason| {
            Code::INVALID_MANIFEST.because(
                self.document
                    .at(stencil.span(), &format!("the fallback's payload {reason}")),
            )
        })
    }

    fn schema(
        &self,
        written: Option<&Spanned<schema::Written>>,
    ) -> Result<Option<Schema>, Failure> {
        let load = |written: &Spanned<schema::Written>| {
            let schema = Schema::load(written.get_ref(), |name| self.folder.read(name));
            schema.map_err(|reason| {
                Code::INVALID_MANIFEST.because(self.document.at(written.span(), &reason))
            })
        };
        written.map(load).transpose()
    }
}

fn program(document: &Document, named: &Path) -> Result<Manifest, String> {
    let mut manifest: Manifest = document.parse()?;
    let has_placeholder = manifest
        .command
        .words
        .iter()
        .any(|word| !word.fields().is_empty());
    if manifest.prestart && (has_placeholder || !manifest.input.files.is_empty()) {
        return Err(format!(
            "{}: prestart needs all of the input on stdin, with no placeholder in the command and no files",
            named.display()
        ));
    }
    if manifest.fields().count() + manifest.input.files.len() > MAX_FIELDS {
        return Err(format!(
            "{} has more than {MAX_FIELDS} placeholders and file fields",
            named.display()
        ));
    }
    let stand_in = manifest
        .fallback
        .as_ref()
        .and_then(|fallback| fallback.skill.as_ref());
    manifest
        .needs
        .implied
        .extend(stand_in.map(|name| name.id.clone()));
    Ok(manifest)
}
