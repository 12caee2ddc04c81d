//! JSON whose strings are templates. A string that is a single placeholder keeps the type of its value.

use serde::Deserialize;
use serde_json::Value;

use super::template::{Dialect, Field, Piece, Template};
use crate::base::document::to_json;
use crate::base::json::{self, Json, JsonRef};

/// The maximum size of a filled template.
const MAX_FILLED_BYTES: usize = 16 << 20;

#[derive(Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum JsonTemplate {
    Constant(Value),
    Text(Template),
    List(Vec<JsonTemplate>),
    Object(Vec<(String, JsonTemplate)>),
}

impl TryFrom<toml::Value> for JsonTemplate {
    type Error = String;

    fn try_from(written: toml::Value) -> Result<Self, String> {
        Self::new(
            to_json(&written).map_err(|reason| format!("this {reason}"))?,
            Dialect::Manifest,
        )
    }
}

/// What becomes of a placeholder that has no value.
#[derive(Clone, Copy, PartialEq)]
pub enum Absent {
    /// The placeholder becomes empty text.
    Blank,
    /// It is an error, unless the placeholder is optional. An optional one is left out of an object, is empty within
    /// longer text, and is null anywhere else.
    Refused,
}

impl JsonTemplate {
    pub fn new(written: Value, dialect: Dialect) -> Result<Self, String> {
        let new = |written| Self::new(written, dialect);
        Ok(match written {
            Value::String(text) => Self::Text(Template::parse(&text, dialect)?),
            Value::Array(items) => {
                Self::List(items.into_iter().map(new).collect::<Result<_, _>>()?)
            }
            Value::Object(fields) => {
                let fields = fields
                    .into_iter()
                    .map(|(key, field)| new(field).map(|field| (key, field)));
                Self::Object(fields.collect::<Result<_, _>>()?)
            }
            constant => Self::Constant(constant),
        })
    }

    /// Each placeholder.
    pub fn fields(&self) -> Vec<&Field> {
        match self {
            Self::Constant(_) => Vec::new(),
            Self::Text(template) => template.fields().collect(),
            Self::List(items) => items.iter().flat_map(Self::fields).collect(),
            Self::Object(fields) => fields
                .iter()
                .flat_map(|(_, field)| field.fields())
                .collect(),
        }
    }

    /// The placeholder, if the template is one placeholder and nothing else.
    pub fn whole(&self) -> Option<&Field> {
        match self {
            Self::Text(template) => template.whole(),
            _ => None,
        }
    }

    /// Fills each placeholder with the value that `find` gives. Placeholders inside a value are never expanded. An
    /// error completes a sentence that begins with the document's name.
    pub fn fill<'a>(
        &self,
        find: &impl Fn(&Field) -> Option<JsonRef<'a>>,
        absent: Absent,
    ) -> Result<Json, String> {
        let mut text = String::new();
        self.write(find, absent, &mut text)?;
        Json::parse(text.as_bytes(), json::MAX_VALUES)
    }

    fn write<'a>(
        &self,
        find: &impl Fn(&Field) -> Option<JsonRef<'a>>,
        absent: Absent,
        to: &mut String,
    ) -> Result<(), String> {
        let is_left_out = |template: &Self| {
            template
                .whole()
                .is_some_and(|field| field.optional && find(field).is_none())
        };
        match self {
            Self::Constant(value) => *to += &json::to_string(value),
            Self::Text(_) if is_left_out(self) => *to += "null",
            Self::Text(template) => {
                *to += &match template.whole().and_then(find) {
                    Some(part) => json::to_string(&part),
                    None => json::to_string(&text(template, find, absent)?),
                };
            }
            Self::List(items) => {
                to.push('[');
                for (index, item) in items.iter().enumerate() {
                    if index > 0 {
                        to.push(',');
                    }
                    item.write(find, absent, to)?;
                }
                to.push(']');
            }
            Self::Object(fields) => {
                to.push('{');
                for (index, (key, field)) in fields
                    .iter()
                    .filter(|(_, field)| !is_left_out(field))
                    .enumerate()
                {
                    if index > 0 {
                        to.push(',');
                    }
                    to.extend([&json::to_string(key), ":"]);
                    field.write(find, absent, to)?;
                }
                to.push('}');
            }
        }
        check_size(to)
    }
}

/// Fills `template`, writing each value as text.
pub fn text<'a>(
    template: &Template,
    find: &impl Fn(&Field) -> Option<JsonRef<'a>>,
    absent: Absent,
) -> Result<String, String> {
    let mut filled = String::new();
    for piece in &template.0 {
        match piece {
            Piece::Text(text) => filled += text,
            Piece::Field(field) => match find(field) {
                None if absent == Absent::Refused && !field.optional => {
                    return Err(format!("needs {}, which has no value", field.in_braces()));
                }
                found => filled.extend(found.map(JsonRef::text)),
            },
            Piece::Out => filled.extend(find(&Field::out()).map(JsonRef::text)),
            Piece::Client(_) => return Err("cannot hold a client's address".into()),
        }
        check_size(&filled)?;
    }
    Ok(filled)
}

fn check_size(text: &str) -> Result<(), String> {
    if text.len() > MAX_FILLED_BYTES {
        return Err(format!(
            "would be larger than {} MiB",
            MAX_FILLED_BYTES >> 20
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_value_stays_one_value(word in r#"(\{\{n\}\}|["\\,:{}\[\]]|\PC){0,12}"#) {
            let template = JsonTemplate::new(json!({"a": ["{{word}}", "<{{word}}>"], "n": "{{n}}", "none": "{{none}}", "c": 1}), Dialect::Manifest).unwrap();
            let input = Json::parse(format!(r#"{{"word": {}, "n": 1E2}}"#, json!(word)).as_bytes(), 9).unwrap();
            let filled = template.fill(&|field| field.find(input.root()), Absent::Blank).unwrap().to_string();
            prop_assert_eq!(filled, format!(r#"{{"a":{},"n":1E2,"none":"","c":1}}"#, json!([word, format!("<{word}>")])));
        }
    }
}
