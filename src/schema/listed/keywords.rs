//! The keywords without a subschema that every client takes, and the values that it takes for each.

use std::sync::LazyLock;

use referencing::Draft;
use regex::Regex;
use serde_json::Value;

/// Clients' JSON parsers stop at a depth of their own, and the whole list is then lost.
const MAX_VALUE_DEPTH: usize = 8;

pub const TYPES: [&str; 7] = [
    "array", "boolean", "integer", "null", "number", "object", "string",
];

/// A client checks a result against the listed schema. It could judge these otherwise than we did, as it has other
/// formats, a regular expression engine that backtracks, and only floating-point numbers.
pub const INPUT_ONLY: [&str; 6] = [
    "exclusiveMaximum",
    "exclusiveMinimum",
    "format",
    "multipleOf",
    "pattern",
    "uniqueItems",
];

/// The keywords that rule values out, and that a model is therefore told of in words if they cannot be listed.
pub const RULES: [&str; 19] = [
    "additionalItems",
    "const",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "enum",
    "if",
    "maxContains",
    "minContains",
    "not",
    "oneOf",
    "pattern",
    "patternProperties",
    "prefixItems",
    "propertyNames",
    "then",
    "unevaluatedProperties",
];

/// Whether the keyword can be listed as it is. A `$ref` can lead to a place that no meta-schema has checked, so nothing
/// is assumed of `value`.
pub fn is_portable(keyword: &str, value: &Value, draft: Draft) -> bool {
    let is_type = |name: &Value| TYPES.iter().any(|known| name == known);
    match keyword {
        "type" => is_type(value) || (is_set_of(value, is_type) && value[0].is_string()),
        "required" => is_set_of(value, Value::is_string),
        "title" | "description" | "format" | "contentEncoding" | "contentMediaType" => {
            value.is_string()
        }
        "deprecated" | "uniqueItems" => value.is_boolean(),
        "default" => is_plain(value, 0),
        "const" => draft != Draft::Draft4 && is_plain(value, 0),
        "enum" | "examples" => value.get(0).is_some() && is_plain(value, 0),
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => value.as_f64().is_some(),
        "multipleOf" => value.as_f64().is_some_and(|factor| factor > 0.0),
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
            value.is_u64()
        }
        "pattern" => value.as_str().is_some_and(is_portable_pattern),
        _ => false,
    }
}

fn is_set_of(value: &Value, is_member: impl Fn(&Value) -> bool) -> bool {
    let mut seen = std::collections::HashSet::new();
    let is_new = |item| is_member(item) && seen.insert(item.as_str());
    value
        .as_array()
        .is_some_and(|items| items.iter().all(is_new))
}

/// Whether `value` is shallow, and its numbers fit a float.
fn is_plain(value: &Value, depth: usize) -> bool {
    let is_plain_within = |inner| depth < MAX_VALUE_DEPTH && is_plain(inner, depth + 1);
    match value {
        Value::Number(number) => number.as_f64().is_some(),
        Value::Array(items) => items.iter().all(is_plain_within),
        Value::Object(fields) => fields.values().all(is_plain_within),
        _ => true,
    }
}

/// Whether JavaScript and Python read `pattern` as we do. Our patterns allow syntax that theirs lack.
fn is_portable_pattern(pattern: &str) -> bool {
    static PORTABLE: LazyLock<Regex> = LazyLock::new(|| {
        let class = r"\[([^\[\]\\]|\\[-dDwWsSnrt^$\\.*+?()\[\]{}|/])+\]";
        let atom = r"\\[dDwWsSnrt^$\\.*+?()\[\]{}|/]|[^\\\[\]{}(*+?^$|]";
        let repeat = r"([*+?]|\{\d+(,\d*)?\})\??";
        let other = r"\((\?:)?|\\[bB]|[|^$]";
        Regex::new(&format!("^(({class}|{atom})({repeat})?|{other})*$")).expect("it is constant")
    });
    PORTABLE.is_match(pattern)
}
