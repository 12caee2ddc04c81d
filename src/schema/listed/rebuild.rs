//! Builds a schema anew from the portable keywords of another. Leaving a keyword out only ever lets more values through,
//! but for the few that another depends on, which are dealt with here.

use std::collections::{HashMap, VecDeque};

use referencing::{Draft, Registry, Resolver};
use serde_json::{Map, Value, json};

use super::keywords::{INPUT_ONLY, RULES, is_portable};
use crate::base::text;

/// Clients compile a schema by recursion, and overflow their stacks on a long chain of references.
const MAX_SUBSCHEMAS: usize = 400;
const MAX_RULES_BYTES: usize = 1000;
pub const DEFINITIONS: &str = "#/$defs/";

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Input,
    Output,
}

pub struct Rebuilt {
    pub root: Subschema,
    /// What each `$ref` leads to. No `$id` or anchor is left, as a client keeps those of all tools in one table.
    pub definitions: Map<String, Value>,
    pub is_cut: bool,
}

#[derive(Default)]
pub struct Subschema {
    pub keywords: Map<String, Value>,
    /// The original's rules that are not among `keywords`.
    pub other_rules: Map<String, Value>,
}

impl Subschema {
    /// The keywords, with the other rules in the description.
    pub fn described(mut self) -> Value {
        if !self.other_rules.is_empty() {
            let rules = Value::from(self.other_rules).to_string();
            let own = self.keywords.get("description").and_then(Value::as_str);
            let own = own.map_or_else(String::new, |own| format!("{own}\n"));
            let rules = text::shorten(&rules, MAX_RULES_BYTES);
            let description = format!("{own}It must also meet: {rules}");
            self.keywords
                .insert("description".into(), description.into());
        }
        self.keywords.into()
    }
}

/// Subschemas more than `max_depth` levels down accept anything. `None` if there are too many, or a reference is bad.
pub fn rebuild(written: &Value, side: Side, max_depth: usize) -> Option<Rebuilt> {
    let draft = Draft::Draft202012.detect(written);
    let base = referencing::uri::from_str("json-schema:///").ok()?;
    let registry = Registry::new().draft(draft);
    let registry = registry.add(base.as_str(), draft.create_resource_ref(written));
    let registry = registry.ok()?.prepare().ok()?;
    let outside = Scope {
        resolver: registry.resolver(base),
        draft,
        depth: 0,
    };
    let mut builder = Builder {
        side,
        max_depth,
        count: 0,
        is_cut: false,
        names: HashMap::new(),
        pending: VecDeque::new(),
    };
    let root = builder.subschema(written, &outside.enter(written, 0)?)?;
    let mut definitions = Map::new();
    while let Some((name, target, scope)) = builder.pending.pop_front() {
        definitions.insert(name, builder.subschema(target, &scope)?.described());
    }
    Some(Rebuilt {
        root,
        definitions,
        is_cut: builder.is_cut,
    })
}

/// What a subschema's keywords and references mean where it stands.
struct Scope<'r> {
    resolver: Resolver<'r>,
    draft: Draft,
    depth: usize,
}

impl<'r> Scope<'r> {
    fn enter(&self, schema: &'r Value, depth: usize) -> Option<Self> {
        let draft = self.draft.detect(schema);
        let resource = draft.create_resource_ref(schema);
        Some(Self {
            resolver: self.resolver.in_subresource(resource).ok()?,
            draft,
            depth,
        })
    }
}

struct Builder<'r> {
    side: Side,
    max_depth: usize,
    count: usize,
    is_cut: bool,
    /// The name under `$defs` of each subschema that a `$ref` leads to.
    names: HashMap<*const Value, String>,
    pending: VecDeque<(String, &'r Value, Scope<'r>)>,
}

