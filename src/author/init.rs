//! Writes a starter skill that works, with its tests.

use std::fs;
use std::path::Path;

use clap::ValueEnum;

use super::id::id_segment;
use crate::base::id::SkillId;
use crate::manifest::folder::{Folder, MANIFEST};
use crate::result::{Code, Failure};

#[derive(Clone, Copy, ValueEnum)]
pub enum Language {
    Python,
    Node,
    Sh,
}

/// Returns the names of the files that were written. If one of them exists already, none is written.
pub fn init(path: &Path, language: Language) -> Result<Vec<&'static str>, Failure> {
    let refuse = |reason: String| {
        Code::INVALID_CONFIG.because(format!(
            "cannot start a skill in {}: {reason}",
            path.display()
        ))
    };
    let folder = fs::create_dir_all(path).and_then(|()| Folder::open(path));
    let folder = folder.map_err(|error| refuse(error.to_string()))?;

    let (interpreter, script, code) = match language {
        Language::Python => ("python3", "main.py", include_str!("starter/main.py")),
        Language::Node => ("node", "main.js", include_str!("starter/main.js")),
        Language::Sh => ("sh", "main.sh", include_str!("starter/main.sh")),
    };
    let name = folder
        .path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let id = SkillId::try_from(name.to_string()).or_else(|_| SkillId::try_from(id_segment(&name)));
    let id = id.as_ref().map_or("my-skill", SkillId::as_str);
    let stdin = match language {
        Language::Sh => {
            "[input]\n# Without this, stdin is the whole input as JSON.\nstdin = \"{{text}}\"\n\n"
        }
        _ => "",
    };
    let manifest = format!(
        include_str!("starter/manifest.txt"),
        id = id,
        interpreter = interpreter,
        script = script,
        stdin = stdin
    );
    let files = [
        (MANIFEST, &*manifest),
        (script, code),
        ("tests.toml", include_str!("starter/tests.toml")),
    ];

    if let Some((name, _)) = files
        .iter()
        .find(|(name, _)| fs::symlink_metadata(path.join(name)).is_ok())
    {
        return Err(refuse(format!("it already has a {name}")));
    }
    for (name, content) in files {
        folder
            .create(name, content)
            .map_err(|error| refuse(format!("{name}: {error}")))?;
    }
    Ok(files.map(|(name, _)| name).into())
}
