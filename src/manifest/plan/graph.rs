//! Orders a plan's steps, and finds the mistakes in their graph: cycles, unreachable steps, and placeholders that can
//! have no value.

use std::collections::{BTreeMap, BTreeSet};

use super::types::{Index, Link, Located, MAX_MISTAKES, Origin, Plan};
use crate::base::document::Document;
use crate::manifest::json_template::JsonTemplate;

/// What is known about the run by the time that a step starts.
#[derive(Clone, Default)]
struct StepContext {
    /// The steps that are sure to have ended, each with the handler that its failure went to, or `None` if it did not
    /// fail.
    outcomes: BTreeMap<Index, Option<Index>>,
    /// The steps that can lead to this one.
    earlier: BTreeSet<Index>,
    /// Whether a failure can lead to this step.
    has_error: bool,
}

/// Sets the plan's `order`, and adds to its `mistakes`.
pub fn order_and_check(plan: &mut Plan, document: &Document) {
    let links = Vec::from_iter((0..plan.steps.len()).map(|index| plan.links(index)));
    let predecessors = Vec::from_iter(plan.steps.iter().zip(&links).map(|(step, links)| {
        let linked = links.iter().map(|link| link.from());
        BTreeSet::from_iter(linked.chain(step.needed().iter().copied()))
    }));
    let order = topological_order(&predecessors);

    let mut checker = Checker {
        plan,
        document,
        mistakes: Vec::new(),
    };
    checker.check_order(&predecessors, &order);
    let mut contexts = vec![Some(StepContext::default()); plan.steps.len()];
    for &index in &order {
        contexts[index] = step_context(index, &links[index], plan.steps[index].needed(), &contexts);
        checker.check_step(index, contexts[index].as_ref());
    }
    if let Some(Located { value, line }) = &plan.output {
        checker.check_placeholders(value, *line, |_| true, false);
    }

    let mistakes = checker.mistakes;
    plan.mistakes.extend(mistakes);
    plan.order = order;
}

/// Leaves out the steps that are in a cycle, or come after one.
fn topological_order(predecessors: &[BTreeSet<Index>]) -> Vec<Index> {
    let mut order = Vec::new();
    while let Some(next) = (0..predecessors.len()).find(|index| {
        !order.contains(index) && predecessors[*index].iter().all(|from| order.contains(from))
    }) {
        order.push(next);
    }
    order
}

/// One cycle among the steps that are not in `order`, with its first step again at the end.
fn find_cycle(predecessors: &[BTreeSet<Index>], order: &[Index]) -> Option<Vec<Index>> {
    let mut path = vec![(0..predecessors.len()).find(|index| !order.contains(index))?];
    loop {
        let from = *predecessors[*path.last()?]
            .iter()
            .find(|from| !order.contains(from))?;
        let again = path.iter().position(|seen| *seen == from);
        path.push(from);
        if let Some(start) = again {
            return Some(path.drain(start..).rev().collect());
        }
    }
}

/// The context of the step at `index`, from the `contexts` of the steps before it. `None` if the step can never run.
fn step_context(
    index: Index,
    links: &[Link],
    needs: &[Index],
    contexts: &[Option<StepContext>],
) -> Option<StepContext> {
    let through = |link: Link| {
        let mut context = contexts[link.from()].clone()?;
        let handler = matches!(link, Link::Failure(_)).then_some(index);
        context.outcomes.insert(link.from(), handler);
        context.earlier.insert(link.from());
        context.has_error |= handler.is_some();
        Some(context)
    };
    let both = |mut one: StepContext, other: StepContext| {
        for (step, outcome) in &other.outcomes {
            let known = one.outcomes.insert(*step, *outcome);
            // One step cannot end in two ways in the same run.
            if known.is_some_and(|known| known != *outcome) {
                return None;
            }
        }
        Some(one.merge(other))
    };
    let either = |mut one: StepContext, other: StepContext| {
        one.outcomes
            .retain(|step, outcome| other.outcomes.get(step) == Some(outcome));
        one.merge(other)
    };
    let needed = needs.iter().try_fold(StepContext::default(), |all, need| {
        both(all, through(Link::After(*need))?)
    })?;
    if links.is_empty() {
        return Some(needed);
    }
    links
        .iter()
        .filter_map(|link| both(through(*link)?, needed.clone()))
        .reduce(either)
}

