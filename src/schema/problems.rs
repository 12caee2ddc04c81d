//! Turns the validator's errors into a short list that a person or a model can act on.

use std::fmt;

use jsonschema::ValidationError;
use jsonschema::error::ValidationErrorKind as Kind;
use serde::Serialize;
use serde_json::Value;

use super::graph::{Graph, Node};
use crate::base::json::JsonRef;
use crate::base::text;
use crate::result::{Code, Failure};

const MAX_PROBLEMS: usize = 50;
/// How many names are compared in search of a near miss.
const MAX_NAMES: usize = 500;

/// One thing that is wrong with a document. It is stored, in a failure's `details`.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    /// A JSON Pointer to the field, whether it is there or missing. Empty for the whole document.
    #[serde(rename = "path")]
    pub path: String,
    #[serde(rename = "reason")]
    pub reason: String,
}

impl Problem {
    /// A problem with the document as a whole.
    pub(super) fn whole(reason: &str) -> Self {
        Self {
            path: String::new(),
            reason: reason.into(),
        }
    }

    pub fn new(path: &str, reason: &str) -> Self {
        Self {
            path: text::shorten(path, 300).into(),
            reason: text::shorten(reason, 300).into(),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.path.strip_prefix('/') {
            Some(field) => write!(formatter, "{field}: {}", self.reason),
            None => formatter.write_str(&self.reason),
        }
    }
}

pub fn explain<'a>(
    errors: impl IntoIterator<Item = ValidationError<'a>>,
    graph: &Graph,
    document: JsonRef,
) -> Vec<Problem> {
    let mut problems = Vec::new();
    for error in errors.into_iter().take(MAX_PROBLEMS) {
        for problem in explain_one(&error, graph, document) {
            if problems.len() < MAX_PROBLEMS && !problems.contains(&problem) {
                problems.push(problem);
            }
        }
    }
    problems
}

fn explain_one(error: &ValidationError, graph: &Graph, document: JsonRef) -> Vec<Problem> {
    let path = error.instance_path();
    let (value, nodes) = locate(graph, document, path.as_str());
    let declared = || {
        let names = nodes.iter().flat_map(|node| node.properties.keys());
        Vec::from_iter(names.map(String::as_str).take(MAX_NAMES))
    };
    match error.kind() {
        Kind::Required {
            property: Value::String(name),
        } => {
            let declared = declared();
            let present = Vec::from_iter(value.fields().map(|(key, _)| key).take(MAX_NAMES));
            let undeclared = present
                .iter()
                .map(|key| &**key)
                .filter(|key| !declared.contains(key));
            let reason = match text::nearest(name, undeclared) {
                Some(typo) => format!("is required; found {typo:?}, did you mean {name:?}?"),
                None => "is required".into(),
            };
            vec![Problem::new(path.join(name).as_str(), &reason)]
        }
        Kind::AdditionalProperties { unexpected } | Kind::UnevaluatedProperties { unexpected } => {
            let mut absent = declared();
            absent.retain(|name| value.get(name).is_none());
            let unknown_field = |name: &String| {
                let reason = format!(
                    "is not a known field{}",
                    text::did_you_mean(name, absent.iter().copied())
                );
                Problem::new(path.join(name).as_str(), &reason)
            };
            unexpected
                .iter()
                .take(MAX_PROBLEMS)
                .map(unknown_field)
                .collect()
        }
        Kind::AdditionalItems { limit } => {
            let reason = format!("may have {limit} items at most");
            vec![Problem::new(path.as_str(), &reason)]
        }
        Kind::BacktrackLimitExceeded { .. } => {
            vec![Problem::new(
                path.as_str(),
                "would take too long to match against the schema's pattern",
            )]
        }
        _ => {
            let shown = match &**error.instance() {
                Value::Array(_) => "the array".into(),
                Value::Object(_) => "the object".into(),
                Value::String(text) => format!("{:?}", text::shorten(text, 60)),
                scalar => text::shorten(&scalar.to_string(), 60).into(),
            };
            vec![Problem::new(
                path.as_str(),
                &error.masked_with(shown).to_string(),
            )]
        }
    }
}

/// The value at `pointer`, and the subschemas that always apply to it.
fn locate<'d, 'g>(
    graph: &'g Graph,
    document: JsonRef<'d>,
    pointer: &str,
) -> (JsonRef<'d>, Vec<&'g Node>) {
    let mut nodes = graph.always_applied(&[0]);
    let mut value = document;
    for segment in pointer
        .split('/')
        .skip(1)
        .map(referencing::unescape_segment)
    {
        let next = |node: &&Node| match segment.parse() {
            Ok(index) if value.is_array() => node.item(index),
            _ => node.property(&segment),
        };
        nodes = graph.always_applied(&nodes.iter().filter_map(next).collect::<Vec<_>>());
        value = value.get(&segment).unwrap_or(value);
    }
    (value, nodes)
}

/// The failure for an input or an output (`what`) that has these problems.
pub fn mismatch(code: Code, what: &str, problems: &[Problem]) -> Failure {
    /// How many problems the message spells out. The details have them all.
    const IN_MESSAGE: usize = 5;
    let mut listed: Vec<_> = problems
        .iter()
        .take(IN_MESSAGE)
        .map(Problem::to_string)
        .collect();
    if problems.len() > IN_MESSAGE {
        listed.push("and more".into());
    }
    code.because(format!("the {what} is not valid: {}", listed.join("; ")))
        .detail("fields", serde_json::json!(problems))
}
