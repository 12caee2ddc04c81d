//! A manifest or a flow's file, read and not yet granted anything.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use toml::Spanned;

use super::client_address::CLIENTS;
use super::folder::{self, Folder};
use super::json_template::Absent;
use super::needed_clients::NeededClients;
use super::plan::own_skills::{self, Budget};
use super::plan::{self, Callee, Plan};
use super::skill_toml::Manifest;
use super::template::Field;
use crate::base::document::Document;
use crate::base::json::Json;
use crate::result::{Code, Failure};
use crate::schema::{self, Schema, Shape};

/// The maximum number of placeholders and file fields in a manifest. Each costs a search of its schema.
const MAX_FIELDS: usize = 256;

/// A manifest that has been read, and where it is.
pub struct Source {
    pub manifest: Manifest,
    pub folder: Folder,
    /// The manifest's path in the canonical folder.
    pub path: PathBuf,
    pub document: Document,
    /// The steps, if the skill is a flow.
    pub plan: Option<Plan>,
    /// A flow's own skills, by their paths as its steps write them.
    pub own_skills: BTreeMap<String, Source>,
}

/// The id, version and manifest path that identify a skill that is run by its path.
#[derive(Clone)]
pub struct SkillLabel {
    pub id: String,
    pub version: String,
    pub path: String,
}

impl Source {
    pub fn label(&self) -> SkillLabel {
        SkillLabel {
            id: self.manifest.id.to_string(),
            version: self.manifest.version.0.to_string(),
            path: self.path.to_string_lossy().into(),
        }
    }

