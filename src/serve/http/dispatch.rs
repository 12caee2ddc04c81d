//! `POST /dispatch`.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use hyper::HeaderMap;

use super::response::result_response;
use super::state::State;
use crate::base::memory::Reservation;
use crate::base::sync::offload_if_large;
use crate::pipeline::memory::result_length;
use crate::pipeline::{self, Request};
use crate::policy::access::{Caller, Credential};
use crate::registry::tool;
use crate::result::Failure;
use crate::search::catalog;
use crate::serve::server::Server;

pub async fn dispatch(
    app: State,
    Extension(caller): Extension<Caller>,
    Extension(memory): Extension<Reservation>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let server = &app.server;
    let result = match parse_call(server, &caller, headers, body).await {
        Ok((name, request)) => {
            let request = Request {
                credential: Credential::Known(caller),
                memory,
                ..request
            };
            server.call(name, request, &server.abort).await
        }
        Err(refusal) => server.refuse(caller, refusal).await,
    };
    offload_if_large(result_length(&result), move || result_response(&result)).await
}

/// The skill's name, and a request that still needs its credential. The body may have a call of one of the catalog's
/// tools, as a model made it.
pub async fn parse_call(
    server: &Arc<Server>,
    caller: &Caller,
    headers: HeaderMap,
    body: Body,
) -> Result<(String, Request), Failure> {
    // The middleware has bounded the body, and it is in memory already.
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    let read = offload_if_large(body.len(), move || {
        let (name, request) = pipeline::dispatch::read(&headers, &body)?;
        let argument =
            tool::only_argument(&request.input).map(|part| request.input.slice_ref(part));
        Ok::<_, Failure>((name, request, argument))
    });
    let (name, mut request, argument) = read.await?;
    if argument.is_none() && !tool::differs_from_id(&name) {
        return Ok((name, request));
    }
    let called = server.with_session(caller.clone(), move |session| {
        let id = catalog::skill_name(session, &name)?;
        if let Some(argument) = argument
            && let Ok(skill) = id.clone().try_into()
            && let Ok(card) = session.find(&skill).and_then(|listing| session.card(&listing))
            // By its id, a skill that can take an object gets this one as it is.
            && card.is_wrapped()
            && (id != name || !card.takes_object())
        {
            request.input = argument;
        }
        Ok((id, request))
    });
    called.await
}
