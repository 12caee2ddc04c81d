//! Lets the validator read a document as it is held, so that checking it builds no tree.

use std::borrow::Cow;

use jsonschema::JsonType;
use jsonschema::json::{Array, Node, NodeIdentity, Object};
use serde_json::{Map, Number, Value};

use super::equality;
use crate::base::json::{Elements, Fields, Json, JsonRef, Key, Kind};
use crate::base::text;

/// No message quotes more of a string than this.
const MAX_QUOTED_BYTES: usize = 300;

/// The kind of document that a validator is compiled for.
pub struct Indexed;

#[derive(Clone, Copy)]
pub struct Instance<'a> {
    pub value: JsonRef<'a>,
    /// The validator caches no result for an array or an object whose text is shorter than this.
    pub min_cached: usize,
}

/// An array's items or an object's fields.
pub struct Members<'a, I>(Instance<'a>, I);

impl Instance<'_> {
    pub fn is_cached(self) -> bool {
        let value = self.value;
        (value.is_array() || value.is_object()) && value.as_text().len() >= self.min_cached
    }
}

impl jsonschema::json::Json for Indexed {
    type Node<'a> = Instance<'a>;
    type PreparedKey = Key;
    type StringBuffer = ();

    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> Key {
        Key::new(key)
    }

    fn with_string_node<T>((): &mut (), string: &str, f: impl FnOnce(Instance<'_>) -> T) -> T {
        let document = Json::new(string.into());
        f(Instance {
            value: document.root(),
            min_cached: 0,
        })
    }
}

impl<'a> Node<'a, Indexed> for Instance<'a> {
    type Object = Self;
    type Array = Self;
    type Number = Number;

    fn as_object(&self) -> Option<Self> {
        self.value.is_object().then_some(*self)
    }

    fn as_array(&self) -> Option<Self> {
        self.value.is_array().then_some(*self)
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        self.value.as_str()
    }

    fn as_number(&self) -> Option<Number> {
        self.value.as_number()
    }

    fn as_boolean(&self) -> Option<bool> {
        self.value.as_bool()
    }

    fn is_null(&self) -> bool {
        self.value.is_null()
    }

    fn is_number(&self) -> bool {
        self.value.kind() == Kind::Number
    }

    fn json_type(&self) -> JsonType {
        match self.value.kind() {
            Kind::Null => JsonType::Null,
            Kind::Bool => JsonType::Boolean,
            Kind::Number => JsonType::Number,
            Kind::String => JsonType::String,
            Kind::Array => JsonType::Array,
            Kind::Object => JsonType::Object,
        }
    }

    fn equals_value(&self, expected: &Value) -> bool {
        equality::equals(self.value, expected)
    }

    /// With `equals_value` and `is_unique` given here, only errors use this. It is abridged, because each error holds
    /// its own copy, and `problems.rs` reads the document itself.
    fn to_value(&self) -> Cow<'a, Value> {
        Cow::Owned(match (self.value.kind(), self.value.as_str()) {
            (_, Some(string)) => text::shorten(&string, MAX_QUOTED_BYTES).into(),
            (Kind::Array, _) => Value::Array(Vec::new()),
            (Kind::Object, _) => Value::Object(Map::new()),
            _ => self.value.to_value(),
        })
    }

    /// The validator keeps results for each value that has an identity. It needs none to find a loop, as a schema that
    /// loops is refused.
    fn identity(&self) -> Option<NodeIdentity> {
        let address = self.value.as_text().as_ptr().addr();
        self.is_cached().then(|| NodeIdentity::new(address))
    }
}

impl<'a> Object<'a, Indexed> for Instance<'a> {
    type Node = Self;
    type MemberName = Cow<'a, str>;
    type MembersIter = Members<'a, Fields<'a>>;

    fn len(&self) -> usize {
        self.value.count_fields()
    }

    fn get(&self, key: &Key) -> Option<Self> {
        let value = self.value.field(key)?;
        Some(Self { value, ..*self })
    }

    fn members(&self) -> Self::MembersIter {
        Members(*self, self.value.fields())
    }
}

impl<'a> Array<'a, Indexed> for Instance<'a> {
    type Node = Self;
    type ElementsIter = Members<'a, Elements<'a>>;

    fn len(&self) -> usize {
        self.value.elements().count()
    }

    fn elements(&self) -> Self::ElementsIter {
        Members(*self, self.value.elements())
    }

    fn is_unique(&self) -> bool {
        equality::has_unique_items(self.value)
    }
}

impl<'a> Iterator for Members<'a, Elements<'a>> {
    type Item = Instance<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        let value = self.1.next()?;
        Some(Instance { value, ..self.0 })
    }
}

impl<'a> Iterator for Members<'a, Fields<'a>> {
    type Item = (Cow<'a, str>, Instance<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        let (key, value) = self.1.next()?;
        Some((key, Instance { value, ..self.0 }))
    }
}
