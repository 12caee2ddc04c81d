//! Turns a flow's file into a manifest and a plan.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_saphyr::Spanned;

use super::syntax::{File, NameOr, Routes, WrittenAction, WrittenStep};
use super::types::{
    ANY, Action, Callee, Condition, Index, Located, MAX_MISTAKES, Plan, Step, Test,
};
use super::{graph, yaml};
use crate::base::document::Document;
use crate::base::text;
use crate::manifest::json_template::JsonTemplate;
use crate::manifest::skill_toml::Manifest;
use crate::manifest::template::{Dialect, Field};
use crate::schema;

const MAX_STEPS: usize = 100;
const MAX_PLACEHOLDERS: usize = 2000;
const STATUSES: [&str; 3] = ["temp_failure", "perm_failure", "catastrophic"];

pub fn read(document: &Document) -> Result<(Manifest, Plan), String> {
    let file: File = yaml::parse(document)?;
    let Located { value: steps, line } = file.steps.into();
    if !(1..=MAX_STEPS).contains(&steps.len()) {
        return Err(document.on_line(line, &format!("a flow must have 1 to {MAX_STEPS} steps")));
    }
    let mut reader = Reader {
        document,
        ids: steps.iter().map(|step| step.id.value.clone()).collect(),
        mistakes: Vec::new(),
        placeholders: 0,
    };
    let mut plan = Plan {
        steps: steps
            .into_iter()
            .enumerate()
            .map(|(index, step)| reader.step(index, step))
            .collect::<Result<_, _>>()?,
        output: reader.optional_template(file.output)?,
        deadline: file.deadline.map(|time| time.0),
        ..Plan::default()
    };
    plan.mistakes = reader.mistakes;
    graph::order_and_check(&mut plan, document);
    plan.mistakes.truncate(MAX_MISTAKES);

    let mut manifest = Manifest {
        version: file.version,
        name: file.title,
        description: file.description,
        boundary: file.boundary,
        tags: file.tags,
        examples: file.examples,
        side_effects: file.side_effects,
        permissions: file.permissions,
        confirm: file.confirm,
        dedupe: file.dedupe,
        ..Manifest::blank(file.name)
    };
    let schema = |written: Spanned<Value>| {
        let Located { value, line } = written.into();
        toml::Spanned::new(document.span_of(line), schema::Written(value))
    };
    manifest.input.schema = file.input_schema.map(schema);
    manifest.output.schema = file.output_schema.map(schema);
    for action in plan.actions() {
        if let Callee::Published(name) = &action.skill.value {
            manifest.needs.implied.push(name.id.clone());
        }
    }
    Ok((manifest, plan))
}

/// An `Err` stops the reading. An entry in `mistakes` does not.
struct Reader<'a> {
    document: &'a Document,
    ids: Vec<String>,
    mistakes: Vec<String>,
    placeholders: usize,
}

