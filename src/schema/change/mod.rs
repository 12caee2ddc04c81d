//! Finds the changes to a schema that would break callers. Whether one schema allows all that another does cannot be
//! decided in general, so this looks for the changes that people commonly make.

mod variant;

use std::collections::{BTreeSet, HashSet};

use super::Schema;
use super::graph::{Graph, Id, Node};
use variant::Variant;

const MAX_STEPS: usize = 500_000;
const MAX_DEPTH: usize = 64;
const MAX_CHANGES: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// Every input that was valid must still be accepted.
    Input,
    /// Every output must still meet the old schema.
    Output,
}

/// A sentence for each breaking change from `old` to `new`. A missing schema allows anything.
pub fn breaking_changes(side: Side, old: Option<&Schema>, new: Option<&Schema>) -> Vec<String> {
    if old.map(|schema| &schema.written) == new.map(|schema| &schema.written) {
        return Vec::new();
    }
    let anything = Graph {
        nodes: vec![Node::default()],
        repeats_work: false,
    };
    let [old, new] = [old, new].map(|schema| schema.map_or(&anything, |schema| &schema.graph));
    let (sent, accepted) = if side == Side::Input {
        (old, new)
    } else {
        (new, old)
    };
    let mut comparison = Comparison {
        side,
        sent,
        accepted,
        in_progress: HashSet::new(),
        steps: 0,
    };
    let mut found = comparison.compare(&[0], &[0], "");
    if comparison.steps > MAX_STEPS {
        found = vec![comparison.describe("", "has a schema that is too intricate to compare")];
    }
    found.dedup();
    found.truncate(MAX_CHANGES);
    found
}

/// Looks for values that `sent` allows and `accepted` does not. For an input, `sent` is the old schema. For an output,
/// it is the new one.
struct Comparison<'a> {
    side: Side,
    sent: &'a Graph,
    accepted: &'a Graph,
    /// The pairs of subschemas that are being compared. A recursive schema comes back to one of them.
    in_progress: HashSet<(Vec<Id>, Vec<Id>)>,
    steps: usize,
}

impl<'a> Comparison<'a> {
    fn compare(&mut self, sent: &[Id], accepted: &[Id], path: &str) -> Vec<String> {
        let pair = (sent.to_vec(), accepted.to_vec());
        if self.in_progress.len() > MAX_DEPTH {
            self.steps = usize::MAX;
        }
        if self.steps > MAX_STEPS || !self.in_progress.insert(pair.clone()) {
            return Vec::new();
        }
        let sent = self.variants(self.sent, sent);
        let accepted = self.variants(self.accepted, accepted);
        let accepted_types = Vec::from_iter(accepted.iter().map(Variant::types));
        let mut found = Vec::new();
        let all_accepted_types: BTreeSet<_> = accepted_types.iter().flatten().copied().collect();
        // Some accepted variant must allow each type of each sent variant, and each value of an enum.
        let sent = sent
            .into_iter()
            .filter(|one| !one.is_false())
            .flat_map(|one| match one.values() {
                Some(values) if accepted.len() > 1 => {
                    values.iter().map(|value| one.with_value(value)).collect()
                }
                _ => vec![one],
            });
        for (index, one) in sent.enumerate() {
            self.steps = self.steps.saturating_add(one.size());
            if self.steps > MAX_STEPS {
                break;
            }
            let kinds = one.types();
            let lost: Vec<_> = kinds.difference(&all_accepted_types).copied().collect();
            if !lost.is_empty() {
                let verb = if self.side == Side::Input {
                    "can no longer be"
                } else {
                    "can now be"
                };
                found.push(
                    self.describe(path, &format!("{verb} of the type {}", lost.join(" or "))),
                );
            }
            for kind in kinds.intersection(&all_accepted_types) {
                let mut fewest: Option<Vec<String>> = None;
                // Start at the same index, where the matching variant most likely still is.
                for other in (0..accepted.len()).map(|step| (index + step) % accepted.len()) {
                    self.steps = self.steps.saturating_add(1);
                    if fewest.as_ref().is_some_and(Vec::is_empty) || self.steps > MAX_STEPS {
                        break;
                    } else if accepted_types[other].contains(kind) {
                        let differences = self.differences(&one, &accepted[other], kind, path);
                        fewest = fewest.into_iter().chain([differences]).min_by_key(Vec::len);
                    }
                }
                found.extend(fewest.unwrap_or_default());
            }
        }
        self.in_progress.remove(&pair);
        found
    }

