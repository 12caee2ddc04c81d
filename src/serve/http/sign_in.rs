//! Tells a client where to get a JWT, by the protected resource metadata of RFC 9728.

use axum::response::Response;
use hyper::header::{HOST, HeaderMap, HeaderValue};
use hyper::http::uri::{Authority, Uri};
use serde_json::json;

use super::response::{ErrorResponse, json_response};
use super::state::{AppState, State};
use crate::config::serve::Jwt;
use crate::result::Code;
use crate::serve::auth::Auth;

/// The metadata of the whole server, and that of `/mcp`. A client checks that it describes the URL which it asked about.
pub const PATH: &str = "/.well-known/oauth-protected-resource";
pub const MCP_PATH: &str = "/.well-known/oauth-protected-resource/mcp";

pub async fn metadata(app: State, uri: Uri, headers: HeaderMap) -> Result<Response, ErrorResponse> {
    let config = app.server.config()?;
    let (Some(jwt), Auth::Required(_)) = (&config.serve.jwt, &app.auth) else {
        return Err(Code::ROUTE_NOT_FOUND
            .because("this server takes no JWT")
            .into());
    };
    let resource = origin(&app, jwt, &headers) + uri.path().trim_start_matches(PATH);
    let mut metadata = json!({
        "resource": resource,
        "authorization_servers": [jwt.issuer],
        "bearer_methods_supported": ["header"],
    });
    if !jwt.scopes.is_empty() {
        metadata["scopes_supported"] = json!(jwt.scopes);
    }
    Ok(json_response(&metadata))
}

/// The `WWW-Authenticate` for a request that was not authenticated, if JWTs are taken.
pub fn challenge(app: &AppState, uri: &Uri, headers: &HeaderMap) -> Option<HeaderValue> {
    let config = app.server.config().ok()?;
    let origin = origin(app, config.serve.jwt.as_ref()?, headers);
    let path = if uri.path() == "/mcp" { MCP_PATH } else { PATH };
    let mut challenge = format!(r#"Bearer resource_metadata="{origin}{path}""#);
    if headers.contains_key(hyper::header::AUTHORIZATION) {
        challenge += r#", error="invalid_token""#;
    }
    challenge.try_into().ok()
}

/// The server's address as the client knows it. No answer is cached, so a false header misleads only its sender.
fn origin(app: &AppState, jwt: &Jwt, headers: &HeaderMap) -> String {
    if let Some(url) = &jwt.public_url {
        return url.0.origin().ascii_serialization();
    }
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let host = header(HOST.as_str()).and_then(|host| host.parse::<Authority>().ok());
    let scheme = match header("x-forwarded-proto") {
        Some("https") => "https",
        _ => app.scheme,
    };
    format!(
        "{scheme}://{}",
        host.as_ref().map_or("localhost", Authority::as_str)
    )
}
