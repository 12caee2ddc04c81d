//! The routes. One table makes both the router and the OpenAPI document.

mod browse;
mod dispatch;
mod events;
mod guard;
#[cfg(feature = "redis")]
mod jobs;
mod openapi;

use std::sync::{Arc, Mutex};

use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any, get, post};
use axum::{Extension, Router, middleware};
use hyper::header::CONTENT_TYPE;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use tokio::sync::Semaphore;

use super::Gateway;
use super::auth::Auth;
use super::mcp::sessions::Sessions;
use crate::admin::catalogue::{Details, Listing};
use crate::base::json;
use crate::base::rate_limiter::RateLimiter;
use crate::result::{CallResult, Code, Failure};

type State = axum::extract::State<Arc<Door>>;

/// What the routes share.
struct Door {
    gateway: Arc<Gateway>,
    auth: Auth,
    /// A browser can be led to a port, and not to a socket file.
    checks_host: bool,
    /// A permit for each KiB of the bodies that are being served.
    bodies: Arc<Semaphore>,
    /// How fast strangers may add to the audit log.
    strangers: Mutex<RateLimiter>,
}

struct Route {
    method: &'static str,
    path: &'static str,
    summary: &'static str,
    is_public: bool,
    /// Where each is, its name, and what it means.
    parameters: &'static [(&'static str, &'static str, &'static str)],
    takes: Option<Describe>,
    gives: Gives,
    handler: MethodRouter<Arc<Door>>,
}

type Describe = fn(&mut SchemaGenerator) -> Schema;

enum Gives {
    Json(Describe),
    Other(&'static str),
}

fn gives<T: JsonSchema>() -> Gives {
    Gives::Json(SchemaGenerator::subschema_for::<T>)
}

fn routes() -> Vec<Route> {
    let route = |path, summary, gives, handler| Route {
        method: "get",
        path,
        summary,
        is_public: false,
        parameters: &[],
        takes: None,
        gives,
        handler,
    };
    let id = &[("path", "id", "An id, with or without @VERSION")];
    let of_a_call = &[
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
        #[cfg(feature = "redis")]
        Route {
            method: "post",
            takes: Some(SchemaGenerator::subschema_for::<crate::pipeline::dispatch::Dispatch>),
            parameters: of_a_call,
            ..route(
                "/jobs",
                "Have a worker call a skill",
                gives::<super::fleet::Ticket>(),
                post(jobs::submit),
            )
        },
        #[cfg(feature = "redis")]
        Route {
            parameters: &[("path", "id", "Its job_id")],
            ..route(
                "/jobs/{id}",
                "A job's result, or with 202 that it is pending",
                gives::<super::fleet::JobState>(),
                get(jobs::job),
            )
        },
        Route {
            method: "post",
            takes: Some(SchemaGenerator::subschema_for::<crate::pipeline::dispatch::Dispatch>),
            parameters: of_a_call,
            ..route(
                "/dispatch",
                "Call a skill. A call that reached it answers 200, whatever its status",
                gives::<CallResult>(),
                post(dispatch::dispatch),
            )
        },
        route(
            "/skills",
            "The skills that the caller may call",
            gives::<Vec<Listing>>(),
            get(browse::skills),
        ),
        Route {
            parameters: id,
            ..route(
                "/skills/{id}",
                "One skill, with its schemas",
                gives::<Details>(),
                get(browse::skill),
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
                gives::<Vec<crate::search::Hit>>(),
                get(browse::search),
            )
        },
        route(
            "/metrics",
            "Metrics for Prometheus",
            Gives::Other("text/plain"),
            get(browse::metrics),
        ),
        Route {
            parameters: id,
            ..route(
                "/metrics/{id}",
                "One skill's recent calls, in figures",
                gives::<browse::Figures>(),
                get(browse::figures),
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
                gives::<Vec<super::event::Event>>(),
                get(events::calls),
            )
        },
        Route {
            parameters: &[("header", "Last-Event-ID", "Begin after this record")],
            ..route(
                "/events",
                "The audit log as it grows: the caller's own records, or for an admin all",
                Gives::Other("text/event-stream"),
                get(events::stream),
            )
        },
        Route {
            is_public: true,
            ..route(
                "/healthz",
                "Whether the server takes calls",
                gives::<browse::Readiness>(),
                get(browse::healthz),
            )
        },
        Route {
            is_public: true,
            ..route(
                "/openapi.json",
                "This document",
                gives::<serde_json::Value>(),
                get(async || reply(&openapi::document(&routes()))),
            )
        },
        Route {
            is_public: true,
            ..route(
                "/",
                "A page for people",
                Gives::Other("text/html"),
                asset("text/html; charset=utf-8", include_str!("page/index.html")),
            )
        },
    ]
}

pub fn router(gateway: &Arc<Gateway>, auth: Auth, checks_host: bool) -> Router {
    let bodies = Arc::new(Semaphore::new(guard::BODIES >> 10));
    let door = Arc::new(Door {
        gateway: Arc::clone(gateway),
        auth,
        checks_host,
        bodies,
        strangers: Mutex::default(),
    });
    let mcp = Arc::new(Sessions::new(gateway, guard::MAX_BODY));
    let mut private = Router::new().route(
        "/mcp",
        any(async move |Extension(caller), request| mcp.handle(caller, request).await),
    );
    let mut public = Router::new()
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
        let router = if route.is_public {
            &mut public
        } else {
            &mut private
        };
        *router = std::mem::take(router).route(route.path, route.handler);
    }
    let lost = async || {
        Refusal(
            Code::ROUTE_NOT_FOUND
                .because("there is no such route")
                .suggest("/openapi.json lists them."),
        )
    };
    let private = private.route_layer(middleware::from_fn_with_state(
        Arc::clone(&door),
        guard::admit,
    ));
    public
        .merge(private)
        .fallback(lost)
        .layer(middleware::from_fn_with_state(
            Arc::clone(&door),
            guard::check_origin,
        ))
        .with_state(door)
}

fn asset(kind: &'static str, text: &'static str) -> MethodRouter<Arc<Door>> {
    get(async move || ([(CONTENT_TYPE, kind)], text))
}

fn reply(value: &impl Serialize) -> Response {
    ([(CONTENT_TYPE, "application/json")], json::to_string(value)).into_response()
}

/// Every failure is a result, whatever its route.
struct Refusal(Failure);

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        answer(&CallResult::of(self.0))
    }
}

fn answer(result: &CallResult) -> Response {
    crate::pipeline::dispatch::response(result).into_response()
}
