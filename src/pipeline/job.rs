//! Jobs: calls that a worker makes later. A job always has an idempotency key, so its claim decides whether it runs
//! again after its worker dies. A job ends in the transaction that records its call.

use super::report::Report;
use super::request::Request;
use crate::base::clock;
use crate::config::retention::Results;
use crate::policy::access::Caller;
use crate::result::{CallResult, Code, Failure};
use crate::store::{Job, Tx};

/// The job to store for `request`. The input is stored separately.
pub fn of(skill: String, caller: Caller, request: &Request) -> Job {
    Job {
        skill,
        caller,
        user: request.user.clone(),
        confirm: request.confirm,
        canary: request.canary,
        key: request.key.clone(),
        session_id: request.session_id.clone(),
        parent: request.parent.clone(),
    }
}

/// Reads a job's skill name and request. `None` if the job has ended.
pub fn open(tx: &Tx, id: &str) -> Result<Option<(String, Request)>, Failure> {
    let Some((job, input)) = tx.open_job(id)? else {
        return Ok(None);
    };
    let request = Request {
        input: input.into(),
        credential: job.caller.again(),
        user: job.user,
        confirm: job.confirm,
        canary: job.canary,
        key: job.key.or_else(|| Some(id.into())),
        session_id: job.session_id,
        parent: job.parent,
        job: Some(id.into()),
        ..Request::default()
    };
    Ok(Some((job.skill, request)))
}

/// A job's result. `None` if the job has not ended, or if its result was evicted to make room.
pub fn result(tx: &Tx, id: &str) -> Result<Option<CallResult>, Failure> {
    tx.kept(&result_key(id))
}

/// Ends the call's job and stores its result. The job stays open for another try if the call did no work and was
/// cancelled, was `BUSY`, or could not reach the store.
pub(super) fn end(tx: &Tx, report: &Report, results: &Results) -> Result<(), Failure> {
    let Some(id) = &report.job else {
        return Ok(());
    };
    let result = &report.result;
    let may_be_done = result.deduplicated
        || report.must_not_repeat
        || result
            .error
            .as_ref()
            .is_some_and(Failure::is_outcome_unknown);
    let should_retry =
        result.is_any(&[Code::CANCELLED, Code::STORE_UNAVAILABLE]) || report.is_waiting_job();
    if should_retry && !may_be_done {
        return Ok(());
    }
    let expires = tx.now()?.latest + clock::millis(results.key_age);
    if tx.end_job(id, expires)? {
        tx.keep(
            &result_key(id),
            &report.storable_result(),
            expires,
            results.max_size,
        )?;
    }
    Ok(())
}

fn result_key(id: &str) -> String {
    format!("job {id}")
}
