//! What a running flow keeps of its steps' results, and how much of the supervisor's memory that takes.

use serde_json::Value;

use super::routing::{Routing, StepState};
use crate::base::json::Json;
use crate::manifest::json_template::JsonTemplate;
use crate::manifest::plan::{Action, Index, Origin, Plan, Step};
use crate::result::{CallResult, Failure, StepResult};

/// What reads a step's result.
#[derive(Clone, Copy, PartialEq)]
enum Reader {
    /// That step's input or condition.
    Step(Index),
    /// The flow's output, or an undo.
    Ending,
}

/// The readers of each step's result.
pub struct Readers(Vec<Vec<Reader>>);

impl Readers {
    pub fn new(plan: &Plan) -> Self {
        let mut readers = vec![Vec::new(); plan.steps.len()];
        let mut add = |template: Option<&JsonTemplate>, reader| {
            for field in template.into_iter().flat_map(JsonTemplate::fields) {
                if let Ok((Origin::Payload(read) | Origin::Facts(read), _)) = plan.origin(field)
                    && !readers[read].contains(&reader)
                {
                    readers[read].push(reader);
                }
            }
        };
        add(
            plan.output.as_ref().map(|output| &output.value),
            Reader::Ending,
        );
        for (index, step) in plan.steps.iter().enumerate() {
            add(input_of(&step.action), Reader::Step(index));
            add(
                step.when.as_ref().map(|when| &when.value.value),
                Reader::Step(index),
            );
            add(step.undo.as_ref().and_then(input_of), Reader::Ending);
        }
        for (index, step) in plan.steps.iter().enumerate() {
            if has_default_undo(step) {
                readers[index].push(Reader::Ending);
            }
        }
        Self(readers)
    }

    /// Whether the step has succeeded, and neither a template nor the flow's result can use its output any more.
    pub fn is_spent(&self, step: Index, routing: &Routing) -> bool {
        let has_read = |reader: &Reader| match reader {
            // A step that failed may be called again, to finish undoing.
            Reader::Step(reader) => matches!(
                routing.state(*reader),
                StepState::Succeeded | StepState::Skipped
            ),
            Reader::Ending => false,
        };
        self.0[step].iter().all(has_read) && routing.is_superseded(step)
    }
}

/// Whether the step has an undo with no template, which gets the step's own input and payload.
pub fn has_default_undo(step: &Step) -> bool {
    step.undo.as_ref().is_some_and(|undo| undo.input.is_none())
}

fn input_of(action: &Action) -> Option<&JsonTemplate> {
    action.input.as_ref().map(|input| &input.value)
}

/// Drops all that the skill made, but for its error's code and message.
pub fn drop_output(result: &mut CallResult) {
    result.payload = None;
    result.metadata = None;
    result.fallback = None;
    result.files = Vec::new();
    result.stderr = String::new();
    if let Some(failure) = &mut result.error {
        failure.details = None;
    }
}

/// The bytes of memory that `result` holds.
pub fn result_size(result: &CallResult) -> usize {
    let fallback = result.fallback.as_ref();
    let documents = [
        result.payload.as_ref(),
        result.metadata.as_ref(),
        fallback.and_then(|fallback| fallback.payload.as_ref()),
    ];
    let files = result.files.iter().map(|file| {
        let content = file.base64.as_ref().map_or(0, String::capacity);
        size_of_val(file) + file.name.len() + file.sha256.len() + content
    });
    size_of_val(result)
        + documents
            .into_iter()
            .flatten()
            .map(Json::size)
            .sum::<usize>()
        + files.sum::<usize>()
        + result.error.as_ref().map_or(0, failure_size)
        + result.warnings.iter().map(String::len).sum::<usize>()
        + result.steps.len() * 2 * size_of::<StepResult>()
        + result.stderr.capacity()
}

pub fn failure_size(failure: &Failure) -> usize {
    failure.message.len() + failure.details.as_deref().map_or(0, tree_size)
}

/// A tree of small objects takes many times its text. This errs on the high side.
fn tree_size(value: &Value) -> usize {
    const SMALLEST_ALLOCATION: usize = 32;
    /// An object's first allocation has room for this many fields, and a later one may be half empty.
    const FIRST_FIELDS: usize = 12;
    const FIELD: usize = size_of::<(String, Value)>();
    match value {
        Value::Null | Value::Bool(_) => 0,
        Value::Number(number) => SMALLEST_ALLOCATION + number.as_str().len(),
        Value::String(text) => SMALLEST_ALLOCATION + text.capacity(),
        Value::Array(items) => {
            items.capacity() * size_of::<Value>() + items.iter().map(tree_size).sum::<usize>()
        }
        Value::Object(fields) => {
            let contents = fields
                .iter()
                .map(|(key, field)| SMALLEST_ALLOCATION + key.len() + tree_size(field));
            FIRST_FIELDS.max(2 * fields.len()) * FIELD + contents.sum::<usize>()
        }
    }
}
