//! What all of the supervisor's own HTTP requests share.

use reqwest::{redirect, retry};

use super::tls;

/// It follows no redirect and tries nothing again, so a credential goes to one origin, once.
pub fn client_builder() -> reqwest::ClientBuilder {
    let _ = tls::provider().install_default();
    reqwest::Client::builder()
        .redirect(redirect::Policy::none())
        .retry(retry::never())
}
