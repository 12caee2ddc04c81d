//! MCP over HTTP. Protocol revisions before 2026-07-28 have sessions, and only the caller who began one may use it.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use hyper::{HeaderMap, Method, StatusCode};
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::session::{SessionId, SessionManager};
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};

use super::answer_memory::RESUME_TIME;
use super::endpoint::{Endpoint, ToolMode};
use super::handler::Handler;
use super::message::{Message, Outline, PARSE_ERROR};
use crate::base::sync::{lock, offload_if_large};
use crate::policy::access::Caller;
use crate::serve::server::Server;

/// Beyond these limits, the least recently used session is closed, and its client begins another.
const MAX_SESSIONS_PER_CALLER: usize = 64;
const MAX_SESSIONS: usize = 1024;

pub struct Sessions {
    service: StreamableHttpService<Handler, LocalSessionManager>,
    manager: Arc<LocalSessionManager>,
    /// Each session with its caller's name, the least recently used first.
    owners: Mutex<VecDeque<(SessionId, String)>>,
}

impl Sessions {
    pub fn new(server: &Arc<Server>, tool_mode: ToolMode, max_body: usize) -> Self {
        let endpoint = Endpoint::new(server, tool_mode, None);
        let mut manager = LocalSessionManager::default();
        manager.session_config.completed_cache_ttl = RESUME_TIME;
        let manager = Arc::new(manager);
        // The middleware has checked Host and Origin, as it does for every route.
        let config = StreamableHttpServerConfig::default()
            .disable_allowed_hosts()
            .with_max_request_body_bytes(max_body);
        let service = StreamableHttpService::new(
            move || Ok(Handler::new(&endpoint, None)),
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
        let (mut head, body) = request.into_parts();
        let session = session_id(&head.headers);
        if session
            .as_ref()
            .is_some_and(|session| !self.touch(session, &caller))
        {
            return (StatusCode::NOT_FOUND, "there is no such session").into_response();
        }
        let mut body = axum::body::to_bytes(body, usize::MAX)
            .await
            .unwrap_or_default();
        if head.method == Method::POST {
            let split = offload_if_large(body.len(), move || {
                Message::split(&body)
                    .map_err(|reason| Outline::of(&body).refusal(PARSE_ERROR, &reason))
            });
            match split.await {
                Ok(message) => {
                    body = message.envelope;
                    head.extensions.insert(message.arguments);
                }
                Err(refusal) => {
                    let headers = [("content-type", "application/json")];
                    return (StatusCode::BAD_REQUEST, headers, refusal).into_response();
                }
            }
        }
        let response = self
            .service
            .handle(Request::from_parts(head, Body::from(body)))
            .await;
        if session.is_none()
            && let Some(new) = session_id(response.headers())
            && let Some(evicted) = self.add(new, caller)
        {
            let _ = self.manager.close_session(&evicted).await;
        }
        response.into_response()
    }

    /// Marks `session` as just used. Returns false if it is not one of the caller's.
    fn touch(&self, session: &SessionId, caller: &Caller) -> bool {
        let mut owners = lock(&self.owners);
        let index = owners
            .iter()
            .position(|(id, owner)| id == session && *owner == caller.name);
        let Some(entry) = index.and_then(|index| owners.remove(index)) else {
            return false;
        };
        owners.push_back(entry);
        true
    }

    /// Returns the session that must be closed to keep within the limits, if any.
    fn add(&self, session: SessionId, caller: Caller) -> Option<SessionId> {
        let mut owners = lock(&self.owners);
        let callers =
            Vec::from_iter((0..owners.len()).filter(|index| owners[*index].1 == caller.name));
        let evicted = if callers.len() >= MAX_SESSIONS_PER_CALLER {
            Some(callers[0])
        } else {
            (owners.len() >= MAX_SESSIONS).then(|| oldest_of_largest_owner(&owners))
        };
        owners.push_back((session, caller.name));
        owners.remove(evicted?).map(|(id, _)| id)
    }
}

/// The least recently used session of the caller who has the most.
fn oldest_of_largest_owner(owners: &VecDeque<(SessionId, String)>) -> usize {
    let mut counts = HashMap::<&str, usize>::new();
    for (_, owner) in owners {
        *counts.entry(owner).or_default() += 1;
    }
    let oldest = (0..owners.len()).min_by_key(|index| Reverse(counts[&*owners[*index].1]));
    oldest.unwrap_or_default()
}

fn session_id(headers: &HeaderMap) -> Option<SessionId> {
    headers
        .get("mcp-session-id")
        .map(|id| String::from_utf8_lossy(id.as_bytes()).into())
}
