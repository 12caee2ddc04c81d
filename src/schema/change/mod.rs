//! How a change of schema would break callers. Whether one schema allows all that another does
//! cannot be told in general; this finds the changes that people make.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use super::Schema;
use super::graph::{Graph, Id, Node};

/// The keywords that rule out some values of a type.
pub const CONSTRAINTS: [&str; 16] = [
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
/// Those that are only compared for being the same.
pub const OPAQUE: [&str; 14] = [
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
const TYPES: [&str; 7] = [
    "array", "boolean", "integer", "null", "number", "object", "string",
];
const MAX_STEPS: usize = 500_000;
const MAX_DEPTH: usize = 64;
const MAX_FOUND: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// What callers sent must still be taken.
    Input,
    /// What they get must still be what they were promised.
    Output,
}

/// A sentence for each break.
pub fn breaks(side: Side, old: Option<&Schema>, new: Option<&Schema>) -> Vec<String> {
    if old.map(|schema| &schema.written) == new.map(|schema| &schema.written) {
        return Vec::new();
    }
    let anything = Graph {
        nodes: vec![Node::default()],
        repeats_work: false,
    };
    let [old, new] = [old, new].map(|schema| schema.map_or(&anything, |schema| &schema.graph));
    let (sent, taken) = if side == Side::Input {
        (old, new)
    } else {
        (new, old)
    };
    let mut walk = Walk {
        side,
        sent,
        taken,
        open: HashSet::new(),
        steps: 0,
    };
    let mut found = walk.compare(&[0], &[0], "");
    if walk.steps > MAX_STEPS {
        found = vec![walk.say("", "has a schema that is too intricate to compare")];
    }
    found.dedup();
    found.truncate(MAX_FOUND);
    found
}

/// Looks for values that `sent` allows and `taken` does not.
struct Walk<'a> {
    side: Side,
    sent: &'a Graph,
    taken: &'a Graph,
    /// The pairs on the way here, which a schema that refers to itself comes back to.
    open: HashSet<(Vec<Id>, Vec<Id>)>,
    steps: usize,
}

/// The subschemas that all hold for one value, and that value if it is one of an `enum`'s.
struct Place<'a>(Vec<&'a Node>, Option<&'a Value>);

impl<'a> Walk<'a> {
    fn compare(&mut self, sent: &[Id], taken: &[Id], path: &str) -> Vec<String> {
        let pair = (sent.to_vec(), taken.to_vec());
        if self.open.len() > MAX_DEPTH {
            self.steps = usize::MAX;
        }
        if self.steps > MAX_STEPS || !self.open.insert(pair.clone()) {
            return Vec::new();
        }
        let sent = self.choices(self.sent, sent);
        let taken = self.choices(self.taken, taken);
        let offered = Vec::from_iter(taken.iter().map(Place::types));
        let mut found = Vec::new();
        let all_offered: BTreeSet<_> = offered.iter().flatten().copied().collect();
        // Each type of each alternative that is sent needs one that takes it, and so does each value of an enum.
        let sent = sent
            .into_iter()
            .filter(|one| !one.is_false())
            .flat_map(|one| match one.values() {
                Some(values) if taken.len() > 1 => values
                    .iter()
                    .map(|value| Place(one.0.clone(), Some(value)))
                    .collect(),
                _ => vec![one],
            });
        for (index, one) in sent.enumerate() {
            self.steps = self.steps.saturating_add(one.size());
            if self.steps > MAX_STEPS {
                break;
            }
            let kinds = one.types();
            let lost: Vec<_> = kinds.difference(&all_offered).copied().collect();
            if !lost.is_empty() {
                let verb = if self.side == Side::Input {
                    "can no longer be"
                } else {
                    "can now be"
                };
                found.push(self.say(path, &format!("{verb} of the type {}", lost.join(" or "))));
            }
            for kind in kinds.intersection(&all_offered) {
                let mut nearest: Option<Vec<String>> = None;
                // From its own place on, where it most likely still is.
                for other in (0..taken.len()).map(|step| (index + step) % taken.len()) {
                    self.steps = self.steps.saturating_add(1);
                    if nearest.as_ref().is_some_and(Vec::is_empty) || self.steps > MAX_STEPS {
                        break;
                    } else if offered[other].contains(kind) {
                        let differences = self.differences(&one, &taken[other], kind, path);
                        nearest = nearest
                            .into_iter()
                            .chain([differences])
                            .min_by_key(Vec::len);
                    }
                }
                found.extend(nearest.unwrap_or_default());
            }
        }
        self.open.remove(&pair);
        found
    }

