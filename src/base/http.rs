//! What all of the supervisor's own HTTP requests share.

use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use reqwest::{redirect, retry};

use super::tls;

/// A client that follows no redirect and never retries, so that a credential is sent to one origin, once.
pub fn client_builder() -> reqwest::ClientBuilder {
    let _ = tls::provider().install_default();
    reqwest::Client::builder()
        .redirect(redirect::Policy::none())
        .retry(retry::never())
}

/// The body of `response`. One of more than `max_bytes` is an error, and is not read to its end.
pub async fn read_body(
    response: reqwest::Response,
    max_bytes: usize,
) -> Result<Bytes, Box<dyn std::error::Error + Send + Sync>> {
    let body = Limited::new(reqwest::Body::from(response), max_bytes);
    Ok(body.collect().await?.to_bytes())
}
