//! The table of routes, which makes both the router and the OpenAPI document.

use std::sync::{Arc, Mutex};

use axum::middleware::from_fn_with_state;
use axum::routing::{MethodRouter, any, get, post};
use axum::{Extension, Router};
use hyper::header::CONTENT_TYPE;
use schemars::SchemaGenerator;

use super::jobs;
use super::response::{ErrorResponse, json_response};
use super::route::{ResponseBody, Route};
use super::state::AppState;
use super::{body, catalog, dispatch, events, middleware, monitoring, openapi, sign_in};
use crate::admin::catalog::{Details, Listing};
use crate::pipeline::dispatch::Dispatch;
use crate::result::{CallResult, Code};
use crate::search::Hit;
use crate::serve::auth::Auth;
use crate::serve::event::Event;
use crate::serve::jobs::{JobState, Ticket};
use crate::serve::mcp::{Sessions, ToolMode};
use crate::serve::server::Server;

fn routes() -> Vec<Route> {
    let route = |path, summary, response_body, handler| Route {
        method: "get",
        path,
        summary,
        is_public: false,
        parameters: &[],
        request_body: None,
        response_body,
        handler,
    };
    let id = &[("path", "id", "An id, with or without @VERSION")];
    let call_headers = &[
        (
            "header",
            "Idempotency-Key",
            "Run it once for all of this caller's calls with this key",
        ),
        (
            "header",
            "X-Skill-Canary",
            "With true, the canary if there is one",
        ),
        ("header", "traceparent", "W3C Trace Context"),
    ];
    vec![
        Route {
            method: "post",
            request_body: Some(SchemaGenerator::subschema_for::<Dispatch>),
            parameters: call_headers,
            ..route(
                "/jobs",
                "Call a skill in the background",
                ResponseBody::json::<Ticket>(),
                post(jobs::submit),
            )
        },
        Route {
            parameters: &[("path", "id", "Its job_id")],
            ..route(
                "/jobs/{id}",
                "A job's result, or with 202 that it is pending",
                ResponseBody::json::<JobState>(),
                get(jobs::state),
            )
        },
        Route {
            method: "post",
            request_body: Some(SchemaGenerator::subschema_for::<Dispatch>),
            parameters: call_headers,
            ..route(
                "/dispatch",
                "Call a skill. A call that reached it answers 200, whatever its status",
                ResponseBody::json::<CallResult>(),
                post(dispatch::dispatch),
            )
        },
        route(
            "/skills",
            "The skills that the caller may call",
            ResponseBody::json::<Vec<Listing>>(),
            get(catalog::skills),
        ),
        Route {
            parameters: id,
            ..route(
                "/skills/{id}",
                "One skill, with its schemas",
                ResponseBody::json::<Details>(),
                get(catalog::skill),
            )
        },
        Route {
            parameters: &[
                ("query", "q", "What is wanted, in any words"),
                (
                    "query",
                    "top",
                    "How many: 5 if the best is a sure match, else 8",
                ),
                ("header", "traceparent", "W3C Trace Context"),
            ],
            ..route(
                "/search",
                "The skills that fit a request, the best first",
                ResponseBody::json::<Vec<Hit>>(),
                get(catalog::search),
            )
        },
        route(
            "/metrics",
            "Metrics for Prometheus",
            ResponseBody::Text("text/plain"),
            get(monitoring::metrics),
        ),
        Route {
            parameters: id,
            ..route(
                "/metrics/{id}",
                "One skill's recent calls, in figures",
                ResponseBody::json::<monitoring::SkillMetrics>(),
                get(monitoring::skill_metrics),
            )
        },
        Route {
            parameters: &[
                ("query", "skill_id", "Only this skill's"),
                (
                    "query",
                    "limit",
                    "The newest so many: 100, and 1000 at most",
                ),
            ],
            ..route(
                "/calls",
                "Recent calls: the caller's own, or for an admin all",
                ResponseBody::json::<Vec<Event>>(),
                get(events::calls),
            )
        },
        Route {
            parameters: &[("header", "Last-Event-ID", "Begin after this record")],
            ..route(
                "/events",
                "The audit log as it grows: the caller's own records, or for an admin all",
                ResponseBody::Text("text/event-stream"),
                get(events::stream),
            )
        },
        Route {
            is_public: true,
            ..route(
                "/healthz",
                "Whether the server takes calls",
                ResponseBody::json::<monitoring::Readiness>(),
                get(monitoring::healthz),
            )
        },
        Route {
            is_public: true,
            ..route(
                "/openapi.json",
                "This document",
                ResponseBody::json::<serde_json::Value>(),
                get(async || json_response(&openapi::document(&routes()))),
            )
        },
        Route {
            is_public: true,
            ..route(
                "/",
                "A page for people",
                ResponseBody::Text("text/html"),
                asset("text/html; charset=utf-8", include_str!("page/index.html")),
            )
        },
    ]
}

pub fn router(
    server: &Arc<Server>,
    auth: Auth,
    checks_host: bool,
    scheme: &'static str,
    tool_mode: ToolMode,
) -> Router {
    let app = Arc::new(AppState {
        server: Arc::clone(server),
        auth,
        checks_host,
        scheme,
        unauthenticated_records: Mutex::default(),
    });
    let mcp = Arc::new(Sessions::new(server, tool_mode, body::MAX_BODY_BYTES));
    let mut private = Router::new().route(
        "/mcp",
        any(async move |Extension(caller), request| mcp.handle(caller, request).await),
    );
    let mut public = Router::new()
        .route(sign_in::PATH, get(sign_in::metadata))
        .route(sign_in::MCP_PATH, get(sign_in::metadata))
        .route(
            "/page.js",
            asset(
                "text/javascript; charset=utf-8",
                include_str!("page/page.js"),
            ),
        )
        .route(
            "/page.css",
            asset("text/css; charset=utf-8", include_str!("page/page.css")),
        );
    for route in routes() {
        if route.is_public {
            public = public.route(route.path, route.handler);
        } else {
            private = private.route(route.path, route.handler);
        }
    }
    let not_found = async || {
        ErrorResponse(
            Code::ROUTE_NOT_FOUND
                .because("there is no such route")
                .suggest("/openapi.json lists them."),
        )
    };
    let private = private.route_layer(from_fn_with_state(
        Arc::clone(&app),
        middleware::authenticate_and_buffer,
    ));
    public
        .merge(private)
        .fallback(not_found)
        .layer(from_fn_with_state(
            Arc::clone(&app),
            middleware::check_origin,
        ))
        .with_state(app)
}

fn asset(media_type: &'static str, text: &'static str) -> MethodRouter<Arc<AppState>> {
    get(async move || ([(CONTENT_TYPE, media_type)], text))
}
