//! What is behind an egress port.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::api::{self, ApiRequest};
use super::client::HttpClient;
use super::context::CallContext;
use super::http::{self, Stream};
use crate::manifest::hosts::Target;

/// A call has a list of these, in the order of its egress ports.
pub enum Service {
    Proxy,
    Tcp(Target),
    Http(Arc<HttpClient>),
    Api(mpsc::Sender<ApiRequest>),
}

impl Service {
    /// Serves a connection to an HTTP client or `$SKILL_API`, whether it is direct or tunnelled through the proxy. The
    /// proxy itself is not served here, so a tunnel cannot lead back into it.
    pub async fn serve_http(&self, context: &Arc<CallContext>, stream: impl Stream) {
        match self {
            Self::Http(client) => {
                http::serve(context, stream, |request| client.answer(context, request)).await
            }
            Self::Api(api_requests) => {
                http::serve(context, stream, |request| {
                    api::answer(api_requests, context, request)
                })
                .await
            }
            Self::Tcp(_) | Self::Proxy => {}
        }
    }
}
