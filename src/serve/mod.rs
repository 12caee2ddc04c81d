//! A gateway that stays up: the pipeline behind HTTP and MCP, with warm sandboxes and a watch on them.

mod auth;
mod event;
#[cfg(feature = "redis")]
pub mod fleet;
mod folders;
mod http;
mod jwt;
pub mod listen;
mod log;
pub mod mcp;
mod search;
mod telemetry;
mod upkeep;

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use indicatif::ProgressBar;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandbox_runner::Runner;
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admin::AdminSession;
use crate::base::sync::offload;
use crate::config::home::Home;
use crate::config::serve::machine_memory;
use crate::exec::{Definition, Host};
use crate::pipeline::{Report, Server, Supervisor, run_until};
use crate::pipeline::{Request, Target};
use crate::policy::Grants;
use crate::policy::access::{Caller, Credential};
use crate::result::{CallResult, Code, Failure};
use crate::search::Searcher;
use crate::store::Database;
use folders::Folders;
use log::Log;
use telemetry::Watch;

pub struct Gateway {
    supervisor: Supervisor,
    /// A second connection, so that a long look holds up no call.
    reader: Database,
    #[cfg(feature = "redis")]
    redis: Option<fleet::Redis>,
    log: Log,
    watch: Arc<Watch>,
    /// Counts the times that the skills that there are may have changed.
    changes: tokio::sync::watch::Sender<u64>,
    searcher: Searcher,
    searches: search::Places,
    offer: mcp::Offer,
    /// From this on, it takes no new work.
    closing: CancellationToken,
    /// This cancels the calls that are left.
    abort: CancellationToken,
    calls: TaskTracker,
}