impl StepContext {
    fn merge(mut self, other: Self) -> Self {
        self.earlier.extend(other.earlier);
        self.has_error |= other.has_error;
        self
    }
}

struct Checker<'a> {
    plan: &'a Plan,
    document: &'a Document,
    mistakes: Vec<String>,
}

impl Checker<'_> {
    /// The steps must have no cycle, and nothing may come before the first.
    fn check_order(&mut self, predecessors: &[BTreeSet<Index>], order: &[Index]) {
        let steps = &self.plan.steps;
        if let Some(cycle) = find_cycle(predecessors, order) {
            let names = Vec::from_iter(cycle.iter().map(|index| steps[*index].id.value.as_str()));
            let is_cut_off = !cycle.contains(&0)
                && cycle
                    .iter()
                    .all(|index| predecessors[*index].iter().all(|from| cycle.contains(from)));
            let more = if is_cut_off {
                ", and are unreachable"
            } else {
                ""
            };
            let message = format!("these steps make a cycle{more}: {}", names.join(" -> "));
            self.report(steps[cycle[0]].id.line, &message);
        } else if !predecessors[0].is_empty() {
            let Located { value: id, line } = &steps[0].id;
            self.report(
                *line,
                &format!("{id:?} starts the flow, so nothing can come before it"),
            );
        }
    }

    fn check_step(&mut self, index: Index, context: Option<&StepContext>) {
        let step = &self.plan.steps[index];
        let id = &step.id.value;
        let Some(context) = context else {
            let message = format!(
                "the step {id:?} is unreachable: what it waits for cannot all happen in one run"
            );
            return self.report(step.id.line, &message);
        };
        if step.recovers && !context.has_error {
            self.report(
                step.id.line,
                &format!("{id:?} recovers, and no failure is routed to it"),
            );
        }
        let is_earlier = |other| context.earlier.contains(&other);
        if let Some(when) = &step.when {
            self.check_placeholders(&when.value.value, when.line, is_earlier, context.has_error);
        }
        if let Some(Located { value, line }) = &step.action.input {
            self.check_placeholders(value, *line, is_earlier, context.has_error);
        }
        // An undo can also read its own step, and always has an error to read.
        if let Some(Located { value, line }) =
            step.undo.as_ref().and_then(|undo| undo.input.as_ref())
        {
            self.check_placeholders(
                value,
                *line,
                |other| is_earlier(other) || other == index,
                true,
            );
        }
    }

    /// Each placeholder must read the input, a step that it `can_read`, or the error if it `has_error`.
    fn check_placeholders(
        &mut self,
        template: &JsonTemplate,
        line: usize,
        can_read: impl Fn(Index) -> bool,
        has_error: bool,
    ) {
        let plan = self.plan;
        let invalid = template.fields().into_iter().filter_map(|field| {
            let reason = match plan.origin(field) {
                Err(reason) => reason,
                Ok((Origin::Error, _)) if !has_error => {
                    "has no value here, as no failure is routed this way".into()
                }
                Ok((Origin::Payload(step) | Origin::Facts(step), _)) if !can_read(step) => {
                    format!(
                        "reads the step {:?}, which does not come before this one",
                        plan.steps[step].id.value
                    )
                }
                Ok(_) => return None,
            };
            Some((field.in_braces(), reason))
        });
        for (placeholder, reason) in invalid.take(MAX_MISTAKES) {
            let line = self
                .document
                .line_of(placeholder.trim_matches(['{', '}']), line);
            self.report(line, &format!("{placeholder} {reason}"));
        }
    }

    fn report(&mut self, line: usize, message: &str) {
        self.mistakes.push(self.document.on_line(line, message));
    }
}
