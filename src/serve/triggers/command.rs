//! Turns one MQTT message into a call, so that the work is done once however often the message comes.

use std::sync::Arc;

use hyper::body::Bytes;
use rumqttc::{Publish, QoS};
use serde_json::json;
use tokio::time::sleep;
use tracing::warn;

use super::context::Context;
use super::deliveries;
use crate::base::sync::offload_if_large;
use crate::base::text;
use crate::config::triggers::{self, Trigger};
use crate::manifest::json_template::{self, Absent};
use crate::manifest::template::Field;
use crate::pipeline::{Request, Target, parse_input};
use crate::policy::access::{Caller, Credential};
use crate::result::{CallResult, Code, Failure};
use crate::serve::error_log::ErrorLog;

/// How much of a topic goes into a record or the log.
const MAX_SHOWN_TOPIC: usize = 256;

/// Returns once the message may be acknowledged: its call has ended, and the result has been delivered or stored.
/// `None` if the trigger was stopped before the call could be made.
pub(super) async fn handle(
    context: &Context,
    trigger: &Arc<Trigger>,
    message: &Publish,
) -> Option<()> {
    let name = context.name.as_str();
    let topic = String::from_utf8_lossy(&message.topic);
    let shown = text::shorten(&topic, MAX_SHOWN_TOPIC);
    if let Some(reason) = why_ignored(trigger, &topic, message) {
        warn!(
            event = "message_ignored",
            name,
            topic = &*shown,
            "{name}: ignored a message, as {reason}"
        );
        return Some(());
    }
    let mut errors = ErrorLog::new("trigger", Some(name));
    loop {
        let result = call(context, trigger, message, &shown).await;
        let Some(failure) = passing_refusal(&result) else {
            context
                .outputs
                .send(&context.name, &trigger.to, result)
                .await;
            return Some(());
        };
        let delay = errors.failed(format!("a message waits: {}", failure.message));
        context.stop.run_until_cancelled(sleep(delay)).await?;
    }
}

fn why_ignored(trigger: &Trigger, topic: &str, message: &Publish) -> Option<&'static str> {
    if message.retain {
        // What is published while a session exists comes without this flag, whether it is retained or not.
        Some("it is a retained one, from before this subscription")
    } else if message.payload.is_empty() {
        Some("it is empty, which is how a retained message is deleted; for no input, send {}")
    } else if !triggers::matches(topic, &trigger.filter) {
        Some("it is for a topic that the trigger had before")
    } else {
        None
    }
}

/// The failure of a call that did no work, and may well succeed if it is made again.
fn passing_refusal(result: &CallResult) -> Option<&Failure> {
    let is_passing = result.is_any(&[Code::BUSY, Code::STORE_UNAVAILABLE, Code::CANCELLED]);
    let may_be_done = result.effect.has_started() || result.deduplicated || result.must_not_repeat;
    if is_passing && !may_be_done {
        result.error.as_ref()
    } else {
        None
    }
}

async fn call(
    context: &Context,
    trigger: &Arc<Trigger>,
    message: &Publish,
    topic: &str,
) -> CallResult {
    let server = &context.server;
    let config = server.config().unwrap_or_default();
    let name = format!("trigger:{}", context.name);
    let caller = Caller::known(
        name.clone(),
        Some(name),
        config.roles.expand(&trigger.permissions),
    );
    let mut request = Request {
        input: message.payload.clone(),
        credential: Credential::Known(caller),
        confirm: trigger.confirm,
        cause: json!({"topic": topic}),
        ..Request::default()
    };
    let key = match trigger.key {
        Some(_) => written_key(Arc::clone(trigger), message.payload.clone())
            .await
            .map(Some),
        // A broker never delivers these again.
        None if message.qos == QoS::AtMostOnce => Ok(None),
        None => deliveries::key(context, message.clone()).await.map(Some),
    };
    match key {
        Ok(key) => {
            request.key = key;
            server
                .call(trigger.skill.to_string(), request, &server.abort)
                .await
        }
        Err(refusal) => {
            server
                .call_target(Target::Refused(None, refusal), request, &server.abort)
                .await
        }
    }
}

/// The trigger's `key`, filled in from the message.
async fn written_key(trigger: Arc<Trigger>, payload: Bytes) -> Result<String, Failure> {
    offload_if_large(payload.len(), move || {
        let input = parse_input(&payload)?;
        let find = |field: &Field| field.find(input.root()).filter(|value| !value.is_null());
        let filled = trigger
            .key
            .iter()
            .map(|key| json_template::text(key, &find, Absent::Refused));
        let filled: Result<String, String> = filled.collect();
        filled.map_err(|reason| Code::INVALID_INPUT.because(format!("the trigger's key {reason}")))
    })
    .await
}