    /// The place under each of the alternatives at `ids`.
    fn choices(&mut self, graph: &'a Graph, ids: &[Id]) -> Vec<Place<'a>> {
        let holding = graph.holding(ids);
        let mut choices = Vec::new();
        for alternative in holding.iter().flat_map(|node| &node.alternatives) {
            if self.steps <= MAX_STEPS {
                let inner = self.choices(graph, &[*alternative]);
                self.steps = self.steps.saturating_add(inner.len() * holding.len());
                choices.extend(
                    inner
                        .into_iter()
                        .map(|inner| Place([&holding[..], &inner.0].concat(), None)),
                );
            }
        }
        self.steps = self.steps.saturating_add(holding.len());
        if choices.is_empty() {
            vec![Place(holding, None)]
        } else {
            choices
        }
    }

    /// For values of the type `kind`.
    fn differences(&mut self, sent: &Place, taken: &Place, kind: &str, path: &str) -> Vec<String> {
        self.steps = self.steps.saturating_add(sent.size() * taken.size());
        if self.steps > MAX_STEPS {
            return Vec::new();
        }
        let unmet = taken
            .constraints()
            .filter(|(keyword, bound)| !sent.implies(keyword, bound, kind));
        let mut found: Vec<_> = unmet
            .map(|(keyword, _)| match self.side {
                Side::Input => self.say(path, &format!("has a new or narrower {keyword:?}")),
                Side::Output => self.say(path, &format!("no longer keeps to its {keyword:?}")),
            })
            .collect();
        match kind {
            "object" => found.extend(self.fields(sent, taken, path)),
            "array" => {
                let listed = sent
                    .0
                    .iter()
                    .chain(&taken.0)
                    .map(|node| node.prefix_items.len())
                    .max();
                for index in 0..=listed.unwrap_or(0) {
                    let [sent, taken] =
                        [sent, taken].map(|place| place.each(|node| node.item(index)));
                    if !taken.is_empty() {
                        found.extend(self.compare(&sent, &taken, &format!("{path}[]")));
                    }
                }
            }
            _ => {}
        }
        found
    }

    fn fields(&mut self, sent: &Place, taken: &Place, path: &str) -> Vec<String> {
        let mut found = Vec::new();
        let ours = sent.names();
        let theirs = taken.names();
        for name in ours.union(&theirs) {
            let path = format!("{path}.{name}");
            let [from, to] = [sent, taken].map(|place| place.each(|node| node.property(name)));
            let from_place = Place(self.sent.holding(&from), None);
            let to_place = Place(self.taken.holding(&to), None);
            // An input's defaults are filled in before it is checked.
            let [sent_for_sure, needed] =
                [(sent, &from_place), (taken, &to_place)].map(|(object, field)| {
                    object.requires(name) && !(self.side == Side::Input && field.has_default())
                });
            let words = match (self.side, ours.contains(name), theirs.contains(name)) {
                (Side::Output, ours, true)
                    if !to_place.is_false() && (!ours || from_place.is_false()) =>
                {
                    "is dropped"
                }
                (Side::Output, ..) if needed && !sent_for_sure => "may now be absent",
                (Side::Input, ..) if needed && !sent_for_sure => "is newly required",
                (Side::Input, true, _) if to_place.is_false() && !from_place.is_false() => {
                    "is no longer taken"
                }
                // Callers are to ignore an output's new fields, and sent none of an input's.
                (Side::Output, true, false) if to.is_empty() || to_place.is_false() => continue,
                (Side::Input, false, _) if from.is_empty() => continue,
                _ => {
                    found.extend(self.compare(&from, &to, &path));
                    continue;
                }
            };
            found.push(self.say(&path, words));
        }
        let [from, to] = [sent, taken].map(|place| place.each(|node| node.additional_properties));
        match Place(self.taken.holding(&to), None).is_false() {
            true if self.side == Side::Input
                && !Place(self.sent.holding(&from), None).is_false() =>
            {
                found.push(self.say(path, "no longer takes fields that it does not name"))
            }
            false if !to.is_empty() => found.extend(self.compare(&from, &to, &format!("{path}.*"))),
            _ => {}
        }
        found
    }

    fn say(&self, path: &str, words: &str) -> String {
        let side = if self.side == Side::Input {
            "input"
        } else {
            "output"
        };
        match path.trim_start_matches('.') {
            "" => format!("the {side} {words}"),
            path => format!(
                "the {side}'s {:?} {words}",
                crate::base::text::shorten(path, 200)
            ),
        }
    }
}

impl<'a> Place<'a> {
    fn each(&self, find: impl Fn(&Node) -> Option<Id>) -> Vec<Id> {
        let ids: BTreeSet<_> = self.0.iter().filter_map(|node| find(node)).collect();
        ids.into_iter().collect()
    }

