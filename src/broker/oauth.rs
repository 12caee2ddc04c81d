//! A client's OAuth token: fetched when it is first needed, and again before it expires.

use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use hyper::header::ACCEPT;
use serde_json::Value;
use tokio::sync::Mutex;
use url::form_urlencoded::byte_serialize;

use super::http::Refusal;
use crate::base::mask::Mask;
use crate::config::clients::OAuth;
use crate::config::secrets::{Secrets, WithSecrets};

const MAX_ANSWER: usize = 64 << 10;
/// For a server that does not say, in seconds.
const USUAL_LIFE: u32 = 300;

/// The token and the time to renew it. Requests that need a new one wait for the same fetch.
#[derive(Default)]
pub struct Token(Mutex<Option<(String, Instant)>>);

impl Token {
    pub async fn get(
        &self,
        oauth: &OAuth,
        secrets: &Secrets,
        web: &reqwest::Client,
    ) -> Result<String, Refusal> {
        let mut kept = self.0.lock().await;
        match kept
            .as_ref()
            .filter(|(_, renewal)| Instant::now() < *renewal)
        {
            Some((token, _)) => Ok(token.clone()),
            None => Ok(kept.insert(fetch(oauth, secrets, web).await?).0.clone()),
        }
    }

    /// The server has refused `token`, so the next request gets another.
    pub async fn forget(&self, token: &str) {
        self.0.lock().await.take_if(|(kept, _)| kept == token);
    }
}

async fn fetch(
    oauth: &OAuth,
    secrets: &Secrets,
    web: &reqwest::Client,
) -> Result<(String, Instant), Refusal> {
    const WHAT: &str = "get an OAuth token";
    let failed =
        |reason: String| Refusal::new(StatusCode::BAD_GATEWAY, format!("cannot {WHAT}: {reason}"));
    // Nothing of this exchange reaches the skill.
    let fill = |value: &WithSecrets| value.fill(secrets, &mut Mask::default()).map_err(failed);
    let id = fill(&oauth.client_id)?;
    let secret = fill(&oauth.client_secret)?;
    let mut form = vec![("grant_type", "client_credentials")];
    form.extend(oauth.scope.as_deref().map(|scope| ("scope", scope)));
    form.extend(
        oauth
            .audience
            .as_deref()
            .map(|audience| ("audience", audience)),
    );
    let mut request = web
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

    let asked = Instant::now();
    let response = request
        .form(&form)
        .send()
        .await
        .map_err(|error| Refusal::failed(WHAT, &error.without_url()))?;
    let status = response.status();
    let body = Limited::new(reqwest::Body::from(response), MAX_ANSWER)
        .collect()
        .await;
    let body = body
        .map_err(|error| Refusal::failed(WHAT, &*error))?
        .to_bytes();
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    let token = answer["access_token"]
        .as_str()
        .filter(|token| status.is_success() && !token.is_empty());
    let token =
        token.ok_or_else(|| failed(format!("the server answered {status}, with no token")))?;
    // Some servers write the number as a string.
    let life = answer["expires_in"]
        .to_string()
        .trim_matches('"')
        .parse()
        .unwrap_or(USUAL_LIFE);
    Ok((
        token.into(),
        asked + Duration::from_secs(life.into()) * 9 / 10,
    ))
}
