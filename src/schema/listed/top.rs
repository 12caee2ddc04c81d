//! The top of a listed schema. Models' APIs take only a plain object there, so the properties that lie under `$ref`,
//! `allOf` and `anyOf` are brought up to it.

use serde_json::{Map, Value, json};

use super::rebuild::{DEFINITIONS, Rebuilt, Side};

/// How many subschemas are searched for properties.
const MAX_VISITS: usize = 200;
const NOT_AT_TOP: [&str; 6] = ["$ref", "allOf", "anyOf", "oneOf", "enum", "const"];

/// The parts of a `Listed` that its top decides.
pub struct Top {
    pub schema: Value,
    pub other_rules: Map<String, Value>,
    pub refused_names: Vec<String>,
}

/// What holds for the properties of each object that a subschema accepts.
#[derive(Default)]
struct Fields {
    properties: Map<String, Value>,
    required: Vec<Value>,
    /// Whether it accepts no other property.
    is_closed: bool,
}

/// Takes the root out of `rebuilt`. The result has no `$defs` yet.
pub fn as_object(rebuilt: &mut Rebuilt, written: &Value, side: Side) -> Top {
    let root = std::mem::take(&mut rebuilt.root);
    let mut schema = Value::from(root.keywords);
    let mut fields = gather(&schema, &rebuilt.definitions, &mut MAX_VISITS.clone());
    let mut other_rules = root.other_rules;
    for keyword in NOT_AT_TOP {
        if let Some(keywords) = schema.as_object_mut() {
            keywords.shift_remove(keyword);
        }
        if let Some(rule) = written.get(keyword) {
            other_rules.insert(keyword.into(), rule.clone());
        }
    }
    for name in fields.required.iter().filter_map(Value::as_str) {
        fields.properties.entry(name).or_insert(json!({}));
    }

    let is_listed = |name: &str| side == Side::Output || is_portable_name(name);
    let (properties, refused): (Map<_, _>, Map<_, _>) =
        (fields.properties.into_iter()).partition(|(name, _)| is_listed(name));
    let (required, also_required): (Vec<_>, Vec<_>) =
        (fields.required.into_iter()).partition(|name| name.as_str().is_some_and(is_listed));
    let refused_names = Vec::from_iter(refused.keys().cloned());
    schema["type"] = "object".into();
    schema["properties"] = properties.into();
    if !required.is_empty() || !also_required.is_empty() {
        schema["required"] = required.into();
    }
    if !refused.is_empty() {
        schema["additionalProperties"] = true.into();
        other_rules.insert("properties".into(), refused.into());
    }
    if !also_required.is_empty() {
        other_rules.insert("required".into(), also_required.into());
    }
    Top {
        other_rules,
        refused_names,
        schema,
    }
}

/// Anthropic's API takes no other name for an argument.
pub fn is_portable_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    (1..=64).contains(&name.len()) && name.bytes().all(is_allowed)
}

fn gather(schema: &Value, definitions: &Map<String, Value>, visits_left: &mut usize) -> Fields {
    if *visits_left == 0 {
        return Fields::default();
    }
    *visits_left -= 1;
    let list = |keyword| schema[keyword].as_array().into_iter().flatten();
    let mut fields = Fields {
        properties: schema["properties"]
            .as_object()
            .cloned()
            .unwrap_or_default(),
        required: list("required").cloned().collect(),
        is_closed: schema["additionalProperties"] == false,
    };
    let reference = schema["$ref"].as_str();
    let target = reference.and_then(|to| definitions.get(to.strip_prefix(DEFINITIONS)?));
    for part in target.into_iter().chain(list("allOf")) {
        fields.add(gather(part, definitions, visits_left));
    }
    let alternatives = list("anyOf").map(|one| gather(one, definitions, visits_left));
    fields.add(Fields::of_any(&Vec::from_iter(alternatives)));
    fields
}

impl Fields {
    /// Adds what `other` says of the same object. Of two schemas for one property, either will do.
    fn add(&mut self, other: Self) {
        for (name, schema) in other.properties {
            self.properties.entry(name).or_insert(schema);
        }
        for name in other.required {
            if !self.required.contains(&name) {
                self.required.push(name);
            }
        }
        self.is_closed |= other.is_closed;
    }

    /// What holds whichever of `alternatives` an object matches.
    fn of_any(alternatives: &[Self]) -> Self {
        let Some(first) = alternatives.first() else {
            return Self::default();
        };
        let anything = json!({});
        let mut properties = Map::new();
        for name in alternatives.iter().flat_map(|one| one.properties.keys()) {
            let mut schemas = Vec::new();
            for one in alternatives {
                let schema = one.properties.get(name);
                if let Some(schema) = schema.or((!one.is_closed).then_some(&anything))
                    && !schemas.contains(&schema)
                {
                    schemas.push(schema);
                }
            }
            let schema = match schemas[..] {
                [only] => only.clone(),
                _ => json!({"anyOf": schemas}),
            };
            properties.insert(name.clone(), schema);
        }
        let is_always_required =
            |name: &&Value| alternatives.iter().all(|one| one.required.contains(name));
        Self {
            properties,
            required: first
                .required
                .iter()
                .filter(is_always_required)
                .cloned()
                .collect(),
            is_closed: alternatives.iter().all(|one| one.is_closed),
        }
    }
}
