//! The responses that handlers give.

use axum::response::{IntoResponse, Response};
use hyper::header::CONTENT_TYPE;
use serde::Serialize;

use crate::base::json;
use crate::pipeline::dispatch;
use crate::result::{CallResult, Failure};

pub fn json_response(value: &impl Serialize) -> Response {
    ([(CONTENT_TYPE, "application/json")], json::to_string(value)).into_response()
}

pub fn result_response(result: &CallResult) -> Response {
    dispatch::response(result).into_response()
}

/// On every route, a failure is sent in the form of a call's result. Sending it does not record it.
pub struct ErrorResponse(pub Failure);

impl From<Failure> for ErrorResponse {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

impl IntoResponse for ErrorResponse {
    fn into_response(self) -> Response {
        result_response(&CallResult::from_failure(self.0))
    }
}
