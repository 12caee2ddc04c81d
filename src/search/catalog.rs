//! Writes the catalog of skills: for people, for a prompt, or as tool definitions. The skills wrote its text, so that
//! text must not be able to inject Markdown headings or links.

use std::path::PathBuf;

use serde::Serialize;
use serde_json::{Value, json};

use super::folders;
use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::base::id::SkillName;
use crate::base::{json, text};
use crate::registry::card::Card;
use crate::registry::tool;
use crate::result::{Code, Failure};
use crate::store::Added;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    /// For people
    #[value(alias = "md")]
    Markdown,
    /// Short Markdown for a model, with each input's schema
    Prompt,
    /// The `tools` of OpenAI's Chat Completions
    Openai,
    /// The `tools` of Anthropic's Messages
    Anthropic,
    /// Each skill's listing, schemas and errors, for programs
    Json,
}

#[derive(Serialize)]
struct Page {
    #[serde(flatten)]
    listing: Listing,
    #[serde(flatten)]
    card: Card,
}

/// The catalog of the skills that the caller may call, with those of the `manifests`. A skill whose files cannot be read
/// is left out, with a warning.
pub fn write(
    session: &AdminSession,
    manifests: &[PathBuf],
    format: Format,
    warnings: &mut Vec<String>,
) -> Result<String, Failure> {
    let mut folder_cards = folders::offer(session, manifests, warnings);
    let pages = callable(session)?.into_iter().filter_map(|listing| {
        let card = match folder_cards.remove(&listing.skill_id) {
            Some(card) if listing.release().is_none() => Ok(card),
            _ => session.card(&listing),
        };
        let card = card.map_err(|failure| {
            warnings.push(format!(
                "{} is left out: {}",
                listing.skill_id, failure.message
            ))
        });
        Some(Page {
            card: card.ok()?,
            listing,
        })
    });
    let as_json = |all: Value| json::escape_controls(&format!("{all:#}\n"));
    Ok(match format {
        Format::Markdown => pages.fold("# Skills\n".into(), |all, page| all + &page.for_people()),
        Format::Prompt => pages.fold("# Skills\n\nCall a skill by its id, with JSON that meets its input's schema. Keep within its boundary.\n".into(), |all, page| all + &page.for_a_prompt()),
        Format::Openai => as_json(pages.map(|page| json!({"type": "function", "function": page.tool("parameters")})).collect()),
        Format::Anthropic => as_json(pages.map(|page| page.tool("input_schema")).collect()),
        Format::Json => as_json(json!(Vec::from_iter(pages))),
    })
}

/// Each skill that the caller may call, and after an added one its scripts.
fn callable(session: &AdminSession) -> Result<Vec<Listing>, Failure> {
    let mut all = Vec::new();
    for listing in session.list(false)? {
        let scripts = session.scripts(&listing)?;
        all.push(listing);
        all.extend(scripts);
    }
    Ok(all)
}

/// The id of the skill whose tool is called `name`. If there is none it is `name`, which the pipeline will refuse.
pub fn id_of_tool(session: &AdminSession, name: &str) -> Result<String, Failure> {
    if let Some(id) = tool::plain_id(name) {
        return Ok(id);
    }
    let listings = session.list(false)?;
    let mut ids = listings.iter().flat_map(|listing| {
        let scripts = listing.added().into_iter().flat_map(Added::script_ids);
        scripts.chain([listing.skill_id.clone()])
    });
    let id = ids.find(|id| tool::has_hash_of(name, id));
    Ok(id.unwrap_or_else(|| name.into()))
}

/// `name`, unless it is no skill's id and is a tool's name. An id may have `__` in it too, and then it comes first.
pub fn skill_name(session: &AdminSession, name: &str) -> Result<String, Failure> {
    let is_known = |name: &str| {
        SkillName::try_from(name.to_owned()).is_ok_and(|name| {
            !session
                .find(&name)
                .is_err_and(|failure| failure.is(Code::SKILL_NOT_FOUND))
        })
    };
    if !tool::differs_from_id(name) || is_known(name) {
        return Ok(name.into());
    }
    let id = id_of_tool(session, name)?;
    Ok(if is_known(&id) { id } else { name.into() })
}

impl Page {
    fn tool(&self, schema_key: &str) -> Value {
        let listing = &self.listing;
        let tool = self
            .card
            .tool(&listing.skill_id, listing.description.as_deref());
        json!({"name": tool.name, "description": tool.description, schema_key: tool.input_schema})
    }

