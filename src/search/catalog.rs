//! Writes the catalog of skills: for people, for a prompt, or as tool definitions. The skills wrote its text, so that
//! text must not be able to inject Markdown headings or links.

use serde::Serialize;
use serde_json::{Value, json};

use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::base::{json, text};
use crate::registry::card::Card;
use crate::registry::tool;
use crate::result::Failure;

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

/// The catalog of the skills that the caller may call. A skill whose files cannot be read is left out, with a
/// warning.
pub fn write(
    session: &AdminSession,
    format: Format,
    warnings: &mut Vec<String>,
) -> Result<String, Failure> {
    let pages = session.list(false)?.into_iter().filter_map(|listing| {
        let card = session.card(&listing).map_err(|failure| {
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

impl Page {
    fn tool(&self, schema_key: &str) -> Value {
        let id = &self.listing.skill_id;
        let mut schema = tool::brief(self.card.tool_schema());
        let mut description = self
            .card
            .tool_description(id, self.listing.description.as_deref());
        // Both APIs refuse the whole list if a schema has one of these keywords at its top. Calls are still validated
        // against them.
        for key in ["anyOf", "oneOf", "allOf", "enum", "not"] {
            let rule = schema
                .as_object_mut()
                .and_then(|schema| schema.shift_remove(key));
            if let Some(rule) = rule {
                description += &format!("\n\nThe arguments must also meet: {}", json!({key: rule}));
            }
        }
        // OpenAI refuses an object schema that has no `properties`.
        schema["properties"] = schema
            .get("properties")
            .cloned()
            .unwrap_or_else(|| json!({}));
        json!({"name": tool::name(id), "description": description, schema_key: schema})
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
