//! An Agent Skill: a folder with a `SKILL.md`.

use std::io::ErrorKind;
use std::path::Path;

use super::skill_md::SkillFile;
use crate::author::id::id_segment;
use crate::base::text;
use crate::manifest::folder::Folder;
use crate::result::{Code, Failure};

pub const SKILL_FILES: [&str; 2] = ["SKILL.md", "skill.md"];
/// The most bytes in a skill's name, and in its description.
const MAX_NAME: usize = 64;
const MAX_DESCRIPTION: usize = 4096;

pub struct AgentSkill {
    pub folder: Folder,
    /// One of [`SKILL_FILES`].
    pub file_name: &'static str,
    pub file: SkillFile,
    /// Its name, as a segment of an id.
    pub name: String,
}

impl AgentSkill {
    /// Messages call the folder `shown`.
    pub fn open(path: &Path, shown: &Path, warnings: &mut Vec<String>) -> Result<Self, Failure> {
        let opened = if path.ends_with("SKILL.md") {
            Err(ErrorKind::NotADirectory.into())
        } else {
            Folder::open(path)
        };
        let folder = opened.map_err(|error| {
            Code::SKILL_NOT_FOUND.because(format!(
                "cannot open the folder {}: {error}",
                shown.display()
            ))
        })?;
        let Some(file_name) = SKILL_FILES
            .into_iter()
            .find(|name| path.join(name).symlink_metadata().is_ok())
        else {
            let failure =
                Code::SKILL_NOT_FOUND.because(format!("{} holds no SKILL.md", shown.display()));
            return Err(failure.suggest(
                "Name one skill's own folder. For a whole collection, use `sandbox add`.",
            ));
        };
        let about = |words: &String| format!("{} {words}", shown.join(file_name).display());
        let invalid = |reason: String| Code::INVALID_MANIFEST.because(about(&reason));
        let mut file_warnings = Vec::new();
        let bytes = folder
            .read(Path::new(file_name))
            .map_err(|error| format!("cannot be read: {error}"));
        let file = bytes.and_then(|bytes| SkillFile::parse(&bytes, &mut file_warnings));
        warnings.extend(file_warnings.iter().map(about));
        let file = file.map_err(invalid)?;
        let name = skill_name(&file, &folder, warnings).map_err(invalid)?;
        Ok(Self {
            folder,
            file_name,
            file,
            name,
        })
    }

    pub fn description(&self) -> String {
        text::without_controls(&text::shorten(&self.file.description, MAX_DESCRIPTION))
    }
}

fn skill_name(
    skill: &SkillFile,
    folder: &Folder,
    warnings: &mut Vec<String>,
) -> Result<String, String> {
    let folder = folder
        .path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let candidates = skill.name.as_deref().into_iter().chain([&*folder]);
    let name = candidates.map(id_segment).find(|name| !name.is_empty());
    let mut name = name
        .ok_or("has no name with a letter or digit that an id can hold, and nor has its folder")?;
    name.truncate(MAX_NAME);
    match &skill.name {
        Some(written) if *written == name => {}
        Some(written) => warnings.push(format!(
            "the name {:?} does not fit an id, so {name:?} is used",
            text::shorten(written, 80)
        )),
        None => warnings.push(format!("SKILL.md has no name, so {name:?} is used")),
    }
    Ok(name)
}
