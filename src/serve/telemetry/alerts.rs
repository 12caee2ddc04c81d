//! Alerts, to the log and to the operator's webhook.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use hyper::header::CONTENT_TYPE;
use serde_json::json;
use tracing::warn;

use crate::base::http::client_builder;
use crate::base::json;
use crate::base::mask::Mask;
use crate::base::sync::offload;
use crate::config::Config;
use crate::store::{Database, Kind, Record};

/// A skill that is down falls back on every call, so calls raise at most one alert of a kind for a skill in this time.
const MIN_ALERT_INTERVAL: Duration = Duration::from_secs(60);
/// How long the store remembers that a server has taken on posting an alert.
const POSTED_MARK_LIFETIME: Duration = Duration::from_secs(3600);
const POST_TIMEOUT: Duration = Duration::from_secs(10);
/// The delay before each try to post.
const DELAYS_SECONDS: [u64; 3] = [0, 1, 5];

#[derive(Default)]
pub struct Alerts {
    /// By skill id and kind of alert.
    last_sent: HashMap<(Option<String>, &'static str), Instant>,
}

impl Alerts {
    /// Logs and posts the alert that `record` calls for, if any. This blocks on the store, but not on the webhook.
    pub fn send(&mut self, database: &Database, config: &Config, record: &Record) {
        let Some((kind, text)) = describe(record) else {
            return;
        };
        self.last_sent
            .retain(|_, sent| sent.elapsed() < MIN_ALERT_INTERVAL);
        let key = (record.skill_id.clone(), kind);
        if record.alert.is_some() && self.last_sent.contains_key(&key) {
            return;
        }
        self.last_sent.insert(key, Instant::now());
        warn!(
            event = "alert",
            alert = kind,
            skill_id = record.skill_id,
            execution_id = record.execution_id,
            "{text}"
        );
        if let Some(url) = &config.serve.webhook
            && is_ours_to_post(database, record)
        {
            let url = url.fill(&config.secrets, &mut Mask::default());
            let body = json::to_string(&json!({"text": text, "alert": kind, "record": record}));
            tokio::spawn(async move {
                if let Err(message) = post(url, body).await {
                    warn!(event = "webhook_failed", "{message}");
                }
            });
        }
    }
}

/// Every server sees the record, and the first to ask posts it. If the store fails, two posts are better than none.
fn is_ours_to_post(database: &Database, record: &Record) -> bool {
    let key = format!("alert {} {}", record.node, record.seq);
    let is_first = database.write(|tx| tx.reserve_task(&key, POSTED_MARK_LIFETIME));
    is_first.unwrap_or(true)
}

/// The alert's kind and text. Chat services read the text as markup, so it has nothing that a skill wrote but its id
/// and version.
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
        (Kind::Rollback, ..) if record.caller == Record::OURSELVES => (
            "trial_failed",
            format!("{name} is stable again, as the version on trial proved worse: {reason}"),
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
    // Building a client reads the system's certificates.
    let client = offload(|| client_builder().timeout(POST_TIMEOUT).build()).await;
    let client = client.map_err(|error| error.to_string())?;
    for delay in DELAYS_SECONDS {
        tokio::time::sleep(Duration::from_secs(delay)).await;
        let response = client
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
