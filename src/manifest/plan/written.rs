//! A flow's keys, as they are written.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::{
    ANY, Action, Callee, Condition, Index, Lined, MAX_MISTAKES, Plan, Step, Test, graph, yaml,
};
use crate::base::document::Document;
use crate::base::id::SkillId;
use crate::base::text;
use crate::base::units::Unit;
use crate::manifest::folder::is_path;
use crate::manifest::json_template::JsonTemplate;
use crate::manifest::recovery::{Backoff, Retry, window};
use crate::manifest::skill_toml::{Manifest, Version};
use crate::manifest::template::{Dialect, Field};
use crate::schema;

const MAX_STEPS: usize = 100;
const MAX_PLACEHOLDERS: usize = 2000;
const STATUSES: [&str; 3] = ["temp_failure", "perm_failure", "catastrophic"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: SkillId,
    #[serde(default)]
    version: Version,
    title: Option<String>,
    description: Option<String>,
    boundary: Option<String>,
    #[serde(default)]
    tags: Vec<String>,
    #[serde(default)]
    examples: Vec<String>,
    #[serde(default)]
    side_effects: Vec<String>,
    #[serde(default)]
    permissions: Vec<String>,
    #[serde(default)]
    confirm: bool,
    #[serde(default, deserialize_with = "window")]
    dedupe: Option<Duration>,
    deadline: Option<Time>,
    input_schema: Option<Spanned<Value>>,
    output_schema: Option<Spanned<Value>>,
    steps: Spanned<Vec<WrittenStep>>,
    output: Option<Spanned<Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenStep {
    id: Spanned<String>,
    skill: Spanned<Callee>,
    input: Option<Spanned<Value>>,
    timeout: Option<Time>,
    retry_policy: Option<Spanned<RetryPolicy>>,
    needs: Option<Spanned<Vec<String>>>,
    when: Option<Spanned<Value>>,
    on_success: Option<Spanned<String>>,
    on_failure: Option<Spanned<Routes>>,
    #[serde(default)]
    recovers: bool,
    undo: Option<Spanned<NameOr<WrittenAction>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenAction {
    skill: Spanned<Callee>,
    input: Option<Spanned<Value>>,
    timeout: Option<Time>,
    retry_policy: Option<Spanned<RetryPolicy>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RetryPolicy {
    max_attempts: Option<NonZeroU32>,
    backoff: Option<Backoff>,
    delay: Option<Time>,
}

/// In milliseconds, or with a unit.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Time(Duration);

type Routes = NameOr<BTreeMap<String, Spanned<String>>>;

enum NameOr<T> {
    Name(String),
    Mapping(T),
}

pub fn read(document: &Document) -> Result<(Manifest, Plan), String> {
    let file: File = yaml::parse(document)?;
    let Lined { value: steps, line } = file.steps.into();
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
        output: reader.stencil(file.output)?,
        deadline: file.deadline.map(|time| time.0),
        ..Plan::default()
    };
    plan.mistakes = reader.mistakes;
    graph::settle(&mut plan, document);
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
    [manifest.input.schema, manifest.output.schema] =
        [file.input_schema, file.output_schema].map(|written| {
            let Lined { value, line } = written?.into();
            Some(toml::Spanned::new(
                document.span_of(line),
                schema::Written(value),
            ))
        });
    for action in plan.actions() {
        if let Callee::Published(name) = &action.skill.value {
            manifest.needs.implied.push(name.id.clone());
        }
    }
    Ok((manifest, plan))
}

/// An error stops the reading, and a mistake does not.
struct Reader<'a> {
    document: &'a Document,
    ids: Vec<String>,
    mistakes: Vec<String>,
    placeholders: usize,
}

impl Reader<'_> {
    fn step(&mut self, index: Index, step: WrittenStep) -> Result<Step, String> {
        let id = Lined::from(step.id);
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
        let undo = step.undo.map(
            |Spanned {
                 value,
                 referenced,
                 defined,
             }| match value {
                NameOr::Mapping(action) => self.action(action),
                NameOr::Name(name) => {
                    let skill = Callee::try_from(name).map_err(|reason| {
                        self.document.on_line(referenced.line() as usize, &reason)
                    })?;
                    Ok(Action {
                        skill: Spanned::new(skill, referenced, defined).into(),
                        input: None,
                        timeout: None,
                        retry: None,
                    })
                }
            },
        );
        let needs = step.needs.map(Lined::from).map(|Lined { value, line }| {
            let found = value
                .into_iter()
                .take(MAX_STEPS)
                .filter_map(|value| self.target("needs", Lined { value, line }));
            Lined {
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
                .and_then(|name| self.target("on_success", name.into())),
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

    fn action(&mut self, action: WrittenAction) -> Result<Action, String> {
        let retry = action.retry_policy.map(Lined::from).map(
            |Lined {
                 value: policy,
                 line,
             }| {
                let usual = Retry::default();
                let value = Retry {
                    max_attempts: policy.max_attempts.unwrap_or(usual.max_attempts),
                    backoff: policy.backoff.unwrap_or(usual.backoff),
                    delay: policy.delay.map_or(usual.delay, |time| time.0),
                };
                Lined { value, line }
            },
        );
        Ok(Action {
            skill: action.skill.into(),
            input: self.stencil(action.input)?,
            timeout: action.timeout.map(|time| time.0),
            retry,
        })
    }

    fn routes(&mut self, Lined { value, line }: Lined<Routes>) -> BTreeMap<String, Lined<Index>> {
        let routes: Vec<(String, Lined<String>)> = match value {
            NameOr::Name(value) => vec![(ANY.into(), Lined { value, line })],
            NameOr::Mapping(routes) => routes
                .into_iter()
                .map(|(key, name)| (key, name.into()))
                .collect(),
        };
        let route = |(key, name): (String, Lined<String>)| {
            // A slip for a status would be a code that no error has.
            let near = text::nearest(&key, STATUSES)
                .filter(|near| *near != key && key.contains(char::is_lowercase));
            self.mistakes.extend(near.map(|near| {
                self.document.on_line(
                    name.line,
                    &format!("{key:?} is no status; did you mean {near:?}?"),
                )
            }));
            Some((key, self.target("on_failure", name)?))
        };
        routes.into_iter().filter_map(route).collect()
    }

    fn condition(
        &mut self,
        Lined { value, line }: Lined<Value>,
    ) -> Result<Lined<Condition>, String> {
        let (value, test) = match value {
            Value::Object(mut keys) => match (
                ["value", "equals", "not_equals"].map(|key| keys.remove(key)),
                keys.len(),
            ) {
                ([Some(value), Some(other), None], 0) => (value, Test::Equals(other)),
                ([Some(value), None, Some(other)], 0) => (value, Test::Differs(other)),
                _ => (Value::Null, Test::Set),
            },
            value => (value, Test::Set),
        };
        let value = self.template(value, line)?;
        let is_constant = |other: &Value| {
            JsonTemplate::new(other.clone(), Dialect::Flow)
                .is_ok_and(|other| other.fields().is_empty())
        };
        let is_clear = match &test {
            Test::Set => {
                value.whole().is_some() || matches!(value, JsonTemplate::Constant(Value::Bool(_)))
            }
            Test::Equals(other) | Test::Differs(other) => {
                value.whole().is_some() && is_constant(other)
            }
        };
        if !is_clear {
            let forms = r#"when is one placeholder, such as "{{.notify}}", or { value: "{{.kind}}", equals: card }, or the same with not_equals"#;
            return Err(self.document.on_line(line, forms));
        }
        Ok(Lined {
            value: Condition { value, test },
            line,
        })
    }

    fn stencil(
        &mut self,
        written: Option<Spanned<Value>>,
    ) -> Result<Option<Lined<JsonTemplate>>, String> {
        let read = |Lined { value, line }| {
            Ok(Lined {
                value: self.template(value, line)?,
                line,
            })
        };
        written.map(Lined::from).map(read).transpose()
    }

    fn template(&mut self, written: Value, line: usize) -> Result<JsonTemplate, String> {
        let stencil = JsonTemplate::new(written, Dialect::Flow)
            .map_err(|reason| self.document.on_line(line, &reason))?;
        self.placeholders += stencil.fields().len();
        if self.placeholders > MAX_PLACEHOLDERS {
            return Err(self.document.on_line(
                line,
                &format!("a flow can have {MAX_PLACEHOLDERS} placeholders at most"),
            ));
        }
        Ok(stencil)
    }

    fn target(&mut self, key: &str, Lined { value, line }: Lined<String>) -> Option<Lined<Index>> {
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
        Some(Lined {
            value: found?,
            line,
        })
    }
}

impl TryFrom<String> for Callee {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        if is_path(Path::new(&written)) {
            return Ok(Self::Own(written));
        }
        written.try_into().map(Self::Published)
    }
}

impl TryFrom<String> for Time {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let unit = if written.bytes().all(|byte| byte.is_ascii_digit()) {
            "ms"
        } else {
            ""
        };
        match Unit::Time.parse(&[&written, unit].concat())? {
            0 => Err("a time must be at least 1ms".into()),
            millis => Ok(Self(Duration::from_millis(millis))),
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for NameOr<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
            type Value = NameOr<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a name or a mapping")
            }

            fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
                Ok(NameOr::Name(name.into()))
            }

            fn visit_map<A: MapAccess<'de>>(self, keys: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(keys)).map(NameOr::Mapping)
            }
        }
        from.deserialize_any(Visitor(PhantomData))
    }
}
