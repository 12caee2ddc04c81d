//! An output that gets a POST for each message.

use std::sync::Arc;

use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::Client;
use url::Url;

use super::delivery::{Sent, TIMEOUT, Undelivered};
use crate::base::http::{client_builder, read_body};
use crate::base::mask::Mask;
use crate::base::sync::offload;
use crate::base::text;
use crate::config::Config;
use crate::config::outputs::Endpoint;
use crate::serve::tls;
use crate::store::Message;

/// The answers that are about the message, and not about the server, its address or the credentials. A 400
/// is not one: nginx gives that for a client certificate that has expired.
const REJECTIONS: [StatusCode; 2] = [
    StatusCode::PAYLOAD_TOO_LARGE,
    StatusCode::UNPROCESSABLE_ENTITY,
];
/// An answer that is read to its end leaves the connection fit for the next message.
const MAX_ANSWER_BYTES: usize = 64 << 10;

/// After a failure it begins again, with the secrets and certificates of that time.
#[derive(Default)]
pub struct Poster(Option<(Client, Url)>);

impl Poster {
    pub async fn post(
        &mut self,
        endpoint: &Endpoint,
        config: Arc<Config>,
        messages: Vec<Message>,
    ) -> Sent {
        let (client, url) = match self.0.take() {
            Some(ready) => ready,
            None => {
                let endpoint = endpoint.clone();
                let prepared = offload(move || prepare(&endpoint, &config)).await;
                prepared.map_err(|reason| (0, Undelivered::Failed(reason)))?
            }
        };
        for (index, message) in messages.into_iter().enumerate() {
            let posted = post_one(&client, &url, message).await;
            posted.map_err(|undelivered| (index, undelivered))?;
        }
        self.0 = Some((client, url));
        Ok(())
    }
}

/// No error quotes the URL or a header, which may be the credential.
fn prepare(endpoint: &Endpoint, config: &Config) -> Result<(Client, Url), String> {
    let mask = &mut Mask::default();
    let url = Url::parse(&endpoint.url.fill(&config.secrets, mask)?)
        .map_err(|error| format!("its url is not valid: {error}"))?;
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    for (name, value) in &endpoint.headers {
        let mut value = HeaderValue::try_from(value.fill(&config.secrets, mask)?)
            .map_err(|_| format!("its header {name} holds a line break or a control character"))?;
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    let builder = client_builder().default_headers(headers).timeout(TIMEOUT);
    let builder = match url.scheme() {
        "https" => builder.tls_backend_preconfigured(tls::client_config(&endpoint.tls)?),
        // A gateway may have no certificates, and needs none for this.
        _ => builder.tls_certs_only([]),
    };
    let client = builder.build().map_err(|error| text::root_cause(&error))?;
    Ok((client, url))
}

async fn post_one(client: &Client, url: &Url, message: Message) -> Result<(), Undelivered> {
    let response = client.post(url.clone()).body(message.body).send().await;
    let response = response.map_err(|error| {
        Undelivered::Failed(format!(
            "cannot post: {}",
            text::root_cause(&error.without_url())
        ))
    })?;
    let status = response.status();
    let _ = read_body(response, MAX_ANSWER_BYTES).await;
    let reason = format!("the server answers {status}");
    match status {
        _ if status.is_success() => Ok(()),
        _ if REJECTIONS.contains(&status) => Err(Undelivered::Rejected(reason)),
        _ => Err(Undelivered::Failed(reason)),
    }
}
