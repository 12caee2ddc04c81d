//! The idempotency keys of a trigger that has no `key`: a new one for each message, and the same for its redeliveries.
//!
//! A broker marks a redelivery, and gives it the packet id that the message had. But it uses that id again once it has the
//! acknowledgement, perhaps for an equal message. So a delivery is remembered only until then.

use rumqttc::Publish;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::context::Context;
use crate::base::clock;
use crate::base::digest::sha256;
use crate::result::Failure;
use crate::store::key_of;

/// More than can have been acknowledged on a connection that has broken unnoticed.
const MAX_DELIVERIES: usize = 128;

#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Delivery {
    /// A digest of its packet id, its topic and its payload.
    #[serde(rename = "message")]
    message: String,
    #[serde(rename = "key")]
    key: String,
}

/// The call's claim, which follows, makes this write durable too.
pub(super) async fn key(context: &Context, publish: Publish) -> Result<String, Failure> {
    change(context, move |deliveries| {
        let message = key_of(&(
            publish.pkid,
            sha256(&publish.topic),
            sha256(&publish.payload),
        ));
        let earlier = deliveries
            .extract_if(.., |known| known.message == message)
            .last();
        let key = match earlier {
            Some(earlier) if publish.dup => earlier.key,
            _ => Uuid::now_v7().to_string(),
        };
        deliveries.push(Delivery {
            message,
            key: key.clone(),
        });
        keep_last(deliveries, MAX_DELIVERIES);
        key
    })
    .await
}

/// Forgets all but the last `count` deliveries, as the broker will not make the others again.
pub(super) async fn forget_all_but(context: &Context, count: usize) -> Result<(), Failure> {
    change(context, move |deliveries| keep_last(deliveries, count)).await
}

fn keep_last(deliveries: &mut Vec<Delivery>, count: usize) {
    deliveries.drain(..deliveries.len().saturating_sub(count));
}

/// `work` gets the trigger's deliveries, the latest last. If it changes nothing, nothing is written.
async fn change<T: Send + 'static>(
    context: &Context,
    work: impl FnOnce(&mut Vec<Delivery>) -> T + Send + 'static,
) -> Result<T, Failure> {
    let config = context.server.config()?;
    let name = format!("deliveries {}", context.name);
    let changed = context
        .server
        .supervisor
        .required_store()?
        .write(move |tx| {
            let before: Vec<Delivery> = tx.kept(&name)?.unwrap_or_default();
            let mut deliveries = before.clone();
            let answer = work(&mut deliveries);
            if deliveries != before {
                let expires = tx.now()?.latest + clock::millis(config.results.key_age);
                tx.keep(&name, &deliveries, expires, config.results.max_size)?;
            }
            Ok(answer)
        });
    changed.await
}
