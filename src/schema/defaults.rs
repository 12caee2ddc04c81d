//! Fills in missing fields from `default`, under the subschemas that are sure to apply: through `properties`, `items`,
//! `$ref` and `allOf`, and never through `anyOf` or `if`.

use serde_json::Value;

use super::graph::{Graph, Id, size};
use crate::base::json::MAX_DEPTH;

/// Bounds both the walk and what it adds, as one large default can land in every item of an array.
const BUDGET: u64 = 20_000_000;
/// The cost of one added value against that budget.
const PER_VALUE: u64 = 32;
const TOO_LARGE: &str = "would grow too large with the schema's defaults filled in";

pub fn fill(graph: &Graph, document: &mut Value) -> Result<(), &'static str> {
    if graph.nodes.iter().all(|node| node.default.is_none()) {
        return Ok(());
    }
    Filler { graph, spent: 0 }.fill(&[0], document, 0)
}

struct Filler<'a> {
    graph: &'a Graph,
    spent: u64,
}

impl Filler<'_> {
    fn fill(
        &mut self,
        schemas: &[Id],
        value: &mut Value,
        depth: usize,
    ) -> Result<(), &'static str> {
        if !value.is_array() && !value.is_object() {
            return Ok(());
        }
        if depth >= MAX_DEPTH {
            return Err(TOO_LARGE);
        }
        let nodes = self.graph.always_applied(schemas);
        let edges: usize = nodes
            .iter()
            .map(|node| 1 + node.always.len() + node.properties.len())
            .sum();
        self.spend(edges as u64)?;
        match value {
            Value::Object(fields) => {
                for (name, id) in nodes.iter().flat_map(|node| &node.properties) {
                    if !fields.contains_key(name)
                        && let Some(default) = self.default(*id)?
                    {
                        fields.insert(name.clone(), default);
                        self.spend(name.len() as u64)?;
                    }
                }
                for (name, field) in fields {
                    self.spend(nodes.len() as u64)?;
                    let schemas: Vec<_> = nodes
                        .iter()
                        .filter_map(|node| node.property(name))
                        .collect();
                    self.fill(&schemas, field, depth + 1)?;
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.spend(nodes.len() as u64)?;
                    let schemas: Vec<_> =
                        nodes.iter().filter_map(|node| node.item(index)).collect();
                    self.fill(&schemas, item, depth + 1)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn default(&mut self, id: Id) -> Result<Option<Value>, &'static str> {
        let nodes = self.graph.always_applied(&[id]);
        let default = nodes.iter().find_map(|node| node.default.as_ref());
        let edges: usize = nodes.iter().map(|node| 1 + node.always.len()).sum();
        self.spend(edges as u64 + default.map_or(0, size) * PER_VALUE)?;
        Ok(default.cloned())
    }

    fn spend(&mut self, steps: u64) -> Result<(), &'static str> {
        self.spent += steps;
        if self.spent > BUDGET {
            Err(TOO_LARGE)
        } else {
            Ok(())
        }
    }
}
