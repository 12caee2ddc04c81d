//! Alerts, to the log and to the operator's webhook.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use hyper::header::CONTENT_TYPE;
use serde_json::json;

use crate::base::http::client_builder;
use crate::base::mask::Mask;
use crate::base::{clock, json};
use crate::config::Config;
use crate::serve::Gateway;
use crate::store::{Kind, Record, Tx};

/// A skill that is down falls back on every call, so one alert of a kind is sent in this time.
const QUIET: Duration = Duration::from_secs(60);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The wait before each try.
const WAITS: [u64; 3] = [0, 1, 5];

/// When each skill last had each kind.
#[derive(Default)]
pub struct Webhook(HashMap<(Option<String>, &'static str), Instant>);

impl Webhook {
    pub fn tell(&mut self, gateway: &Gateway, config: &Config, record: &Record) {
        let Some((kind, text)) = describe(record) else {
            return;
        };
        self.0.retain(|_, sent| sent.elapsed() < QUIET);
        let key = (record.skill_id.clone(), kind);
        if record.alert.is_some() && self.0.contains_key(&key) {
            return;
        }
        self.0.insert(key, Instant::now());
        let log = &gateway.log;
        log.warn("alert", &text, json!({"alert": kind, "skill_id": record.skill_id, "execution_id": record.execution_id}));
        // Every server sees the record, and one of them posts it. If they cannot settle which, two are better than none.
        let is_first = |tx: &Tx| {
            tx.is_first(
                &format!("alert {} {}", record.node, record.seq),
                clock::now() + clock::millis(QUIET * 60),
            )
        };
        if let Some(url) = config
            .serve
            .webhook
            .as_ref()
            .filter(|_| gateway.reader.write(is_first).unwrap_or(true))
        {
            let url = url.fill(&config.secrets, &mut Mask::default());
            let log = log.clone();
            let body = json::to_string(&json!({"text": text, "alert": kind, "record": record}));
            tokio::spawn(async move {
                if let Err(message) = post(url, body).await {
                    log.warn("webhook_failed", &message, json!({}));
                }
            });
        }
    }
}

/// Chat services read `text` as markup, so it has nothing of a skill's but its id and version.
fn describe(record: &Record) -> Option<(&'static str, String)> {
    let name = format!("{}@{}", record.skill_id.as_ref()?, record.version.as_ref()?);
    let reason = record.details["reason"].as_str().unwrap_or_default();
    let standby = record.details["standby"]
        .as_str()
        .map_or_else(String::new, |standby| {
            format!("; its calls go to {standby}")
        });
    Some(match (record.kind, &record.alert, &record.fallback) {
        (Kind::SlaBreach, ..) => (
            "sla_breach",
            format!("{name} is in breach of its SLA: {reason}{standby}"),
        ),
        (Kind::Rule, ..) => {
            let precheck = record.details["precheck"]
                .as_str()
                .map(|precheck| format!("; its calls must now pass {precheck}"));
            (
                "rule",
                format!("{name} gave {reason}{}", precheck.unwrap_or_default()),
            )
        }
        (Kind::SlaRestored, ..) => (
            "sla_restored",
            format!("{name} is no longer in breach of its SLA"),
        ),
        (Kind::CanaryWithdrawn, ..) if record.caller == Record::OURSELVES => (
            "canary_withdrawn",
            format!("The canary {name} was withdrawn: {reason}"),
        ),
        (_, Some(alert), Some(tier)) if record.status.as_deref() != Some("catastrophic") => (
            "fallback",
            format!(
                "{name} failed, and fell back to the {tier} tier; trace {}",
                alert.trace_id
            ),
        ),
        (_, Some(alert), _) => (
            "unhealthy",
            format!("{name} is unhealthy; trace {}", alert.trace_id),
        ),
        _ => return None,
    })
}

/// No error quotes the URL, which is often the credential.
async fn post(url: Result<String, String>, body: String) -> Result<(), String> {
    let url = url?;
    let mut sent = Ok(());
    let web = client_builder()
        .timeout(TIMEOUT)
        .build()
        .map_err(|error| error.to_string())?;
    for wait in WAITS {
        tokio::time::sleep(Duration::from_secs(wait)).await;
        let response = web
            .post(&url)
            .header(CONTENT_TYPE, "application/json")
            .body(body.clone())
            .send()
            .await;
        sent = response
            .and_then(reqwest::Response::error_for_status)
            .map(drop)
            .map_err(|error| error.without_url().to_string());
        if sent.is_ok() {
            break;
        }
    }
    sent
}
