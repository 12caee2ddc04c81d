//! Edits of JSON text, which may have comments and trailing commas.

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstNode, CstObject, CstObjectProp, CstRootNode};
use serde_json::{Map, Value};

/// What a reader allows beyond JSON.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub comments: bool,
    pub trailing_commas: bool,
}

pub const JSONC: Dialect = Dialect {
    comments: true,
    trailing_commas: true,
};

/// A text with no value is an empty object. An error begins with its line's number.
pub fn read(text: &str, dialect: Dialect) -> Result<Value, String> {
    let value = parse(text, dialect)?.value();
    Ok(value.map_or_else(|| Map::new().into(), |node| to_value(&node)))
}

/// Gives `keys` their values in the object at `path`, which is added if it is missing. An object's keys are set one by
/// one, and so are an array's items.
pub fn set(text: &str, path: &[&str], keys: &Value) -> Result<String, String> {
    let root = parse(text, JSONC)?;
    let nest = |inner, key: &&str| Value::from_iter([(*key, inner)]);
    let new = path.iter().rev().fold(keys.clone(), nest);
    let object = root.object_value_or_create().ok_or("it is not an object")?;
    set_keys(&object, &new);
    Ok(root.to_string())
}

fn set_keys(object: &CstObject, new: &Value) {
    for (key, new) in new.as_object().into_iter().flatten() {
        // Of two keys with one name, readers take the last.
        let mut all = object.properties().into_iter();
        match all.rfind(|old| old.decoded_name().as_ref() == Some(key)) {
            Some(property) => set_property(&property, new),
            None => _ = object.append(key, to_input(new)),
        }
    }
}

fn set_property(property: &CstObjectProp, new: &Value) {
    if property.value().is_some_and(|old| to_value(&old) == *new) {
        return;
    }
    if let (Some(object), true) = (property.object_value(), new.is_object()) {
        return set_keys(&object, new);
    }
    let (Some(array), Some(items)) = (property.array_value(), new.as_array()) else {
        return property.set_value(to_input(new));
    };
    let mut old = array.elements().into_iter();
    for item in items {
        match old.next().map(|old| (to_value(&old) == *item, old)) {
            Some((true, _)) => {}
            Some((false, old)) => match old.as_string_lit() {
                Some(old) => _ = old.replace_with(to_input(item)),
                None => return property.set_value(to_input(new)),
            },
            None => _ = array.append(to_input(item)),
        }
    }
    old.for_each(CstNode::remove);
}

fn parse(text: &str, dialect: Dialect) -> Result<CstRootNode, String> {
    let options = ParseOptions {
        allow_comments: dialect.comments,
        allow_trailing_commas: dialect.trailing_commas,
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        allow_hexadecimal_numbers: false,
        allow_unary_plus_numbers: false,
        allow_bare_decimal_point_numbers: false,
        allow_non_finite_numbers: false,
        allow_extended_string_escapes: false,
    };
    CstRootNode::parse(text, &options)
        .map_err(|error| format!("{}: {}", error.line_display(), error.kind()))
}

fn to_value(node: &CstNode) -> Value {
    if let Some(object) = node.as_object() {
        let field = |property: CstObjectProp| {
            Some((property.decoded_name()?, to_value(&property.value()?)))
        };
        object.properties().into_iter().filter_map(field).collect()
    } else if let Some(array) = node.as_array() {
        array.elements().iter().map(to_value).collect()
    } else {
        node.to_string().parse().unwrap_or_default()
    }
}

fn to_input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(boolean) => CstInputValue::Bool(*boolean),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(to_input).collect()),
        Value::Object(fields) => {
            let fields = fields
                .iter()
                .map(|(key, value)| (key.clone(), to_input(value)));
            CstInputValue::Object(fields.collect())
        }
    }
}
