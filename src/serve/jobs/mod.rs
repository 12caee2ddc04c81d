//! Jobs: submitting one, reading its state, and making its call. With Redis, `sandbox worker` makes the calls. Without it,
//! the server does.

mod attempt;
mod own_worker;

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use crate::admin::AdminSession;
use crate::pipeline::{Request, job};
use crate::policy::access::{self, Caller};
use crate::result::{CallResult, Code, Failure};
use crate::serve::server::Server;
#[cfg(feature = "redis")]
pub use attempt::attempt;
pub use own_worker::work_without_redis;

/// A job that has not ended.
#[derive(Serialize, JsonSchema)]
pub struct Ticket {
    pub job_id: String,
    /// Always `pending`.
    status: &'static str,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum JobState {
    Pending(Ticket),
    Ended {
        job_id: String,
        #[serde(flatten)]
        result: Box<CallResult>,
    },
}

impl Ticket {
    fn new(job_id: String) -> Self {
        Self {
            job_id,
            status: "pending",
        }
    }
}

/// Stores a job that calls the skill `name`, and queues it for the workers.
pub async fn submit(
    server: &Arc<Server>,
    caller: Caller,
    name: String,
    request: Request,
) -> Result<Ticket, Failure> {
    let id = Uuid::now_v7().to_string();
    #[cfg(feature = "redis")]
    if let Some(redis) = &server.redis {
        redis.query::<String>(&redis::cmd("PING")).await?;
    }
    let job_id = id.clone();
    let stored = server.with_session(caller, move |session| {
        check(session, &name, &request)?;
        let job = job::of(name, session.caller.clone(), &request);
        let max_backlog = session.supervisor.host.config()?.serve.job_backlog;
        session.store.write_durably(|tx| {
            if tx.backlog()? >= max_backlog {
                return Err(Code::BUSY.because("the jobs that wait have filled serve.job_backlog"));
            }
            tx.add_job(&job_id, &job, &request.input)
        })
    });
    stored.await?;
    #[cfg(feature = "redis")]
    if let Some(redis) = &server.redis {
        // The job is in the store now. If Redis misses it, a worker queues it again.
        let _ = super::fleet::worker::enqueue(redis, &id).await;
    }
    server.job_added.notify_one();
    Ok(Ticket::new(id))
}

/// Refuses what can be refused at once. The pipeline checks everything again when a worker makes the call.
fn check(session: &AdminSession, name: &str, request: &Request) -> Result<(), Failure> {
    let name = name
        .to_owned()
        .try_into()
        .map_err(|reason: String| Code::SKILL_NOT_FOUND.because(reason))?;
    session.find(&name)?;
    if let Some(user) = &request.user {
        session.caller.clone().act_as(user)?;
    }
    if let Some(key) = &request.key {
        access::check_name("an idempotency key", key)
            .map_err(|message| Code::INVALID_INPUT.because(message))?;
    }
    Ok(())
}

/// Except to an admin, another caller's job looks like one that does not exist.
pub async fn state(server: &Arc<Server>, caller: Caller, id: String) -> Result<JobState, Failure> {
    let state = server.with_session(caller, move |session| {
        let caller = &session.caller;
        let (job, result) = session
            .store
            .read(|tx| Ok((tx.job(&id)?, job::result(tx, &id)?)))?;
        let visible = job.filter(|(job, _)| caller.is_admin() || job.caller.name == caller.name);
        let Some((_, has_ended)) = visible else {
            return Err(Code::RECORD_NOT_FOUND.because("there is no such job"));
        };
        if !has_ended {
            return Ok(JobState::Pending(Ticket::new(id)));
        }
        let result = result.ok_or_else(|| {
            Code::RECORD_NOT_FOUND.because("the job has ended, and its result is no longer kept")
        })?;
        Ok(JobState::Ended {
            job_id: id,
            result: result.into(),
        })
    });
    state.await
}
