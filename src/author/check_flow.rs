//! The mistakes in a flow that show only beside the skills that it calls.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::id::SkillName;
use crate::base::text;
use crate::manifest::Source;
use crate::manifest::json_template::JsonTemplate;
use crate::manifest::plan::{
    Action, Callee, Lined, Link, MAX_MISTAKES, Origin, Plan, UNDO_WITH_DEDUPE,
};
use crate::manifest::skill_toml::Format;
use crate::manifest::template::Field;
use crate::result::Failure;
use crate::schema::{Schema, Shape};
use serde_json::Value;

/// The manifest of a published skill.
pub type Lookup<'a> = &'a dyn Fn(&SkillName) -> Result<Source, Failure>;

/// What a skill says of its calls.
struct Contract {
    input: Option<Schema>,
    output: Option<Schema>,
    idempotent: bool,
    dedupes: bool,
    files: BTreeSet<String>,
}

struct Checker<'a> {
    source: &'a Source,
    plan: &'a Plan,
    own: Contract,
    /// By the name that the flow has for it.
    contracts: BTreeMap<String, Contract>,
}

/// Each with its file and line.
pub fn mistakes(source: &Source, plan: &Plan, lookup: Lookup) -> Vec<String> {
    let mut mistakes = plan.mistakes.clone();
    let mut contracts = BTreeMap::new();
    for Lined {
        value: callee,
        line,
    } in plan.actions().map(|action| &action.skill)
    {
        let contract = match callee {
            _ if contracts.contains_key(&callee.to_string()) => None,
            Callee::Own(path) => source.parts.get(path).map(Contract::of),
            Callee::Published(name) => {
                let unknown = |failure: Failure| {
                    mistakes.push(
                        source
                            .document
                            .on_line(*line, &format!("unknown skill {name}: {}", failure.message)),
                    )
                };
                lookup(name)
                    .map_err(unknown)
                    .ok()
                    .as_ref()
                    .map(Contract::of)
            }
        };
        contracts.extend(contract.map(|contract| (callee.to_string(), contract)));
    }
    let checker = Checker {
        source,
        plan,
        own: Contract::of(source),
        contracts,
    };
    plan.actions()
        .for_each(|action| checker.action(action, &mut mistakes));
    for step in &plan.steps {
        let dedupes = checker
            .contracts
            .get(&step.action.skill.value.to_string())
            .is_some_and(|contract| contract.dedupes);
        let mistake = |undo: &Action| {
            source.document.on_line(
                undo.skill.line,
                &format!("the step {:?} {UNDO_WITH_DEDUPE}", step.id.value),
            )
        };
        mistakes.extend(step.undo.as_ref().filter(|_| dedupes).map(mistake));
    }
    for when in plan.steps.iter().flat_map(|step| &step.when) {
        checker.value(
            &when.value.value,
            &Shape::default(),
            "",
            when.line,
            &mut mistakes,
        );
    }
    if let Some(Lined { value, line }) = &plan.output {
        checker.value(
            value,
            &Shape::of(checker.own.output.as_ref()),
            "the flow's output",
            *line,
            &mut mistakes,
        );
    }
    mistakes
}

/// What may be meant.
pub fn warnings(source: &Source, plan: &Plan) -> Vec<String> {
    let beside = plan
        .steps
        .windows(2)
        .enumerate()
        .filter_map(|(index, pair)| {
            let routed = pair[0].on_success.as_ref().filter(|to| {
                to.value != index + 1 && plan.links(index + 1) == [Link::After(index)]
            })?;
            let [above, step, other] =
                [&pair[0], &pair[1], &plan.steps[routed.value]].map(|step| &step.id.value);
            Some(source.document.on_line(
                pair[1].id.line,
                &format!(
                    "no route names {step:?}, so it follows {above:?} and runs beside {other:?}"
                ),
            ))
        });
    beside.collect()
}

impl Contract {
    /// A schema that does not load says nothing here, and is its own skill's mistake.
    fn of(source: &Source) -> Self {
        let manifest = &source.manifest;
        let text = || {
            Schema::new(serde_json::json!({"properties": {"text": {"type": "string"}, "exit_code": {"type": "integer"}}})).ok()
        };
        Self {
            input: source.input_schema().ok().flatten(),
            output: source
                .output_schema()
                .ok()
                .flatten()
                .or_else(|| (manifest.output.format == Format::Text).then(text)?),
            idempotent: manifest.idempotent,
            dedupes: manifest.dedupe.is_some(),
            files: manifest
                .input
                .files
                .iter()
                .map(|field| field.0.clone())
                .collect(),
        }
    }
}

