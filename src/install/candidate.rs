//! One skill as its source has it, read and not yet stored.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use toml::Value;

use super::find::Place;
use super::needs::Needs;
use super::requirements::{self, Found};
use crate::author::id::id_segment;
use crate::author::import::{AgentSkill, Scripts, is_generated, script_manifest, summary};
use crate::base::id::SkillId;
use crate::base::text;
use crate::bundle::signature;
use crate::config::Trust;
use crate::exec::process::view::FOLDER;
use crate::manifest::Source;
use crate::manifest::folder::{Folder, NAMES, find_manifests};
use crate::manifest::plan::Plan;
use crate::manifest::skill_toml::Manifest;
use crate::policy::protected::Patterns;
use crate::result::{Code, Failure};
use crate::store::Added;
use crate::store::package::snapshot::{Contents, Snapshot};

/// What is never copied from a skill's folder.
pub struct Exclusions {
    /// The canonical paths of the sandbox's own folders.
    pub private: Vec<PathBuf>,
    /// What may hold a key of the operator's. A model can read every file of an added skill.
    pub hidden: Patterns,
}

/// A skill whose id is known. Little else of it has been read.
pub struct Named {
    pub id: SkillId,
    /// Its folder within the source.
    pub path: String,
    form: Form,
}

enum Form {
    Agent(AgentSkill),
    Manifest(Box<Source>),
}

pub struct Candidate {
    pub id: SkillId,
    pub path: String,
    pub files: Snapshot,
    pub contents: Contents,
    /// The manifest that a call of the skill's own id runs, and its path in the stored folder.
    pub manifest: Manifest,
    pub manifest_path: String,
    /// The path of each script's manifest.
    pub scripts: BTreeMap<String, String>,
    /// The text of the manifests that did not come with it, by their paths.
    pub generated: BTreeMap<String, String>,
    pub needs: Needs,
    pub packages: Found,
    pub notes: Vec<String>,
}

impl Named {
    pub fn read(top: &Path, place: &Place, prefix: Option<&str>) -> Result<Self, Failure> {
        let invalid = |reason| Code::INVALID_MANIFEST.because(reason);
        let folder = top.join(&place.path);
        let path = place
            .path
            .to_str()
            .filter(|path| !path.contains(text::is_control));
        let path = path.ok_or_else(|| invalid("its path is not printable UTF-8".into()))?;
        let form = match &place.manifest {
            // A collection has hundreds of small departures from the format, none of which its user can mend.
            None => Form::Agent(AgentSkill::open(&folder, &place.path, &mut Vec::new())?),
            Some(name) => Form::Manifest(read_manifest(&folder, name)?.into()),
        };
        let name = match &form {
            Form::Agent(skill) => skill.name.as_str(),
            Form::Manifest(source) => source.manifest.id.as_str(),
        };
        let id = Vec::from_iter(prefix.into_iter().chain([name])).join(".");
        Ok(Self {
            id: id.try_into().map_err(invalid)?,
            path: path.into(),
            form,
        })
    }

    /// `with` has the packages that the operator named.
    pub fn read_rest(
        self,
        with: &[String],
        exclusions: &Exclusions,
        trust: &Trust,
    ) -> Result<Candidate, Failure> {
        let unreadable = |error: io::Error| Code::INVALID_MANIFEST.because(error.to_string());
        let (folder, instructions) = match &self.form {
            Form::Agent(skill) => (skill.folder.clone(), skill.file.body.as_str()),
            Form::Manifest(source) => (source.folder.clone(), ""),
        };
        let verified = signature::verify(&folder, &exclusions.private, trust, self.id.as_str())?;
        let mut notes = Vec::new();
        let files = scan(&folder, exclusions, &mut notes).map_err(unreadable)?;
        let scripts = Scripts::find(&folder, instructions, &mut notes).map_err(unreadable)?;
        let needs = Needs::read(&scripts, instructions);
        let packages = requirements::find(&folder, instructions, &scripts, with);
        let contents = files.contents().map_err(unreadable)?;
        if let Some(verified) = verified {
            if !verified.covers(&contents) {
                return Err(
                    Code::CHANGE_REFUSED.because("its files changed while they were being read")
                );
            }
            notes.push(format!("It is signed by the key {}", verified.signer));
        }
        let mut candidate = Candidate {
            contents,
            manifest: Manifest::blank(self.id.clone()),
            manifest_path: String::new(),
            scripts: BTreeMap::new(),
            generated: BTreeMap::new(),
            id: self.id,
            path: self.path,
            files,
            needs,
            packages,
            notes,
        };
        match self.form {
            Form::Manifest(source) => {
                candidate.needs = Needs::default();
                candidate.manifest_path = candidate.take_in(&source)?;
                candidate.manifest = source.manifest;
            }
            Form::Agent(skill) => candidate.give_manifests(&skill, &scripts)?,
        }
        Ok(candidate)
    }
}

