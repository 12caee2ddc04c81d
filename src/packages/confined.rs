//! Runs an installer in a sandbox. It sees the system, its own program and one work folder, and none of the operator's
//! or the skill's files. Its only peer is the gateway.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use sandbox_runner::{Access, Call, CallOptions, Capture, Ending, Node, Owner};

use super::gateway::{Index, serve};
use crate::base::sync::{background, lock};
use crate::exec::Host;
use crate::exec::process::environment::environment;
use crate::exec::process::view::Layout;
use crate::exec::process::{program, verdict};
use crate::policy::Grants;
use crate::policy::path::GrantedPath;
use crate::result::{Code, Failure};

/// Where an installer that has namespaces finds its work folder.
const WORK: &str = "/work";
const LIMITS: [(&str, &str); 6] = [
    ("cpu", "1h"),
    ("memory", "4GiB"),
    ("processes", "512"),
    ("open_files", "1024"),
    ("disk", "1GiB"),
    ("disk_growth", "16GiB"),
];
const MAX_STDOUT: u64 = 16 << 20;
const MAX_STDERR: u64 = 64 << 10;
pub const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5 * 60);
pub const INSTALL_TIMEOUT: Duration = Duration::from_secs(60 * 60);

pub struct Confined<'a> {
    pub argv: Vec<OsString>,
    /// What it may read, beyond the system's folders.
    pub paths: Vec<GrantedPath>,
    /// The canonical path of the folder that it starts in, and can write to.
    pub work: &'a Path,
    pub stdin: String,
    pub timeout: Duration,
}

/// An installer's stdout, or else its stderr.
pub type Answer = Result<String, String>;

impl Confined<'_> {
    /// A `Failure` is not the packages' doing: the sandbox did not start, or the operator's index failed.
    pub fn run(&self, host: &Host, index: &impl Index) -> Result<Answer, Failure> {
        background()
            .map_err(internal)?
            .block_on(self.run_async(host, index))
    }

    async fn run_async(&self, host: &Host, index: &impl Index) -> Result<Answer, Failure> {
        let grants = LIMITS.iter().fold(Grants::new(), |grants, (key, amount)| {
            grants.limit(*key, *amount)
        });
        let mut granted = grants.decide_without_manifest()?;
        let outside = self
            .paths
            .iter()
            .filter(|path| !path.is_in(&granted.system));
        granted.paths.extend(outside.map(|path| GrantedPath {
            is_runtime: true,
            ..path.clone()
        }));
        // This gives the sandbox one egress port, which we serve in place of the broker.
        granted.api = true;
        let mut layout = Layout::new(&granted, None, host)?;
        let work = Node::Bind {
            source: self.work.into(),
            access: Access::Write,
            owner: Owner::Operator,
        };
        layout.view.insert(WORK, work);
        let pool = program::pool(&granted, host, layout.view.clone(), None)?;
        let call = |root: &str| {
            let mut env = environment(&granted, &layout, &Default::default(), root);
            // uv would start a Python for each core to compile one package.
            env.insert("UV_CONCURRENT_INSTALLS".into(), "2".into());
            Ok(Call {
                argv: self.argv.clone(),
                env: env.into_iter().collect(),
                cwd: if root.is_empty() {
                    WORK.into()
                } else {
                    self.work.into()
                },
                files: Vec::new(),
                timeout: Some(self.timeout),
                capture: Some(Capture {
                    stdin: self.stdin.clone().into(),
                    stdout: MAX_STDOUT,
                    stderr: MAX_STDERR,
                    live_stderr: None,
                }),
            })
        };
        let started = pool.start(CallOptions::default(), Vec::new(), call).await;
        let (running, pipes, _protection) = started.map_err(|failure| {
            if !failure.is(Code::ISOLATION_UNAVAILABLE) {
                return failure;
            }
            failure.suggest("An installer needs namespaces or Landlock; see `sandbox doctor`.")
        })?;
        let ports = pipes.egress_ports.expect("the sandbox has an egress port");
        let index_failure = Mutex::new(None);
        let finished = tokio::select! {
            finished = running.wait(std::future::pending()) => finished.map_err(verdict::from_runner_error)?,
            never = serve(index, ports, &index_failure) => match never {},
        };
        if let Some(failure) = lock(&index_failure).take() {
            return Err(failure);
        }
        let captured = finished.captured;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok(match finished.outcome.ending {
            Ending::Exited(0) => Ok(text(&captured.stdout.read().map_err(internal)?)),
            Ending::TimedOut => Err(format!(
                "the installer took more than {}",
                humantime::format_duration(self.timeout)
            )),
            ending => Err(verdict::stopped(&ending, &granted)
                .map_or_else(|| text(&captured.stderr), |stop| stop.message)),
        })
    }
}

pub fn internal(error: std::io::Error) -> Failure {
    Code::INTERNAL.because(format!("cannot install packages: {error}"))
}
