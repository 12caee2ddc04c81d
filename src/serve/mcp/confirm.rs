//! Asking the user to confirm a call. A model writes the arguments, so none of them can.

use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::{
    CallToolRequestParams, ElicitRequest, ElicitRequestParams, ElicitationAction,
    ElicitationSchema, InputRequest, InputRequiredResult, ProtocolVersion,
};
use rmcp::service::RequestContext;

use crate::text;

const KEY: &str = "confirm";
const PATIENCE: Duration = Duration::from_secs(300);
/// How much of the input the question quotes.
const QUOTED: usize = 2000;

pub enum Answer {
    Yes,
    /// With what to tell the model.
    No(&'static str),
    /// The client is to ask, and repeat its request with the answer.
    Later(InputRequiredResult),
}

const DECLINED: Answer = Answer::No("The user did not confirm it.");

/// The answer that a repeated request brings.
pub fn given(call: &CallToolRequestParams) -> Option<bool> {
    Some(call.input_responses.as_ref()?.get(KEY)?["action"] == "accept")
}

pub async fn ask(
    call: &CallToolRequestParams,
    id: &str,
    input: &str,
    context: &RequestContext<RoleServer>,
) -> Answer {
    if given(call).is_some() {
        return DECLINED;
    } else if context
        .client_capabilities()
        .is_none_or(|client| client.elicitation.is_none())
    {
        return Answer::No(
            "This client cannot ask the user, as it has no elicitation. No argument confirms a call.",
        );
    }
    let cut = if input.len() > QUOTED {
        format!(" ({} bytes, of which this is the start)", input.len())
    } else {
        String::new()
    };
    let message = format!(
        "Run {id} with this input{cut}?\n{}",
        text::printable(&text::shorten(input, QUOTED))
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
            KEY.into(),
            InputRequest::Elicitation(ElicitRequest::new(question)),
        )];
        return Answer::Later(InputRequiredResult::from_input_requests(requests.into()));
    }
    match context
        .ct
        .run_until_cancelled(
            context
                .peer
                .create_elicitation_with_timeout(question, Some(PATIENCE)),
        )
        .await
    {
        Some(Ok(answer)) if answer.action == ElicitationAction::Accept => Answer::Yes,
        _ => DECLINED,
    }
}
