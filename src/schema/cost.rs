//! Upper bounds on checking one document: on its work, in steps of some tens of nanoseconds, and on its memory.

use std::collections::HashMap;

use super::graph::{Graph, Id, Node};
use super::instance::Instance;
use crate::base::json::{Json, JsonRef, Kind};

/// The most steps that any check may take.
pub const BUDGET: u64 = 30_000_000;
/// The validator recurses as this walk does, on a thread's stack.
const MAX_NESTING: usize = 400;
/// The validator's cache may have this many entries, or one for each [`BYTES_PER_ENTRY`] of a larger document. An entry
/// takes up to a hundred bytes.
const MIN_ENTRIES: usize = 5000;
const BYTES_PER_ENTRY: usize = 64;
const TOO_COSTLY: &str = "would take too long to check against this schema";

/// Refuses a document whose validation would take more than `budget` steps, and otherwise returns it for the validator.
///
/// The validator caches its result for a container under a `$ref`, so that work counts once. If the cache would be too
/// large, the smallest containers are left out of it.
pub fn admit<'a>(
    graph: &Graph,
    document: &'a Json,
    budget: u64,
) -> Result<Instance<'a>, &'static str> {
    // For `unevaluated*`, the validator must be able to tell every container from the others.
    let caches_all = graph.nodes.iter().any(|node| node.unevaluated);
    let entries = MIN_ENTRIES.max(document.as_text().len() / BYTES_PER_ENTRY);
    let mut walk = Walk {
        graph,
        budget,
        spent: 0,
        nesting: 0,
        min_cached: 0,
        max_entries: if caches_all { 4 * entries } else { entries },
        cache: HashMap::new(),
    };
    loop {
        match walk.apply(0, document.root()) {
            Ok(unfolded) if graph.repeats_work && unfolded > budget => return Err(TOO_COSTLY),
            Ok(_) => {
                return Ok(Instance {
                    value: document.root(),
                    min_cached: walk.min_cached,
                });
            }
            Err(Stop::Refused(reason)) => return Err(reason),
            Err(Stop::CacheFull) if caches_all => return Err(TOO_COSTLY),
            Err(Stop::CacheFull) => {
                walk.min_cached = 8 * walk.min_cached.max(8);
                walk.nesting = 0;
                walk.cache.clear();
            }
        }
    }
}

enum Stop {
    Refused(&'static str),
    CacheFull,
}

struct Walk<'a> {
    graph: &'a Graph,
    budget: u64,
    spent: u64,
    nesting: usize,
    min_cached: usize,
    max_entries: usize,
    cache: HashMap<(Id, u32), u64>,
}

impl Walk<'_> {
    fn apply(&mut self, id: Id, value: JsonRef) -> Result<u64, Stop> {
        let node = &self.graph.nodes[id];
        let min_cached = self.min_cached;
        let is_cached = node.is_referenced && Instance { value, min_cached }.is_cached();
        let key = (id, value.id());
        if is_cached && let Some(&steps) = self.cache.get(&key) {
            self.spend(1)?;
            return Ok(steps);
        }
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err(Stop::Refused("is nested too deeply for this schema"));
        }
        let mut steps = self.spend(own_steps(node, value))?;
        each_subschema(node, value, |id, part, _| {
            self.apply(id, part)
                .map(|more| steps = steps.saturating_add(more))
        })?;
        let steps = steps.saturating_mul(1 + u64::from(node.unevaluated));
        self.nesting -= 1;
        if is_cached {
            if self.cache.len() == self.max_entries {
                return Err(Stop::CacheFull);
            }
            self.spend(16)?;
            self.cache.insert(key, steps);
        }
        Ok(steps)
    }

    fn spend(&mut self, steps: u64) -> Result<u64, Stop> {
        self.spent = self.spent.saturating_add(steps);
        if self.spent > self.budget {
            Err(Stop::Refused(TOO_COSTLY))
        } else {
            Ok(steps)
        }
    }
}

