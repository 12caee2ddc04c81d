//! A call that is made later, by a worker. It always has a key, so its claim decides whether a job whose worker has died
//! runs again; and it ends in the transaction that records it.

use std::thread;
use std::time::{Duration, Instant};

use super::progress::Call;
use super::{CallResult, Request, claim};
use crate::access::Caller;
use crate::config::keeping::Results;
use crate::failure::{Code, Failure};
use crate::store::{Job, Tx};
use crate::{clock, sync};

/// What is to be stored of `request`, beside its input.
pub fn of(skill: String, caller: Caller, request: &Request) -> Job {
    let Request {
        user,
        confirm,
        canary,
        key,
        session_id,
        parent,
        ..
    } = Request {
        input: Vec::new(),
        ..request.clone()
    };
    Job {
        skill,
        caller,
        user,
        confirm,
        canary,
        key,
        session_id,
        parent,
    }
}

/// The skill's name and the request, unless the job has ended.
pub fn open(tx: &Tx, id: &str) -> Result<Option<(String, Request)>, Failure> {
    Ok(tx.open_job(id)?.map(
        |(
            Job {
                skill,
                caller,
                user,
                confirm,
                canary,
                key,
                session_id,
                parent,
            },
            input,
        )| {
            let (credential, key) = (caller.again(), key.or_else(|| Some(id.into())));
            (
                skill,
                Request {
                    input,
                    credential,
                    user,
                    confirm,
                    canary,
                    key,
                    session_id,
                    parent,
                    job: Some(id.into()),
                    ..Request::default()
                },
            )
        },
    ))
}

/// `None` if it has not ended, or its result has been dropped for room.
pub fn result(tx: &Tx, id: &str) -> Result<Option<CallResult>, Failure> {
    Ok(tx.kept(&place(id))?.map(|(result, _)| result))
}

/// Ends the call's job, unless it was only the worker that had no room or time for it.
pub(super) fn end(tx: &Tx, call: &Call, results: &Results) -> Result<(), Failure> {
    let result = &call.result;
    let is_put_off = match &result.error {
        Some(failure) if result.deduplicated || call.stands || failure.is_outcome_unknown() => {
            false
        }
        _ => result.is_any(&[Code::CANCELLED, Code::STORE_UNAVAILABLE]) || call.is_waiting_job(),
    };
    let expires = clock::now() + clock::millis(results.key_age);
    match call.request.job.as_ref().filter(|_| !is_put_off) {
        Some(id) if tx.end_job(id, expires)? => tx.keep(
            &place(id),
            &claim::storable(result, &call.mask),
            expires,
            results.max_size,
        ),
        _ => Ok(()),
    }
}

/// Nobody is waiting to be given a job's answer, so `write` is tried until the store is back.
pub(super) fn insist<T>(call: &Call, write: impl Fn() -> Result<T, Failure>) -> Result<T, Failure> {
    const PATIENCE: Duration = Duration::from_secs(30);
    let began = Instant::now();
    loop {
        let written = write();
        if written.is_ok()
            || call.request.job.is_none()
            || call.lease.is_none()
            || began.elapsed() > PATIENCE
        {
            return written;
        }
        sync::blocking(|| thread::sleep(PATIENCE / 100));
    }
}

fn place(id: &str) -> String {
    format!("job {id}")
}
