//! A schema as a graph: which subschema applies to which part of a document, with every `$ref`
//! followed. It errs on the side of more edges than the validator will take.

use std::collections::{BTreeMap, HashMap, HashSet};

use referencing::{Draft, Registry, Resolver};
use serde_json::{Map, Value};

use super::pattern::Pattern;
use crate::base::digest::sha256;
use crate::base::text;

/// A node's index in [`Graph::nodes`]. The root's is 0.
pub type Id = usize;

/// The maximum number of subschemas that apply to one value, and the maximum length of a chain of them.
const MAX_FAN_OUT: u64 = 10_000;
const MAX_CHAIN: usize = 50;
/// The maximum number of pairs of a dynamic reference and an anchor that it could lead to.
const MAX_DYNAMIC: usize = 100_000;
/// Bounds on the time that compiling all of a schema's patterns takes.
const MAX_PATTERNS: usize = 500;
const MAX_STATES: u64 = 100_000;

/// The keywords that rule out some values of a type.
const CONSTRAINTS: [&str; 16] = [
    "const",
    "enum",
    "exclusiveMaximum",
    "exclusiveMinimum",
    "format",
    "maxItems",
    "maxLength",
    "maxProperties",
    "maximum",
    "minItems",
    "minLength",
    "minProperties",
    "minimum",
    "multipleOf",
    "pattern",
    "uniqueItems",
];
/// The keywords whose meaning is not analysed. Two versions of a schema are only compared for having the same value.
const OPAQUE: [&str; 14] = [
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "if",
    "maxContains",
    "minContains",
    "not",
    "patternProperties",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
];

pub struct Graph {
    pub nodes: Vec<Node>,
    /// Whether the validator may check one value against one subschema many times over.
    pub repeats_work: bool,
}

#[derive(Default)]
pub struct Node {
    /// Subschemas that always apply to the same value: `$ref` and `allOf`.
    pub always: Vec<Id>,
    /// Subschemas that are only tried on the same value: `anyOf`, `if`, `not` and the like.
    pub tried: Vec<Id>,
    /// The part of `tried` that is under `anyOf` and `oneOf`.
    pub alternatives: Vec<Id>,
    pub properties: BTreeMap<String, Id>,
    pub additional_properties: Option<Id>,
    /// Subschemas that may be tried on any property.
    pub any_property: Vec<Id>,
    pub property_names: Option<Id>,
    pub prefix_items: Vec<Id>,
    /// The subschema for the items after the prefix.
    pub items: Option<Id>,
    /// Subschemas that may be tried on any item.
    pub any_item: Vec<Id>,
    pub pattern: Option<Pattern>,
    pub name_patterns: Vec<Pattern>,
    /// The cost in steps of this node's own keywords, such as comparing with each value of an `enum`.
    pub weight: u64,
    /// An upper bound on the number of properties that this node can report as missing.
    pub required_size: u64,
    /// The size of the keywords that its errors quote.
    pub quoted_size: u64,
    pub has_format: bool,
    pub does_arithmetic: bool,
    pub unique_items: bool,
    /// Whether it has an `unevaluated*` keyword, which makes the validator go through its subschemas a second time.
    pub unevaluated: bool,
    /// Whether a `$ref` leads here.
    pub is_referenced: bool,
    pub default: Option<Value>,
    /// The names under `type`, and under `required`.
    pub types: Vec<String>,
    pub required_names: Vec<String>,
    /// Its keywords that are among [`CONSTRAINTS`], and a digest of each among [`OPAQUE`].
    pub constraints: Vec<(&'static str, Value)>,
    /// Whether it is the schema `false`.
    pub is_false: bool,
}

impl Graph {
    pub fn new(schema: &Value, draft: Draft) -> Result<Self, String> {
        let resource = draft.create_resource_ref(schema);
        let base = referencing::uri::from_str("json-schema:///").map_err(bad_reference)?;
        // A registry has no way to fetch or read anything unless it is given one.
        let registry = Registry::new().draft(draft).add(base.as_str(), resource);
        let registry = registry
            .and_then(|registry| registry.prepare())
            .map_err(bad_reference)?;
        let resolver = registry
            .resolver(base)
            .in_subresource(resource)
            .map_err(bad_reference)?;

        let mut builder = Builder::default();
        builder.intern(schema, &resolver, draft);
        while let Some((id, schema, resolver, draft)) = builder.pending.pop() {
            builder.nodes[id] = builder.node(id, schema, &resolver, draft)?;
        }
        if builder.dynamic.len() * builder.anchors.len() > MAX_DYNAMIC {
            return Err("explodes: it has too many dynamic references and anchors".into());
        }
        let graph = builder.finish();
        let mut sizes = vec![None; graph.nodes.len()];
        for id in 0..graph.nodes.len() {
            graph.measure_fan_out(id, &mut sizes, &mut Vec::new())?;
        }
        Ok(graph)
    }