impl<'r> Builder<'r> {
    fn subschema(&mut self, schema: &'r Value, scope: &Scope<'r>) -> Option<Subschema> {
        self.count += 1;
        if self.count > MAX_SUBSCHEMAS {
            return None;
        }
        let mut built = Subschema::default();
        let Some(written) = schema.as_object() else {
            if *schema == false && self.side == Side::Input {
                built.other_rules.insert("not".into(), json!({}));
            }
            return Some(built);
        };
        let ignores_siblings = scope.draft <= Draft::Draft7 && written.contains_key("$ref");
        for (keyword, value) in written {
            let keyword = keyword.as_str();
            if (ignores_siblings && !["$ref", "title", "description", "default"].contains(&keyword))
                || (self.side == Side::Output && INPUT_ONLY.contains(&keyword))
            {
                continue;
            }
            if is_portable(keyword, value, scope.draft) {
                built.keywords.insert(keyword.into(), value.clone());
            } else if let Some((keyword, value)) = self.applicator(keyword, schema, scope)? {
                built.keywords.insert(keyword.into(), value);
            } else if self.side == Side::Input && is_rule(keyword, value) {
                built.other_rules.insert(keyword.into(), value.clone());
            }
        }
        let types = built.keywords.get("type").unwrap_or(&Value::Null);
        let mut each_type = types.as_array().into_iter().flatten();
        if types == "array" || each_type.any(|name| name == "array") {
            built.keywords.entry("items").or_insert(json!({}));
        }
        Some(built)
    }

    /// What to list for a `keyword` of `schema` that holds subschemas. The inner `None` leaves it out.
    fn applicator(
        &mut self,
        keyword: &'r str,
        schema: &'r Value,
        scope: &Scope<'r>,
    ) -> Option<Option<(&'r str, Value)>> {
        let has = |other| schema.get(other).is_some();
        let value = &schema[keyword];
        let listed = match (keyword, value) {
            ("$ref", Value::String(reference)) => self.reference(reference, scope)?,
            ("properties", Value::Object(all)) => {
                let each = all
                    .iter()
                    .map(|(name, inner)| Some((name.clone(), self.inner(inner, scope)?)));
                each.collect::<Option<Value>>()?
            }
            // These two apply to what the other keyword leaves, and without that they would apply to more.
            ("additionalProperties", _) if has("patternProperties") => return Some(None),
            ("items", _) if has("prefixItems") || value.is_array() => return Some(None),
            ("additionalProperties", Value::Bool(_)) => value.clone(),
            ("additionalProperties" | "items", _) => self.inner(value, scope)?,
            ("oneOf", _) if has("anyOf") => return Some(None),
            ("allOf" | "anyOf" | "oneOf", Value::Array(all)) if !all.is_empty() => {
                let each = all.iter().map(|inner| self.inner(inner, scope));
                each.collect::<Option<Value>>()?
            }
            _ => return Some(None),
        };
        // A value could now match two alternatives, of which it matched only one before.
        Some(Some((
            if keyword == "oneOf" { "anyOf" } else { keyword },
            listed,
        )))
    }

    fn inner(&mut self, schema: &'r Value, outer: &Scope<'r>) -> Option<Value> {
        if outer.depth >= self.max_depth {
            self.is_cut = true;
            return Some(json!({}));
        }
        let scope = outer.enter(schema, outer.depth + 1)?;
        Some(self.subschema(schema, &scope)?.described())
    }

    fn reference(&mut self, reference: &str, scope: &Scope<'r>) -> Option<Value> {
        let (target, resolver, draft) = scope.resolver.lookup(reference).ok()?.into_inner();
        if !self.names.contains_key(&std::ptr::from_ref(target)) {
            let name = self.free_name(reference);
            self.names.insert(target, name.clone());
            let depth = scope.depth;
            let scope = Scope {
                resolver,
                draft,
                depth,
            };
            self.pending.push_back((name, target, scope));
        }
        let name = &self.names[&std::ptr::from_ref(target)];
        Some(format!("{DEFINITIONS}{name}").into())
    }

    /// The last word of `reference`, in characters that need no escaping, and with a number if it is taken.
    fn free_name(&self, reference: &str) -> String {
        let word = reference.rsplit(['/', '#']).next().unwrap_or_default();
        let plain = word
            .chars()
            .filter(|c| c.is_ascii_alphanumeric() || "_-".contains(*c));
        let mut name = String::from_iter(plain.take(64));
        while name.is_empty() || self.names.values().any(|taken| *taken == name) {
            name += &format!("_{}", self.names.len());
        }
        name
    }
}

fn is_rule(keyword: &str, value: &Value) -> bool {
    match keyword {
        // These two are draft 4's, which make a limit exclusive.
        "exclusiveMinimum" | "exclusiveMaximum" => *value == true,
        "additionalProperties" | "items" => true,
        _ => RULES.contains(&keyword),
    }
}
