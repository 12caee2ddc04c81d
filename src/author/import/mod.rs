//! Manifests for the scripts of an Agent Skill: a folder with a `SKILL.md`.

mod agent_skill;
mod manifest;
mod names;
pub mod python;
pub mod scripts;
pub mod skill_md;
mod usage;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::base::id::SkillId;
use crate::result::{Code, Failure};
pub use agent_skill::{AgentSkill, SKILL_FILES};
pub use manifest::script_manifest;
pub use scripts::{Script, Scripts, is_generated};
pub use usage::summary;

const HEADER: &str = "# Written by `sandbox import`, which never overwrites it.\n";
const NEEDS_NEW_NODE: &str =
    "is TypeScript, which needs Node 22.18 or later; `sandbox add` runs it on Node 20 too";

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
    let skill = AgentSkill::open(path, path, warnings)?;
    let name = prefix.map_or_else(
        || skill.name.clone(),
        |prefix| format!("{prefix}.{}", skill.name),
    );
    let scripts = Scripts::find(&skill.folder, &skill.file.body, warnings).map_err(|error| {
        Code::INVALID_MANIFEST.because(format!("cannot import {}: {error}", path.display()))
    })?;

    // Every id is validated before any manifest is written.
    let entries = scripts.named_entries();
    let ids = entries
        .iter()
        .map(|(script, _)| SkillId::try_from(format!("{name}.{script}")));
    let ids: Vec<_> = ids.collect::<Result<_, _>>().map_err(bad_prefix)?;

    let write = |((name, script), id): ((String, &Script), SkillId)| {
        warnings.extend(
            script
                .problem()
                .or(script.is_typescript().then_some(NEEDS_NEW_NODE))
                .map(|problem| format!("{:?} {problem}", script.path)),
        );
        let file = format!("{name}.skill.toml");
        let manifest = script_manifest(
            &id,
            Some(&skill.description()),
            script,
            scripts.invocation(script, None),
        );
        match skill.folder.create(&file, &format!("{HEADER}{manifest}")) {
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
    let manifests = entries.into_iter().zip(ids).map(write);
    Ok(Import {
        manifests: manifests.collect::<Result<_, _>>()?,
        helpers: scripts
            .helpers()
            .map(|script| script.path.clone())
            .collect(),
    })
}
