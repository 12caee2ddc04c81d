//! The flags for a policy, grants and limits, which every command that loads a skill shares.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

use crate::base::limits::{Limit, RATE};
use crate::manifest::grant::{GrantKind, ValueType};
use crate::policy::Grants;
use crate::policy::settings::SkillSettings;

#[derive(Args)]
#[command(next_help_heading = "Grants")]
pub struct GrantFlags {
    /// default, strict, edge, agent, or a policy file
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<PathBuf>,
    /// A venv, or a pyenv, uv, nvm or conda prefix: read-only, and first on PATH
    #[arg(long, value_name = "DIR")]
    runtime: Vec<PathBuf>,
    #[command(flatten)]
    allow: AllowFlags,
    /// Hide a host file or folder, wherever a grant would show it
    #[arg(long, value_name = "PATH")]
    deny: Vec<PathBuf>,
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
    /// Scratch space
    #[arg(long, value_name = "SIZE")]
    disk: Option<String>,
    /// What it may add to its write grants, over all files together
    #[arg(long, value_name = "SIZE")]
    disk_growth: Option<String>,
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
            (Limit::DiskGrowth, flags.disk_growth),
            (Limit::Output, flags.output),
            (Limit::OutputFiles, flags.output_files),
            (Limit::Connections, flags.connections),
            (Limit::Concurrency, flags.concurrency),
        ];
        let limits = limits
            .into_iter()
            .filter_map(|(limit, amount)| Some((limit.key().into(), amount?)));
        let AllowFlags(mut settings) = flags.allow;
        settings.policy = flags.policy;
        settings.runtime = flags.runtime;
        settings.deny = flags.deny;
        settings.allow_weak_isolation = flags.allow_weak_isolation;
        Self {
            settings,
            limit_flags: limits
                .chain(flags.rate.map(|rate| (RATE.into(), rate)))
                .collect(),
            ..Self::new()
        }
    }
}

/// One `--allow-…` flag for each kind of grant.
struct AllowFlags(SkillSettings);

impl Args for AllowFlags {
    fn augment_args(command: Command) -> Command {
        command.args(GrantKind::ALL.iter().map(|kind| {
            let syntax = kind.syntax();
            let flag = Arg::new(syntax.setting)
                .long(syntax.flag)
                .help(syntax.help)
                .action(ArgAction::Append);
            match syntax.value {
                ValueType::Path => flag.value_name("PATH").value_parser(value_parser!(PathBuf)),
                ValueType::Name(placeholder) => flag.value_name(placeholder),
                ValueType::Switch => flag.action(ArgAction::SetTrue),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for AllowFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self(SkillSettings::default());
        flags.update_from_arg_matches(matches)?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for &kind in GrantKind::ALL {
            let syntax = kind.syntax();
            if syntax.value != ValueType::Switch {
                for value in matches.get_raw(syntax.setting).into_iter().flatten() {
                    self.0.allow(kind, value);
                }
            } else if matches.get_flag(syntax.setting) {
                self.0.allow(kind, "");
            }
        }
        Ok(())
    }
}
