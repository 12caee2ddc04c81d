//! Asking the user to confirm a call. A model writes the tool's arguments, so no argument can confirm it.

use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::{
    CallToolRequestParams, ElicitRequest, ElicitRequestParams, ElicitationAction,
    ElicitationSchema, InputRequest, InputRequiredResult, ProtocolVersion,
};
use rmcp::service::RequestContext;

use crate::base::{digest, text};

const QUESTION_KEY: &str = "confirm";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);
/// How much of the input the question quotes.
const MAX_QUOTED_BYTES: usize = 2000;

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
    input: &str,
    context: &RequestContext<RoleServer>,
) -> bool {
    let accepts = call
        .input_responses
        .as_ref()
        .and_then(|answers| answers.get(QUESTION_KEY))
        .is_some_and(|answer| answer["action"] == "accept");
    accepts && can_ask(context) && call.request_state == Some(request_state(id, input))
}

/// Ties a question to one skill and one input. The client sends it back with the answer.
fn request_state(id: &str, input: &str) -> String {
    digest::sha256(format!("{id} {input}"))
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
    input: &str,
    context: &RequestContext<RoleServer>,
) -> Answer {
    if call.request_state == Some(request_state(id, input)) {
        return DECLINED;
    } else if !can_ask(context) {
        return Answer::No(
            "This client cannot ask the user, as it has no elicitation. No argument confirms a call.",
        );
    }
    let cut = if input.len() > MAX_QUOTED_BYTES {
        format!(" ({} bytes, of which this is the start)", input.len())
    } else {
        String::new()
    };
    let message = format!(
        "Run {id} with this input{cut}?\n{}",
        text::printable(&text::shorten(input, MAX_QUOTED_BYTES))
    );
    let question = ElicitRequestParams::FormElicitationParams {
        meta: None,
        message,
        requested_schema: ElicitationSchema::new(Default::default()),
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
        Some(Ok(answer)) if answer.action == ElicitationAction::Accept => Answer::Yes,
        _ => DECLINED,
    }
}
