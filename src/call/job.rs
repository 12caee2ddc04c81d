//! A call that is made later, by a worker. It always has a key, so its claim decides whether a job whose worker has died
//! runs again; and it ends in the transaction that records it.

use super::progress::Call;
use super::{CallResult, Request, claim};
use crate::access::Caller;
use crate::clock;
use crate::config::keeping::Results;
use crate::failure::{Code, Failure};
use crate::store::{Job, Tx};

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
        _ => {
            result.is_any(&[Code::CANCELLED, Code::STORE_UNAVAILABLE])
                || (result.attempts == 0 && result.is_any(&[Code::BUSY]))
        }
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

fn place(id: &str) -> String {
    format!("job {id}")
}
