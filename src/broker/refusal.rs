//! Why a skill's request was not served.

use std::error::Error;
use std::time::Duration;

use hyper::StatusCode;
use nix::libc;

use crate::result::Denied;

/// An error from the supervisor itself. The skill gets it as an HTTP response or an errno, and the caller sees it in
/// the result.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
    /// What was denied, or `None` if the request was allowed and then failed.
    pub denied: Option<Box<Denied>>,
    pub retry_after: Option<Duration>,
    /// What the program gets if it connected directly, and not through the proxy.
    pub errno: i32,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            denied: None,
            retry_after: None,
            errno: libc::ECONNREFUSED,
        }
    }

    /// `what` completes "cannot …".
    pub fn failed(what: &str, error: &(dyn Error + 'static)) -> Self {
        let cause = crate::base::text::root_cause(error);
        Self::new(StatusCode::BAD_GATEWAY, format!("cannot {what}: {cause}"))
    }

    pub fn denies(self, kind: &str, name: String, flag: Option<String>) -> Self {
        Self {
            denied: Some(Box::new(Denied {
                kind: kind.into(),
                name,
                flag,
            })),
            ..self
        }
    }
}
