//! JSON from callers and skills: bounded, free of duplicate keys, and with each number kept as it was written.

mod read;

use std::ops::Deref;
use std::{fmt, io};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::digest::sha256;
use read::RawNumbers;
pub use read::{MAX_DEPTH, MAX_VALUES};

/// A JSON document. It dereferences to a [`Value`], and serializes each number as it was written.
#[derive(Clone, Debug, Default, schemars::JsonSchema)]
#[schemars(with = "Value", description = "Any JSON", inline)]
pub struct Json {
    value: Value,
    raw_numbers: RawNumbers,
}

impl Json {
    /// Wraps a value that was built in code, and not parsed.
    pub(crate) fn new(value: Value) -> Self {
        Self {
            value,
            raw_numbers: RawNumbers::None,
        }
    }

    /// Parses JSON that may be hostile. An error completes a sentence that begins with the document's name.
    pub(crate) fn parse(bytes: &[u8], max_values: usize) -> Result<Self, String> {
        let (value, raw_numbers) = read::parse(bytes, max_values)?;
        Ok(Self { value, raw_numbers })
    }

    /// The document as a plain value.
    pub fn into_value(self) -> Value {
        self.value
    }

    /// Only for adding keys. Changing an existing value would leave the original text of its numbers stale.
    pub(crate) fn value_mut(&mut self) -> &mut Value {
        &mut self.value
    }

    /// Puts `value` under `key`. The document must be an object.
    pub(crate) fn set(&mut self, key: &str, value: Value) {
        self.value[key] = value;
        if let RawNumbers::Nested(children) = &mut self.raw_numbers {
            children.remove(key);
        }
    }

    /// The root value, from which the nested ones can be reached.
    pub(crate) fn root(&self) -> JsonRef<'_> {
        JsonRef {
            value: &self.value,
            raw_numbers: &self.raw_numbers,
            sort_keys: false,
        }
    }

    /// SHA-256 of the document with its keys sorted by bytes and no white space, in hex. It is stored, so it must not
    /// change.
    pub(crate) fn hash(&self) -> String {
        let sorted = JsonRef {
            sort_keys: true,
            ..self.root()
        };
        sha256(to_string(&sorted))
    }
}

impl Deref for Json {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.value
    }
}

impl fmt::Display for Json {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&to_string(self))
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.root().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let written = Box::<RawValue>::deserialize(from)?;
        Self::parse(written.get().as_bytes(), usize::MAX).map_err(serde::de::Error::custom)
    }
}

/// For `deserialize_with` on an optional field, so that `null` becomes `Some`, like any other document.
pub(crate) fn present<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Json>, D::Error> {
    Json::deserialize(from).map(Some)
}

/// A value within a document, which serializes each number as it was written.
#[derive(Clone, Copy)]
pub(crate) struct JsonRef<'a> {
    pub value: &'a Value,
    raw_numbers: &'a RawNumbers,
    sort_keys: bool,
}

impl<'a> JsonRef<'a> {
    /// An object's field by its key, or an array's item by its index.
    pub fn get(self, key: &str) -> Option<Self> {
        let item = || {
            let index: usize = key.parse().ok()?;
            Some(self.child(index, self.value.get(index)?))
        };
        self.value
            .get(key)
            .map(|value| self.child(key, value))
            .or_else(item)
    }

    /// A string as it is, and anything else as JSON.
    pub fn text(self) -> String {
        self.value
            .as_str()
            .map_or_else(|| to_string(&self), String::from)
    }

    /// An array's items. Any other value is its own only item.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let items = self.value.as_array().into_iter().flatten().enumerate();
        let alone = (!self.value.is_array()).then_some(self);
        items
            .map(move |(index, item)| self.child(index, item))
            .chain(alone)
    }

    fn child(&self, key: impl ToString, value: &'a Value) -> Self {
        let raw_numbers = match self.raw_numbers {
            RawNumbers::Nested(children) => children.get(&key.to_string()),
            _ => None,
        };
        Self {
            value,
            raw_numbers: raw_numbers.unwrap_or(&RawNumbers::None),
            sort_keys: self.sort_keys,
        }
    }
}