impl Candidate {
    /// A skill that came with its own `skill.toml` has said how it is run. Any other gets a manifest that prints its
    /// instructions, and one for each script that came with none.
    fn give_manifests(&mut self, skill: &AgentSkill, scripts: &Scripts) -> Result<(), Failure> {
        for path in find_manifests(&skill.folder.path).unwrap_or_default() {
            let name = Path::new(path.file_name().unwrap_or_default());
            let source = read_manifest(&skill.folder.path, name)?;
            let file = self.take_in(&source)?;
            if NAMES.contains(&&*file) && self.manifest_path.is_empty() {
                self.manifest = source.manifest;
                self.manifest
                    .description
                    .get_or_insert_with(|| skill.file.description.clone());
                self.manifest_path = file;
            } else {
                let stem = file.rsplitn(3, '.').last().unwrap_or_default();
                self.scripts.insert(id_segment(stem), file);
            }
        }
        if !self.manifest_path.is_empty() {
            return Ok(());
        }
        // Search reads these, and so finds the skill by what its scripts do.
        let mut summaries = Vec::new();
        for (name, script) in scripts.named_entries() {
            if self.scripts.contains_key(&name) {
                continue;
            }
            let id = SkillId::try_from(format!("{}.{name}", self.id));
            let id = id.map_err(|reason| Code::INVALID_MANIFEST.because(reason))?;
            self.notes.extend(
                script
                    .problem()
                    .map(|problem| format!("{:?} {problem}", script.path)),
            );
            let manifest =
                script_manifest(&id, None, script, scripts.invocation(script, Some(FOLDER)));
            let path = format!("{}/{name}.skill.toml", Added::FOLDER);
            summaries.extend(summary(script));
            self.generated.insert(path.clone(), manifest);
            self.scripts.insert(name, path);
        }
        let text = format!(
            include_str!("instructions.txt"),
            id = self.id,
            file = Value::from(format!("{FOLDER}/{}", skill.file_name)),
            description = Value::from(skill.description()),
            examples = Value::from(summaries),
            tags = Value::from(Vec::from_iter(self.scripts.keys().cloned())),
        );
        self.manifest_path = format!("{}/skill.toml", Added::FOLDER);
        let path = Path::new(&self.manifest_path);
        self.manifest = Source::parse(skill.folder.clone(), path, path, text.as_bytes())?.manifest;
        self.generated.insert(self.manifest_path.clone(), text);
        Ok(())
    }

    /// Notes what a manifest that came with the skill runs and asks for. Returns its file's name.
    fn take_in(&mut self, source: &Source) -> Result<String, Failure> {
        let name = source.path.file_name().and_then(|name| name.to_str());
        let name =
            name.ok_or_else(|| Code::INVALID_MANIFEST.because("a manifest's name is not UTF-8"))?;
        let command = &source.manifest.command;
        let words = command
            .words
            .iter()
            .map(|word| word.constant().unwrap_or("…"));
        let words = Vec::from_iter([command.program.as_str()].into_iter().chain(words)).join(" ");
        let runs = if source.plan.is_some() {
            "a flow"
        } else {
            &words
        };
        self.notes.push(format!(
            "It came with its own manifest, {name}, which runs: {}",
            text::shorten(runs, 200)
        ));
        self.needs.add_manifest(&source.manifest);
        Ok(name.into())
    }

    /// Makes the folder `to`, with the skill's files and `more`.
    pub fn write(&self, to: &Path, more: (&Path, &str)) -> io::Result<()> {
        self.files.copy(to)?;
        if Snapshot::scan(&Folder::open(to)?, &[])?.contents()? != self.contents {
            return Err(io::Error::other(
                "its files changed while they were being copied",
            ));
        }
        fs::create_dir(to.join(Added::FOLDER))?;
        let generated = self
            .generated
            .iter()
            .map(|(path, text)| (Path::new(path), text.as_str()));
        for (path, text) in generated.chain([more]) {
            fs::write(to.join(path), text)?;
            fs::File::open(to.join(path))?.sync_all()?;
        }
        for folder in [&to.join(Added::FOLDER), to] {
            fs::File::open(folder)?.sync_all()?;
        }
        Ok(())
    }
}

fn read_manifest(folder: &Path, name: &Path) -> Result<Source, Failure> {
    let source = Source::read_in(folder, name)?;
    source.plan.as_ref().map_or(Ok(()), Plan::check)?;
    source.input_schema()?;
    source.blank_fallback(source.output_schema()?.as_ref())?;
    Ok(source)
}

fn scan(folder: &Folder, exclusions: &Exclusions, notes: &mut Vec<String>) -> io::Result<Snapshot> {
    let mut withheld = Vec::new();
    let files = Snapshot::scan_except(folder, |path| {
        let relative = path.strip_prefix(&folder.path).unwrap_or(path);
        let is_hidden = exclusions.hidden.matches(&Path::new("/").join(relative));
        if is_hidden {
            withheld.push(relative.display().to_string());
        }
        // `Scripts::find` names such a link.
        let leads_out = path.is_symlink() && folder.locate(relative).is_err();
        is_hidden
            || leads_out
            || is_generated(path)
            || relative == Added::FOLDER
            || exclusions.private.iter().any(|own| own == path)
    })?;
    if !withheld.is_empty() {
        withheld.sort();
        notes.push(format!(
            "Left out, as it may hold a key: {}",
            text::some_of(&withheld)
        ));
    }
    Ok(files)
}
