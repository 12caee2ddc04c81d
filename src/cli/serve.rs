//! `sandbox serve`, `sandbox mcp` and `sandbox worker`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use super::grants::GrantFlags;
use super::output::Stdout;
use super::target::TokenFlag;
use super::workspace::WorkspaceFlags;
use crate::result::{Code, Failure};
use crate::serve::listen::{self, Address, Options};
use crate::serve::mcp::{self, ToolMode};
use crate::serve::{self, Server};

/// The skills' processes do the work. A few async threads are enough to keep one slow step from holding up all calls.
const MAX_THREADS: usize = 4;

const SERVE_EXAMPLES: &str = r#"Examples:
  sandbox serve ./skills
  curl -H "Authorization: Bearer $(cat ~/.local/state/sandbox/token)" localhost:7878/dispatch \
      -d '{"skill_id": "system.load", "input_data": {}}'
  sandbox serve --listen 0.0.0.0:7878 --tls-cert chain.pem --tls-key key.pem
  sandbox serve ./skills --allow-secret ./skills/weather:WEATHER_KEY

A grant reaches only the folders' skills that ask for it, and no published one. With more than one skill,
--allow-secret, --allow-env and --allow-client take FOLDER:NAME, and reach only the skill in that folder."#;

#[derive(Args)]
#[command(after_help = SERVE_EXAMPLES)]
pub struct Serve {
    /// Skills to serve beside the published ones: each a skill's folder, or a folder of those
    #[arg(value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// A port, HOST:PORT, or unix:PATH
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7878")]
    listen: Address,
    /// Take every request as an admin's; for loopback only
    #[arg(long)]
    no_auth: bool,
    /// Over MCP, offer one tool that searches and one that calls, in place of a tool for each skill
    #[arg(long)]
    search: bool,
    /// Serve HTTPS with this PEM chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    workspace: WorkspaceFlags,
    #[command(flatten)]
    grants: GrantFlags,
}

const MCP_EXAMPLES: &str = r#"Examples:
  sandbox add OWNER/REPO
  sandbox mcp --workspace .
  sandbox mcp ~/skills --out ~/results
  sandbox mcp ~/skills --allow-secret ~/skills/weather:WEATHER_KEY

With more than one skill, --allow-secret, --allow-env and --allow-client take FOLDER:NAME, and reach only
the skill in that folder.

`sandbox connect` puts it in a client's settings. By hand, that is:
  {"mcpServers": {"sandbox": {"command": "sandbox", "args": ["mcp", "/home/me/skills"]}}}"#;

#[derive(Args)]
#[command(after_help = MCP_EXAMPLES)]
pub struct Mcp {
    /// Skills to serve beside the published ones: each a skill's folder, or a folder of those
    #[arg(value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// Save each call's files in a new folder under this one, and answer with links
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Offer one tool that searches and one that calls, in place of a tool for each skill
    #[arg(long)]
    search: bool,
    #[command(flatten)]
    token: TokenFlag,
    #[command(flatten)]
    workspace: WorkspaceFlags,
    #[command(flatten)]
    grants: GrantFlags,
}

#[cfg(feature = "redis")]
#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox worker --jobs 32\n\nIt needs SANDBOX_REDIS, and the servers' store."
)]
pub struct Worker {
    /// Skills to run beside the published ones, as the servers have them
    #[arg(value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// How many jobs to run at once
    #[arg(long, value_name = "N", default_value = "8")]
    jobs: std::num::NonZeroU16,
    #[command(flatten)]
    workspace: WorkspaceFlags,
    #[command(flatten)]
    grants: GrantFlags,
}

#[cfg(feature = "redis")]
impl Worker {
    pub fn main(self) -> Result<(), Failure> {
        run(self.folders, self.workspace, self.grants, |server| {
            serve::fleet::worker::work(server, self.jobs.get().into())
        })
    }
}

impl Serve {
    pub fn main(self) -> Result<(), Failure> {
        let options = Options {
            address: self.listen,
            tls: self.tls_cert.zip(self.tls_key),
            no_auth: self.no_auth,
            tool_mode: tool_mode(self.search),
        };
        run(self.folders, self.workspace, self.grants, |server| {
            listen::serve(server, options)
        })
    }
}

impl Mcp {
    pub fn main(self) -> Result<(), Failure> {
        if let Some(out) = &self.out {
            std::fs::create_dir_all(out).map_err(|error| {
                Code::INVALID_CONFIG
                    .because(format!("cannot write to --out {}: {error}", out.display()))
            })?;
        }
        run(self.folders, self.workspace, self.grants, |server| {
            mcp::over_stdio(
                server,
                self.token.credential(),
                tool_mode(self.search),
                self.out,
                Stdout,
            )
        })
    }
}

fn tool_mode(search: bool) -> ToolMode {
    if search {
        ToolMode::Search
    } else {
        ToolMode::PerSkill
    }
}

/// Starts the log, a runtime and a server, and runs `front_end` on them until it returns.
fn run<F: Future<Output = Result<(), Failure>>>(
    folders: Vec<PathBuf>,
    workspace: WorkspaceFlags,
    flags: GrantFlags,
    front_end: impl FnOnce(Arc<Server>) -> F,
) -> Result<(), Failure> {
    let mut workspace = workspace.open()?;
    if let Some(workspace) = &mut workspace {
        workspace.served = serve::skill_places(&folders).into();
    }
    serve::log::install();
    let threads = std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(MAX_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()
        .map_err(|error| Code::INTERNAL.because(error.to_string()))?;
    let _entered = runtime.enter();
    let served = serve::start(folders, flags.into()).and_then(|server| {
        if let Some(workspace) = workspace {
            server.set_workspace(workspace);
        }
        runtime.block_on(front_end(server))
    });
    // Dropping the runtime would wait for a write to a stalled stdout, which cannot be cancelled.
    runtime.shutdown_background();
    served
}
