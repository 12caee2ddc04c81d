//! A client's OAuth token: fetched when it is first needed, and again before it expires.

use std::time::{Duration, Instant};

use hyper::StatusCode;
use hyper::header::ACCEPT;
use serde_json::Value;
use tokio::sync::Mutex;
use url::form_urlencoded::byte_serialize;

use super::refusal::Refusal;
use crate::base::http::read_body;
use crate::base::mask::Mask;
use crate::config::clients::OAuth;
use crate::config::secrets::{Secrets, WithSecrets};

const MAX_RESPONSE: usize = 64 << 10;
/// A token's lifetime in seconds, if the server does not give one.
const DEFAULT_LIFETIME: u32 = 300;

/// The token and the time to renew it. Requests that need a new one wait for the same fetch.
#[derive(Default)]
pub struct TokenCache(Mutex<Option<(String, Instant)>>);

impl TokenCache {
    pub async fn get(
        &self,
        oauth: &OAuth,
        secrets: &Secrets,
        http: &reqwest::Client,
    ) -> Result<String, Refusal> {
        let mut cached = self.0.lock().await;
        match cached
            .as_ref()
            .filter(|(_, renewal)| Instant::now() < *renewal)
        {
            Some((token, _)) => Ok(token.clone()),
            None => Ok(cached.insert(fetch(oauth, secrets, http).await?).0.clone()),
        }
    }

    /// Drops `token`, which the server has refused, so that the next request fetches another.
    pub async fn invalidate(&self, token: &str) {
        self.0.lock().await.take_if(|(cached, _)| cached == token);
    }
}

async fn fetch(
    oauth: &OAuth,
    secrets: &Secrets,
    http: &reqwest::Client,
) -> Result<(String, Instant), Refusal> {
    const WHAT: &str = "get an OAuth token";
    let failed =
        |reason: String| Refusal::new(StatusCode::BAD_GATEWAY, format!("cannot {WHAT}: {reason}"));
    // No part of this exchange reaches the skill, so its secrets need no mask.
    let fill = |value: &WithSecrets| value.fill(secrets, &mut Mask::default()).map_err(failed);
    let id = fill(&oauth.client_id)?;
    let secret = fill(&oauth.client_secret)?;
    let mut form = vec![("grant_type", "client_credentials")];
    if let Some(scope) = &oauth.scope {
        form.push(("scope", scope));
    }
    if let Some(audience) = &oauth.audience {
        form.push(("audience", audience));
    }
    let mut request = http
        .post(oauth.token_url.0.clone())
        .header(ACCEPT, "application/json");
    if oauth.in_body {
        form.extend([
            ("client_id", id.as_str()),
            ("client_secret", secret.as_str()),
        ]);
    } else {
        let [id, secret] =
            [&id, &secret].map(|text| byte_serialize(text.as_bytes()).collect::<String>());
        request = request.basic_auth(id, Some(secret));
    }

    let requested_at = Instant::now();
    let response = request
        .form(&form)
        .send()
        .await
        .map_err(|error| Refusal::failed(WHAT, &error.without_url()))?;
    let status = response.status();
    let body = read_body(response, MAX_RESPONSE)
        .await
        .map_err(|error| Refusal::failed(WHAT, &*error))?;
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    let token = answer["access_token"]
        .as_str()
        .filter(|token| status.is_success() && !token.is_empty());
    let token =
        token.ok_or_else(|| failed(format!("the server answered {status}, with no token")))?;
    // Some servers write the number as a string.
    let lifetime = answer["expires_in"]
        .to_string()
        .trim_matches('"')
        .parse()
        .unwrap_or(DEFAULT_LIFETIME);
    Ok((
        token.into(),
        requested_at + Duration::from_secs(lifetime.into()) * 9 / 10,
    ))
}
