//! What a running flow's templates can read.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde::Serialize;
use serde_json::{Value, json};

use crate::base::json::{self, Json, JsonRef, Kind};
use crate::manifest::json_template::{Absent, JsonTemplate};
use crate::manifest::plan::{Condition, Index, Origin, Plan, Test};
use crate::manifest::template::Field;
use crate::result::{CallResult, Failure, Level, Source};

pub struct Values<'a> {
    plan: &'a Plan,
    input: &'a Json,
    pub results: Vec<Option<CallResult>>,
}

/// What one template reads. The error and the facts are copies, so each is made only if it is read, and is not kept.
struct Scope<'a> {
    values: &'a Values<'a>,
    failure: Option<&'a Failure>,
    error: OnceLock<Json>,
    /// By the step, and by `status`, `error`, `fallback` or `files`.
    facts: BTreeMap<(Index, String), Option<Json>>,
}

/// A failure as templates see it. Every key is present, so that a handler's template fits any failure.
#[derive(Serialize)]
struct ErrorFacts<'a> {
    code: &'a str,
    details: &'a Value,
    level: Level,
    message: &'a str,
    retryable: bool,
    source: Source,
    suggestion: &'a str,
}

/// A file in the form that a file field of a skill's input accepts.
#[derive(Serialize)]
struct FileFacts<'a> {
    base64: Option<&'a str>,
    name: Option<&'a str>,
}

impl<'a> Values<'a> {
    pub fn new(plan: &'a Plan, input: &'a Json) -> Self {
        Self {
            plan,
            input,
            results: vec![None; plan.steps.len()],
        }
    }

    /// Fills in a template. An error is the rest of a sentence, whose subject the caller supplies.
    pub fn fill(&self, template: &JsonTemplate, failure: Option<&Failure>) -> Result<Json, String> {
        let scope = Scope::new(self, template, failure);
        template.fill(&|field| scope.find(field), Absent::Refused)
    }

    /// A value that is absent counts as null. The value is not copied, so it can be of any size.
    pub fn holds(&self, Condition { value, test }: &Condition, failure: Option<&Failure>) -> bool {
        let scope = Scope::new(self, value, failure);
        let constant = match value {
            JsonTemplate::Constant(constant) => document(constant),
            _ => Json::default(),
        };
        let found = value.whole().and_then(|field| scope.find(field));
        let value = found.unwrap_or(constant.root());
        let equals = |other: &Value| equals(value, other);
        match test {
            Test::Equals(other) => equals(other),
            Test::NotEquals(other) => !equals(other),
            Test::Truthy => ![
                json!(null),
                json!(false),
                json!(0),
                json!(""),
                json!([]),
                json!({}),
            ]
            .iter()
            .any(equals),
        }
    }

    fn fact(&self, step: Index, name: &str) -> Option<Json> {
        let result = self.results[step].as_ref()?;
        match name {
            "status" => Some(document(&result.status)),
            "error" => result.error.as_ref().map(error_facts),
            "fallback" => result.fallback.as_ref()?.payload.clone(),
            _ => {
                let files = result.files.iter().map(|file| FileFacts {
                    base64: file.base64.as_deref(),
                    name: file.name.rsplit('/').next(),
                });
                Some(document(&Vec::from_iter(files)))
            }
        }
    }
}

impl<'a> Scope<'a> {
    fn new(values: &'a Values<'a>, template: &JsonTemplate, failure: Option<&'a Failure>) -> Self {
        let mut facts = BTreeMap::new();
        for field in template.fields() {
            if let Ok((Origin::Facts(step), path)) = values.plan.origin(field) {
                facts
                    .entry((step, path[0].to_owned()))
                    .or_insert_with(|| values.fact(step, path[0]));
            }
        }
        Self {
            values,
            failure,
            error: OnceLock::new(),
            facts,
        }
    }

    fn find(&self, field: &Field) -> Option<JsonRef<'_>> {
        let (origin, mut path) = self.values.plan.origin(field).ok()?;
        let document = match origin {
            Origin::Input => self.values.input,
            Origin::Error => {
                let failure = self.failure?;
                self.error.get_or_init(|| error_facts(failure))
            }
            Origin::Payload(step) => self.values.results[step].as_ref()?.payload.as_ref()?,
            Origin::Facts(step) => {
                let name = path.remove(0).to_owned();
                self.facts.get(&(step, name))?.as_ref()?
            }
        };
        path.into_iter().try_fold(document.root(), JsonRef::get)
    }
}

fn error_facts(failure: &Failure) -> Json {
    document(&ErrorFacts {
        code: &failure.code,
        details: failure.details.as_deref().unwrap_or(&json!({})),
        level: failure.level,
        message: &failure.message,
        retryable: failure.retryable,
        source: failure.source,
        suggestion: failure.suggestion.as_deref().unwrap_or_default(),
    })
}

fn document(value: &impl Serialize) -> Json {
    Json::from_compact(json::to_string(value))
}

/// Whether `value` is what a condition names. `1` equals `1.0`, at any depth. It builds no tree of `value`, which may be
/// large.
fn equals(value: JsonRef, other: &Value) -> bool {
    match (value.kind(), other) {
        (Kind::Number, Value::Number(other)) => value.as_number().is_some_and(|number| {
            let is_fraction = number.is_f64() || other.is_f64();
            number == *other || (is_fraction && number.as_f64() == other.as_f64())
        }),
        (Kind::Array, Value::Array(others)) => {
            value.elements().count() == others.len()
                && value
                    .elements()
                    .zip(others)
                    .all(|(item, other)| equals(item, other))
        }
        (Kind::Object, Value::Object(others)) => {
            value.count_fields() == others.len()
                && others
                    .iter()
                    .all(|(key, other)| value.get(key).is_some_and(|field| equals(field, other)))
        }
        (Kind::Array | Kind::Object, _) => false,
        _ => value.to_value() == *other,
    }
}