impl Reader<'_> {
    fn step(&mut self, index: Index, step: WrittenStep) -> Result<Step, String> {
        let id = Located::from(step.id);
        if id.value.len() > 64
            || !id.value.is_ascii()
            || id.value.contains('.')
            || Field::try_from(id.value.clone()).is_err()
        {
            return Err(self
                .document
                .on_line(id.line, "a step's id is up to 64 letters, digits, _ and -"));
        } else if self.ids[..index].contains(&id.value) {
            return Err(self
                .document
                .on_line(id.line, &format!("two steps have the id {:?}", id.value)));
        }
        let undo = step.undo.map(|undo| self.undo(undo));
        let needs = step
            .needs
            .map(Located::from)
            .map(|Located { value, line }| {
                let found = value
                    .into_iter()
                    .take(MAX_STEPS)
                    .filter_map(|value| self.find_step("needs", Located { value, line }));
                Located {
                    value: found.map(|step| step.value).collect(),
                    line,
                }
            });
        Ok(Step {
            id,
            action: self.action(WrittenAction {
                skill: step.skill,
                input: step.input,
                timeout: step.timeout,
                retry_policy: step.retry_policy,
            })?,
            undo: undo.transpose()?,
            needs,
            on_success: step
                .on_success
                .and_then(|name| self.find_step("on_success", name.into())),
            on_failure: step
                .on_failure
                .map_or_else(BTreeMap::new, |routes| self.routes(routes.into())),
            when: step
                .when
                .map(|when| self.condition(when.into()))
                .transpose()?,
            recovers: step.recovers,
        })
    }

    fn undo(&mut self, undo: Spanned<NameOr<WrittenAction>>) -> Result<Action, String> {
        let Located { value, line } = undo.into();
        match value {
            NameOr::Mapping(action) => self.action(action),
            NameOr::Name(name) => {
                let value = Callee::try_from(name)
                    .map_err(|reason| self.document.on_line(line, &reason))?;
                Ok(Action {
                    skill: Located { value, line },
                    input: None,
                    timeout: None,
                    retry: None,
                })
            }
        }
    }

    fn action(&mut self, action: WrittenAction) -> Result<Action, String> {
        let retry = action
            .retry_policy
            .map(Located::from)
            .map(|Located { value, line }| Located {
                value: value.into(),
                line,
            });
        Ok(Action {
            skill: action.skill.into(),
            input: self.optional_template(action.input)?,
            timeout: action.timeout.map(|time| time.0),
            retry,
        })
    }

    fn routes(
        &mut self,
        Located { value, line }: Located<Routes>,
    ) -> BTreeMap<String, Located<Index>> {
        let routes: Vec<(String, Located<String>)> = match value {
            NameOr::Name(value) => vec![(ANY.into(), Located { value, line })],
            NameOr::Mapping(routes) => routes
                .into_iter()
                .map(|(key, name)| (key, name.into()))
                .collect(),
        };
        let route = |(key, name): (String, Located<String>)| {
            // A misspelt status would otherwise be taken for an error code, and never match.
            let near = text::nearest(&key, STATUSES)
                .filter(|near| *near != key && key.contains(char::is_lowercase));
            if let Some(near) = near {
                let message = format!("{key:?} is no status; did you mean {near:?}?");
                self.mistakes
                    .push(self.document.on_line(name.line, &message));
            }
            Some((key, self.find_step("on_failure", name)?))
        };
        routes.into_iter().filter_map(route).collect()
    }

    fn condition(
        &mut self,
        Located { value, line }: Located<Value>,
    ) -> Result<Located<Condition>, String> {
        let (value, test) = match value {
            Value::Object(mut keys) => match (
                ["value", "equals", "not_equals"].map(|key| keys.remove(key)),
                keys.len(),
            ) {
                ([Some(value), Some(other), None], 0) => (value, Test::Equals(other)),
                ([Some(value), None, Some(other)], 0) => (value, Test::NotEquals(other)),
                _ => (Value::Null, Test::Truthy),
            },
            value => (value, Test::Truthy),
        };
        let value = self.template(value, line)?;
        let is_constant = |other: &Value| {
            JsonTemplate::new(other.clone(), Dialect::Flow)
                .is_ok_and(|other| other.fields().is_empty())
        };
        let is_supported = match &test {
            Test::Truthy => {
                value.whole().is_some() || matches!(value, JsonTemplate::Constant(Value::Bool(_)))
            }
            Test::Equals(other) | Test::NotEquals(other) => {
                value.whole().is_some() && is_constant(other)
            }
        };
        if !is_supported {
            let forms = r#"when is one placeholder, such as "{{.notify}}", or { value: "{{.kind}}", equals: card }, or the same with not_equals"#;
            return Err(self.document.on_line(line, forms));
        }
        Ok(Located {
            value: Condition { value, test },
            line,
        })
    }

    fn optional_template(
        &mut self,
        written: Option<Spanned<Value>>,
    ) -> Result<Option<Located<JsonTemplate>>, String> {
        let read = |Located { value, line }| {
            Ok(Located {
                value: self.template(value, line)?,
                line,
            })
        };
        written.map(Located::from).map(read).transpose()
    }

    fn template(&mut self, written: Value, line: usize) -> Result<JsonTemplate, String> {
        let template = JsonTemplate::new(written, Dialect::Flow)
            .map_err(|reason| self.document.on_line(line, &reason))?;
        self.placeholders += template.fields().len();
        if self.placeholders > MAX_PLACEHOLDERS {
            return Err(self.document.on_line(
                line,
                &format!("a flow can have {MAX_PLACEHOLDERS} placeholders at most"),
            ));
        }
        Ok(template)
    }

    /// The step that the value of `key` names. An unknown name is a mistake.
    fn find_step(
        &mut self,
        key: &str,
        Located { value, line }: Located<String>,
    ) -> Option<Located<Index>> {
        let found = self.ids.iter().position(|id| *id == value);
        if found.is_none() && self.mistakes.len() < MAX_MISTAKES {
            let hint = text::did_you_mean(&value, self.ids.iter().map(String::as_str));
            self.mistakes.push(self.document.on_line(
                line,
                &format!(
                    "{key} names the unknown step {:?}{hint}",
                    text::shorten(&value, 64)
                ),
            ));
        }
        Some(Located {
            value: found?,
            line,
        })
    }
}
