//! What a server's front ends share, and their way into the pipeline.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use indicatif::ProgressBar;
use sandbox_runner::Runner;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::info;

#[cfg(feature = "redis")]
use super::fleet::Redis;
use super::telemetry::Telemetry;
use super::{log, memory, suggestions};
use crate::admin::AdminSession;
use crate::base::caller_limiter::{CallerLimiter, Permits};
use crate::base::memory::{Budget, REQUEST_BYTES};
use crate::base::sync::{offload, try_offload};
use crate::config::Config;
use crate::config::home::Home;
use crate::exec::{Definition, Host};
use crate::pipeline::memory::for_input;
use crate::pipeline::{self, Capacity, Report, Request, Supervisor, Target};
use crate::policy::access::{Caller, Credential};
use crate::result::{CallResult, Code, Failure};
use crate::search::Searcher;
use crate::store::Database;
use crate::workspace::Workspace;

pub struct Server {
    pub(super) supervisor: Supervisor,
    /// The store, through other connections than the pipeline's, so that a long query holds up no call. It blocks.
    pub(super) database: Database,
    pub(super) state_folder: PathBuf,
    workspace: OnceLock<Workspace>,
    #[cfg(feature = "redis")]
    pub(super) redis: Option<Redis>,
    /// Wakes the worker that a server without Redis has.
    pub(super) job_added: Notify,
    pub(super) telemetry: Arc<Telemetry>,
    /// Goes up each time that the set of skills or the configuration may have changed.
    pub(super) skills_generation: watch::Sender<u64>,
    pub(super) searcher: Searcher,
    /// A search takes a thread, and with a model every core that it can get.
    pub(super) search_limiter: CallerLimiter,
    pub(super) capacity: Capacity,
    pub(super) memory: Arc<Budget>,
    /// Once this is cancelled, the server takes no new work.
    pub(super) closing: CancellationToken,
    /// Cancels the calls that are still running.
    pub(super) abort: CancellationToken,
    calls: TaskTracker,
    /// A refusal outlives a caller who hangs up, until it is recorded. This keeps such refusals from piling up behind a
    /// locked store. They reserve no memory, as the lack of it may be their cause.
    refusals: CallerLimiter,
    /// Bounds the threads of [`Self::with_session`].
    sessions: CallerLimiter,
}

impl Server {
    /// Reads the configuration and opens the store. This blocks.
    pub(super) fn new() -> Result<Self, Failure> {
        let mut host = Host::new(Runner::new(), Home::find());
        let config = host.config()?;
        let capacity = Capacity::of_this_host(&config.serve);
        sandbox_runner::release_large_buffers_when_freed();
        host.runner = Runner::new().with_budget(
            config
                .serve
                .pool_memory
                .unwrap_or(capacity.machine_memory / 4),
        );

        let telemetry = Arc::new(Telemetry::new(&config)?);
        let observer = Box::new({
            let telemetry = Arc::clone(&telemetry);
            move |report: &Report, skill: Option<&Definition>| telemetry.observe(report, skill)
        });
        let supervisor =
            Supervisor::for_server(host, pipeline::ServerContext { observer, capacity })?;
        let database = supervisor.required_store()?.database();
        database.check()?;
        check_features(&config)?;
        Ok(Self {
            database: database.with_new_connections(),
            state_folder: supervisor.required_store()?.folder().into(),
            workspace: OnceLock::new(),
            supervisor,
            #[cfg(feature = "redis")]
            redis: Redis::new(&config)?,
            job_added: Notify::new(),
            telemetry,
            skills_generation: Default::default(),
            searcher: Searcher::new(ProgressBar::hidden()),
            search_limiter: CallerLimiter::new(8, 4),
            capacity,
            memory: Budget::new(capacity.request_memory),
            closing: CancellationToken::new(),
            abort: CancellationToken::new(),
            calls: TaskTracker::new(),
            refusals: CallerLimiter::new(256, 32),
            sessions: CallerLimiter::new(128, 16),
        })
    }

    /// Gives every call this workspace. It comes before any front end is started.
    pub fn set_workspace(&self, workspace: Workspace) {
        self.workspace.get_or_init(|| workspace);
    }

    pub(super) fn workspace(&self) -> Option<&Workspace> {
        self.workspace.get()
    }

    /// Calls the skill `name`. Dropping the future cancels the call, which is still recorded.
    pub(super) async fn call(
        self: &Arc<Self>,
        name: String,
        request: Request,
        cancel: &CancellationToken,
    ) -> CallResult {
        let mut result = self.call_target(Target::name(name), request, cancel).await;
        result.error = result.error.map(suggestions::without_file_flag);
        result
    }

    /// Like [`Self::call`], for a front end that has its own advice on files.
    pub(super) async fn call_target(
        self: &Arc<Self>,
        target: Target,
        mut request: Request,
        cancel: &CancellationToken,
    ) -> CallResult {
        if let Some(workspace) = self.workspace() {
            request = request.workspace(workspace);
        }
        let target = match self.reserve_memory(&mut request).await {
            Ok(()) => target,
            Err(refusal) => Target::Refused(None, refusal),
        };
        let mut result = self.run(target, request, cancel, None).await;
        result.error = result.error.map(suggestions::for_remote_caller);
        result
    }

