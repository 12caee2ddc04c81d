//! What a request says beside its parameters, on either transport.

use hyper::http::request::Parts;
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer};

use super::message::Arguments;
use crate::base::memory::Reservation;
use crate::base::sync::offload_if_large;
use crate::pipeline::dispatch::trace_parent;
use crate::result::Failure;

pub type Context = RequestContext<RoleServer>;

/// What a client does with a tool's result.
#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    /// It hands the result to a model. If there is structured content, it may drop the other content.
    Agent,
    /// It may be a program that needs all of the data.
    Other,
}

impl Client {
    /// No capability says this, so it goes by the client's name.
    pub fn of(context: &Context) -> Self {
        const AGENTS: [&str; 5] = [
            "codex",
            "claude-",
            "cursor",
            "gemini-cli",
            "Visual Studio Code",
        ];
        let name = context.client_info().map(|info| info.name);
        if name.is_some_and(|name| AGENTS.iter().any(|agent| name.starts_with(agent))) {
            Self::Agent
        } else {
            Self::Other
        }
    }
}

/// A call's arguments. Gemini CLI adds one of its own to every tool, which is not for the tool.
pub async fn arguments(context: &Context) -> Result<Arguments, ErrorData> {
    let arguments: Arguments = extension(context, "arguments")?;
    let name = context.client_info().map(|info| info.name);
    if !name.is_some_and(|name| name.starts_with("gemini-cli")) {
        return Ok(arguments);
    }
    let size = arguments.0.len();
    Ok(offload_if_large(size, move || arguments.without("wait_for_previous")).await)
}

/// What the transport has attached to the request.
pub fn extension<T: Clone + Send + Sync + 'static>(
    context: &Context,
    name: &str,
) -> Result<T, ErrorData> {
    let over_http = || context.extensions.get::<Parts>()?.extensions.get::<T>();
    let found = context.extensions.get::<T>().or_else(over_http).cloned();
    found.ok_or_else(|| ErrorData::internal_error(format!("the request has no {name}"), None))
}

/// `None` if the header is missing, or the request came over stdio.
pub fn http_header<'a>(context: &'a Context, name: &str) -> Option<&'a str> {
    let parts = context.extensions.get::<Parts>()?;
    parts.headers.get(name)?.to_str().ok()
}

/// What the request holds of the server's memory budget. Over stdio that is nothing yet, and a call reserves its own.
pub fn memory(context: &Context) -> Reservation {
    extension(context, "memory").unwrap_or_default()
}

/// The caller's trace id and span id, from the request's `_meta` or else from its HTTP header.
pub fn parent_span(context: &Context) -> Option<(String, String)> {
    let in_meta = context
        .meta
        .get("traceparent")
        .and_then(|parent| parent.as_str());
    in_meta
        .or(http_header(context, "traceparent"))
        .and_then(trace_parent)
}

pub fn internal_error(failure: Failure) -> ErrorData {
    ErrorData::internal_error(failure.to_string(), None)
}