impl Gateway {
    /// Serves the registry, and the skills in `folders` with what they ask of `flags`. This blocks, and needs a runtime to have been entered.
    pub fn start(
        folders: Vec<PathBuf>,
        flags: Grants,
        offer: mcp::Offer,
    ) -> Result<Arc<Self>, Failure> {
        // Each skill holds a descriptor, and each call a dozen. A skill has a limit of its own.
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: getrlimit(Resource::Nofile).maximum,
                ..getrlimit(Resource::Nofile)
            },
        );
        let mut host = Host::new(Runner::new(), Home::find());
        let config = host.config()?;
        let machine_memory = machine_memory();
        host.runner =
            Runner::new().with_budget(config.serve.pool_memory.unwrap_or(machine_memory / 4));
        let log = Log::start();
        let watch = Arc::new(Watch::new(&config, log.clone())?);
        let observer = Arc::clone(&watch);
        let observer = Box::new(move |report: &Report, skill: Option<&Definition>| {
            observer.observe(report, skill)
        });
        let supervisor = Supervisor::for_server(
            host,
            Server {
                observer,
                machine_memory,
            },
        );
        let database = supervisor.required_store()?.database();
        database.check()?;
        let reader = database.again();
        if !cfg!(feature = "redis")
            && config
                .setting("SANDBOX_REDIS", config.redis.as_ref())?
                .is_some()
        {
            return Err(Code::INVALID_CONFIG
                .because("Redis is configured, and this build has no redis feature"));
        } else if !cfg!(feature = "snapshots") && config.audit.snapshots.is_some() {
            return Err(Code::INVALID_CONFIG
                .because("snapshots are configured, and this build has no snapshots feature"));
        }
        let gateway = Arc::new(Self {
            supervisor,
            reader,
            #[cfg(feature = "redis")]
            redis: fleet::Redis::new(&config)?,
            log,
            watch,
            changes: Default::default(),
            searcher: Searcher::new(ProgressBar::hidden()),
            searches: Default::default(),
            offer,
            closing: CancellationToken::new(),
            abort: CancellationToken::new(),
            calls: TaskTracker::new(),
        });
        upkeep::start(
            &gateway,
            Folders::new(
                &gateway,
                folders,
                Grants {
                    on_request: true,
                    ..flags
                },
            )?,
        )?;
        #[cfg(feature = "redis")]
        tokio::spawn(fleet::relay(
            Arc::clone(&gateway),
            gateway.reader.read(|tx| tx.ends())?,
        ));
        tokio::spawn(upkeep::keep_log(Arc::clone(&gateway)));
        gateway
            .close_on_signals()
            .map_err(|error| Code::INTERNAL.because(error.to_string()))?;
        Ok(gateway)
    }

    /// Dropping the future cancels the call, which is recorded all the same.
    async fn call(
        self: &Arc<Self>,
        name: String,
        request: Request,
        cancel: &CancellationToken,
    ) -> CallResult {
        let gateway = Arc::clone(self);
        let cancel = cancel.child_token();
        let _hang_up = cancel.clone().drop_guard();
        let call = self.calls.track_future(async move {
            let target = if gateway.closing.is_cancelled() {
                Target::Refused(None, Code::BUSY.because("the server is shutting down"))
            } else {
                Target::name(name)
            };
            let cancelled =
                async { _ = cancel.run_until_cancelled(gateway.abort.cancelled()).await };
            let mut result = run_until(&gateway.supervisor, target, &request, cancelled).await;
            result.error = result.error.map(without_flags);
            result
        });
        Lasting(Some(Box::pin(call))).await
    }

    /// A call that its door turns away, on record.
    async fn refuse(&self, caller: Caller, refusal: Failure) -> CallResult {
        let request = Request {
            credential: Credential::Known(caller),
            ..Request::default()
        };
        run_until(
            &self.supervisor,
            Target::Refused(None, refusal),
            &request,
            std::future::pending(),
        )
        .await
    }

    /// Reads the store or the skills' files for `caller`, off the threads that serve calls.
    async fn look<T: Send + 'static>(
        self: &Arc<Self>,
        caller: Caller,
        work: impl FnOnce(&AdminSession) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let gateway = Arc::clone(self);
        let looked = tokio::task::spawn_blocking(move || work(&gateway.session(caller))).await;
        looked.map_err(|error| Code::INTERNAL.because(error.to_string()))?
    }

    /// Authenticates the credential that `sandbox mcp` was started with. A refusal is recorded.
    async fn sign_in(self: &Arc<Self>, credential: Credential) -> Result<Caller, Failure> {
        let gateway = Arc::clone(self);
        offload(move || Ok(AdminSession::new(&gateway.supervisor, &credential)?.caller)).await
    }

    fn session(&self, caller: Caller) -> AdminSession<'_> {
        AdminSession {
            supervisor: &self.supervisor,
            store: &self.reader,
            caller,
        }
    }

    /// The first signal lets the calls finish, and the second cancels them.
    fn close_on_signals(&self) -> std::io::Result<()> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let steps = [self.closing.clone(), self.abort.clone()];
        tokio::spawn(async move {
            for step in steps {
                tokio::select! { _ = interrupt.recv() => step.cancel(), _ = terminate.recv() => step.cancel() }
            }
        });
        Ok(())
    }

    /// Returns when every call has ended, by itself or for taking too long.
    async fn drain(&self) {
        self.closing.cancel();
        self.calls.close();
        self.log.info(
            "draining",
            "no new call is taken",
            serde_json::json!({"running": self.calls.len()}),
        );
        let patience = self
            .supervisor
            .host
            .config()
            .map(|config| config.serve.drain)
            .unwrap_or_default();
        let _ = tokio::time::timeout(patience, self.calls.wait()).await;
        self.abort.cancel();
        self.calls.wait().await;
        self.supervisor.save_counts().await;
        self.watch.flush().await;
        self.log.flush().await;
    }
}

/// A future that gets a task of its own if it is dropped before its end. Until then it needs no other thread woken.
struct Lasting(Option<Pin<Box<dyn Future<Output = CallResult> + Send>>>);

impl Future for Lasting {
    type Output = CallResult;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<CallResult> {
        // One that panics is not put back.
        let mut call = self.0.take().expect("it is not polled after its end");
        let polled = call.as_mut().poll(context);
        self.0 = polled.is_pending().then_some(call);
        polled
    }
}

impl Drop for Lasting {
    fn drop(&mut self) {
        if let (Some(call), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(call);
        }
    }
}

/// A server's caller has no command line.
fn without_flags(failure: Failure) -> Failure {
    let remedies = [
        (
            Code::CONFIRMATION_REQUIRED,
            "If this call is what the user wants, repeat it with context.confirm.",
        ),
        (Code::SKILL_UNHEALTHY, "Try again at its next trial."),
        (
            Code::SKILL_NOT_FOUND,
            "GET /skills lists those that you may call.",
        ),
    ];
    match remedies.into_iter().find(|(code, _)| failure.is(*code)) {
        Some((_, remedy)) => failure.suggest(remedy),
        None => failure,
    }
}