    /// The nodes at `start`, and every node that they reach through `$ref` and `allOf`.
    pub fn always_applied(&self, start: &[Id]) -> Vec<&Node> {
        let mut ids = Vec::new();
        let mut next = start.iter().rev().copied().collect::<Vec<_>>();
        let mut seen = HashSet::new();
        while let Some(id) = next.pop() {
            if seen.insert(id) {
                ids.push(id);
                next.extend(self.nodes[id].always.iter().rev());
            }
        }
        ids.into_iter().map(|id| &self.nodes[id]).collect()
    }

    /// How many subschemas apply to one value under `id`, and the length of their longest chain. It refuses a loop, and
    /// either number above its limit.
    fn measure_fan_out(
        &self,
        id: Id,
        known: &mut [Option<(u64, usize)>],
        path: &mut Vec<Id>,
    ) -> Result<(u64, usize), String> {
        if let Some(size) = known[id] {
            return Ok(size);
        }
        if path.contains(&id) {
            return Err(
                "loops: a $ref leads back to itself without moving into the document".into(),
            );
        }
        let too_long = || format!("has a chain of more than {MAX_CHAIN} subschemas for one value");
        if path.len() > MAX_CHAIN {
            return Err(too_long());
        }
        let node = &self.nodes[id];
        let mut count = 1;
        let mut chain = 0;
        path.push(id);
        for next in node.always.iter().chain(&node.tried) {
            let (more, length) = self.measure_fan_out(*next, known, path)?;
            count += more << u32::from(node.unevaluated);
            chain = chain.max(length + 1);
        }
        path.pop();
        if chain > MAX_CHAIN {
            return Err(too_long());
        }
        if count > MAX_FAN_OUT {
            return Err(format!(
                "explodes: more than {MAX_FAN_OUT} subschemas apply to one value"
            ));
        }
        Ok(*known[id].insert((count, chain)))
    }
}

impl Node {
    /// The subschema that applies to the property `name`, if there is no doubt which.
    pub fn property(&self, name: &str) -> Option<Id> {
        match self.properties.get(name) {
            Some(id) => Some(*id),
            None if self.name_patterns.is_empty() => self.additional_properties,
            None => None,
        }
    }

    pub fn item(&self, index: usize) -> Option<Id> {
        self.prefix_items.get(index).copied().or(self.items)
    }

