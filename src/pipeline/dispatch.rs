//! The request and response format of `POST /dispatch`, for a server's callers and for `$SKILL_API`.

use hyper::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use hyper::{HeaderMap, Response, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::memory::result_length;
use super::request::Request;
use crate::base::text;
use crate::policy::access;
use crate::result::{CallResult, Code, Failure};

/// Enough for the parts of a result that are never large.
const USUAL_RESULT_BYTES: usize = 2048;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Dispatch<'a> {
    /// An id, alone or with @1.3.0, @1, @stable, @canary or @latest. A server also takes a tool's name from the catalog.
    skill_id: String,
    /// The skill's input. The default is {}.
    #[serde(default, borrow, deserialize_with = "present")]
    #[schemars(with = "Value")]
    input_data: Option<&'a RawValue>,
    context: Option<Context>,
}

/// Any other key is ignored: nothing here can add to a caller's rights.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Context {
    session_id: Option<String>,
    /// Confirms the call, for a skill that requires confirmation.
    confirm: Option<bool>,
    /// The user that the call is made for. This needs the permission act_as.
    user_id: Option<String>,
}

/// Keeps an explicit `null` as the input, which serde would otherwise treat as a missing field.
fn present<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<&'de RawValue>, D::Error> {
    <&RawValue>::deserialize(from).map(Some)
}

/// Parses the skill's name and the request. The caller must still set the request's credential.
pub fn read(headers: &HeaderMap, body: &[u8]) -> Result<(String, Request), Failure> {
    parse(headers, body).map_err(|message| {
        let failure = Code::BAD_REQUEST.because(text::shorten(&message, 500));
        failure.suggest(r#"Send {"skill_id": "ID", "input_data": {...}}."#)
    })
}

fn parse(headers: &HeaderMap, body: &[u8]) -> Result<(String, Request), String> {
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
    if let Some(id) = &session_id {
        access::check_name("a session's id", id)?;
    }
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
        user: user_id,
        confirm: confirm.unwrap_or_default(),
        session_id,
        key: header("idempotency-key")?.map(String::from),
        canary: header("x-skill-canary")?.is_some_and(|value| value.eq_ignore_ascii_case("true")),
        parent: header("traceparent").ok().flatten().and_then(trace_parent),
        ..Request::from_json(input_data.map_or("", RawValue::get))
    };
    Ok((skill_id, request))
}

/// The HTTP response for a result. If anything has run, the status is 200 even for a failure, so that no proxy repeats
/// the call.
pub fn response(result: &CallResult) -> Response<String> {
    let has_fallback_skill = result
        .fallback
        .as_ref()
        .is_some_and(|fallback| fallback.skill_id.is_some());
    // With room for all of it, a large answer is written once and not moved.
    let mut body = Vec::with_capacity(result_length(result) + USUAL_RESULT_BYTES);
    serde_json::to_writer(&mut body, result).expect("every key is a string");
    let mut response = Response::new(String::from_utf8(body).expect("JSON is UTF-8"));
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let has_run = result.effect.has_started()
        || result.deduplicated
        || has_fallback_skill
        || result.precheck.is_some();
    let failure = match &result.error {
        Some(failure) if !has_run => failure,
        _ => return response,
    };
    *response.status_mut() = refusal_status(result);
    let wait_ms = failure
        .details
        .as_ref()
        .and_then(|details| details["retry_after_ms"].as_u64());
    let headers = response.headers_mut();
    if wait_ms.is_some() || failure.is(Code::BUSY) {
        let seconds = wait_ms.unwrap_or(0).div_ceil(1000).max(1);
        headers.insert(RETRY_AFTER, seconds.into());
    }
    if failure.is(Code::UNAUTHENTICATED) {
        headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// The status for a call that failed before anything ran.
fn refusal_status(result: &CallResult) -> StatusCode {
    let statuses: [(&[Code], _); 8] = [
        (&[Code::BAD_REQUEST], StatusCode::BAD_REQUEST),
        (&[Code::UNAUTHENTICATED], StatusCode::UNAUTHORIZED),
        (
            &[Code::PERMISSION_DENIED, Code::CONFIRMATION_REQUIRED],
            StatusCode::FORBIDDEN,
        ),
        (
            &[
                Code::SKILL_NOT_FOUND,
                Code::ROUTE_NOT_FOUND,
                Code::RECORD_NOT_FOUND,
            ],
            StatusCode::NOT_FOUND,
        ),
        (&[Code::REQUEST_TOO_LARGE], StatusCode::PAYLOAD_TOO_LARGE),
        (
            &[
                Code::INVALID_INPUT,
                Code::IDEMPOTENCY_CONFLICT,
                Code::OUTCOME_UNKNOWN,
                Code::CALL_CYCLE_DETECTED,
                Code::CALL_LIMIT,
            ],
            StatusCode::UNPROCESSABLE_ENTITY,
        ),
        (&[Code::WORKSPACE_CONFLICT], StatusCode::CONFLICT),
        (&[Code::BUSY], StatusCode::TOO_MANY_REQUESTS),
    ];
    statuses
        .into_iter()
        .find(|(codes, _)| result.is_any(codes))
        .map_or(StatusCode::SERVICE_UNAVAILABLE, |(_, status)| status)
}

/// The trace id and the span id in a W3C `traceparent` header. `None` if it is invalid, so that the call begins a new
/// trace.
pub fn trace_parent(header: &str) -> Option<(String, String)> {
    let is_id = |id: &str, length| {
        id.len() == length
            && id
                .bytes()
                .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
            && id.contains(|digit| digit != '0')
    };
    match header.trim().split('-').collect::<Vec<_>>()[..] {
        [version, trace, span, _, ..] if version != "ff" && is_id(trace, 32) && is_id(span, 16) => {
            Some((trace.into(), span.into()))
        }
        _ => None,
    }
}
