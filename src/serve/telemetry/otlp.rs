//! A span for each call, sent in batches as OTLP over HTTP, in its JSON form.

use std::env;
use std::time::{Duration, SystemTime};

use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tracing::warn;
use url::Url;

use crate::base::http::client_builder;
use crate::config::Config;
use crate::pipeline::Report;
use crate::result::{Code, Failure};

/// Spans beyond this many are dropped while the collector is slow or down.
const MAX_BACKLOG: usize = 4096;
const BATCH_INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(5);
/// From OTLP's enums.
const KIND_SERVER: u8 = 2;
const STATUS_ERROR: u8 = 2;

pub struct Exporter(mpsc::Sender<Item>);

enum Item {
    Span(Value),
    /// The sender is dropped once the spans before it have been posted.
    Flush(oneshot::Sender<()>),
}

impl Exporter {
    /// `None` unless `config.toml` or OpenTelemetry's usual variables name a collector.
    pub fn start(config: &Config) -> Result<Option<Self>, Failure> {
        let Some(url) = endpoint(config) else {
            return Ok(None);
        };
        let url: Url = url
            .parse()
            .map_err(|_| invalid("the endpoint is not a URL"))?;
        let client = client_builder()
            .default_headers(headers()?)
            .timeout(TIMEOUT)
            .build()
            .map_err(|error| invalid(&error.to_string()))?;
        let service = otel_variable("SERVICE_NAME").unwrap_or_else(|| "sandbox".into());
        let resource = json!({"attributes": attributes([("service.name", Some(service))])});
        let (sender, items) = mpsc::channel(MAX_BACKLOG);
        tokio::spawn(export(items, client, url, resource));
        Ok(Some(Self(sender)))
    }

    pub fn add(&self, report: &Report) {
        let result = &report.result;
        let end = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let code = result.error.as_ref().map(|failure| failure.code.clone());
        let span = json!({
            "traceId": result.trace_id,
            "spanId": report.span_id(),
            "parentSpanId": report.parent_span.as_deref().unwrap_or_default(),
            "name": result.skill_id.as_deref().unwrap_or("refusal"),
            "kind": KIND_SERVER,
            "startTimeUnixNano": end.saturating_sub(report.began.elapsed()).as_nanos().to_string(),
            "endTimeUnixNano": end.as_nanos().to_string(),
            "status": code.as_ref().map_or(json!({}), |code| json!({"code": STATUS_ERROR, "message": code})),
            "attributes": attributes([
                ("sandbox.execution_id", Some(result.execution_id.clone())),
                ("sandbox.skill_id", result.skill_id.clone()),
                ("sandbox.version", result.version.clone()),
                ("sandbox.status", Some(result.status.name().into())),
                ("sandbox.attempts", Some(result.attempts.to_string())),
                ("sandbox.fallback", result.fallback.as_ref().map(|fallback| fallback.tier.clone())),
                ("error.type", code),
            ]),
        });
        let _ = self.0.try_send(Item::Span(span));
    }

    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = self.0.try_send(Item::Flush(done));
        let _ = tokio::time::timeout(TIMEOUT, flushed).await;
    }
}

fn endpoint(config: &Config) -> Option<String> {
    let with_path = |base: String| format!("{}/v1/traces", base.trim_end_matches('/'));
    let configured = config
        .serve
        .otlp
        .as_ref()
        .map(|base| with_path(base.to_string()));
    configured
        .or_else(|| otel_variable("EXPORTER_OTLP_TRACES_ENDPOINT"))
        .or_else(|| otel_variable("EXPORTER_OTLP_ENDPOINT").map(with_path))
}

fn headers() -> Result<HeaderMap, Failure> {
    let parse = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let value = Vec::from_iter(percent_decode_str(value.trim()));
        Some((
            HeaderName::try_from(name.trim()).ok()?,
            HeaderValue::from_bytes(&value).ok()?,
        ))
    };
    let mut headers =
        HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
    for pair in otel_variable("EXPORTER_OTLP_HEADERS")
        .iter()
        .flat_map(|list| list.split(','))
    {
        let (name, value) = parse(pair).ok_or_else(|| {
            invalid("OTEL_EXPORTER_OTLP_HEADERS must be NAME=VALUE, between commas")
        })?;
        headers.append(name, value);
    }
    Ok(headers)
}

fn otel_variable(name: &str) -> Option<String> {
    env::var(format!("OTEL_{name}"))
        .ok()
        .filter(|value| !value.is_empty())
}

fn invalid(reason: &str) -> Failure {
    Code::INVALID_CONFIG.because(format!("cannot send traces: {reason}"))
}

fn attributes<const N: usize>(all: [(&str, Option<String>); N]) -> Value {
    all.into_iter()
        .filter_map(|(key, value)| Some(json!({"key": key, "value": {"stringValue": value?}})))
        .collect()
}

async fn export(
    mut items: mpsc::Receiver<Item>,
    client: reqwest::Client,
    url: Url,
    resource: Value,
) {
    let mut batch = Vec::new();
    let mut is_failing = false;
    while items.recv_many(&mut batch, MAX_BACKLOG).await > 0 {
        let mut spans = Vec::new();
        let mut flushes = Vec::new();
        for item in batch.drain(..) {
            match item {
                Item::Span(span) => spans.push(span),
                Item::Flush(done) => flushes.push(done),
            }
        }
        if !spans.is_empty() {
            let body = json!({"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": {"name": "sandbox"}, "spans": spans}]}]});
            let sent = client
                .post(url.clone())
                .body(body.to_string())
                .send()
                .await
                .and_then(reqwest::Response::error_for_status);
            // Only the first error of a series is logged.
            let was_failing = std::mem::replace(&mut is_failing, sent.is_err());
            if !was_failing && let Err(error) = sent {
                warn!(event = "traces_lost", "{}", error.without_url());
            }
        }
        drop(flushes);
        tokio::time::sleep(BATCH_INTERVAL).await;
    }
}