    /// Reads the manifest at `path`, and for a flow those of its own skills.
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let mut source = Self::read_alone(path)?;
        source.read_own_skills(&mut Budget::default(), &[]);
        Ok(source)
    }

    /// Like [`Self::read`], for a manifest that may lie deeper in the skill's `folder`.
    pub fn read_in(folder: &Path, manifest: &Path) -> Result<Self, Failure> {
        let mut source = Self::read_file(Folder::open(folder), manifest, &folder.join(manifest))?;
        source.read_own_skills(&mut Budget::default(), &[]);
        Ok(source)
    }

    /// Reads one manifest, without a flow's own skills.
    fn read_alone(path: &Path) -> Result<Self, Failure> {
        let path = folder::find_manifest(path)?;
        let name = Path::new(path.file_name().unwrap_or_default());
        Self::read_file(Folder::of(&path), name, &path)
    }

    /// Messages call the manifest `shown`.
    fn read_file(folder: io::Result<Folder>, name: &Path, shown: &Path) -> Result<Self, Failure> {
        let unreadable = |error| {
            Code::INVALID_MANIFEST.because(format!("cannot read {}: {error}", shown.display()))
        };
        let folder = folder.map_err(unreadable)?;
        let bytes = folder.read(name).map_err(unreadable)?;
        Self::parse(folder, name, shown, &bytes)
    }

    /// The manifest with this text, as if it were the file `name` in `folder`.
    pub fn parse(folder: Folder, name: &Path, shown: &Path, text: &[u8]) -> Result<Self, Failure> {
        let invalid = |message| Code::INVALID_MANIFEST.because(message);
        let document = Document::new(shown.to_string_lossy(), text).map_err(invalid)?;
        let (manifest, plan) = if folder::is_flow(name) {
            plan::read(&document).map(|(manifest, plan)| (manifest, Some(plan)))
        } else {
            parse_skill_toml(&document, shown).map(|manifest| (manifest, None))
        }
        .map_err(invalid)?;
        let source = Self {
            manifest,
            plan,
            own_skills: BTreeMap::new(),
            path: folder.path.join(name),
            folder,
            document,
        };
        // Without any client, such a field may be all that the author meant, so only `check` reports it.
        if source.manifest.needs.clients().next().is_some() {
            source.check_client_fields()?;
        }
        Ok(source)
    }

    /// Refuses a placeholder that was meant as a client's address and is none, as the caller's input would fill it. An
    /// input schema with a field `clients` shows that the input was meant.
    pub fn check_client_fields(&self) -> Result<(), Failure> {
        let needed = NeededClients::by(&self.manifest);
        let mut names = self.manifest.fields().map(Field::as_str);
        let Some((name, mistake)) = names.find_map(|name| Some((name, needed.mistake(name)?)))
        else {
            return Ok(());
        };
        let schema = self.input_schema()?;
        if Shape::of(schema.as_ref()).names().contains(CLIENTS) {
            return Ok(());
        }
        let message = self
            .document
            .on_line(self.document.line_of(name, 1), &mistake);
        Err(Code::INVALID_MANIFEST.because(message).suggest(format!(
            "If it is meant to come from the caller, list {CLIENTS:?} among the properties of input.schema."
        )))
    }

    /// Reads the skills that a flow's steps name by path, and adds what they ask for to the flow's manifest. A skill that
    /// cannot be read is a mistake in the plan. `outer_flows` are the paths of the flows that this one is nested in.
    fn read_own_skills(&mut self, budget: &mut Budget, outer_flows: &[&Path]) {
        let flows = [outer_flows, &[self.path.as_path()]].concat();
        let mut mistakes = Vec::new();
        let mut seen = BTreeSet::new();
        for action in self.plan.iter().flat_map(Plan::actions) {
            let Callee::Own(path) = &action.skill.value else {
                continue;
            };
            if !seen.insert(path) {
                continue;
            }
            match self.read_own_skill(path, budget, &flows) {
                Ok(skill) => {
                    own_skills::merge(&mut self.manifest, &skill.manifest);
                    self.own_skills.insert(path.clone(), skill);
                }
                Err(reason) => {
                    let message = format!("the skill {path:?} cannot be used: {reason}");
                    mistakes.push(self.document.on_line(action.skill.line, &message));
                }
            }
        }
        if let Some(plan) = &mut self.plan {
            plan.mistakes.extend(mistakes);
        }
    }

    /// `flows` are the paths of this flow and of those that it is nested in.
    fn read_own_skill(
        &self,
        path: &str,
        budget: &mut Budget,
        flows: &[&Path],
    ) -> Result<Self, String> {
        budget.admit(flows.len())?;
        let path = self
            .folder
            .locate(Path::new(path))
            .map_err(|error| error.to_string())?;
        let skill = Self::read_alone(&path);
        budget.charge(skill.as_ref().ok().map(|skill| skill.document.text.len()));
        let mut skill = skill.map_err(|failure| failure.message)?;
        if !skill.folder.path.starts_with(&self.folder.path) {
            return Err("it leads outside the flow's folder".into());
        }
        if flows.contains(&skill.path.as_path()) {
            return Err("it makes a cycle, as this flow is a step of it".into());
        }
        skill.read_own_skills(budget, flows);
        own_skills::check_needs(&skill.manifest)?;
        Ok(skill)
    }

    /// Whether both manifests have the same text.
    pub fn has_same_text(&self, other: &Self) -> bool {
        self.document.text == other.document.text
    }

    pub fn input_schema(&self) -> Result<Option<Schema>, Failure> {
        self.schema(self.manifest.input.schema.as_ref())
    }

    pub fn output_schema(&self) -> Result<Option<Schema>, Failure> {
        self.schema(self.manifest.output.schema.as_ref())
    }

    /// The static fallback's payload with every placeholder empty. A static fallback must not fail, so even this has to
    /// meet the output's schema.
    pub fn blank_fallback(&self, output: Option<&Schema>) -> Result<Option<Json>, Failure> {
        let Some(template) = self
            .manifest
            .fallback
            .as_ref()
            .and_then(|fallback| fallback.payload.as_ref())
        else {
            return Ok(None);
        };
        let blank =
            template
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
                    .at(template.span(), &format!("the fallback's payload {reason}")),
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

fn parse_skill_toml(document: &Document, manifest_path: &Path) -> Result<Manifest, String> {
    let mut manifest: Manifest = document.parse()?;
    NeededClients::by(&manifest).resolve(&mut manifest.command.words);
    let has_placeholder = manifest
        .command
        .words
        .iter()
        .any(|word| !word.fields().is_empty());
    if manifest.prestart && (has_placeholder || !manifest.input.files.is_empty()) {
        return Err(format!(
            "{}: prestart needs all of the input on stdin, with no placeholder in the command and no files",
            manifest_path.display()
        ));
    }
    if manifest.fields().count() + manifest.input.files.len() > MAX_FIELDS {
        return Err(format!(
            "{} has more than {MAX_FIELDS} placeholders and file fields",
            manifest_path.display()
        ));
    }
    let fallback_skill = manifest
        .fallback
        .as_ref()
        .and_then(|fallback| fallback.skill.as_ref());
    manifest
        .needs
        .implied
        .extend(fallback_skill.map(|name| name.id.clone()));
    Ok(manifest)
}
