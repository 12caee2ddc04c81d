//! The text of a script's manifest.

use toml::Value;

use super::scripts::{Invocation, Script};
use super::usage;
use crate::base::id::SkillId;
use crate::base::text;
use crate::manifest::template::Template;

/// The description begins with `skill_description`, for a script that is shown without its skill.
pub fn script_manifest(
    id: &SkillId,
    skill_description: Option<&str>,
    script: &Script,
    invocation: Invocation,
) -> String {
    let mut paragraphs = Vec::from_iter(skill_description.map(String::from));
    paragraphs.push(format!("This runs {}.", script.path.display()));
    paragraphs.extend(usage::describe(script));
    let description = text::without_controls(&paragraphs.join("\n\n")) + "\n";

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
