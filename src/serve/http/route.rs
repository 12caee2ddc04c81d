//! One route: its handler, and what the OpenAPI document says of it.

use std::sync::Arc;

use axum::routing::MethodRouter;
use schemars::{JsonSchema, Schema, SchemaGenerator};

use super::state::AppState;

pub struct Route {
    pub method: &'static str,
    pub path: &'static str,
    pub summary: &'static str,
    /// Whether it is served without a token.
    pub is_public: bool,
    /// Each parameter's location (`path`, `query` or `header`), name and description.
    pub parameters: &'static [(&'static str, &'static str, &'static str)],
    pub request_body: Option<SchemaFn>,
    pub response_body: ResponseBody,
    pub handler: MethodRouter<Arc<AppState>>,
}

pub type SchemaFn = fn(&mut SchemaGenerator) -> Schema;

pub enum ResponseBody {
    Json(SchemaFn),
    /// With its media type.
    Text(&'static str),
}

impl ResponseBody {
    pub fn json<T: JsonSchema>() -> Self {
        Self::Json(SchemaGenerator::subschema_for::<T>)
    }
}
