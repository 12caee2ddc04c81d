//! MCP over stdio: `sandbox mcp`.

use std::path::PathBuf;
use std::sync::Arc;

use rmcp::ServiceExt;
use rmcp::transport::async_rw::AsyncRwTransport;

use super::handler::{Handler, ToolMode};
use crate::pipeline::Request;
use crate::policy::access::Credential;
use crate::result::Failure;
use crate::serve::server::Server;

/// Returns when the client has gone, or a signal has come and the calls have ended.
pub async fn over_stdio(
    server: Arc<Server>,
    credential: Credential,
    tool_mode: ToolMode,
    out: Option<PathBuf>,
) -> Result<(), Failure> {
    server.sign_in(credential.clone()).await?;
    let (stdin, stdout) = rmcp::transport::stdio();
    let transport =
        AsyncRwTransport::new_server(stdin, stdout).with_max_line_length(2 * Request::MAX_INPUT);
    let handler = Handler::new(&server, tool_mode, Some(credential), out);
    let session = tokio::spawn(async {
        if let Ok(service) = handler.serve(transport).await {
            let _ = service.waiting().await;
        }
    });
    tokio::select! {
        () = server.closing.cancelled() => {}
        _ = session => server.abort.cancel(),
    }
    server.drain().await;
    Ok(())
}
