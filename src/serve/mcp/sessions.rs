//! MCP over HTTP. A session of the earlier revision belongs to the caller who began it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use hyper::{HeaderMap, Method, StatusCode};
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::session::{SessionId, SessionManager};
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::json;

use super::Mcp;
use crate::base::json::{self, Json};
use crate::base::sync::lock;
use crate::policy::access::Caller;
use crate::serve::Gateway;

/// Beyond these, the session that was used longest ago ends. Its client begins another.
const PER_CALLER: usize = 64;
const IN_ALL: usize = 1024;
/// JSON-RPC's.
const PARSE_ERROR: i32 = -32700;

pub struct Sessions {
    service: StreamableHttpService<Mcp, LocalSessionManager>,
    manager: Arc<LocalSessionManager>,
    /// Each with its caller's name, in the order of their last use.
    owners: Mutex<VecDeque<(SessionId, String)>>,
}

impl Sessions {
    pub fn new(gateway: &Arc<Gateway>, max_body: usize) -> Self {
        let gateway = Arc::clone(gateway);
        let manager = Arc::<LocalSessionManager>::default();
        // Host and Origin have been checked, as for every route.
        let config = StreamableHttpServerConfig::default()
            .disable_allowed_hosts()
            .with_max_request_body_bytes(max_body);
        let service = StreamableHttpService::new(
            move || Ok(Mcp::new(&gateway, None, None)),
            Arc::clone(&manager),
            config,
        );
        Self {
            service,
            manager,
            owners: Mutex::default(),
        }
    }

    pub async fn handle(&self, caller: Caller, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let session = session(&head.headers);
        if session
            .as_ref()
            .is_some_and(|session| !self.touch(session, &caller))
        {
            return (StatusCode::NOT_FOUND, "there is no such session").into_response();
        }
        // Within our bounds on JSON, before anything else reads it.
        let body = axum::body::to_bytes(body, usize::MAX)
            .await
            .unwrap_or_default();
        if let Some(Err(reason)) =
            (head.method == Method::POST).then(|| Json::parse(&body, json::MAX_VALUES).map(drop))
        {
            let error = json!({"jsonrpc": "2.0", "id": null, "error": {"code": PARSE_ERROR, "message": format!("the message {reason}")}});
            return (
                StatusCode::BAD_REQUEST,
                [("content-type", "application/json")],
                error.to_string(),
            )
                .into_response();
        }
        let response = self
            .service
            .handle(Request::from_parts(head, Body::from(body)))
            .await;
        if let Some(oldest) = self::session(response.headers())
            .filter(|_| session.is_none())
            .and_then(|new| self.add(new, caller))
        {
            let _ = self.manager.close_session(&oldest).await;
        }
        response.into_response()
    }

    /// Returns whether it is the caller's.
    fn touch(&self, session: &SessionId, caller: &Caller) -> bool {
        let mut owners = lock(&self.owners);
        let own = owners
            .iter()
            .position(|(id, owner)| (id, owner) == (session, &caller.name))
            .and_then(|place| owners.remove(place));
        own.map(|own| owners.push_back(own)).is_some()
    }

    /// Returns the one that is to make room.
    fn add(&self, session: SessionId, caller: Caller) -> Option<SessionId> {
        let mut owners = lock(&self.owners);
        let own = Vec::from_iter((0..owners.len()).filter(|place| owners[*place].1 == caller.name));
        let oldest = if own.len() >= PER_CALLER {
            Some(own[0])
        } else {
            (owners.len() >= IN_ALL).then_some(0)
        };
        owners.push_back((session, caller.name));
        owners.remove(oldest?).map(|(id, _)| id)
    }
}

fn session(headers: &HeaderMap) -> Option<SessionId> {
    headers
        .get("mcp-session-id")
        .map(|id| String::from_utf8_lossy(id.as_bytes()).into())
}
