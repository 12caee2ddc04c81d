//! A manifest's `command`: a program, and the templates of its arguments.

use serde::Deserialize;
use toml::Value;

use super::template::{Field, Piece, Template};
use crate::base::names::Argument;
use crate::base::text;

#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Command {
    pub program: String,
    pub words: Vec<Word>,
}

/// An element of `command` after the program. It expands to any number of arguments.
#[derive(Debug)]
pub enum Word {
    /// Always one argument.
    One(Template),
    /// Left out when the field is absent, null or false.
    When(Field, Vec<Word>),
    /// An argument for each item of an array.
    Each(Field),
}

impl Word {
    /// Whether the word uses `{{out}}`.
    pub fn has_out(&self) -> bool {
        match self {
            Self::One(template) => template.0.contains(&Piece::Out),
            Self::When(_, words) => words.iter().any(Self::has_out),
            Self::Each(_) => false,
        }
    }

    /// The fields that `each` expands.
    pub fn lists(&self) -> Vec<&Field> {
        match self {
            Self::One(_) => Vec::new(),
            Self::When(_, words) => words.iter().flat_map(Self::lists).collect(),
            Self::Each(field) => vec![field],
        }
    }

    /// The word's text, if it does not depend on the input.
    pub fn constant(&self) -> Option<&str> {
        match self {
            Self::One(template) => template.constant(),
            _ => None,
        }
    }

    /// Each field that the word reads, once for each mention.
    pub fn fields(&self) -> Vec<&Field> {
        match self {
            Self::One(template) => template.fields().collect(),
            Self::When(field, words) => std::iter::once(field)
                .chain(words.iter().flat_map(Self::fields))
                .collect(),
            Self::Each(field) => vec![field],
        }
    }
}

impl TryFrom<Value> for Command {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        let example = "such as [\"python3\", \"main.py\"]";
        let Value::Array(words) = written else {
            return Err(format!(
                "command must be an array, {example}: no shell splits it into words"
            ));
        };
        let mut words = words.into_iter().map(Word::try_from);
        let first = words.next().transpose()?;
        match first.as_ref().map_or(Some(""), Word::constant) {
            None => Err(
                "the input cannot choose the program: command must begin with plain text".into(),
            ),
            Some("") => Err(format!("command must name a program, {example}")),
            Some(program) => Ok(Self {
                program: program.into(),
                words: words.collect::<Result<_, _>>()?,
            }),
        }
    }
}

impl TryFrom<Value> for Word {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        let mut table = match written {
            Value::String(word) => return Ok(Self::One(Argument::try_from(word)?.0.try_into()?)),
            Value::Table(table) => table,
            other => {
                return Err(format!(
                    "command holds a {}; put each word in quotes",
                    other.type_str()
                ));
            }
        };
        let keys = ["when", "args", "each"];
        match (keys.map(|key| table.remove(key)), table.keys().next()) {
            (_, Some(key)) => Err(format!(
                "unknown key {key:?} in command{}",
                text::did_you_mean(key, keys)
            )),
            ([Some(Value::String(field)), Some(Value::Array(words)), None], None) => {
                let words = words.into_iter().map(Self::try_from);
                Ok(Self::When(
                    field.try_into()?,
                    words.collect::<Result<_, _>>()?,
                ))
            }
            ([None, None, Some(Value::String(field))], None) => Ok(Self::Each(field.try_into()?)),
            _ => Err(
                r#"a table in command is { when = "field", args = [...] } or { each = "field" }"#
                    .into(),
            ),
        }
    }
}