    /// A request over HTTP has its memory already, from before its body was read.
    async fn reserve_memory(&self, request: &mut Request) -> Result<(), Failure> {
        if request.memory.is_counted() {
            return Ok(());
        }
        request.memory = self.memory.open(match &request.credential {
            Credential::Known(caller) => &caller.name,
            _ => "",
        });
        let bytes = REQUEST_BYTES + for_input(request.input.len());
        memory::admit(&request.memory, bytes, &self.config()?.serve).await
    }

    /// Records a call that its front end has refused, and returns its result.
    pub(super) async fn refuse(self: &Arc<Self>, caller: Caller, refusal: Failure) -> CallResult {
        let permits = self.refusals.acquire(&caller.name).await;
        let request = Request {
            credential: Credential::Known(caller),
            ..Request::default()
        };
        self.run(
            Target::Refused(None, refusal),
            request,
            &self.abort,
            Some(permits),
        )
        .await
    }

    /// Takes a call through the pipeline. It goes to its end even if this future is dropped, and keeps `held` until
    /// then.
    async fn run(
        self: &Arc<Self>,
        target: Target,
        request: Request,
        cancel: &CancellationToken,
        held: Option<Permits>,
    ) -> CallResult {
        let server = Arc::clone(self);
        let cancel = cancel.child_token();
        let _cancel_on_drop = cancel.clone().drop_guard();
        let call = self.calls.track_future(async move {
            let target = match target {
                Target::Name(..) | Target::Command(..) if server.closing.is_cancelled() => {
                    Target::Refused(None, Code::BUSY.because("the server is shutting down"))
                }
                target => target,
            };
            let cancelled =
                async { _ = cancel.run_until_cancelled(server.abort.cancelled()).await };
            let result = pipeline::run_until(&server.supervisor, target, &request, cancelled).await;
            drop(held);
            result
        });
        SpawnOnDrop(Some(Box::pin(call))).await
    }

    /// Runs `work` as `caller` on a thread that may block, where it can use the store and the skills' files.
    pub(super) async fn with_session<T: Send + 'static>(
        self: &Arc<Self>,
        caller: Caller,
        work: impl FnOnce(&AdminSession) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let server = Arc::clone(self);
        let permits = self.sessions.acquire(&caller.name).await;
        let joined = try_offload(move || {
            let _permits = permits;
            work(&server.session(caller))
        })
        .await;
        joined.map_err(|error| Code::INTERNAL.because(error.to_string()))?
    }

    /// For code that is already on a thread that may block.
    pub(super) fn session(&self, caller: Caller) -> AdminSession<'_> {
        AdminSession {
            supervisor: &self.supervisor,
            store: &self.database,
            caller,
        }
    }

    /// Authenticates the credential that `sandbox mcp` was started with. A refusal is recorded.
    pub(super) async fn sign_in(
        self: &Arc<Self>,
        credential: Credential,
    ) -> Result<Caller, Failure> {
        let server = Arc::clone(self);
        offload(move || Ok(AdminSession::new(&server.supervisor, &credential)?.caller)).await
    }

    pub(super) fn config(&self) -> Result<Arc<Config>, Failure> {
        self.supervisor.host.config()
    }

    #[cfg(feature = "redis")]
    pub(super) fn required_redis(&self) -> Result<&Redis, Failure> {
        self.redis.as_ref().ok_or_else(|| {
            Code::INVALID_CONFIG
                .because("a worker needs Redis; without it, `sandbox serve` runs its own jobs")
                .suggest("Set SANDBOX_REDIS, or `redis` in config.toml.")
        })
    }

    /// Takes no new call, waits up to `serve.drain` for the running ones and cancels the rest. Then it awaits
    /// `results`, which sees to those calls' results, and flushes the counts, the traces and the log.
    pub(super) async fn drain(&self, results: impl Future<Output = ()>) {
        self.closing.cancel();
        self.calls.close();
        info!(
            event = "draining",
            running = self.calls.len(),
            "no new call is taken"
        );
        let timeout = self
            .config()
            .map(|config| config.serve.drain)
            .unwrap_or_default();
        let _ = tokio::time::timeout(timeout, self.calls.wait()).await;
        self.abort.cancel();
        self.calls.wait().await;
        results.await;
        self.supervisor.save_counts().await;
        self.telemetry.flush().await;
        log::flush().await;
    }
}

/// Refuses a configuration that needs a feature which this build lacks.
fn check_features(config: &Config) -> Result<(), Failure> {
    if !cfg!(feature = "redis")
        && config
            .env_or("SANDBOX_REDIS", config.redis.as_ref())?
            .is_some()
    {
        return Err(Code::INVALID_CONFIG
            .because("Redis is configured, and this build has no redis feature"));
    }
    if !cfg!(feature = "snapshots") && config.audit.snapshots.is_some() {
        return Err(Code::INVALID_CONFIG
            .because("snapshots are configured, and this build has no snapshots feature"));
    }
    Ok(())
}

/// A call that finishes in a task of its own if it is dropped before its end. Until then it runs in its caller's task,
/// which saves waking another thread.
struct SpawnOnDrop(Option<Pin<Box<dyn Future<Output = CallResult> + Send>>>);

impl Future for SpawnOnDrop {
    type Output = CallResult;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<CallResult> {
        // The call is taken out while it is polled, so that one that panics is not spawned afterwards.
        let mut call = self.0.take().expect("it is not polled after its end");
        let polled = call.as_mut().poll(context);
        if polled.is_pending() {
            self.0 = Some(call);
        }
        polled
    }
}

impl Drop for SpawnOnDrop {
    fn drop(&mut self) {
        if let (Some(call), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(call);
        }
    }
}
