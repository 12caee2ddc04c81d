//! The order of a plan's steps, and the mistakes that its shape shows.

use std::collections::{BTreeMap, BTreeSet};

use super::{Index, Lined, Link, MAX_MISTAKES, Origin, Plan};
use crate::base::document::Document;
use crate::manifest::json_template::JsonTemplate;

/// What is so whenever a step runs.
#[derive(Clone, Default)]
struct Setting {
    /// How these steps ended: well, or with a failure that went to that handler.
    endings: BTreeMap<Index, Option<Index>>,
    /// The steps that can lead to it.
    earlier: BTreeSet<Index>,
    /// Whether a failure can.
    has_error: bool,
}

pub fn settle(plan: &mut Plan, document: &Document) {
    let links = Vec::from_iter((0..plan.steps.len()).map(|index| plan.links(index)));
    let before = Vec::from_iter(plan.steps.iter().zip(&links).map(|(step, links)| {
        BTreeSet::from_iter(
            links
                .iter()
                .map(|link| link.from())
                .chain(step.needed().iter().copied()),
        )
    }));
    let mut order = Vec::new();
    let mut mistakes = Vec::new();
    while let Some(next) = (0..before.len()).find(|index| {
        !order.contains(index) && before[*index].iter().all(|from| order.contains(from))
    }) {
        order.push(next);
    }
    let name = |index: Index| plan.steps[index].id.value.as_str();
    let mut mistake = |line, message: String| mistakes.push(document.on_line(line, &message));
    if let Some(cycle) = cycle(&before, &order) {
        let names = Vec::from_iter(cycle.iter().map(|index| name(*index)));
        let is_cut_off = !cycle.contains(&0)
            && cycle
                .iter()
                .all(|index| before[*index].iter().all(|from| cycle.contains(from)));
        let more = if is_cut_off {
            ", and are unreachable"
        } else {
            ""
        };
        mistake(
            plan.steps[cycle[0]].id.line,
            format!("these steps make a cycle{more}: {}", names.join(" -> ")),
        );
    } else if !before[0].is_empty() {
        mistake(
            plan.steps[0].id.line,
            format!(
                "{:?} starts the flow, so nothing can come before it",
                name(0)
            ),
        );
    }

    let mut settings = vec![Some(Setting::default()); before.len()];
    for &index in &order {
        let step = &plan.steps[index];
        settings[index] = setting(index, &links[index], step.needed(), &settings);
        let Some(setting) = &settings[index] else {
            mistake(
                step.id.line,
                format!(
                    "the step {:?} is unreachable: what it waits for cannot all happen in one run",
                    name(index)
                ),
            );
            continue;
        };
        if step.recovers && !setting.has_error {
            mistake(
                step.id.line,
                format!("{:?} recovers, and no failure is routed to it", name(index)),
            );
        }
        let mut read = |stencil: &JsonTemplate, line, own: Option<Index>| {
            let can_read = |step| setting.earlier.contains(&step) || own == Some(step);
            placeholders(
                plan,
                stencil,
                line,
                document,
                &can_read,
                setting.has_error || own.is_some(),
                &mut mistake,
            );
        };
        step.when
            .iter()
            .for_each(|when| read(&when.value.value, when.line, None));
        step.action
            .input
            .iter()
            .for_each(|Lined { value, line }| read(value, *line, None));
        step.undo
            .iter()
            .flat_map(|undo| &undo.input)
            .for_each(|Lined { value, line }| read(value, *line, Some(index)));
    }
    if let Some(Lined { value, line }) = &plan.output {
        placeholders(plan, value, *line, document, &|_| true, false, &mut mistake);
    }
    plan.order = order;
    plan.mistakes.extend(mistakes);
}

/// One cycle among the steps that have no place in `order`, with its first step again at the end.
fn cycle(before: &[BTreeSet<Index>], order: &[Index]) -> Option<Vec<Index>> {
    let mut path = vec![(0..before.len()).find(|index| !order.contains(index))?];
    loop {
        let from = *before[*path.last()?]
            .iter()
            .find(|from| !order.contains(from))?;
        let again = path.iter().position(|seen| *seen == from);
        path.push(from);
        if let Some(start) = again {
            return Some(path.drain(start..).rev().collect());
        }
    }
}

/// `None` if the step can never run.
fn setting(
    index: Index,
    links: &[Link],
    needs: &[Index],
    settings: &[Option<Setting>],
) -> Option<Setting> {
    let through = |link: Link| {
        let mut setting = settings[link.from()].clone()?;
        let handler = matches!(link, Link::Failure(_)).then_some(index);
        setting.endings.insert(link.from(), handler);
        setting.earlier.insert(link.from());
        setting.has_error |= handler.is_some();
        Some(setting)
    };
    let both = |mut one: Setting, other: Setting| {
        for (step, ending) in &other.endings {
            one.endings
                .insert(*step, *ending)
                .is_none_or(|known| known == *ending)
                .then_some(())?;
        }
        Some(one.with(other))
    };
    let either = |mut one: Setting, other: Setting| {
        one.endings
            .retain(|step, ending| other.endings.get(step) == Some(ending));
        one.with(other)
    };
    let needed = needs.iter().try_fold(Setting::default(), |all, need| {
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

impl Setting {
    fn with(mut self, other: Self) -> Self {
        self.earlier.extend(other.earlier);
        self.has_error |= other.has_error;
        self
    }
}

fn placeholders(
    plan: &Plan,
    stencil: &JsonTemplate,
    line: usize,
    document: &Document,
    can_read: &dyn Fn(Index) -> bool,
    has_error: bool,
    mistake: &mut impl FnMut(usize, String),
) {
    let wrong = stencil.fields().into_iter().filter_map(|field| {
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
    for (braced, reason) in wrong.take(MAX_MISTAKES) {
        mistake(
            document.line_of(braced.trim_matches(['{', '}']), line),
            format!("{braced} {reason}"),
        );
    }
}
