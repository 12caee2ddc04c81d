//! Asking the user to confirm a call. A model writes the tool's arguments, so no argument can confirm it.

use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::{
    CallToolRequestParams, ElicitRequest, ElicitRequestParams, ElicitationAction,
    ElicitationSchema, InputRequest, InputRequiredResult, ProtocolVersion,
};
use rmcp::service::RequestContext;
use serde_json::Value;

use crate::base::json::{self, Json};
use crate::base::sync::offload_if_large;
use crate::base::{digest, text};

const QUESTION_KEY: &str = "confirm";
/// The one field of the form.
const FIELD: &str = "confirm";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);
/// How much of the input the question quotes.
const MAX_QUOTED_BYTES: usize = 4000;
/// How much of each string it quotes, if the input is longer than that.
const MAX_STRING_BYTES: usize = 200;

pub enum Answer {
    Yes,
    /// With the suggestion that the model is given.
    No(&'static str),
    /// The client must ask the user this, and then repeat its request with the answer.
    Pending(InputRequiredResult),
}

const DECLINED: Answer = Answer::No("The user did not confirm it.");

/// Whether a repeated request brings a yes to the question about this skill and this input.
pub fn is_given(
    call: &CallToolRequestParams,
    id: &str,
    input: &[u8],
    context: &RequestContext<RoleServer>,
) -> bool {
    let accepts = call
        .input_responses
        .as_ref()
        .and_then(|answers| answers.get(QUESTION_KEY))
        .is_some_and(|answer| answer["action"] == "accept" && is_yes(&answer["content"]));
    accepts && can_ask(context) && call.request_state == Some(request_state(id, input))
}

/// Some clients accept a form that has no required field without showing it to anybody.
fn form() -> ElicitationSchema {
    ElicitationSchema::builder()
        .required_bool_property(FIELD, |field| field.title("Run it"))
        .build_unchecked()
}

fn is_yes(filled_form: &Value) -> bool {
    filled_form[FIELD] == true
}

/// Ties a question to one skill and one input. The client sends it back with the answer.
fn request_state(id: &str, input: &[u8]) -> String {
    digest::sha256([id.as_bytes(), b" ", input].concat())
}

/// The input as the user is shown it. A long one loses the ends of its long strings first, so that a file or a wall of
/// text does not push the other fields out of sight.
fn quote(input: &[u8]) -> String {
    let parsed = Json::parse(input, json::MAX_VALUES);
    let mut quoted = match &parsed {
        Ok(document) => document.to_string(),
        Err(_) => String::from_utf8_lossy(input).into(),
    };
    if quoted.len() <= MAX_QUOTED_BYTES {
        return text::printable(&quoted);
    }
    if let Ok(document) = parsed {
        let mut document = document.into_value();
        shorten_strings(&mut document);
        quoted = document.to_string();
    }
    let quoted = text::printable(&text::shorten(&quoted, MAX_QUOTED_BYTES));
    format!(
        "{quoted}\nIt has {} bytes, and is cut at each ….",
        input.len()
    )
}

fn shorten_strings(value: &mut Value) {
    match value {
        Value::String(whole) => *whole = text::shorten(whole, MAX_STRING_BYTES).into(),
        Value::Array(items) => items.iter_mut().for_each(shorten_strings),
        Value::Object(fields) => fields.values_mut().for_each(shorten_strings),
        _ => {}
    }
}

fn can_ask(context: &RequestContext<RoleServer>) -> bool {
    context
        .client_capabilities()
        .is_some_and(|client| client.elicitation.is_some())
}

/// Asks the user, for a call that needs confirmation and has none. If this request carries the question's state, the
/// user has been asked already and has not accepted.
pub async fn ask(
    call: &CallToolRequestParams,
    id: &str,
    input: &[u8],
    context: &RequestContext<RoleServer>,
) -> Answer {
    if call.request_state == Some(request_state(id, input)) {
        return DECLINED;
    } else if !can_ask(context) {
        return Answer::No(
            "This client cannot ask the user, as it has no elicitation. No argument confirms a call.",
        );
    }
    let input_bytes = input.to_vec();
    let quoted = offload_if_large(input.len(), move || quote(&input_bytes)).await;
    let message = format!("Run {id} with this input?\n{quoted}");
    let question = ElicitRequestParams::FormElicitationParams {
        meta: None,
        message,
        requested_schema: form(),
    };
    if context
        .protocol_version()
        .is_some_and(|version| version.as_str() >= ProtocolVersion::V_2026_07_28.as_str())
    {
        let requests = [(
            QUESTION_KEY.into(),
            InputRequest::Elicitation(ElicitRequest::new(question)),
        )];
        return Answer::Pending(InputRequiredResult::new(
            Some(requests.into()),
            Some(request_state(id, input)),
        ));
    }
    match context
        .ct
        .run_until_cancelled(
            context
                .peer
                .create_elicitation_with_timeout(question, Some(ANSWER_TIMEOUT)),
        )
        .await
    {
        Some(Ok(answer))
            if answer.action == ElicitationAction::Accept
                && answer.content.as_ref().is_some_and(is_yes) =>
        {
            Answer::Yes
        }
        _ => DECLINED,
    }
}
