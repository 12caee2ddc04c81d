//! Taking a job, and saying how it went.

use std::sync::Arc;

use redis::cmd;
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::Redis;
use crate::pipeline::{Request, job};
use crate::policy::access::{self, Caller};
use crate::result::{CallResult, Code, Failure};
use crate::serve::Gateway;

/// Each entry has a job's `id`, and stays until that has ended.
pub const STREAM: &str = "sandbox:jobs";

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

impl Redis {
    pub(super) async fn enqueue(&self, id: &str) -> Result<(), Failure> {
        self.ask::<String>(cmd("XADD").arg(&[STREAM, "*", "id", id]))
            .await
            .map(drop)
    }
}

impl Gateway {
    /// What can be refused at once is, but the call is judged again when it is made.
    pub(in crate::serve) async fn submit(
        self: &Arc<Self>,
        caller: Caller,
        name: String,
        request: Request,
    ) -> Result<Ticket, Failure> {
        let redis = self.redis()?;
        let id = Uuid::now_v7().to_string();
        redis.ask::<String>(&cmd("PING")).await?;
        let added = id.clone();
        self.look(caller, move |session| {
            session.find(
                &name
                    .clone()
                    .try_into()
                    .map_err(|reason: String| Code::SKILL_NOT_FOUND.because(reason))?,
            )?;
            request
                .user
                .iter()
                .try_for_each(|user| session.caller.clone().act_as(user))?;
            request
                .key
                .iter()
                .try_for_each(|key| access::check_name("an idempotency key", key))
                .map_err(|message| Code::INVALID_INPUT.because(message))?;
            let job = job::of(name, session.caller.clone(), &request);
            let room = session.supervisor.host.config()?.serve.job_backlog;
            session.store.write_durably(|tx| {
                if tx.backlog()? >= room {
                    return Err(
                        Code::BUSY.because("the jobs that wait have filled serve.job_backlog")
                    );
                }
                tx.add_job(&added, &job, &request.input)
            })
        })
        .await?;
        // It has been taken. If this is lost, a worker puts it back.
        let _ = redis.enqueue(&id).await;
        Ok(Ticket::new(id))
    }

    /// Another caller's job looks like one that is not there.
    pub(in crate::serve) async fn job(
        self: &Arc<Self>,
        caller: Caller,
        id: String,
    ) -> Result<JobState, Failure> {
        self.look(caller, move |session| {
            let (job, result) = session
                .store
                .read(|tx| Ok((tx.job(&id)?, job::result(tx, &id)?)))?;
            match (
                job.filter(|(job, _)| {
                    session.caller.is_admin() || job.caller.name == session.caller.name
                }),
                result,
            ) {
                (None, _) => Err(Code::RECORD_NOT_FOUND.because("there is no such job")),
                (Some((_, false)), _) => Ok(JobState::Pending(Ticket::new(id))),
                (Some(_), Some(result)) => Ok(JobState::Ended {
                    job_id: id,
                    result: result.into(),
                }),
                (Some(_), None) => Err(Code::RECORD_NOT_FOUND
                    .because("the job has ended, and its result is no longer kept")),
            }
        })
        .await
    }
}
