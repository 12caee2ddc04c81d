//! `[[trigger]]`: a call that `sandbox serve` makes for each message on an MQTT topic.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;

use super::outputs::{self, Destination, MAX_TOPIC_BYTES, Outputs};
use super::remote::{MqttBroker, MqttUrl, TlsFiles};
use super::schedules::Schedule;
use super::secrets::WithSecrets;
use crate::base::document::Document;
use crate::base::id::SkillName;
use crate::base::names::{HostPath, Label};
use crate::base::text;
use crate::manifest::template::Template;

#[derive(PartialEq)]
pub struct Trigger {
    pub broker: MqttBroker,
    /// A topic, perhaps with wildcards.
    pub filter: String,
    pub skill: SkillName,
    /// What its calls hold.
    pub permissions: BTreeSet<String>,
    /// Makes an idempotency key of a message's fields.
    pub key: Option<Template>,
    /// The outputs that get each result.
    pub to: BTreeSet<Label>,
    pub confirm: bool,
}

/// A trigger's table as `config.toml` has it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Written {
    name: Label,
    mqtt: MqttUrl,
    topic: String,
    skill: SkillName,
    #[serde(default)]
    permissions: BTreeSet<String>,
    key: Option<Template>,
    #[serde(default)]
    to: BTreeSet<Label>,
    #[serde(default)]
    confirm: bool,
    username: Option<WithSecrets>,
    password: Option<WithSecrets>,
    client_id: Option<String>,
    ca: Option<HostPath>,
    client_cert: Option<HostPath>,
    client_key: Option<HostPath>,
}

pub(super) fn validate(
    written: Vec<Spanned<Written>>,
    outputs: &Outputs,
    schedules: &BTreeMap<Label, Arc<Schedule>>,
    document: &Document,
) -> Result<BTreeMap<Label, Arc<Trigger>>, String> {
    let mut triggers = BTreeMap::<_, Arc<Trigger>>::new();
    for written in written {
        let span = written.span();
        let name = written.get_ref().name.clone();
        let refuse =
            |reason: String| document.at(span.clone(), &format!("the trigger {name} {reason}"));
        if schedules.contains_key(&name) {
            return Err(refuse("has the name of a schedule".into()));
        }
        let trigger = Trigger::new(written.into_inner(), outputs).map_err(refuse)?;
        let of_outputs = outputs.values().filter_map(|output| output.broker());
        let others = of_outputs.chain(triggers.values().map(|other| &other.broker));
        trigger.broker.check_client_id(others).map_err(refuse)?;
        if triggers.insert(name.clone(), Arc::new(trigger)).is_some() {
            return Err(refuse("is there twice".into()));
        }
    }
    Ok(triggers)
}

impl Trigger {
    /// An error completes a sentence that begins with the trigger's name.
    fn new(written: Written, outputs: &Outputs) -> Result<Self, String> {
        outputs::check_exist(&written.to, outputs)?;
        let filter = written.topic;
        if !rumqttc::valid_filter(&filter)
            || filter.len() > MAX_TOPIC_BYTES
            || filter.contains(text::is_control)
        {
            return Err(format!(
                "needs a topic of 1 to {MAX_TOPIC_BYTES} bytes, in which + is a whole level and # is the last"
            ));
        }
        if filter.starts_with("$share/") {
            return Err(
                "has a shared subscription, which it does not need: one server takes its messages"
                    .into(),
            );
        }
        if written
            .key
            .as_ref()
            .is_some_and(|key| key.constant().is_some())
        {
            return Err(
                "has the same key for every message; name a field, as in \"{{id}}\"".into(),
            );
        }
        for name in &written.to {
            if let Destination::Mqtt { broker, topic } = &outputs[name].destination
                && broker.url == written.mqtt
                && matches(&topic.of(written.name.as_str()), &filter)
            {
                return Err(format!(
                    "would be triggered by its own results, which {name} publishes"
                ));
            }
        }
        let tls = TlsFiles::new(written.ca, written.client_cert, written.client_key)?;
        Ok(Self {
            broker: MqttBroker::new(
                written.mqtt,
                written.username,
                written.password,
                written.client_id,
                tls,
            )?,
            filter,
            skill: written.skill,
            permissions: written.permissions,
            key: written.key,
            to: written.to,
            confirm: written.confirm,
        })
    }
}

/// Whether `filter` takes `topic`. A topic that begins with `$` needs a filter that does.
pub fn matches(topic: &str, filter: &str) -> bool {
    match (topic.strip_prefix('$'), filter.strip_prefix('$')) {
        (Some(topic), Some(filter)) => rumqttc::matches(topic, filter),
        _ => rumqttc::matches(topic, filter),
    }
}
