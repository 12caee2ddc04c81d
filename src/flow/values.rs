//! What a running flow's templates can read.

use std::sync::OnceLock;

use serde_json::{Value, json};

use crate::base::json::{self, Json, JsonRef};
use crate::manifest::json_template::{Absent, JsonTemplate};
use crate::manifest::plan::{Condition, Index, Origin, Plan, Test};
use crate::manifest::template::Field;
use crate::result::{CallResult, Failure};

pub struct Values<'a> {
    plan: &'a Plan,
    input: &'a Json,
    pub results: Vec<Option<CallResult>>,
    /// Each result's status, files, error and fallback, built when a template first reads one of them.
    facts: Vec<OnceLock<Json>>,
}

impl<'a> Values<'a> {
    pub fn new(plan: &'a Plan, input: &'a Json) -> Self {
        Self {
            plan,
            input,
            results: vec![None; plan.steps.len()],
            facts: vec![OnceLock::new(); plan.steps.len()],
        }
    }

    /// Fills in a template. An error is the rest of a sentence, whose subject the caller supplies.
    pub fn fill(&self, template: &JsonTemplate, failure: Option<&Failure>) -> Result<Json, String> {
        let error = failure.map(|failure| Json::new(error_json(failure)));
        template.fill(&|field| self.find(field, error.as_ref()), Absent::Refused)
    }

    pub fn holds(&self, Condition { value, test }: &Condition, failure: Option<&Failure>) -> bool {
        let value = self.fill(value, failure).unwrap_or_default();
        let equals = |other: &Value| {
            *value == *other
                || (value.is_f64() || other.is_f64())
                    && value.is_number()
                    && value.as_f64() == other.as_f64()
        };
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

    fn find<'b>(&'b self, field: &Field, error: Option<&'b Json>) -> Option<JsonRef<'b>> {
        let (origin, rest) = self.plan.origin(field).ok()?;
        let document = match origin {
            Origin::Input => self.input,
            Origin::Error => error?,
            Origin::Payload(step) => self.results[step].as_ref()?.payload.as_ref()?,
            Origin::Facts(step) => self.facts(step)?,
        };
        rest.into_iter().try_fold(document.root(), JsonRef::get)
    }

    /// The files have the form that a file field of a skill's input accepts.
    fn facts(&self, step: Index) -> Option<&Json> {
        let result = self.results[step].as_ref()?;
        Some(self.facts[step].get_or_init(|| {
            let files = result
                .files
                .iter()
                .map(|file| json!({"name": file.name.rsplit('/').next(), "base64": file.base64}));
            let mut facts = json!({"status": result.status, "files": Value::from_iter(files)});
            if let Some(failure) = &result.error {
                facts["error"] = error_json(failure);
            }
            if let Some(payload) = result
                .fallback
                .as_ref()
                .and_then(|fallback| fallback.payload.as_ref())
            {
                facts["fallback"] = Value::clone(payload);
            }
            Json::new(facts)
        }))
    }
}

/// A failure as templates see it. Every key is present, so that a handler's template fits any failure.
fn error_json(failure: &Failure) -> Value {
    let mut error = json!({"code": failure.code, "level": failure.level, "source": failure.source, "retryable": failure.retryable, "message": failure.message});
    error["suggestion"] = failure.suggestion.as_deref().unwrap_or_default().into();
    error["details"] = failure
        .details
        .as_deref()
        .cloned()
        .unwrap_or_else(|| json!({}));
    error
}

/// Roughly how much of the supervisor's memory `value` takes: the length of its JSON.
pub fn size(value: &impl serde::Serialize) -> usize {
    json::to_string(value).len()
}
