//! Text with `{{field}}` in it.

use std::fmt;

use serde::Deserialize;

use super::client_address::ClientAddress;
use crate::base::json::JsonRef;
use crate::base::text;

/// The escape for two braces that do not begin a placeholder.
const BRACES: &str = r#"{{"{{"}}"#;
const MAX_SEGMENTS: usize = 16;
/// In a flow, `{{.x}}` is short for `{{input.x}}`.
pub const INPUT: &str = "input";

#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Template(pub Vec<Piece>);

#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    Field(Field),
    /// `{{out}}`, the output folder.
    Out,
    /// A client's address. It is parsed as a field, and becomes this only in a manifest's command.
    Client(ClientAddress),
}

/// The name of a field. Dots lead into objects and arrays.
#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Field {
    name: String,
    /// Whether it was written with a `?`, and so may be absent.
    pub optional: bool,
}

/// The kind of file that a template is in, which decides its syntax.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Manifest,
    /// A flow has `{{.x}}` and `{{x?}}`, and no `{{out}}`.
    Flow,
}

impl Template {
    /// Braces that no name follows, as in `{{"a": 1}}`, are text.
    pub fn parse(written: &str, dialect: Dialect) -> Result<Self, String> {
        let mut template = Self(Vec::new());
        let mut rest = written;
        let example = match dialect {
            Dialect::Manifest => "{{city}}",
            Dialect::Flow => "{{.city}}",
        };
        while let Some(start) = rest.find("{{") {
            template.push_text(&rest[..start]);
            rest = &rest[start..];
            let inside = rest[2..].trim_start_matches(' ');
            let is_input = dialect == Dialect::Flow && inside.starts_with('.');
            if let Some(after) = rest.strip_prefix(BRACES) {
                template.push_text("{{");
                rest = after;
            } else if is_input || inside.starts_with(is_name_character) || inside.starts_with("}}")
            {
                let closed = inside
                    .split_once("}}")
                    .and_then(|(name, after)| Some((dialect.piece(name.trim_end())?, after)));
                let (piece, after) = closed.ok_or_else(|| {
                    let shown = text::shorten(rest, 40);
                    format!("{shown:?} is not a placeholder, such as {example}; for two plain braces, write {BRACES}")
                })?;
                template.0.push(piece);
                rest = after;
            } else {
                template.push_text("{");
                rest = &rest[1..];
            }
        }
        template.push_text(rest);
        Ok(template)
    }

    /// The placeholder, if the template is one placeholder and nothing else.
    pub fn whole(&self) -> Option<&Field> {
        match &self.0[..] {
            [Piece::Field(field)] => Some(field),
            _ => None,
        }
    }

    /// The template that stands for exactly `text`.
    pub fn escape(text: &str) -> String {
        text.replace("{{", BRACES)
    }

    /// The template's text, if it has no placeholder.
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

    fn try_from(written: String) -> Result<Self, String> {
        Self::parse(&written, Dialect::Manifest)
    }
}

impl Dialect {
    fn piece(self, name: &str) -> Option<Piece> {
        let (name, optional) = match name.strip_suffix('?') {
            Some(name) if self == Self::Flow => (name, true),
            _ => (name, false),
        };
        let full_name: String = match (self, name) {
            (Self::Manifest, "out") => return Some(Piece::Out),
            (Self::Flow, ".") => INPUT.into(),
            (Self::Flow, name) if name.starts_with('.') => [INPUT, name].concat(),
            (_, name) => name.into(),
        };
        Some(Piece::Field(Field {
            optional,
            ..full_name.try_into().ok()?
        }))
    }
}

impl Field {
    /// The ordinary field that `{{out}}` names where there is no output folder.
    pub fn out() -> Self {
        Self {
            name: "out".into(),
            optional: false,
        }
    }

    pub fn find<'a>(&self, within: JsonRef<'a>) -> Option<JsonRef<'a>> {
        self.segments().try_fold(within, JsonRef::get)
    }

    pub fn as_str(&self) -> &str {
        &self.name
    }

    pub fn segments(&self) -> impl Iterator<Item = &str> {
        self.name.split('.')
    }

    /// The placeholder for this field, as a flow would write it.
    pub fn in_braces(&self) -> String {
        let within = self
            .name
            .strip_prefix(INPUT)
            .filter(|rest| rest.starts_with('.'));
        format!("{{{{{}}}}}", within.unwrap_or(&self.name))
    }

    /// The field as a JSON Pointer.
    pub fn pointer(&self) -> String {
        format!("/{}", self.name.replace('.', "/"))
    }
}

impl TryFrom<String> for Field {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_segment =
            |segment: &str| !segment.is_empty() && segment.chars().all(is_name_character);
        if name.len() <= 256
            && name.split('.').all(is_segment)
            && name.split('.').count() <= MAX_SEGMENTS
        {
            return Ok(Self {
                name,
                optional: false,
            });
        }
        let shown = text::shorten(&name, 40);
        Err(format!(
            "{shown:?} is not the name of a field: use letters, digits, _ and -"
        ))
    }
}

impl fmt::Display for Field {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.name)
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
        let text = |text: &str| Piece::Text(text.into());
        let field = |name: &str| Piece::Field(name.to_owned().try_into().unwrap());
        let pieces = [text("{"), field("a.b"), text("}"), Piece::Out, text("/x")];
        assert_eq!(parse("{{{ a.b }}}{{out}}/x").unwrap().0, pieces);
        for plain in [r#"{{"a": {"b": 1}}}"#, "{{.Name}}", "${x}}", "{{"] {
            assert_eq!(parse(plain).unwrap().constant(), Some(plain));
        }
        for typo in [
            "{{city}",
            "{{city",
            "{{}}",
            "{{a b}}",
            "{{a..b}}",
            "{{a|upper}}",
        ] {
            assert!(
                parse(typo).unwrap_err().contains("not a placeholder"),
                "{typo}"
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
