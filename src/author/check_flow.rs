//! The mistakes in a flow that can be found only by comparing it with the skills that it calls.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::id::SkillName;
use crate::base::text;
use crate::manifest::Source;
use crate::manifest::json_template::JsonTemplate;
use crate::manifest::plan::{
    Action, Callee, Link, Located, MAX_MISTAKES, Origin, Plan, UNDO_WITH_DEDUPE,
};
use crate::manifest::skill_toml::Format;
use crate::manifest::template::Field;
use crate::result::Failure;
use crate::schema::{Schema, Shape};
use serde_json::Value;

/// Finds the manifest of a published skill.
pub type Lookup<'a> = &'a dyn Fn(&SkillName) -> Result<Source, Failure>;

/// What a skill's manifest promises about its calls.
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
    flow_contract: Contract,
    /// The contract of each skill that the flow calls, by the name that the flow uses for it.
    contracts: BTreeMap<String, Contract>,
}

/// The flow's mistakes, each with its file and line.
pub fn mistakes(source: &Source, plan: &Plan, lookup: Lookup) -> Vec<String> {
    let mut mistakes = plan.mistakes.clone();
    let contracts = callee_contracts(source, plan, lookup, &mut mistakes);
    let checker = Checker {
        source,
        plan,
        flow_contract: Contract::of(source),
        contracts,
    };
    plan.actions()
        .for_each(|action| checker.check_action(action, &mut mistakes));
    for step in &plan.steps {
        let dedupes = checker
            .contracts
            .get(&step.action.skill.value.to_string())
            .is_some_and(|contract| contract.dedupes);
        if dedupes && let Some(undo) = &step.undo {
            let message = format!("the step {:?} {UNDO_WITH_DEDUPE}", step.id.value);
            mistakes.push(source.document.on_line(undo.skill.line, &message));
        }
    }
    for when in plan.steps.iter().flat_map(|step| &step.when) {
        checker.check_value(
            &when.value.value,
            &Shape::default(),
            "",
            when.line,
            &mut mistakes,
        );
    }
    if let Some(Located { value, line }) = &plan.output {
        checker.check_value(
            value,
            &Shape::of(checker.flow_contract.output.as_ref()),
            "the flow's output",
            *line,
            &mut mistakes,
        );
    }
    mistakes
}

/// The contract of each skill that the flow calls. A published skill that cannot be found adds to `mistakes`.
fn callee_contracts(
    source: &Source,
    plan: &Plan,
    lookup: Lookup,
    mistakes: &mut Vec<String>,
) -> BTreeMap<String, Contract> {
    let mut contracts = BTreeMap::new();
    for Located {
        value: callee,
        line,
    } in plan.actions().map(|action| &action.skill)
    {
        if contracts.contains_key(&callee.to_string()) {
            continue;
        }
        let contract = match callee {
            Callee::Own(path) => source.own_skills.get(path).map(Contract::of),
            Callee::Published(name) => match lookup(name) {
                Ok(published) => Some(Contract::of(&published)),
                Err(failure) => {
                    let message = format!("unknown skill {name}: {}", failure.message);
                    mistakes.push(source.document.on_line(*line, &message));
                    None
                }
            },
        };
        if let Some(contract) = contract {
            contracts.insert(callee.to_string(), contract);
        }
    }
    contracts
}

/// Warns of each step that no route names, and that so runs beside the step which its predecessor routes to.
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
    /// A schema that does not load is treated as absent. Checking its own skill reports it.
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
    fn check_action(&self, action: &Action, mistakes: &mut Vec<String>) {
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
        // A file field's schema may describe the path that the skill gets, so such a skill's input is not checked.
        let schema = contract
            .filter(|contract| contract.files.is_empty())
            .and_then(|contract| contract.input.as_ref());
        if let Some(Located { value, line }) = &action.input {
            self.check_value(
                value,
                &Shape::of(schema),
                &format!("the input of {name}"),
                *line,
                mistakes,
            );
        }
    }

    /// Checks `template` against the schemas of the fields that it reads, and against `wanted`. `location` names the
    /// value in messages.
    fn check_value(
        &self,
        template: &JsonTemplate,
        wanted: &Shape,
        location: &str,
        line: usize,
        mistakes: &mut Vec<String>,
    ) {
        if mistakes.len() >= 2 * MAX_MISTAKES {
            return;
        }
        let document = &self.source.document;
        let (given, line) = match template {
            JsonTemplate::Constant(value) => ([json_type(value)].into(), line),
            JsonTemplate::List(items) => {
                items.iter().for_each(|item| {
                    self.check_value(item, &wanted.item(), location, line, mistakes)
                });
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
                                "{location} has no field {key:?}{}",
                                text::did_you_mean(key, names.iter().copied())
                            ),
                        ));
                    }
                    self.check_value(
                        field,
                        &wanted.property(key),
                        &format!("{key:?} in {location}"),
                        line,
                        mistakes,
                    );
                }
                (["object"].into(), line)
            }
            JsonTemplate::Text(string) => {
                let mut types = BTreeSet::new();
                for field in string.fields().take(MAX_MISTAKES) {
                    let braced = field.in_braces();
                    match self.shape(field) {
                        Ok(shape) => types = shape.types(),
                        Err(reason) => mistakes.push(document.on_line(
                            document.line_of(braced.trim_matches(['{', '}']), line),
                            &format!("{braced} {reason}"),
                        )),
                    }
                }
                (string.whole().map_or(["string"].into(), |_| types), line)
            }
        };
        let wanted = wanted.types();
        let is_number = |name: &&str| ["integer", "number"].contains(name);
        let fits = !given.is_disjoint(&wanted)
            || (given.iter().any(is_number) && wanted.iter().any(is_number));
        if !(fits || given.is_empty() || wanted.is_empty()) {
            let [given, wanted] = [given, wanted].map(|types| Vec::from_iter(types).join(" or "));
            let what = template.whole().map_or("this".into(), Field::in_braces);
            mistakes.push(document.on_line(
                line,
                &format!("{what} has the type {given}, and {location} has the type {wanted}"),
            ));
        }
    }

    /// The shape of the value that `field` reads. An error completes a sentence that begins with the placeholder.
    fn shape(&self, field: &Field) -> Result<Shape<'_>, String> {
        let (schema, schema_name, segments) = match self.plan.origin(field) {
            Ok((Origin::Input, rest)) => (
                self.flow_contract.input.as_ref(),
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
                let lacks_fields = !(types.is_empty() || types.contains("object"));
                if types.contains("array") && segment.parse::<usize>().is_ok() {
                    Ok(shape.item())
                } else if !names.contains(segment) && (lacks_fields || !names.is_empty()) {
                    Err(format!(
                        "reads {segment:?}, which is not in {schema_name}{}",
                        text::did_you_mean(segment, names)
                    ))
                } else {
                    Ok(shape.property(segment))
                }
            })
    }
}

fn json_type(constant: &Value) -> &'static str {
    match constant {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        _ => "number",
    }
}
