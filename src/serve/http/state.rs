//! What the handlers share.

use std::sync::{Arc, Mutex};

use crate::base::rate_limiter::RateLimiter;
use crate::serve::auth::Auth;
use crate::serve::server::Server;

pub type State = axum::extract::State<Arc<AppState>>;

pub struct AppState {
    pub server: Arc<Server>,
    pub auth: Auth,
    /// Whether `Host` and `Origin` are checked. A browser can be led to a port, but not to a socket file.
    pub checks_host: bool,
    /// `http` or `https`.
    pub scheme: &'static str,
    /// Limits how fast unauthenticated requests add to the audit log.
    pub unauthenticated_records: Mutex<RateLimiter>,
}
