//! JSON from callers and skills: bounded, free of duplicate keys, and with each number kept as it was written.

mod flaw;
mod index;
mod node;
mod read;
mod tokens;

use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::digest::Hasher;
pub use flaw::Flaw;
use index::Index;
pub use node::{Elements, Fields, JsonRef, Key, Kind};
pub use read::{MAX_DEPTH, MAX_VALUES, Refusal};

/// A JSON document. It serializes each number as it was written, and its clones share its memory.
///
/// It is held as text, and dereferences to a [`Value`]. The first dereference builds that tree, which can take sixty
/// times the memory of the text.
#[derive(Clone, schemars::JsonSchema)]
#[schemars(with = "Value", description = "Any JSON", inline)]
pub struct Json(Arc<Shared>);

struct Shared {
    index: Index,
    tree: OnceLock<Value>,
}

impl Json {
    /// Wraps a value that was built in code, and not parsed.
    pub(crate) fn new(value: Value) -> Self {
        let text = to_string(&value);
        drop(value);
        Self::from_compact(text)
    }

    /// Wraps text that was put together from the text of documents and from [`to_string`], with no key twice.
    pub(crate) fn from_compact(text: String) -> Self {
        Self::from_index(Index::new(text).0)
    }

    fn from_index(index: Index) -> Self {
        let tree = OnceLock::new();
        Self(Arc::new(Shared { index, tree }))
    }

    /// Parses JSON that may be hostile. An error completes a sentence that begins with the document's name.
    pub(crate) fn parse(bytes: &[u8], max_values: usize) -> Result<Self, String> {
        Self::read(bytes, max_values).map_err(|refusal| refusal.reason)
    }

    /// Like [`Self::parse`], and an error also has the kind of flaw.
    pub(crate) fn read(bytes: &[u8], max_values: usize) -> Result<Self, Refusal> {
        read::parse(bytes, max_values).map(Self::from_index)
    }

    /// The document as a plain value.
    pub fn into_value(self) -> Value {
        self.root().to_value()
    }

    /// The document as compact JSON.
    pub(crate) fn as_text(&self) -> &str {
        &self.0.index.text
    }

    /// The bytes of memory that the document holds, until it is dereferenced.
    pub(crate) fn size(&self) -> usize {
        self.0.index.text.capacity() + self.0.index.size()
    }

    pub(crate) fn is_object(&self) -> bool {
        self.root().is_object()
    }

    /// Puts `value` under `key`. The document must be an object.
    pub(crate) fn set(&mut self, key: &str, value: Value) {
        let text = self.as_text();
        let value = to_string(&value);
        *self = Self::from_compact(match self.root().get(key) {
            Some(old) => {
                let start = old.as_text().as_ptr().addr() - text.as_ptr().addr();
                let end = start + old.as_text().len();
                [&text[..start], &value, &text[end..]].concat()
            }
            None => {
                let open = text.strip_suffix('}').expect("it is an object");
                let comma = if open == "{" { "" } else { "," };
                [open, comma, &to_string(&key), ":", &value, "}"].concat()
            }
        });
    }

    /// The document with each key, string and number for which `replace` gives a string replaced by that string. Of
    /// fields whose keys become the same, one is kept.
    pub(crate) fn map_scalars(&self, mut replace: impl FnMut(&str) -> Option<String>) -> Self {
        let text = self.as_text();
        let mut mapped = String::new();
        let mut copied = 0;
        for node in self.root().descendants() {
            let replacement = match node.kind() {
                Kind::String => replace(&node.as_str().unwrap_or_default()),
                Kind::Number => replace(node.as_text()),
                _ => None,
            };
            if let Some(replacement) = replacement {
                let start = node.as_text().as_ptr().addr() - text.as_ptr().addr();
                mapped.extend([&text[copied..start], &to_string(&replacement)]);
                copied = start + node.as_text().len();
            }
        }
        if copied == 0 {
            return self.clone();
        }
        match Index::new(mapped + &text[copied..]) {
            (index, None) => Self::from_index(index),
            (index, Some(_)) => {
                let mut distinct = String::new();
                JsonRef::root(&index).write_distinct(&mut distinct);
                Self::from_compact(distinct)
            }
        }
    }

    /// The root value, from which the nested ones can be reached.
    pub(crate) fn root(&self) -> JsonRef<'_> {
        JsonRef::root(&self.0.index)
    }

    /// SHA-256 of the document with its keys sorted by bytes and no white space, in hex. It is stored, so it must not
    /// change.
    pub(crate) fn hash(&self) -> String {
        let mut hasher = Hasher::default();
        self.root().hash_sorted(&mut hasher);
        hasher.finish()
    }
}

impl Default for Json {
    fn default() -> Self {
        Self::new(Value::Null)
    }
}

impl Deref for Json {
    type Target = Value;

    fn deref(&self) -> &Value {
        self.0.tree.get_or_init(|| self.root().to_value())
    }
}

impl fmt::Display for Json {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.as_text())
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Json({self})")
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
    use crate::base::digest::sha256;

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
            prop_assert_eq!(to_string(&json), text.clone());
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
    fn each_field_of_a_small_or_large_object_is_found_and_can_be_set() {
        for count in [0, 3, 40] {
            let key = |number| format!("k\"\n{number}");
            let mut tree = Value::from_iter((0..count).rev().map(|n| (key(n), vec![n; n])));
            let mut json = parse(&format!("{tree:#}")).unwrap();
            for number in [count, 0, count / 2] {
                tree[key(number)] = "new".into();
                json.set(&key(number), "new".into());
            }
            assert_eq!(json.as_text(), tree.to_string());
            for number in 0..count + 2 {
                let found = json.root().get(&key(number)).map(JsonRef::to_value);
                assert_eq!(found.as_ref(), tree.get(key(number)));
            }
        }
    }

    #[test]
    fn replaced_scalars_leave_a_document_with_no_key_twice() {
        let json = parse(r#"[{"a1": 1E1, "a2": [2, "b"], "c": 1E3}]"#).unwrap();
        let mapped = json.map_scalars(|text| text.contains(['a', '2']).then(|| "*".into()));
        assert_eq!(mapped.as_text(), r#"[{"*":1E1,"c":1E3}]"#);
        let mapped = json.map_scalars(|text| (text == "2").then(|| "*".into()));
        assert_eq!(mapped.as_text(), r#"[{"a1":1E1,"a2":["*","b"],"c":1E3}]"#);
    }

    #[test]
    fn the_hash_ignores_order_and_space_but_not_spelling() {
        let hash = |text| parse(text).unwrap().hash();
        assert_eq!(
            hash("{ \"b\": [1E5], \"a\": \"\\u0041\" }"),
            hash(r#"{"a":"A","b":[1E5]}"#)
        );
        assert_ne!(hash("1.0"), hash("1"));
        let sorted = r#"{"\n":1,"a":2,"a ":3}"#;
        assert_eq!(hash(r#"{"a ":3,"a":2,"\n":1}"#), sha256(sorted));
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