/// Calls `apply` with each subschema of `node`, the part of `value` that it may be checked against,
/// and the bytes that this adds to the part's path.
fn each_subschema<E>(
    node: &Node,
    value: JsonRef,
    mut apply: impl FnMut(Id, JsonRef, usize) -> Result<(), E>,
) -> Result<(), E> {
    node.always
        .iter()
        .chain(&node.tried)
        .try_for_each(|id| apply(*id, value, 0))?;
    for (index, item) in value.elements().enumerate() {
        node.item(index)
            .iter()
            .chain(&node.any_item)
            .try_for_each(|id| apply(*id, item, 8))?;
    }
    for (name, field) in value.fields() {
        let declared = node
            .properties
            .get(&*name)
            .or(node.additional_properties.as_ref());
        declared
            .into_iter()
            .chain(&node.any_property)
            .try_for_each(|id| apply(*id, field, 1 + name.len()))?;
        node.property_names
            .iter()
            .try_for_each(|id| apply(*id, field.key(), 0))?;
    }
    Ok(())
}

/// How many of a document's errors can be collected within the memory that it may take.
pub enum Errors {
    All,
    First,
    None,
}

/// The validator collects all errors before it shows the first, so this supposes that everything is wrong. An error holds
/// its path and a part of the schema, and may list each member of its value.
pub fn errors_that_fit(graph: &Graph, document: &Json) -> Errors {
    /// In units of a few hundred bytes at most. A visit to a subschema costs one unit.
    const MIN_UNITS: u64 = 20_000;
    const BYTES_PER_UNIT: u64 = 128;
    fn visit(graph: &Graph, id: Id, value: JsonRef, path: usize, left: &mut u64) -> Result<(), ()> {
        let node = &graph.nodes[id];
        let each = 1 + path as u64 / 256;
        let units = each * (1 + node.required_size) + node.quoted_size + listed(node, value);
        *left = left.checked_sub(units).ok_or(())?;
        each_subschema(node, value, |id, part, added| {
            visit(graph, id, part, path + added, left)
        })
    }
    let root = document.root();
    let units = MIN_UNITS.max(root.as_text().len() as u64 / BYTES_PER_UNIT);
    if visit(graph, 0, root, 0, &mut { units }).is_ok() {
        return Errors::All;
    }
    // One error under `anyOf` holds every error of every branch.
    let has_large_errors = |node: &Node| !node.alternatives.is_empty() || node.unevaluated;
    let has_many_keys = |value: JsonRef| value.count_fields() as u64 / 4 > units;
    if graph.nodes.iter().any(has_large_errors) || root.descendants().any(has_many_keys) {
        Errors::None
    } else {
        Errors::First
    }
}

/// The units of an error that lists the keys or the items which `node` does not expect.
fn listed(node: &Node, value: JsonRef) -> u64 {
    let items = if node.unevaluated {
        value.elements().count()
    } else {
        0
    };
    let keys = value.fields().map(|(name, _)| 1 + name.len() / 256);
    (items + keys.sum::<usize>()) as u64
}

fn own_steps(node: &Node, value: JsonRef) -> u64 {
    let on_value = match value.kind() {
        Kind::Null | Kind::Bool => 1,
        Kind::Number => own_size(value) * if node.does_arithmetic { 8 } else { 1 },
        Kind::String => {
            let length = value.as_str().unwrap_or_default().len();
            let format = if node.has_format { 8 + length } else { 0 };
            let pattern = node.pattern.map_or(0, |pattern| pattern.steps(length));
            own_size(value) + format as u64 + pattern
        }
        Kind::Array if node.unique_items => 4 * value.descendants().map(own_size).sum::<u64>(),
        Kind::Array => 1 + value.elements().count() as u64 / 4,
        Kind::Object => {
            let matching = |name: &str| {
                let patterns = node.name_patterns.iter();
                patterns
                    .map(|pattern| pattern.steps(name.len()))
                    .sum::<u64>()
            };
            let names = value
                .fields()
                .map(|(name, field)| own_size(field.key()) + matching(&name));
            1 + names.sum::<u64>()
        }
    };
    node.weight + on_value
}

/// The steps to read a value, without those within it.
fn own_size(value: JsonRef) -> u64 {
    let text = value.as_text();
    1 + match value.kind() {
        // Exact arithmetic writes an exponent out in full.
        Kind::Number if text.contains(['e', 'E']) => 200,
        Kind::Number => text.len() as u64 / 4,
        Kind::String => text.len() as u64 / 32,
        _ => 0,
    }
}
