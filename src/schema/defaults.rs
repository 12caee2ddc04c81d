//! Fills in missing fields from `default`, under the subschemas that are sure to apply: through `properties`, `items`,
//! `$ref` and `allOf`, and never through `anyOf` or `if`.

use std::collections::HashSet;

use super::graph::{Graph, Id, Node, size};
use crate::base::json::{self, Json, JsonRef, MAX_DEPTH};

/// Bounds both the walk and what it adds, as one large default can land in every item of an array.
pub const BUDGET: u64 = 20_000_000;
/// The cost of one added value against that budget.
const PER_VALUE: u64 = 32;
const TOO_LARGE: &str = "would grow too large with the schema's defaults filled in";

/// Leaves the document as it is if that would take more than `budget` steps.
pub fn fill(graph: &Graph, document: &mut Json, budget: u64) -> Result<(), &'static str> {
    if graph.nodes.iter().all(|node| node.default.is_none()) {
        return Ok(());
    }
    let mut filler = Filler {
        graph,
        left: budget,
        text: String::with_capacity(document.as_text().len()),
    };
    filler.value(&[0], document.root(), 0)?;
    if filler.text.len() > document.as_text().len() {
        *document = Json::from_compact(filler.text);
    }
    Ok(())
}

/// Writes the document anew, with the defaults.
struct Filler<'a> {
    graph: &'a Graph,
    left: u64,
    text: String,
}

impl Filler<'_> {
    fn value(&mut self, schemas: &[Id], value: JsonRef, depth: usize) -> Result<(), &'static str> {
        let is_container = value.is_array() || value.is_object();
        if is_container && depth >= MAX_DEPTH {
            return Err(TOO_LARGE);
        }
        if !is_container || schemas.is_empty() {
            self.text += value.as_text();
            return Ok(());
        }
        let nodes = self.graph.always_applied(schemas);
        let edges: usize = nodes
            .iter()
            .map(|node| 1 + node.always.len() + node.properties.len())
            .sum();
        self.spend(edges as u64)?;
        if value.is_object() {
            self.object(&nodes, value, depth)
        } else {
            self.array(&nodes, value, depth)
        }
    }

    fn array(&mut self, nodes: &[&Node], array: JsonRef, depth: usize) -> Result<(), &'static str> {
        self.text.push('[');
        for (index, item) in array.elements().enumerate() {
            self.spend(nodes.len() as u64)?;
            let schemas = Vec::from_iter(nodes.iter().filter_map(|node| node.item(index)));
            self.separate();
            self.value(&schemas, item, depth + 1)?;
        }
        self.text.push(']');
        Ok(())
    }

    fn object(
        &mut self,
        nodes: &[&Node],
        object: JsonRef,
        depth: usize,
    ) -> Result<(), &'static str> {
        self.text.push('{');
        for (name, field) in object.fields() {
            self.field(nodes, &name, field, depth)?;
        }
        let mut added = HashSet::new();
        for (name, id) in nodes.iter().flat_map(|node| &node.properties) {
            if object.get(name).is_none()
                && !added.contains(name)
                && let Some(default) = self.default(*id)?
            {
                added.insert(name);
                self.spend(name.len() as u64)?;
                self.field(nodes, name, default.root(), depth)?;
            }
        }
        self.text.push('}');
        Ok(())
    }

    fn field(
        &mut self,
        nodes: &[&Node],
        name: &str,
        value: JsonRef,
        depth: usize,
    ) -> Result<(), &'static str> {
        self.spend(nodes.len() as u64)?;
        let schemas = Vec::from_iter(nodes.iter().filter_map(|node| node.property(name)));
        self.separate();
        self.text.extend([&json::to_string(&name), ":"]);
        self.value(&schemas, value, depth + 1)
    }

    /// Writes the comma before each member but the first.
    fn separate(&mut self) {
        if !self.text.ends_with(['[', '{']) {
            self.text.push(',');
        }
    }

    fn default(&mut self, id: Id) -> Result<Option<Json>, &'static str> {
        let nodes = self.graph.always_applied(&[id]);
        let default = nodes.iter().find_map(|node| node.default.as_ref());
        let edges: usize = nodes.iter().map(|node| 1 + node.always.len()).sum();
        self.spend(edges as u64 + default.map_or(0, size) * PER_VALUE)?;
        Ok(default.cloned().map(Json::new))
    }

    fn spend(&mut self, steps: u64) -> Result<(), &'static str> {
        self.left = self.left.checked_sub(steps).ok_or(TOO_LARGE)?;
        Ok(())
    }
}
