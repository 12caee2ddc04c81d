//! MCP over stdio: `sandbox mcp`.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rmcp::ServiceExt;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::endpoint::{Endpoint, ToolMode};
use super::handler::Handler;
use super::lines::{Hangup, Lines};
use crate::policy::access::Credential;
use crate::result::{Code, Failure};
use crate::serve::server::Server;

/// How long calls may go on after stdin has ended, for a script that pipes its requests in. A client that is shutting
/// down sends a signal sooner. That cancels the calls, so that a flow is undone before the client kills the server.
const GRACE: Duration = Duration::from_secs(5);

/// Returns once the client has gone or a signal has come, and the calls have ended.
pub async fn over_stdio(
    server: Arc<Server>,
    credential: Credential,
    tool_mode: ToolMode,
    out: Option<PathBuf>,
    stdout: impl Write + Send + 'static,
) -> Result<(), Failure> {
    server.sign_in(credential.clone()).await?;
    let hangup = Hangup::default();
    let lines = Lines::start(stdout, &hangup)
        .map_err(|error| Code::INTERNAL.because(format!("cannot start a thread: {error}")))?;
    let handler = Handler::new(&Endpoint::new(&server, tool_mode, out), Some(credential));
    let stop = CancellationToken::new();
    let session = tokio::spawn({
        let stop = stop.clone();
        let closing = server.closing.clone();
        async move {
            let _close_at_end = closing.drop_guard();
            if let Ok(service) = handler.serve_with_ct(lines, stop).await {
                let _ = service.waiting().await;
            }
        }
    });
    tokio::spawn(cancel_calls_on(hangup, Arc::clone(&server)));

    server.closing.cancelled().await;
    server.drain(async {}).await;
    // The session sends the last answers before it ends, and waits a bounded time for them.
    stop.cancel();
    let _ = session.await;
    Ok(())
}

async fn cancel_calls_on(hangup: Hangup, server: Arc<Server>) {
    let no_more_requests = async {
        hangup.stdin.cancelled().await;
        server.closing.run_until_cancelled(sleep(GRACE)).await;
    };
    hangup.stdout.run_until_cancelled(no_more_requests).await;
    server.abort.cancel();
    server.closing.cancel();
}
