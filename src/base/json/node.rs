//! Reads the values within a document, without building a tree.

use std::borrow::Cow;

use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Number, Value};

use super::index::{Children, Index, NodeId};
use crate::base::digest::Hasher;

/// A value within a document, which serializes each number as it was written.
#[derive(Clone, Copy)]
pub struct JsonRef<'a> {
    index: &'a Index,
    id: NodeId,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Null,
    Bool,
    Number,
    String,
    Array,
    Object,
}

/// A key in the form in which documents hold it, for many lookups.
pub struct Key(String);

impl Key {
    pub fn new(key: &str) -> Self {
        Self(Value::from(key).to_string())
    }
}

impl<'a> JsonRef<'a> {
    pub(super) fn root(index: &'a Index) -> Self {
        Self { index, id: 0 }
    }

    /// The value with this [`Self::id`] in the same document.
    pub fn with_id(self, id: NodeId) -> Self {
        Self { id, ..self }
    }

    /// A number that no other value of the document has.
    pub fn id(self) -> NodeId {
        self.id
    }

    pub fn kind(self) -> Kind {
        match self.index.first_byte(self.id) {
            b'n' => Kind::Null,
            b't' | b'f' => Kind::Bool,
            b'"' => Kind::String,
            b'[' => Kind::Array,
            b'{' => Kind::Object,
            _ => Kind::Number,
        }
    }

    pub fn is_null(self) -> bool {
        self.kind() == Kind::Null
    }

    pub fn is_string(self) -> bool {
        self.kind() == Kind::String
    }

    pub fn is_array(self) -> bool {
        self.kind() == Kind::Array
    }

    pub fn is_object(self) -> bool {
        self.kind() == Kind::Object
    }

    /// The value as compact JSON.
    pub fn as_text(self) -> &'a str {
        self.index.text_of(self.id)
    }

    pub fn as_bool(self) -> Option<bool> {
        self.as_text().parse().ok()
    }

    pub fn as_number(self) -> Option<Number> {
        if self.kind() != Kind::Number {
            return None;
        }
        self.as_text().parse().ok()
    }

    pub fn as_str(self) -> Option<Cow<'a, str>> {
        let content = self.as_text().strip_prefix('"')?.strip_suffix('"')?;
        if content.contains('\\') {
            serde_json::from_str(self.as_text()).ok().map(Cow::Owned)
        } else {
            Some(content.into())
        }
    }

    /// A string as it is, and anything else as JSON.
    pub fn text(self) -> String {
        self.as_str().unwrap_or(self.as_text().into()).into()
    }

    /// An object's field by its key, or an array's item by its index.
    pub fn get(self, key: &str) -> Option<Self> {
        if self.is_array() {
            self.elements().nth(key.parse().ok()?)
        } else {
            self.field(&Key::new(key))
        }
    }

    pub fn field(self, key: &Key) -> Option<Self> {
        if !self.is_object() {
            return None;
        }
        Some(self.with_id(self.index.find(self.id, &key.0)?))
    }

    /// An object's keys and values, in the order in which they were written. Any other value has none.
    pub fn fields(self) -> Fields<'a> {
        Fields(self.children_if(Kind::Object))
    }

    /// The key of a value that is one of [`Self::fields`].
    pub fn key(self) -> Self {
        self.with_id(self.id - 1)
    }

    pub fn count_fields(self) -> usize {
        if self.is_object() {
            self.index.count_keys(self.id)
        } else {
            0
        }
    }

    /// An array's items. Any other value has none.
    pub fn elements(self) -> Elements<'a> {
        self.children_if(Kind::Array)
    }

    /// An array's items. Any other value is its own only item.
    pub fn items(self) -> impl Iterator<Item = Self> {
        self.elements().chain((!self.is_array()).then_some(self))
    }

    /// This value, and each value and key within it, in the order of the text.
    pub fn descendants(self) -> impl ExactSizeIterator<Item = Self> {
        (self.id..self.index.after(self.id)).map(move |id| self.with_id(id))
    }

    fn children_if(self, kind: Kind) -> Elements<'a> {
        Elements {
            parent: self,
            children: (self.kind() == kind).then(|| self.index.children(self.id)),
        }
    }

    /// Builds the value's tree, which can take sixty times its text.
    pub fn to_value(self) -> Value {
        match self.kind() {
            Kind::Null => Value::Null,
            Kind::Bool => self.as_bool().into(),
            Kind::Number => self.as_number().into(),
            Kind::String => self.text().into(),
            Kind::Array => self.elements().map(Self::to_value).collect(),
            Kind::Object => self
                .fields()
                .map(|(key, value)| (key, value.to_value()))
                .collect(),
        }
    }

    /// Appends the value's text, with only one field for each key that an object has twice.
    pub(super) fn write_distinct(self, text: &mut String) {
        let (open, close) = match self.kind() {
            Kind::Array => ('[', ']'),
            Kind::Object => ('{', '}'),
            _ => return text.push_str(self.as_text()),
        };
        text.push(open);
        for item in self.elements() {
            item.write_distinct(text);
            text.push(',');
        }
        for (_, value) in self.fields() {
            let key = value.key().as_text();
            if self.index.find(self.id, key) == Some(value.id) {
                text.extend([key, ":"]);
                value.write_distinct(text);
                text.push(',');
            }
        }
        text.truncate(text.trim_end_matches(',').len());
        text.push(close);
    }

    /// Gives `hasher` the value's text, with each object's keys sorted by bytes.
    pub(super) fn hash_sorted(self, hasher: &mut Hasher) {
        if self.is_object() {
            let mut keys = Vec::from_iter(self.index.keys(self.id));
            keys.sort_unstable_by_key(|key| self.with_id(*key).as_str());
            hasher.add("{");
            for (position, key) in keys.into_iter().enumerate() {
                hasher.add(if position == 0 { "" } else { "," });
                hasher.add(self.index.text_of(key));
                hasher.add(":");
                self.with_id(key + 1).hash_sorted(hasher);
            }
            hasher.add("}");
        } else if self.is_array() && self.as_text().contains('{') {
            hasher.add("[");
            for (position, item) in self.elements().enumerate() {
                hasher.add(if position == 0 { "" } else { "," });
                item.hash_sorted(hasher);
            }
            hasher.add("]");
        } else {
            hasher.add(self.as_text());
        }
    }
}

impl Serialize for JsonRef<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let text = self.as_text();
        match self.kind() {
            Kind::Null => serializer.serialize_unit(),
            Kind::Bool => serializer.serialize_bool(text == "true"),
            Kind::Number => match text.parse() {
                Ok(whole) => serializer.serialize_u64(whole),
                Err(_) => serde_json::from_str::<&RawValue>(text)
                    .map_err(serde::ser::Error::custom)?
                    .serialize(serializer),
            },
            Kind::String => serializer.serialize_str(&self.as_str().unwrap_or_default()),
            Kind::Array => serializer.collect_seq(self.elements()),
            Kind::Object => serializer.collect_map(self.fields()),
        }
    }
}

pub struct Elements<'a> {
    parent: JsonRef<'a>,
    children: Option<Children<'a>>,
}

impl<'a> Iterator for Elements<'a> {
    type Item = JsonRef<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.parent.with_id(self.children.as_mut()?.next()?))
    }
}

pub struct Fields<'a>(Elements<'a>);

impl<'a> Iterator for Fields<'a> {
    type Item = (Cow<'a, str>, JsonRef<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        Some((self.0.next()?.as_str()?, self.0.next()?))
    }
}
