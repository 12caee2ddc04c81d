//! A flow's own skills: those that its steps name by a path in its folder. What they ask for, the
//! flow asks for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Callee;
use crate::base::limits::Limit;
use crate::manifest::Source;
use crate::manifest::skill_toml::Manifest;

/// Of all the flows within one, together.
const MAX_PARTS: usize = 100;
const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 4;
const MAX_REQUESTS: usize = 256;

#[derive(Default)]
pub struct Reading {
    count: usize,
    bytes: usize,
    /// The flows that are being read, the outermost first.
    within: Vec<PathBuf>,
}

pub fn read(flow: &mut Source, reading: &mut Reading) {
    let mut mistakes = Vec::new();
    let mut seen = BTreeSet::new();
    reading.within.push(flow.path.clone());
    for skill in flow
        .plan
        .iter()
        .flat_map(|plan| plan.actions())
        .map(|action| &action.skill)
    {
        let Callee::Own(path) = &skill.value else {
            continue;
        };
        match seen.insert(path).then(|| part(flow, path, reading)) {
            Some(Ok(part)) => {
                take_on(&mut flow.manifest, &part.manifest);
                flow.parts.insert(path.clone(), part);
            }
            Some(Err(reason)) => mistakes.push(flow.document.on_line(
                skill.line,
                &format!("the skill {path:?} cannot be used: {reason}"),
            )),
            None => {}
        }
    }
    reading.within.pop();
    flow.plan
        .iter_mut()
        .for_each(|plan| plan.mistakes.append(&mut mistakes));
}

fn part(flow: &Source, path: &str, reading: &mut Reading) -> Result<Source, String> {
    reading.count += 1;
    if reading.count > MAX_PARTS || reading.bytes > MAX_BYTES || reading.within.len() > MAX_DEPTH {
        return Err(format!(
            "a flow can have {MAX_PARTS} skills of its own, in {MAX_DEPTH} levels and 1MiB of manifests"
        ));
    }
    let place = flow
        .folder
        .locate(Path::new(path))
        .map_err(|error| error.to_string())?;
    // One that does not load may have been as slow to read as any.
    let part = Source::read_alone(&place);
    reading.bytes += part
        .as_ref()
        .map_or(MAX_BYTES / 4, |part| part.document.text.len());
    let mut part = part.map_err(|failure| failure.message)?;
    if !part.folder.path.starts_with(&flow.folder.path) {
        return Err("it leads outside the flow's folder".into());
    } else if reading.within.contains(&part.path) {
        return Err("it makes a cycle, as this flow is a step of it".into());
    }
    read(&mut part, reading);
    if part.manifest.needs.count() > MAX_REQUESTS {
        return Err(format!("it has more than {MAX_REQUESTS} needs"));
    }
    Ok(part)
}

fn take_on(flow: &mut Manifest, part: &Manifest) {
    flow.needs.add(&part.needs);
    flow.errors.extend(part.errors.clone());
    flow.confirm |= part.confirm;
    let effects = BTreeSet::from_iter(flow.side_effects.iter().chain(&part.side_effects).cloned());
    flow.side_effects = Vec::from_iter(effects);
    for (limit, amount) in part
        .limits
        .iter()
        .filter(|(limit, _)| *limit != Limit::Concurrency)
    {
        flow.limits
            .set(limit, amount.max(flow.limits.amount(limit)));
    }
}
