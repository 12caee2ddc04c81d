//! What a schema says about one location in a document, under any of its alternatives. It guides how a value is
//! written, and never decides whether the value is valid.

use std::collections::BTreeSet;

use super::Schema;
use super::graph::{Id, Node};

/// The subschemas that may apply to one value. With no schema there are none.
#[derive(Clone, Default)]
pub struct Shape<'a> {
    all: &'a [Node],
    nodes: Vec<&'a Node>,
}

impl<'a> Shape<'a> {
    pub fn of(schema: Option<&'a Schema>) -> Self {
        schema.map_or_else(Self::default, |schema| {
            Self::new(&schema.graph.nodes, vec![0])
        })
    }

    fn new(all: &'a [Node], mut next: Vec<Id>) -> Self {
        let mut nodes = Vec::new();
        let mut seen = vec![false; all.len()];
        while let Some(id) = next.pop() {
            if !std::mem::replace(&mut seen[id], true) {
                nodes.push(&all[id]);
                next.extend(all[id].always.iter().chain(&all[id].tried));
            }
        }
        Self { all, nodes }
    }

    pub fn property(&self, name: &str) -> Self {
        Self::new(
            self.all,
            self.nodes
                .iter()
                .filter_map(|node| node.property(name))
                .collect(),
        )
    }

    /// The shape of a nested field, from the names that lead to it.
    pub fn field<'name>(&self, names: impl Iterator<Item = &'name str>) -> Self {
        names.fold(self.clone(), |shape, name| shape.property(name))
    }

    pub fn item(&self) -> Self {
        Self::new(
            self.all,
            self.nodes.iter().filter_map(|node| node.items).collect(),
        )
    }

    /// The types that the subschemas name.
    pub fn types(&self) -> BTreeSet<&'a str> {
        self.nodes
            .iter()
            .flat_map(|node| &node.types)
            .map(String::as_str)
            .collect()
    }

    /// Whether the subschemas name the type `kind`, and not `other`.
    pub fn prefers(&self, kind: &str, other: &str) -> bool {
        let types = self.types();
        types.contains(kind) && !types.contains(other)
    }

    /// The properties that the subschemas describe or require.
    pub fn names(&self) -> BTreeSet<&'a str> {
        let names = self
            .nodes
            .iter()
            .flat_map(|node| node.properties.keys().chain(&node.required_names));
        names.map(String::as_str).collect()
    }

    /// Whether a subschema refuses the properties that it does not describe.
    pub fn is_closed(&self) -> bool {
        self.nodes
            .iter()
            .filter_map(|node| node.additional_properties)
            .any(|id| self.all[id].is_false)
    }

    /// Whether a valid object is likely to have the property `name`, once defaults are filled in.
    pub fn provides(&self, name: &str) -> bool {
        self.nodes
            .iter()
            .any(|node| node.required_names.iter().any(|required| required == name))
            || self
                .property(name)
                .nodes
                .iter()
                .any(|node| node.default.is_some())
    }
}