    fn size(&self) -> usize {
        self.0.iter().map(|node| 1 + node.weight as usize).sum()
    }

    fn is_false(&self) -> bool {
        self.0.iter().any(|node| node.is_false)
    }

    fn has_default(&self) -> bool {
        self.0.iter().any(|node| node.default.is_some())
    }

    fn requires(&self, name: &str) -> bool {
        self.0
            .iter()
            .flat_map(|node| &node.required_names)
            .any(|required| required == name)
    }

    fn names(&self) -> BTreeSet<&'a str> {
        let names = self
            .0
            .iter()
            .flat_map(|node| node.properties.keys().chain(&node.required_names));
        names.map(String::as_str).collect()
    }

    /// Here `number` is those that are not integers.
    fn types(&self) -> BTreeSet<&'static str> {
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
            .filter(|kind| self.0.iter().all(|node| allows(node, kind)) && is_listed(*kind))
            .collect()
    }

    fn constraints(&self) -> impl Iterator<Item = &'a (&'static str, Value)> {
        self.0.iter().flat_map(|node| &node.constraints)
    }

    /// All that it allows, if it lists them.
    fn values(&self) -> Option<&'a [Value]> {
        let one = self.1.map(std::slice::from_ref);
        one.or_else(|| {
            self.constraints()
                .find_map(|(keyword, value)| listed(keyword, value))
        })
    }

    /// Whether each of its values of the type `kind` meets that keyword.
    fn implies(&self, keyword: &str, bound: &Value, kind: &str) -> bool {
        if let Some(allowed) = listed(keyword, bound) {
            let within = |values: &[Value]| {
                values
                    .iter()
                    .all(|value| type_of(value) != kind || allowed.contains(value))
            };
            return kind == "null" || self.values().is_some_and(within);
        }
        let applies = match kind {
            _ if ["if", "then", "else", "not"].contains(&keyword) => true,
            "string" => keyword.ends_with("Length") || ["pattern", "format"].contains(&keyword),
            "integer" | "number" => keyword.ends_with("imum") || keyword == "multipleOf",
            "array" => keyword.ends_with("Items") || keyword.ends_with("ontains"),
            "object" => keyword.contains("ropert") || keyword.starts_with("depend"),
            _ => false,
        };
        let is_idle =
            *bound == false || (keyword.starts_with("min") && keyword != "minimum" && *bound == 0);
        let keeps = |number: f64| {
            bound.as_f64().is_some_and(|bound| match keyword {
                "multipleOf" => (number / bound - (number / bound).round()).abs() < 1e-9,
                _ if keyword.to_lowercase().contains("max") => number <= bound,
                _ => number >= bound,
            })
        };
        let has_own = |(own, value): &(&str, Value)| {
            let same = *own == keyword
                || own.strip_prefix("exclusiveM") == keyword.strip_prefix('m').or(Some(""));
            same && value.as_f64().map_or(value == bound, keeps)
        };
        let measure = |value: &Value| {
            value
                .as_f64()
                .or(value.as_str().map(|text| text.chars().count() as f64))
        };
        let each_keeps = |values: &[Value]| {
            let is_on_bound =
                |number| keyword.starts_with("exclusive") && bound.as_f64() == Some(number);
            values
                .iter()
                .filter(|value| type_of(value) == kind)
                .all(|value| {
                    measure(value).is_some_and(|number| keeps(number) && !is_on_bound(number))
                })
        };
        !applies
            || is_idle
            || self.constraints().any(has_own)
            || self.values().is_some_and(each_keeps)
    }
}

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

#[cfg(test)]
mod tests;
