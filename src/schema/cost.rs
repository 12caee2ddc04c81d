//! An upper bound on the work of checking one document, in steps of some tens of nanoseconds.

use std::collections::HashMap;

use serde_json::Value;

use super::graph::{Graph, Id, Node, size};

const BUDGET: u64 = 30_000_000;
/// The validator recurses as this walk does, on a thread's stack.
const MAX_NESTING: usize = 400;
const TOO_COSTLY: &str = "would take too long to check against this schema";

/// Refuses a document whose validation would exceed the budget. The validator caches its result for a container under a
/// `$ref`, so that work counts once.
pub fn admit(graph: &Graph, document: &Value) -> Result<(), &'static str> {
    let mut walk = Walk {
        graph,
        spent: 0,
        nesting: 0,
        cache: HashMap::new(),
    };
    match walk.apply(0, document)? {
        unfolded if graph.repeats_work && unfolded > BUDGET => Err(TOO_COSTLY),
        _ => Ok(()),
    }
}

struct Walk<'a> {
    graph: &'a Graph,
    spent: u64,
    nesting: usize,
    cache: HashMap<(Id, *const Value), u64>,
}

impl Walk<'_> {
    fn apply(&mut self, id: Id, value: &Value) -> Result<u64, &'static str> {
        let node = &self.graph.nodes[id];
        let key = (node.is_referenced && (value.is_array() || value.is_object()))
            .then_some((id, &raw const *value));
        if let Some(&steps) = key.and_then(|key| self.cache.get(&key)) {
            self.spend(1)?;
            return Ok(steps);
        }
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err("is nested too deeply for this schema");
        }
        let mut steps = self.spend(own_steps(node, value))?;
        each_subschema(node, value, |id, part, _| {
            self.apply(id, part)
                .map(|more| steps = steps.saturating_add(more))
        })?;
        let steps = steps.saturating_mul(1 + u64::from(node.unevaluated));
        self.nesting -= 1;
        if let Some(key) = key {
            // Caching takes memory, here and in the validator.
            self.spend(16)?;
            self.cache.insert(key, steps);
        }
        Ok(steps)
    }

    fn spend(&mut self, steps: u64) -> Result<u64, &'static str> {
        self.spent = self.spent.saturating_add(steps);
        if self.spent > BUDGET {
            Err(TOO_COSTLY)
        } else {
            Ok(steps)
        }
    }
}

/// Calls `apply` with each subschema of `node`, the part of `value` that it may be checked against,
/// and the bytes that this adds to the part's path.
fn each_subschema<E>(
    node: &Node,
    value: &Value,
    mut apply: impl FnMut(Id, &Value, usize) -> Result<(), E>,
) -> Result<(), E> {
    node.always
        .iter()
        .chain(&node.tried)
        .try_for_each(|id| apply(*id, value, 0))?;
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        node.item(index)
            .iter()
            .chain(&node.any_item)
            .try_for_each(|id| apply(*id, item, 8))?;
    }
    for (name, field) in value.as_object().into_iter().flatten() {
        let declared = node
            .properties
            .get(name)
            .or(node.additional_properties.as_ref());
        declared
            .into_iter()
            .chain(&node.any_property)
            .try_for_each(|id| apply(*id, field, 1 + name.len()))?;
        node.property_names
            .iter()
            .try_for_each(|id| apply(*id, &name.as_str().into(), 0))?;
    }
    Ok(())
}

/// Whether every error fits in memory, if everything is wrong. The validator collects them all
/// before it shows the first. Each holds its path and a part of the schema, and under `anyOf` or
/// `oneOf` a copy of its value.
pub fn errors_fit(graph: &Graph, document: &Value) -> bool {
    /// In units of a few hundred bytes at most. A visit to a subschema costs one unit.
    const MEMORY_BUDGET: u64 = 300_000;
    fn visit(
        graph: &Graph,
        id: Id,
        value: &Value,
        path: usize,
        copied: bool,
        remaining: &mut u64,
    ) -> Result<(), ()> {
        let node = &graph.nodes[id];
        let names = value
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, _)| 1 + name.len() as u64 / 256);
        let each = 1 + path as u64 / 256 + if copied { size(value) } else { 0 };
        *remaining = remaining
            .checked_sub(each * (1 + node.required_size) + node.quoted_size + names.sum::<u64>())
            .ok_or(())?;
        let copied = copied || !node.alternatives.is_empty();
        each_subschema(node, value, |id, part, added| {
            visit(graph, id, part, path + added, copied, remaining)
        })
    }
    visit(graph, 0, document, 0, false, &mut { MEMORY_BUDGET }).is_ok()
}

fn own_steps(node: &Node, value: &Value) -> u64 {
    let on_value = match value {
        Value::Null | Value::Bool(_) => 1,
        Value::Number(_) => size(value) * if node.does_arithmetic { 8 } else { 1 },
        Value::String(text) => {
            let format = if node.has_format {
                8 + text.len() as u64
            } else {
                0
            };
            size(value) + format + node.pattern.map_or(0, |pattern| pattern.steps(text.len()))
        }
        Value::Array(_) if node.unique_items => 4 * size(value),
        Value::Array(items) => 1 + items.len() as u64 / 4,
        Value::Object(fields) => {
            let name = |name: &String| {
                node.name_patterns
                    .iter()
                    .map(|pattern| pattern.steps(name.len()))
                    .sum::<u64>()
            };
            1 + fields
                .keys()
                .map(|key| 1 + key.len() as u64 / 32 + name(key))
                .sum::<u64>()
        }
    };
    node.weight + on_value
}