impl Checker<'_> {
    fn action(&self, action: &Action, mistakes: &mut Vec<String>) {
        let name = action.skill.value.to_string();
        let document = &self.source.document;
        let contract = self.contracts.get(&name);
        if let Some(retry) = action.retry.as_ref().filter(|retry| {
            retry.value.max_attempts.get() > 1
                && contract.is_some_and(|contract| !contract.idempotent)
        }) {
            mistakes.push(document.on_line(
                retry.line,
                &format!("retry_policy has no effect, as {name} is not idempotent"),
            ));
        }
        // The schema of a file field may be for its path.
        let schema = contract
            .filter(|contract| contract.files.is_empty())
            .and_then(|contract| contract.input.as_ref());
        if let Some(Lined { value, line }) = &action.input {
            self.value(
                value,
                &Shape::of(schema),
                &format!("the input of {name}"),
                *line,
                mistakes,
            );
        }
    }

    /// Holds `stencil` to the schemas that it reads, and to what `place` wants.
    fn value(
        &self,
        stencil: &JsonTemplate,
        wanted: &Shape,
        place: &str,
        line: usize,
        mistakes: &mut Vec<String>,
    ) {
        if mistakes.len() >= 2 * MAX_MISTAKES {
            return;
        }
        let document = &self.source.document;
        let (given, line) = match stencil {
            JsonTemplate::Constant(value) => ([kind(value)].into(), line),
            JsonTemplate::List(items) => {
                items
                    .iter()
                    .for_each(|item| self.value(item, &wanted.item(), place, line, mistakes));
                (["array"].into(), line)
            }
            JsonTemplate::Object(fields) => {
                let names = wanted.names();
                for (key, field) in fields {
                    if mistakes.len() >= 2 * MAX_MISTAKES {
                        return;
                    }
                    let line = document.line_of(key, line);
                    if wanted.is_closed() && !names.contains(key.as_str()) {
                        mistakes.push(document.on_line(
                            line,
                            &format!(
                                "{place} has no field {key:?}{}",
                                text::did_you_mean(key, names.iter().copied())
                            ),
                        ));
                    }
                    self.value(
                        field,
                        &wanted.property(key),
                        &format!("{key:?} in {place}"),
                        line,
                        mistakes,
                    );
                }
                (["object"].into(), line)
            }
            JsonTemplate::Text(template) => {
                let mut types = BTreeSet::new();
                for field in template.fields().take(MAX_MISTAKES) {
                    let braced = field.in_braces();
                    match self.shape(field) {
                        Ok(shape) => types = shape.types(),
                        Err(reason) => mistakes.push(document.on_line(
                            document.line_of(braced.trim_matches(['{', '}']), line),
                            &format!("{braced} {reason}"),
                        )),
                    }
                }
                (template.whole().map_or(["string"].into(), |_| types), line)
            }
        };
        let wanted = wanted.types();
        let is_number = |kind: &&str| ["integer", "number"].contains(kind);
        let fits = !given.is_disjoint(&wanted)
            || (given.iter().any(is_number) && wanted.iter().any(is_number));
        if !(fits || given.is_empty() || wanted.is_empty()) {
            let [given, wanted] = [given, wanted].map(|types| Vec::from_iter(types).join(" or "));
            let what = stencil.whole().map_or("this".into(), Field::in_braces);
            mistakes.push(document.on_line(
                line,
                &format!("{what} has the type {given}, and {place} has the type {wanted}"),
            ));
        }
    }

    /// An error completes a sentence that begins with the placeholder.
    fn shape(&self, field: &Field) -> Result<Shape<'_>, String> {
        let (schema, whose, segments) = match self.plan.origin(field) {
            Ok((Origin::Input, rest)) => (
                self.own.input.as_ref(),
                "the flow's input schema".into(),
                rest,
            ),
            Ok((Origin::Payload(step), rest)) => {
                let name = self.plan.steps[step].action.skill.value.to_string();
                (
                    self.contracts
                        .get(&name)
                        .and_then(|contract| contract.output.as_ref()),
                    format!("the output schema of {name}"),
                    rest,
                )
            }
            _ => return Ok(Shape::default()),
        };
        segments
            .into_iter()
            .try_fold(Shape::of(schema), |shape, segment| {
                let names = shape.names();
                let types = shape.types();
                let is_flat = !(types.is_empty() || types.contains("object"));
                if types.contains("array") && segment.parse::<usize>().is_ok() {
                    Ok(shape.item())
                } else if !names.contains(segment) && (is_flat || !names.is_empty()) {
                    Err(format!(
                        "reads {segment:?}, which is not in {whose}{}",
                        text::did_you_mean(segment, names)
                    ))
                } else {
                    Ok(shape.property(segment))
                }
            })
    }
}

fn kind(constant: &Value) -> &'static str {
    match constant {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        _ => "number",
    }
}
