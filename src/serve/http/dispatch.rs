//! `POST /dispatch`.

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use hyper::HeaderMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{State, answer};
use crate::access::{self, Caller, Credential};
use crate::failure::Code;
use crate::serve::trace_parent;
use crate::{Request, text};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Dispatch {
    /// An id, alone or with @1.3.0, @1, @stable, @canary or @latest.
    skill_id: String,
    /// The skill's input. Nothing means {}.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Value")]
    input_data: Option<Box<RawValue>>,
    context: Option<Context>,
}

/// Any other key is ignored: nothing here can add to a caller's rights.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Context {
    session_id: Option<String>,
    /// For a skill that must be confirmed.
    confirm: Option<bool>,
    /// It takes the permission act_as.
    user_id: Option<String>,
}

fn present<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Box::deserialize(from).map(Some)
}

pub async fn dispatch(
    door: State,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    answer(&match read(&headers, &body, &caller) {
        Ok((name, request)) => door.gateway.call(name, request, &door.gateway.abort).await,
        Err(message) => {
            let failure = Code::BAD_REQUEST.because(text::shorten(&message, 500));
            door.gateway
                .refuse(
                    caller,
                    failure.suggest(r#"Send {"skill_id": "ID", "input_data": {...}}."#),
                )
                .await
        }
    })
}

fn read(headers: &HeaderMap, body: &[u8], caller: &Caller) -> Result<(String, Request), String> {
    let body = text::decode(body).map_err(|reason| format!("the body {reason}"))?;
    let Dispatch {
        skill_id,
        input_data,
        context,
    } = serde_json::from_str(&body).map_err(|error| format!("the body cannot be read: {error}"))?;
    let Context {
        session_id,
        confirm,
        user_id,
    } = context.unwrap_or_default();
    session_id
        .iter()
        .try_for_each(|id| access::check_name("a session's id", id))?;
    let header = |name| {
        headers
            .get(name)
            .map(|value| {
                str::from_utf8(value.as_bytes())
                    .map_err(|_| format!("the header {name} is not UTF-8"))
            })
            .transpose()
    };
    let request = Request {
        credential: Credential::Known(caller.clone()),
        user: user_id,
        confirm: confirm.unwrap_or_default(),
        session_id,
        key: header("idempotency-key")?.map(String::from),
        canary: header("x-skill-canary")?.is_some_and(|value| value.eq_ignore_ascii_case("true")),
        parent: header("traceparent").ok().flatten().and_then(trace_parent),
        ..Request::from_json(input_data.as_deref().map_or("", RawValue::get))
    };
    Ok((skill_id, request))
}
