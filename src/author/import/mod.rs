//! Manifests for the scripts of an Agent Skill: a folder with a `SKILL.md`.

pub mod python;
pub mod scripts;
pub mod skill_md;
mod usage;

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use toml::Value;

use super::id::id_segment;
use crate::base::id::SkillId;
use crate::base::text;
use crate::manifest::folder::Folder;
use crate::manifest::template::Template;
use crate::result::{Code, Failure};
use scripts::Invocation;
pub use scripts::{Script, Scripts};
use skill_md::SkillFile;

/// The most bytes in each of an id's two parts, and in a description.
const MAX_NAME: usize = 64;
const MAX_SCRIPT_NAME: usize = 40;
const MAX_DESCRIPTION: usize = 4096;

pub struct Import {
    pub manifests: Vec<Imported>,
    /// The scripts that seem only to be loaded by other scripts.
    pub helpers: Vec<PathBuf>,
}

pub struct Imported {
    /// The manifest's name in the folder.
    pub file: String,
    /// `None` if a file of that name was there already.
    pub new_id: Option<SkillId>,
}

/// Writes a manifest for each entry script of the skill at `path`.
pub fn import(
    path: &Path,
    prefix: Option<&str>,
    warnings: &mut Vec<String>,
) -> Result<Import, Failure> {
    let bad_prefix = |reason| Code::INVALID_CONFIG.because(format!("--prefix: {reason}"));
    let prefix = prefix
        .map(|prefix| SkillId::try_from(prefix.trim_end_matches('.').to_owned()))
        .transpose()
        .map_err(bad_prefix)?;
    let (folder, skill) = open(path, warnings)?;
    let invalid = |reason: String| {
        Code::INVALID_MANIFEST.because(format!("cannot import {}: {reason}", path.display()))
    };
    let name = skill_name(&skill, &folder, warnings).map_err(invalid)?;
    let name = prefix.map_or_else(|| name.clone(), |prefix| format!("{prefix}.{name}"));
    let scripts = Scripts::find(&folder, &skill.body, warnings)
        .map_err(|error| invalid(error.to_string()))?;

    // Every id is validated before any manifest is written.
    let entries: Vec<_> = scripts.entries().collect();
    let names = script_names(&entries);
    let ids = names
        .iter()
        .map(|script| SkillId::try_from(format!("{name}.{script}")));
    let ids: Vec<_> = ids.collect::<Result<_, _>>().map_err(bad_prefix)?;

    let write = |((script, name), id): ((&Script, String), SkillId)| {
        warnings.extend(
            script
                .problem()
                .map(|problem| format!("{:?} {problem}", script.path)),
        );
        let file = format!("{name}.skill.toml");
        match folder.create(
            &file,
            &manifest(&id, &skill, script, scripts.invocation(script)),
        ) {
            Ok(()) => Ok(Imported {
                file,
                new_id: Some(id),
            }),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Ok(Imported { file, new_id: None })
            }
            Err(error) => Err(Code::INVALID_CONFIG.because(format!(
                "cannot write {}: {error}",
                path.join(file).display()
            ))),
        }
    };
    let manifests = entries.into_iter().zip(names).zip(ids).map(write);
    Ok(Import {
        manifests: manifests.collect::<Result<_, _>>()?,
        helpers: scripts
            .helpers()
            .map(|script| script.path.clone())
            .collect(),
    })
}

fn open(path: &Path, warnings: &mut Vec<String>) -> Result<(Folder, SkillFile), Failure> {
    let opened = if path.ends_with("SKILL.md") {
        Err(ErrorKind::NotADirectory.into())
    } else {
        Folder::open(path)
    };
    let folder = opened.map_err(|error| {
        Code::SKILL_NOT_FOUND.because(format!(
            "cannot open the folder {}: {error}",
            path.display()
        ))
    })?;
    let Some(name) = ["SKILL.md", "skill.md"]
        .into_iter()
        .find(|name| path.join(name).symlink_metadata().is_ok())
    else {
        let failure =
            Code::SKILL_NOT_FOUND.because(format!("{} holds no SKILL.md", path.display()));
        return Err(failure.suggest("Name one skill's own folder, and not a collection's."));
    };
    let shown = path.join(name);
    let mut file_warnings = Vec::new();
    let bytes = folder
        .read(Path::new(name))
        .map_err(|error| format!("cannot be read: {error}"));
    let skill = bytes.and_then(|bytes| SkillFile::parse(&bytes, &mut file_warnings));
    warnings.extend(
        file_warnings
            .iter()
            .map(|warning| format!("{} {warning}", shown.display())),
    );
    let skill = skill.map_err(|reason| {
        Code::INVALID_MANIFEST.because(format!("{} {reason}", shown.display()))
    })?;
    Ok((folder, skill))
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
    let mut name =
        name.ok_or("neither its name nor its folder's has a letter or digit that an id can hold")?;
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

/// Names each script by the shortest form that no other script shares: its stem, its stem with its folders, or its
/// whole path. If there is none, the stem gets a number.
fn script_names(scripts: &[&Script]) -> Vec<String> {
    let forms = |script: &&Script| {
        let is_package = script.stem() == "__main__" && script.folder().file_name().is_some();
        let without_extension = if is_package {
            script.folder().into()
        } else {
            script.path.with_extension("")
        };
        let stem = Path::new(without_extension.file_name().unwrap_or_default());
        let path = &script.path;
        let short = |path| Path::strip_prefix(path, "scripts").unwrap_or(path);
        [stem, short(&without_extension), short(path), path].map(|path| {
            text::tail(&id_segment(&path.to_string_lossy()), MAX_SCRIPT_NAME).to_owned()
        })
    };
    let all: Vec<_> = scripts.iter().map(forms).collect();
    let mut taken = HashSet::new();
    let name = |own: &[String; 4]| {
        let unique = (0..4).filter(|form| {
            all.iter()
                .filter(|other| other[*form] == own[*form])
                .count()
                == 1
        });
        let numbered = (1..).map(|number| {
            format!(
                "{}-{number}",
                if own[0].is_empty() { "script" } else { &own[0] }
            )
        });
        let mut candidates = unique.map(|form| own[form].clone()).chain(numbered);
        candidates
            .find(|name| !name.is_empty() && taken.insert(name.clone()))
            .unwrap_or_default()
    };
    all.iter().map(name).collect()
}

fn manifest(id: &SkillId, skill: &SkillFile, script: &Script, invocation: Invocation) -> String {
    let mut paragraphs = vec![text::shorten(&skill.description, MAX_DESCRIPTION).into_owned()];
    paragraphs.push(format!("This runs {}.", script.path.display()));
    paragraphs.extend(usage::describe(script));
    let description = paragraphs.join("\n\n").replace('\t', "    ") + "\n";
    let description = description.replace(
        |character| character != '\n' && text::is_control(character),
        "",
    );

    let words = invocation
        .words
        .iter()
        .map(|word| Value::from(Template::escape(word)).to_string());
    let env = invocation
        .python_path
        .map(|path| format!("env.PYTHONPATH = {}\n", Value::from(path)));
    format!(
        include_str!("manifest.txt"),
        id = id,
        description = Value::from(description),
        words = words.collect::<Vec<_>>().join(", "),
        env = env.unwrap_or_default(),
    )
}
