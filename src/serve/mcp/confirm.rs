//! Asking the user to confirm a call. A model writes the arguments, so none of them can.

use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::{
    CallToolRequestParams, ElicitRequest, ElicitRequestParams, ElicitationAction,
    ElicitationSchema, InputRequest, InputRequiredResult, ProtocolVersion,
};
use rmcp::service::RequestContext;
use sha2::{Digest, Sha256};

use crate::base::text;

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

/// Whether a repeated request brings a yes to the question about this very input.
pub fn is_given(
    call: &CallToolRequestParams,
    id: &str,
    input: &str,
    context: &RequestContext<RoleServer>,
) -> bool {
    let accepts = call
        .input_responses
        .as_ref()
        .and_then(|answers| answers.get(KEY))
        .is_some_and(|answer| answer["action"] == "accept");
    accepts && can_ask(context) && call.request_state == Some(state(id, input))
}

fn state(id: &str, input: &str) -> String {
    hex::encode(Sha256::digest(format!("{id} {input}")))
}

fn can_ask(context: &RequestContext<RoleServer>) -> bool {
    context
        .client_capabilities()
        .is_some_and(|client| client.elicitation.is_some())
}

pub async fn ask(
    call: &CallToolRequestParams,
    id: &str,
    input: &str,
    context: &RequestContext<RoleServer>,
) -> Answer {
    if call.request_state == Some(state(id, input)) {
        return DECLINED;
    } else if !can_ask(context) {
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
        return Answer::Later(InputRequiredResult::new(
            Some(requests.into()),
            Some(state(id, input)),
        ));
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