    /// Records what a keyword means for comparing schemas, and for the cost of validation and of its errors.
    fn note_keyword(&mut self, keyword: &str, value: &Value) {
        match keyword {
            "type" => self.types = strings(value),
            "required" => self.required_names = strings(value),
            _ => {}
        }
        if let Some(keyword) = CONSTRAINTS.into_iter().find(|known| *known == keyword) {
            self.constraints.push((keyword, value.clone()));
        }
        if let Some(keyword) = OPAQUE.into_iter().find(|known| *known == keyword) {
            self.constraints
                .push((keyword, sha256(value.to_string()).into()));
        }
        self.unevaluated |= keyword.starts_with("unevaluated");
        match keyword {
            "required" | "dependentRequired" | "dependencies" => self.required_size += size(value),
            "not" | "pattern" | "format" | "contentEncoding" | "contentMediaType" => {
                self.quoted_size += size(value) / 2
            }
            _ => {}
        }
    }
}

#[derive(Default)]
struct Builder<'r> {
    nodes: Vec<Node>,
    ids: HashMap<*const Value, Id>,
    /// A work list, as a chain of references can be longer than a stack is deep.
    pending: Vec<(Id, &'r Value, Resolver<'r>, Draft)>,
    referenced: Vec<Id>,
    /// Dynamic anchors, and references that may lead to any anchor of their name.
    anchors: Vec<(&'r str, Id)>,
    dynamic: Vec<(&'r str, Id)>,
    patterns: usize,
    states: u64,
}

impl<'r> Builder<'r> {
    fn intern(&mut self, schema: &'r Value, resolver: &Resolver<'r>, draft: Draft) -> Id {
        *self.ids.entry(schema).or_insert_with(|| {
            self.nodes.push(Node::default());
            self.pending
                .push((self.nodes.len() - 1, schema, resolver.clone(), draft));
            self.nodes.len() - 1
        })
    }

    fn node(
        &mut self,
        id: Id,
        schema: &'r Value,
        resolver: &Resolver<'r>,
        draft: Draft,
    ) -> Result<Node, String> {
        let mut node = Node {
            is_false: *schema == false,
            ..Node::default()
        };
        let Some(keywords) = schema.as_object() else {
            return Ok(node);
        };
        for (keyword, value) in keywords {
            let mut sub = |schema: &'r Value| {
                let draft = draft.detect(schema);
                let resolver = resolver.in_subresource(draft.create_resource_ref(schema));
                Ok::<_, String>(self.intern(schema, &resolver.map_err(bad_reference)?, draft))
            };
            let mut each = |schemas: &mut dyn Iterator<Item = &'r Value>| {
                schemas.map(&mut sub).collect::<Result<Vec<_>, _>>()
            };
            match (keyword.as_str(), value) {
                ("allOf", Value::Array(list)) => node.always.extend(each(&mut list.iter())?),
                ("anyOf" | "oneOf", Value::Array(list)) => {
                    let alternatives = each(&mut list.iter())?;
                    node.tried.extend(&alternatives);
                    node.alternatives.extend(alternatives);
                }
                ("not" | "if" | "then" | "else", _) => node.tried.push(sub(value)?),
                ("dependentSchemas" | "dependencies", Value::Object(map)) => {
                    node.tried.extend(each(&mut map.values())?);
                    node.weight += map
                        .values()
                        .filter(|names| names.is_array())
                        .map(size)
                        .sum::<u64>();
                }
                ("$defs" | "definitions", Value::Object(map)) => drop(each(&mut map.values())?),
                ("properties", Value::Object(map)) => {
                    node.properties = map.keys().cloned().zip(each(&mut map.values())?).collect();
                    node.weight += map.len() as u64 / 4;
                }
                ("patternProperties", Value::Object(map)) => {
                    node.any_property.extend(each(&mut map.values())?);
                    node.name_patterns = map
                        .keys()
                        .map(|name| self.pattern(name))
                        .collect::<Result<_, _>>()?;
                }
                ("additionalProperties", _) => node.additional_properties = Some(sub(value)?),
                ("unevaluatedProperties", _) => node.any_property.push(sub(value)?),
                ("propertyNames", _) => node.property_names = Some(sub(value)?),
                ("prefixItems" | "items", Value::Array(list)) => {
                    node.prefix_items = each(&mut list.iter())?
                }
                ("items", _) => node.items = Some(sub(value)?),
                ("additionalItems" | "contains" | "unevaluatedItems", _) => {
                    node.any_item.push(sub(value)?)
                }
                ("$ref" | "$dynamicRef" | "$recursiveRef", Value::String(reference)) => {
                    let (target, resolver, draft) = resolver
                        .lookup(reference)
                        .map_err(bad_reference)?
                        .into_inner();
                    let target = self.intern(target, &resolver, draft);
                    node.always.push(target);
                    self.referenced.push(target);
                    if keyword != "$ref" {
                        self.dynamic
                            .push((reference.rsplit('#').next().unwrap_or_default(), id));
                    }
                }
                ("$dynamicAnchor", Value::String(name)) => self.anchors.push((name, id)),
                ("$recursiveAnchor", _) => self.anchors.push(("", id)),
                ("pattern", Value::String(pattern)) => node.pattern = Some(self.pattern(pattern)?),
                // The validator looks a string up in a set.
                ("enum", Value::Array(list)) if list.iter().all(Value::is_string) => {
                    node.weight += list.len() as u64 / 8
                }
                ("enum" | "const" | "required" | "dependentRequired", _) => {
                    node.weight += size(value)
                }
                ("format" | "contentEncoding" | "contentMediaType", _) => node.has_format = true,
                (
                    "multipleOf" | "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum",
                    _,
                ) => {
                    node.does_arithmetic = true;
                    node.weight += size(value) - 1;
                }
                ("uniqueItems", Value::Bool(true)) => node.unique_items = true,
                ("default", _) if is_usable_default(value, keywords) => {
                    node.default = Some(value.clone())
                }
                _ => {}
            }
            node.note_keyword(keyword, value);
        }
        // `items` after `prefixItems` means "the rest" only since 2020-12.
        if draft < Draft::Draft202012 && keywords.contains_key("prefixItems") {
            node.any_item.extend(node.items);
        }
        Ok(node)
    }

