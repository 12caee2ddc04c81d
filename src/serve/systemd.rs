//! Tells systemd when the server is ready, that it is still alive, and when it stops. Outside a unit with `Type=notify`
//! this does nothing.

use std::sync::Arc;

use sd_notify::NotifyState;

use super::server::Server;
use crate::base::sync::offload;

pub async fn notify(server: Arc<Server>) {
    send(NotifyState::Ready).await;
    tokio::spawn(feed_watchdog(Arc::clone(&server)));
    server.closing.cancelled().await;
    send(NotifyState::Stopping).await;
}

/// Each sign of life has been through the threads that every call needs. A store that answers with errors still counts:
/// a restart would not mend it.
async fn feed_watchdog(server: Arc<Server>) {
    let (Some(timeout), Ok(store)) = (
        sd_notify::watchdog_enabled(),
        server.supervisor.required_store(),
    ) else {
        return;
    };
    loop {
        store.on_reader(|_| ()).await;
        store.on_writer(|_| ()).await;
        send(NotifyState::Watchdog).await;
        tokio::time::sleep(timeout / 4).await;
    }
}

async fn send(state: NotifyState<'static>) {
    let _ = offload(move || sd_notify::notify(&[state])).await;
}
