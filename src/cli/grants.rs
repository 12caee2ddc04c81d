//! The flags that grant.

use std::path::PathBuf;

use clap::Args;

use crate::base::limits::{Limit, RATE};
use crate::policy::Grants;
use crate::policy::grants::Given;

#[derive(Args)]
#[command(next_help_heading = "Grants")]
pub struct GrantFlags {
    /// default, strict, edge, or a policy file
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<PathBuf>,
    /// A venv, or a pyenv, uv, nvm or conda prefix: read-only, and first on PATH
    #[arg(long, value_name = "DIR")]
    runtime: Vec<PathBuf>,
    /// Show a host file or folder, read-only, at its own path
    #[arg(long, value_name = "PATH")]
    allow_read: Vec<PathBuf>,
    /// Show a host file or folder, writable, at its own path
    #[arg(long, value_name = "PATH")]
    allow_write: Vec<PathBuf>,
    /// Pass on one of your environment variables
    #[arg(long, value_name = "NAME")]
    allow_env: Vec<String>,
    /// Let it reach NAME:PORT, *.SUFFIX:PORT or ADDRESS:PORT, through a proxy
    #[arg(long, value_name = "HOST:PORT")]
    allow_host: Vec<String>,
    /// Let it use one of the clients in config.toml, whose credential it never sees
    #[arg(long, value_name = "NAME")]
    allow_client: Vec<String>,
    /// Hand it a secret, as a variable of that name
    #[arg(long, value_name = "NAME")]
    allow_secret: Vec<String>,
    /// Allow a system call that the policy does not
    #[arg(long, value_name = "NAME")]
    allow_syscall: Vec<String>,
    /// Give it a serial port or GPIO chip, one call at a time
    #[arg(long, value_name = "PATH")]
    allow_device: Vec<PathBuf>,
    /// Let it call this published skill: as its fallback, as a step, or through $SKILL_API
    #[arg(long, value_name = "ID")]
    allow_skill: Vec<String>,
    /// Give it a private folder, $SKILL_STATE, that lasts between calls
    #[arg(long)]
    allow_state: bool,
    /// Run even without user namespaces and Landlock, where it can open whatever its user can
    #[arg(long)]
    allow_weak_isolation: bool,
    /// Wall time, such as 30s
    #[arg(long, value_name = "TIME")]
    timeout: Option<String>,
    /// CPU time of all its processes together
    #[arg(long, value_name = "TIME")]
    cpu: Option<String>,
    /// Memory of all its processes together, such as 512MiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Open files of each process
    #[arg(long, value_name = "N")]
    open_files: Option<String>,
    /// Processes and threads
    #[arg(long, value_name = "N")]
    processes: Option<String>,
    /// Scratch space, and the size of any one file
    #[arg(long, value_name = "SIZE")]
    disk: Option<String>,
    /// Size of its stdout, and of the files that come back in the result
    #[arg(long, value_name = "SIZE")]
    output: Option<String>,
    /// Files and folders that it leaves in $SKILL_OUT
    #[arg(long, value_name = "N")]
    output_files: Option<String>,
    /// Open connections to granted hosts and clients
    #[arg(long, value_name = "N")]
    connections: Option<String>,
    /// Calls at once, within one supervisor
    #[arg(long, value_name = "N")]
    concurrency: Option<String>,
    /// Calls in a period within one supervisor, such as 500/s
    #[arg(long, value_name = "N/TIME")]
    rate: Option<String>,
}

impl From<GrantFlags> for Grants {
    fn from(flags: GrantFlags) -> Self {
        let limits = [
            (Limit::Timeout, flags.timeout),
            (Limit::Cpu, flags.cpu),
            (Limit::Memory, flags.memory),
            (Limit::OpenFiles, flags.open_files),
            (Limit::Processes, flags.processes),
            (Limit::Disk, flags.disk),
            (Limit::Output, flags.output),
            (Limit::OutputFiles, flags.output_files),
            (Limit::Connections, flags.connections),
            (Limit::Concurrency, flags.concurrency),
        ];
        let limits = limits
            .into_iter()
            .filter_map(|(limit, amount)| Some((limit.key().into(), amount?)));
        let given = Given {
            policy: flags.policy,
            runtime: flags.runtime,
            allow_read: flags.allow_read,
            allow_write: flags.allow_write,
            allow_device: flags.allow_device,
            allow_env: flags.allow_env,
            allow_host: flags.allow_host,
            allow_client: flags.allow_client,
            allow_secret: flags.allow_secret,
            allow_syscall: flags.allow_syscall,
            allow_skill: flags.allow_skill,
            allow_state: flags.allow_state,
            allow_weak_isolation: flags.allow_weak_isolation,
            ..Given::default()
        };
        Self {
            given,
            limit_flags: limits
                .chain(flags.rate.map(|rate| (RATE.into(), rate)))
                .collect(),
            ..Self::new()
        }
    }
}