    fn pattern(&mut self, written: &str) -> Result<Pattern, String> {
        let pattern = Pattern::new(written)?;
        self.patterns += 1;
        self.states += pattern.states;
        if self.patterns > MAX_PATTERNS || self.states > MAX_STATES {
            return Err(format!(
                "has more than {MAX_PATTERNS} patterns, or {MAX_STATES} states in them all"
            ));
        }
        Ok(pattern)
    }

    fn finish(mut self) -> Graph {
        for id in self.referenced {
            self.nodes[id].is_referenced = true;
        }
        let mut by_name: HashMap<&str, Vec<Id>> = HashMap::new();
        for (name, anchor) in self.anchors {
            by_name.entry(name).or_default().push(anchor);
            self.nodes[anchor].is_referenced = true;
        }
        for (name, from) in &self.dynamic {
            let Node { always, tried, .. } = &mut self.nodes[*from];
            let anchors = by_name
                .get(name)
                .into_iter()
                .flatten()
                .filter(|anchor| !always.contains(anchor));
            tried.extend(anchors);
        }
        let repeats_work =
            !self.dynamic.is_empty() || self.nodes.iter().any(|node| node.unevaluated);
        Graph {
            nodes: self.nodes,
            repeats_work,
        }
    }
}

/// One string, or those of an array.
fn strings(value: &Value) -> Vec<String> {
    let items = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    items
        .iter()
        .filter_map(|item| Some(item.as_str()?.into()))
        .collect()
}

/// Generators often write `"default": null` for an optional field whose type has no null.
fn is_usable_default(default: &Value, keywords: &Map<String, Value>) -> bool {
    let allows_null = |kind: &Value| {
        kind == "null"
            || kind
                .as_array()
                .is_some_and(|kinds| kinds.contains(&"null".into()))
    };
    !default.is_null() || keywords.get("type").is_none_or(allows_null)
}

/// The cost in steps of comparing, hashing or copying a value.
pub fn size(value: &Value) -> u64 {
    1 + match value {
        Value::Null | Value::Bool(_) => 0,
        // Exact arithmetic writes an exponent out in full.
        Value::Number(number) if number.as_str().contains('e') => 200,
        Value::Number(number) => number.as_str().len() as u64 / 4,
        Value::String(text) => text.len() as u64 / 32,
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, value)| 1 + key.len() as u64 / 32 + size(value))
            .sum(),
    }
}

fn bad_reference(error: referencing::Error) -> String {
    match error {
        referencing::Error::Unretrievable { uri, .. } => {
            let uri = uri.strip_prefix("json-schema:///").unwrap_or(&uri);
            format!(
                "refers to {:?}; a $ref may only point within its own schema",
                text::shorten(uri, 200)
            )
        }
        error => format!(
            "has a bad $ref or $id: {}",
            text::shorten(&error.to_string(), 300)
        ),
    }
}
