//! Progress notifications, for a client that asks for them.

use std::time::Duration;

use rmcp::model::ProgressNotificationParam;
use tokio::time::timeout;

use super::context::Context;
use crate::exec::Transcript;

/// A call that prints nothing is reported this often, because clients give up on a silent one.
const HEARTBEAT: Duration = Duration::from_secs(10);

/// Waits for `call`, and reports meanwhile. With a `transcript`, each report has the latest line of stderr.
pub async fn report<T>(
    context: &Context,
    transcript: Option<&Transcript>,
    call: impl Future<Output = T>,
) -> T {
    let Some(token) = context.meta.get_progress_token() else {
        return call.await;
    };
    let mut lines = transcript.map(Transcript::lines);
    let reports = async {
        for count in 1.. {
            let next_line = async {
                let lines = lines.as_mut()?;
                lines.changed().await.ok()?;
                Some(lines.borrow_and_update().clone())
            };
            let next_line = async {
                match next_line.await {
                    Some(line) => line,
                    None => std::future::pending().await,
                }
            };
            let mut report = ProgressNotificationParam::new(token.clone(), f64::from(count));
            report.message = timeout(HEARTBEAT, next_line).await.ok();
            if context.peer.notify_progress(report).await.is_err() {
                break;
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        result = call => result,
        never = reports => never,
    }
}