    fn for_people(&self) -> String {
        let listing = &self.listing;
        let card = &self.card;
        let facts = [
            ("Version", vec![listing.version.to_string()]),
            ("Boundary", Vec::from_iter(card.boundary.clone())),
            ("Examples", card.examples.clone()),
            ("Tags", card.tags.clone()),
            ("Input", fields(card.input_schema.as_ref())),
            ("Output", fields(card.output_schema.as_ref())),
            ("Errors", self.errors()),
            ("Side effects", card.side_effects.clone()),
            (
                "Permissions",
                Vec::from_iter(listing.permissions.iter().cloned()),
            ),
            ("Calls", self.call_notes()),
        ];
        self.section(facts, escape)
    }

    fn for_a_prompt(&self) -> String {
        let card = &self.card;
        let facts = [
            ("Boundary", Vec::from_iter(card.boundary.clone())),
            (
                "Input",
                Vec::from_iter(
                    card.input_schema
                        .clone()
                        .map(|schema| one_line_json(&tool::brief(schema))),
                ),
            ),
            ("Errors", self.errors()),
            ("Side effects", card.side_effects.clone()),
            ("Calls", self.call_notes()),
        ];
        self.section(facts, one_line)
    }

    fn section<const N: usize>(
        &self,
        facts: [(&str, Vec<String>); N],
        sanitize: fn(&str) -> String,
    ) -> String {
        let description = ("Use", Vec::from_iter(self.listing.description.clone()));
        // A fact's items share one line: after a bullet of its own, a skill's text could begin a heading.
        let lines = [description]
            .into_iter()
            .chain(facts)
            .filter(|(_, items)| !items.is_empty());
        let lines = lines.map(|(name, items)| {
            format!(
                "- {name}: {}\n",
                sanitize(&text::shorten(&items.join("; "), tool::MAX_BRIEF))
            )
        });
        format!(
            "\n## `{}`\n\n{}",
            self.listing.skill_id,
            String::from_iter(lines)
        )
    }

    fn errors(&self) -> Vec<String> {
        let each = self.card.errors.iter().map(|(code, error)| {
            let level = error
                .level
                .map(|level| format!(" ({})", json!(level).as_str().unwrap_or_default()));
            let suggestion = error
                .suggestion
                .as_ref()
                .map(|suggestion| format!(": {suggestion}"));
            format!(
                "{code}{}{}",
                level.unwrap_or_default(),
                suggestion.unwrap_or_default()
            )
        });
        each.collect()
    }

    fn call_notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.card.idempotent {
            notes.push("safe to repeat".into());
        }
        if self.card.confirm {
            notes.push("the user must confirm each".into());
        }
        notes
    }
}

/// Describes each top-level property of `schema`.
fn fields(schema: Option<&Value>) -> Vec<String> {
    let schema = schema.unwrap_or(&Value::Null);
    let each = schema["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, field)| {
            let is_required = schema["required"]
                .as_array()
                .is_some_and(|required| required.iter().any(|one| one == name));
            let notes = [
                field["type"].as_str(),
                is_required.then_some("required"),
                field["description"].as_str(),
            ];
            match Vec::from_iter(notes.into_iter().flatten()).join(", ") {
                notes if notes.is_empty() => name.clone(),
                notes => format!("{name} ({notes})"),
            }
        });
    each.collect()
}

fn one_line(text: &str) -> String {
    text::printable(&Vec::from_iter(text.split_whitespace()).join(" "))
}

/// JSON that [`one_line`] leaves as it is.
fn one_line_json(value: &Value) -> String {
    let mut line = String::new();
    for character in json::escape_controls(&value.to_string()).chars() {
        if character.is_whitespace() && (character != ' ' || line.ends_with(' ')) {
            line += &format!("\\u{:04x}", u32::from(character));
        } else {
            line.push(character);
        }
    }
    line
}

/// Escapes Markdown's special characters. An underscore within a word is not special, and is left alone so that an
/// error code can be searched for.
fn escape(text: &str) -> String {
    let line = Vec::from_iter(one_line(text).chars());
    let mut escaped = String::new();
    for (index, character) in line.iter().enumerate() {
        let is_inside_word = [index.wrapping_sub(1), index + 1].iter().all(|beside| {
            line.get(*beside)
                .is_some_and(|other| other.is_alphanumeric())
        });
        if "\\`*[]<>&~".contains(*character) || (*character == '_' && !is_inside_word) {
            escaped.push('\\');
        }
        escaped.push(*character);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schema_means_the_same_on_one_line() {
        let schema =
            json!({"enum": ["a b", "   ", "a\u{a0}b", "\u{3000}", "\u{7f}", "\u{2028}\n\\"]});
        let line = one_line(&one_line_json(&schema));
        assert_eq!(line.parse::<Value>().unwrap(), schema);
        assert!(line.is_ascii() && line.contains("a b"), "{line}");
    }
}