    /// A variant for each alternative of the subschemas at `ids`.
    fn variants(&mut self, graph: &'a Graph, ids: &[Id]) -> Vec<Variant<'a>> {
        let nodes = graph.always_applied(ids);
        let mut variants = Vec::new();
        for alternative in nodes.iter().flat_map(|node| &node.alternatives) {
            if self.steps <= MAX_STEPS {
                let inner = self.variants(graph, &[*alternative]);
                self.steps = self.steps.saturating_add(inner.len() * nodes.len());
                variants.extend(
                    inner
                        .into_iter()
                        .map(|inner| Variant::new([&nodes[..], &inner.nodes].concat())),
                );
            }
        }
        self.steps = self.steps.saturating_add(nodes.len());
        if variants.is_empty() {
            vec![Variant::new(nodes)]
        } else {
            variants
        }
    }

    /// The breaking changes between two variants, for values of the type `kind`.
    fn differences(
        &mut self,
        sent: &Variant,
        accepted: &Variant,
        kind: &str,
        path: &str,
    ) -> Vec<String> {
        self.steps = self.steps.saturating_add(sent.size() * accepted.size());
        if self.steps > MAX_STEPS {
            return Vec::new();
        }
        let unmet = accepted
            .constraints()
            .filter(|(keyword, bound)| !sent.implies(keyword, bound, kind));
        let mut found: Vec<_> = unmet
            .map(|(keyword, _)| match self.side {
                Side::Input => self.describe(path, &format!("has a new or narrower {keyword:?}")),
                Side::Output => self.describe(path, &format!("no longer keeps to its {keyword:?}")),
            })
            .collect();
        match kind {
            "object" => found.extend(self.fields(sent, accepted, path)),
            "array" => {
                let listed = sent
                    .nodes
                    .iter()
                    .chain(&accepted.nodes)
                    .map(|node| node.prefix_items.len())
                    .max();
                for index in 0..=listed.unwrap_or(0) {
                    let [sent, accepted] =
                        [sent, accepted].map(|variant| variant.children(|node| node.item(index)));
                    if !accepted.is_empty() {
                        found.extend(self.compare(&sent, &accepted, &format!("{path}[]")));
                    }
                }
            }
            _ => {}
        }
        found
    }

    fn fields(&mut self, sent: &Variant, accepted: &Variant, path: &str) -> Vec<String> {
        let mut found = Vec::new();
        let sent_names = sent.names();
        let accepted_names = accepted.names();
        for name in sent_names.union(&accepted_names) {
            let path = format!("{path}.{name}");
            let [from, to] =
                [sent, accepted].map(|variant| variant.children(|node| node.property(name)));
            let sent_field = Variant::new(self.sent.always_applied(&from));
            let accepted_field = Variant::new(self.accepted.always_applied(&to));
            // An input's defaults are filled in before it is checked.
            let [always_sent, is_required] = [(sent, &sent_field), (accepted, &accepted_field)]
                .map(|(object, field)| {
                    object.requires(name) && !(self.side == Side::Input && field.has_default())
                });
            let change = match (
                self.side,
                sent_names.contains(name),
                accepted_names.contains(name),
            ) {
                (Side::Output, is_named, true)
                    if !accepted_field.is_false() && (!is_named || sent_field.is_false()) =>
                {
                    "is dropped"
                }
                (Side::Output, ..) if is_required && !always_sent => "may now be absent",
                (Side::Input, ..) if is_required && !always_sent => "is newly required",
                (Side::Input, true, _) if accepted_field.is_false() && !sent_field.is_false() => {
                    "is no longer taken"
                }
                // Callers must ignore an output's new fields, and have never sent an input's new fields.
                (Side::Output, true, false) if to.is_empty() || accepted_field.is_false() => {
                    continue;
                }
                (Side::Input, false, _) if from.is_empty() => continue,
                _ => {
                    found.extend(self.compare(&from, &to, &path));
                    continue;
                }
            };
            found.push(self.describe(&path, change));
        }
        let [from, to] =
            [sent, accepted].map(|variant| variant.children(|node| node.additional_properties));
        match Variant::new(self.accepted.always_applied(&to)).is_false() {
            true if self.side == Side::Input
                && !Variant::new(self.sent.always_applied(&from)).is_false() =>
            {
                found.push(self.describe(path, "no longer takes fields that it does not name"))
            }
            false if !to.is_empty() => found.extend(self.compare(&from, &to, &format!("{path}.*"))),
            _ => {}
        }
        found
    }

    fn describe(&self, path: &str, change: &str) -> String {
        let side = if self.side == Side::Input {
            "input"
        } else {
            "output"
        };
        match path.trim_start_matches('.') {
            "" => format!("the {side} {change}"),
            path => format!(
                "the {side}'s {:?} {change}",
                crate::base::text::shorten(path, 200)
            ),
        }
    }
}

#[cfg(test)]
mod tests;
