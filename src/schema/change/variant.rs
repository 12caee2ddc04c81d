//! One alternative of a schema for one value, and what it allows.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::schema::graph::{Id, Node};

const TYPES: [&str; 7] = [
    "array", "boolean", "integer", "null", "number", "object", "string",
];

/// Subschemas that all apply to one value, once a branch of each `anyOf` and `oneOf` has been chosen.
pub struct Variant<'a> {
    pub nodes: Vec<&'a Node>,
    /// The only value that is allowed, if this variant stands for one member of an `enum`.
    value: Option<&'a Value>,
}

impl<'a> Variant<'a> {
    pub fn new(nodes: Vec<&'a Node>) -> Self {
        Self { nodes, value: None }
    }

    /// This variant, narrowed to one of the values that it lists.
    pub fn with_value(&self, value: &'a Value) -> Self {
        Self {
            nodes: self.nodes.clone(),
            value: Some(value),
        }
    }

    /// The subschemas that `find` picks from the nodes, each once.
    pub fn children(&self, find: impl Fn(&Node) -> Option<Id>) -> Vec<Id> {
        let ids: BTreeSet<_> = self.nodes.iter().filter_map(|node| find(node)).collect();
        ids.into_iter().collect()
    }

    pub fn size(&self) -> usize {
        self.nodes.iter().map(|node| 1 + node.weight as usize).sum()
    }

    pub fn is_false(&self) -> bool {
        self.nodes.iter().any(|node| node.is_false)
    }

    pub fn has_default(&self) -> bool {
        self.nodes.iter().any(|node| node.default.is_some())
    }

    pub fn requires(&self, name: &str) -> bool {
        self.nodes
            .iter()
            .flat_map(|node| &node.required_names)
            .any(|required| required == name)
    }

    pub fn names(&self) -> BTreeSet<&'a str> {
        let names = self
            .nodes
            .iter()
            .flat_map(|node| node.properties.keys().chain(&node.required_names));
        names.map(String::as_str).collect()
    }

    /// The types that the variant allows. Here `number` means a number that is not an integer.
    pub fn types(&self) -> BTreeSet<&'static str> {
        let allows = |node: &Node, kind: &str| {
            let is_named = |kind| node.types.iter().any(|named| named == kind);
            !node.is_false
                && (node.types.is_empty()
                    || is_named(kind)
                    || (kind == "integer" && is_named("number")))
        };
        let is_listed = |kind| {
            self.values()
                .is_none_or(|values| values.iter().any(|value| type_of(value) == kind))
        };
        TYPES
            .into_iter()
            .filter(|kind| self.nodes.iter().all(|node| allows(node, kind)) && is_listed(*kind))
            .collect()
    }

    pub fn constraints(&self) -> impl Iterator<Item = &'a (&'static str, Value)> {
        self.nodes.iter().flat_map(|node| &node.constraints)
    }

    /// All values that the variant allows, if it lists them with `enum` or `const`.
    pub fn values(&self) -> Option<&'a [Value]> {
        let one = self.value.map(std::slice::from_ref);
        one.or_else(|| {
            self.constraints()
                .find_map(|(keyword, value)| listed(keyword, value))
        })
    }

    /// Whether every value of the type `kind` that the variant allows also meets `keyword` with this `bound`.
    pub fn implies(&self, keyword: &str, bound: &Value, kind: &str) -> bool {
        if let Some(allowed) = listed(keyword, bound) {
            let within = |values: &[Value]| {
                values
                    .iter()
                    .all(|value| type_of(value) != kind || allowed.contains(value))
            };
            return kind == "null" || self.values().is_some_and(within);
        }
        let lower_case = keyword.to_lowercase();
        let applies = match kind {
            _ if ["if", "then", "else", "not"].contains(&keyword) => true,
            "string" => keyword.ends_with("Length") || ["pattern", "format"].contains(&keyword),
            "integer" | "number" => {
                lower_case.ends_with("minimum")
                    || lower_case.ends_with("maximum")
                    || keyword == "multipleOf"
            }
            "array" => keyword.ends_with("Items") || lower_case.ends_with("contains"),
            "object" => lower_case.contains("propert") || keyword.starts_with("depend"),
            _ => false,
        };
        // Such as `uniqueItems: false` or `minLength: 0`.
        let allows_everything =
            *bound == false || (keyword.starts_with("min") && keyword != "minimum" && *bound == 0);
        let meets_bound = |number: f64| {
            bound.as_f64().is_some_and(|bound| match keyword {
                "multipleOf" => (number / bound - (number / bound).round()).abs() < 1e-9,
                _ if lower_case.contains("max") => number <= bound,
                _ => number >= bound,
            })
        };
        let is_as_strict = |(own, value): &(&str, Value)| {
            let is_exclusive_form = matches!(
                (*own, keyword),
                ("exclusiveMinimum", "minimum") | ("exclusiveMaximum", "maximum")
            );
            let same = *own == keyword || is_exclusive_form;
            same && value.as_f64().map_or(value == bound, meets_bound)
        };
        let measure = |value: &Value| {
            value
                .as_f64()
                .or(value.as_str().map(|text| text.chars().count() as f64))
        };
        let all_meet_bound = |values: &[Value]| {
            let is_on_bound =
                |number| keyword.starts_with("exclusive") && bound.as_f64() == Some(number);
            values
                .iter()
                .filter(|value| type_of(value) == kind)
                .all(|value| {
                    measure(value).is_some_and(|number| meets_bound(number) && !is_on_bound(number))
                })
        };
        !applies
            || allows_everything
            || self.constraints().any(is_as_strict)
            || self.values().is_some_and(all_meet_bound)
    }
}

/// The values that an `enum` or a `const` allows.
fn listed<'a>(keyword: &str, value: &'a Value) -> Option<&'a [Value]> {
    match keyword {
        "enum" => value.as_array().map(Vec::as_slice),
        "const" => Some(std::slice::from_ref(value)),
        _ => None,
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => {
            "integer"
        }
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
