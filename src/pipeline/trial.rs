//! Takes a call through its skill's health check, which may make it the trial or have it wait for one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::call::Call;
use super::health::{self, Admission, Applicant};
use super::health_record::StoredHealth;
use crate::base::clock;
use crate::base::limits::Limit;
use crate::result::Failure;
use crate::store::{HealthState, Lease, Trial};

/// How long a call waits for another caller's trial. That trial may hang, and the call's own input may be good.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What the health check decided.
pub struct Checked {
    /// Never [`Admission::Wait`].
    pub admission: Admission,
    /// Held by a trial. It shows the calls that wait, in any process, that the trial's supervisor is alive.
    pub lease: Option<Lease>,
    pub has_waited: bool,
}

pub async fn check(
    call: &Call<'_>,
    stored: &mut StoredHealth<'_>,
    applicant: &Arc<Applicant>,
) -> Result<Checked, Failure> {
    let mut waited_for = None;
    loop {
        let has_waited = waited_for.is_some();
        let (admission, lease) = decide(stored, Arc::clone(applicant), waited_for).await?;
        let Admission::Wait(trial) = admission else {
            return Ok(Checked {
                admission,
                lease,
                has_waited,
            });
        };
        // A nested call may be what that trial is itself waiting for.
        let is_nested = call.request.nesting.parent_permit.is_some();
        let mut timeout = SHORT_TIMEOUT;
        if trial.caller == applicant.caller && !is_nested {
            let limits = &stored.skill().granted.limits;
            timeout += limits.time(Limit::Timeout).unwrap_or_default();
        }
        call.interrupt()
            .guard(wait_for(stored, &trial, timeout))
            .await?;
        waited_for = Some(trial);
    }
}

async fn decide(
    stored: &mut StoredHealth<'_>,
    applicant: Arc<Applicant>,
    waited_for: Option<Trial>,
) -> Result<(Admission, Option<Lease>), Failure> {
    let ours = Arc::clone(&applicant);
    let admit = move |state: &mut HealthState| {
        health::admit(state, &applicant, waited_for.as_ref(), clock::now())
    };
    if let Some(admission) = stored.answer_if_unaffected(&admit) {
        return Ok((admission, None));
    }
    // The lease comes first, so that no other call sees the trial without it.
    let mut lease = None;
    if stored.preview(&admit).await.1 == Admission::Trial {
        let take = stored
            .store
            .on_writer(move |database| database.lease(&ours.lease));
        lease = Some(take.await?);
    }
    let admission = stored.update(admit).await?;
    if admission != Admission::Trial {
        lease = None;
    }
    Ok((admission, lease))
}

/// Returns once the trial has ended or is lost, another call has healed the skill, or `timeout` is used up. `stored`
/// is then up to date.
async fn wait_for(
    stored: &mut StoredHealth<'_>,
    trial: &Trial,
    timeout: Duration,
) -> Result<(), Failure> {
    let began = Instant::now();
    loop {
        let lease = trial.lease.clone();
        let is_running = stored.store.read(move |tx| tx.is_running(&lease)).await?;
        // After the lease, so that it shows what the trial wrote before it let go.
        stored.read_again().await?;
        let is_latest = stored.state().and_then(|state| state.trial.as_ref()) == Some(trial);
        if !is_running || !is_latest || began.elapsed() >= timeout {
            return Ok(());
        }
        tokio::time::sleep((began.elapsed() / 8).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
    }
}
