//! Text with `{{field}}` in it.

use std::fmt;

use serde::Deserialize;

use crate::json::Part;
use crate::text;

/// How a template spells two braces that begin no placeholder.
const BRACES: &str = r#"{{"{{"}}"#;
const MAX_SEGMENTS: usize = 8;

#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Template(pub Vec<Piece>);

#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    Field(Field),
    /// `{{out}}`, the output folder.
    Out,
}

/// The name of a field of the input. Dots lead into objects.
#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Field(String);

impl Template {
    /// The template that stands for exactly `text`.
    pub fn escape(text: &str) -> String {
        text.replace("{{", BRACES)
    }

    /// Its text, if it has no placeholder.
    pub fn constant(&self) -> Option<&str> {
        match &self.0[..] {
            [] => Some(""),
            [Piece::Text(text)] => Some(text),
            _ => None,
        }
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.0.iter().filter_map(|piece| match piece {
            Piece::Field(field) => Some(field),
            _ => None,
        })
    }

    fn push_text(&mut self, more: &str) {
        match self.0.last_mut() {
            Some(Piece::Text(text)) => text.push_str(more),
            _ if more.is_empty() => {}
            _ => self.0.push(Piece::Text(more.into())),
        }
    }
}

impl TryFrom<String> for Template {
    type Error = String;

    /// Braces that no name follows, as in `{{"a": 1}}` or `{{.Name}}`, are text.
    fn try_from(written: String) -> Result<Self, String> {
        let (mut template, mut rest) = (Self(Vec::new()), written.as_str());
        while let Some(start) = rest.find("{{") {
            template.push_text(&rest[..start]);
            rest = &rest[start..];
            let inside = rest[2..].trim_start_matches(' ');
            if let Some(after) = rest.strip_prefix(BRACES) {
                template.push_text("{{");
                rest = after;
            } else if inside.starts_with(is_name_character) || inside.starts_with("}}") {
                let closed = inside.split_once("}}").and_then(|(name, after)| {
                    Some((Field::try_from(name.trim_end().to_owned()).ok()?, after))
                });
                let (field, after) = closed.ok_or_else(|| {
                    let shown = text::shorten(rest, 40);
                    format!("{shown:?} is not a placeholder, such as {{{{city}}}}; for two plain braces, write {BRACES}")
                })?;
                template.0.push(if field.0 == "out" {
                    Piece::Out
                } else {
                    Piece::Field(field)
                });
                rest = after;
            } else {
                template.push_text("{");
                rest = &rest[1..];
            }
        }
        template.push_text(rest);
        Ok(template)
    }
}

impl Field {
    /// What `{{out}}` is where there is no output folder.
    pub fn out() -> Self {
        Self("out".into())
    }

    pub fn find<'a>(&self, within: Part<'a>) -> Option<Part<'a>> {
        self.segments().try_fold(within, Part::get)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn segments(&self) -> impl Iterator<Item = &str> {
        self.0.split('.')
    }

    /// As a JSON Pointer.
    pub fn pointer(&self) -> String {
        format!("/{}", self.0.replace('.', "/"))
    }
}

impl TryFrom<String> for Field {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_segment =
            |segment: &str| !segment.is_empty() && segment.chars().all(is_name_character);
        if name.len() <= 128
            && name.split('.').all(is_segment)
            && name.split('.').count() <= MAX_SEGMENTS
        {
            return Ok(Self(name));
        }
        let shown = text::shorten(&name, 40);
        Err(format!(
            "{shown:?} is not the name of a field: use letters, digits, _ and -"
        ))
    }
}

impl fmt::Display for Field {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_' || character == '-'
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(written: &str) -> Result<Template, String> {
        Template::try_from(written.to_owned())
    }

    #[test]
    fn only_a_name_in_braces_is_a_placeholder() {
        let (text, field) = (
            |text: &str| Piece::Text(text.into()),
            |name: &str| Piece::Field(Field(name.into())),
        );
        let pieces = [text("{"), field("a.b"), text("}"), Piece::Out, text("/x")];
        assert_eq!(parse("{{{ a.b }}}{{out}}/x").unwrap().0, pieces);
        for plain in [r#"{{"a": {"b": 1}}}"#, "{{.Name}}", "${x}}", "{{"] {
            assert_eq!(parse(plain).unwrap().constant(), Some(plain));
        }
        for slip in [
            "{{city}",
            "{{city",
            "{{}}",
            "{{a b}}",
            "{{a..b}}",
            "{{a|upper}}",
        ] {
            assert!(
                parse(slip).unwrap_err().contains("not a placeholder"),
                "{slip}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn any_text_can_be_escaped(text in r#"[{}{}aé ."]{0,12}"#) {
            let template = parse(&Template::escape(&text)).unwrap();
            prop_assert_eq!(template.constant(), Some(text.as_str()));
        }
    }
}