impl Serialize for JsonRef<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (self.value, self.raw_numbers) {
            (_, RawNumbers::Number(written)) => written.serialize(serializer),
            (Value::Array(_), _) => serializer.collect_seq(self.items()),
            (Value::Object(fields), _) => {
                let mut fields: Vec<_> = fields.iter().collect();
                if self.sort_keys {
                    fields.sort_by_key(|(key, _)| *key);
                }
                serializer.collect_map(
                    fields
                        .into_iter()
                        .map(|(key, value)| (key, self.child(key, value))),
                )
            }
            (scalar, _) => scalar.serialize(serializer),
        }
    }
}

/// Serializes one of this crate's types. That cannot fail, as all of their keys are strings.
pub fn to_string(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every key is a string")
}

/// Writes `value` and a newline for people or programs to read.
pub fn print(mut to: impl io::Write, value: &impl Serialize, pretty: bool) -> io::Result<()> {
    let text = if pretty {
        serde_json::to_string_pretty(value)?
    } else {
        serde_json::to_string(value)?
    };
    to.write_all((escape_controls(&text) + "\n").as_bytes())?;
    to.flush()
}

/// The same JSON, with every character that a terminal acts on escaped. JSON itself escapes only the lower control
/// characters. Outside strings, the only control characters are newlines, which stay.
pub fn escape_controls(text: &str) -> String {
    let mut safe = String::with_capacity(text.len() + 1);
    for character in text.chars() {
        if character != '\n' && super::text::is_control(character) {
            safe += &format!("\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(text: &str) -> Result<Json, String> {
        Json::parse(text.as_bytes(), MAX_VALUES)
    }

    /// Compact JSON text, with keys in order.
    fn document() -> impl Strategy<Value = String> {
        let number = r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,2})?";
        let string = any::<String>().prop_map(|text| to_string(&text));
        prop_oneof![number, string, "null|true|false"].prop_recursive(4, 40, 5, |inner| {
            let field = |(key, value)| format!("{}:{value}", to_string(&key));
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..5)
                    .prop_map(|items| format!("[{}]", items.join(","))),
                prop::collection::btree_map("[0-2aé]{0,2}", inner, 0..5).prop_map(move |fields| {
                    format!(
                        "{{{}}}",
                        fields.into_iter().map(field).collect::<Vec<_>>().join(",")
                    )
                }),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_document_comes_back_as_written(text in document()) {
            let json = parse(&text).unwrap();
            prop_assert_eq!(json.to_string(), text.clone());
            prop_assert_eq!(json.hash(), sha256(&text));
            prop_assert_eq!(&*json, &serde_json::from_str::<Value>(&text).unwrap());
        }

        #[test]
        fn damaged_text_is_refused_whenever_serde_refuses_it(text in document(), place: prop::sample::Index, byte: u8) {
            let mut bytes = text.into_bytes();
            *place.get_mut(&mut bytes) = byte;
            let accepted = Json::parse(&bytes, MAX_VALUES).is_ok();
            prop_assert!(!accepted || serde_json::from_slice::<Value>(&bytes).is_ok());
        }
    }

    #[test]
    fn the_hash_ignores_order_and_space_but_not_spelling() {
        let hash = |text| parse(text).unwrap().hash();
        assert_eq!(
            hash("{ \"b\": [1E5], \"a\": \"\\u0041\" }"),
            hash(r#"{"a":"A","b":[1E5]}"#)
        );
        assert_ne!(hash("1.0"), hash("1"));
    }

    #[test]
    fn a_key_that_serde_reserves_never_turns_an_object_into_something_else() {
        let text = r#"{"$serde_json::private::Number":"1"}"#;
        assert!(parse(text).unwrap().is_object());
        assert_eq!(parse(text).unwrap().to_string(), text);
        assert!(parse(r#"{"$serde_json::private::RawValue":"1"}"#).is_err());
    }

    #[test]
    fn each_refusal_names_its_cause() {
        let refusal = |text: &str| parse(text).unwrap_err();
        assert_eq!(
            refusal("{\"a\": 1,\n \"\\u0061\": 2}"),
            "has the key \"a\" twice, at line 2 column 12"
        );
        assert!(refusal(&format!("{}{}", "[".repeat(101), "]".repeat(101))).contains("100 levels"));
        assert!(parse(&format!("{}{}", "[".repeat(100), "]".repeat(100))).is_ok());
        assert!(refusal("[1e999999999]").contains("number"));
        assert!(refusal(&"9".repeat(2000)).contains("number"));
        assert!(refusal(r#"["\ud800"]"#).contains("line 1 column 2"));
        assert!(
            Json::parse(b"[1,2,3]", 3)
                .unwrap_err()
                .contains("more than 3 values")
        );
    }
}
