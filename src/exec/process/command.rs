//! `sandbox run`: runs any command in a sandbox, with no manifest, schemas or state.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use sandbox_runner::{Access, Call, CallOptions, Ending, Level, Outcome, Pipes, Running, Stream};

use super::environment::{self, environment};
use super::missing::Evidence;
use super::program;
use super::sandboxes::{Protection, Sandboxes};
use super::view::{self, Layout};
use super::workspace;
use crate::base::limits::Limit;
use crate::base::mask::Mask;
use crate::broker::{Egress, Traffic};
use crate::exec::host::Host;
use crate::policy::Grants;
use crate::policy::granted::Granted;
use crate::policy::path::GrantedPath;
use crate::result::{Code, Denied, Failure};
use crate::workspace::{Checkout, Concluded, Workspace};

/// A command, ready for the runner.
pub struct Command {
    pool: Sandboxes,
    layout: Layout,
    argv: Vec<OsString>,
    /// The current folder, if the command may read it. Otherwise the command starts in its home folder.
    cwd: Option<PathBuf>,
    on_terminal: bool,
    egress: Egress,
    checkout: Option<Checkout>,
    pub granted: Granted,
}

impl Command {
    /// `folder` is that of the skill which the command is run for, if there is one.
    pub fn new(
        host: &Host,
        mut argv: Vec<OsString>,
        grants: &Grants,
        folder: Option<&Path>,
        stdio: [Stream; 3],
    ) -> Result<Self, Failure> {
        let mut granted = decide(grants)?;
        let cwd = env::current_dir()
            .ok()
            .filter(|cwd| granted.covers(cwd, Access::Read));
        if let Some(program) = program_path(&mut argv) {
            grant_program(program, &mut granted)?;
        }
        let layout = Layout::new(&granted, folder, host)?;
        Ok(Self {
            cwd,
            ..Self::assemble(host, argv, granted, layout, stdio)?
        })
    }

    /// Like [`Self::new`], for a command that starts in a copy of `workspace`.
    pub async fn in_workspace(
        host: &Host,
        mut argv: Vec<OsString>,
        grants: &Grants,
        folder: Option<&Path>,
        stdio: [Stream; 3],
        workspace: &Workspace,
    ) -> Result<Self, Failure> {
        let mut granted = decide(grants)?;
        if let Some(program) = program_path(&mut argv) {
            match find_in_workspace(Path::new(program), workspace) {
                Some(path) => *program = path.into(),
                None => grant_program(program, &mut granted)?,
            }
        }
        let state_folder = host.home.as_ref().map(|home| &*home.state);
        let timeout = granted.limits.time(Limit::Timeout);
        let (checkout, mount) =
            workspace::check_out(workspace, &granted, host, state_folder, timeout).await?;
        let layout = Layout::with_workspace(&granted, folder, host, Some(mount))?;
        Ok(Self {
            checkout: Some(checkout),
            ..Self::assemble(host, argv, granted, layout, stdio)?
        })
    }

    fn assemble(
        host: &Host,
        argv: Vec<OsString>,
        granted: Granted,
        layout: Layout,
        stdio: [Stream; 3],
    ) -> Result<Self, Failure> {
        let egress = host.broker.prepare_egress(&*host.config()?, &granted, "")?;
        let pool = program::pool(&granted, host, layout.view.clone(), Some(stdio))?;
        let pool = pool.with_workspace(&layout, &granted, host);
        pool.warm();
        Ok(Self {
            egress,
            checkout: None,
            pool,
            layout,
            argv,
            cwd: None,
            on_terminal: stdio.contains(&Stream::Terminal),
            granted,
        })
    }

    pub async fn start(&self) -> Result<(Running, Pipes, Protection), Failure> {
        let timeout = self.granted.limits.time(Limit::Timeout);
        let call = |root: &str| {
            let mut env = environment(&self.granted, &self.layout, &BTreeMap::new(), root);
            if self.on_terminal
                && let Some(terminal) = env::var_os("TERM")
            {
                env.insert("TERM".into(), terminal);
            }
            if self.layout.view.get(Path::new(view::FOLDER)).is_some() {
                env.insert("SKILL_DIR".into(), [root, view::FOLDER].concat().into());
            }
            env.extend(self.egress.env.clone());
            let mut argv = self.argv.clone();
            let mut cwd = self
                .cwd
                .clone()
                .unwrap_or_else(|| [root, self.layout.home].concat().into());
            if let Some(mount) = &self.layout.workspace {
                argv = argv
                    .into_iter()
                    .map(|word| mount.rebase(root, word))
                    .collect();
                cwd = mount.path(root).into();
            }
            Ok(Call {
                argv,
                env: env.into_iter().collect(),
                cwd: cwd.into(),
                files: environment::files(root),
                timeout,
                capture: None,
            })
        };
        let options = CallOptions {
            device_timeout: timeout,
            ..CallOptions::default()
        };
        let (running, mut pipes, protection) = self.pool.start(options, Vec::new(), call).await?;
        self.egress.open(&mut pipes);
        Ok((running, pipes, protection))
    }

    /// Hides the secrets that the command is given.
    pub fn mask(&self) -> &Mask {
        &self.egress.mask
    }

    pub async fn traffic(&self, ending: &Ending, stop: impl Future) -> Option<Traffic> {
        self.egress.close(*ending == Ending::Exited(0), stop).await
    }

    /// What shows why the command failed. `log` is the end of its output, unless that went to a terminal.
    pub fn evidence<'a>(
        &'a self,
        outcome: &'a Outcome,
        level: Level,
        log: Option<&'a str>,
    ) -> Evidence<'a> {
        Evidence {
            outcome,
            level,
            granted: &self.granted,
            layout: &self.layout,
            log,
            argv: &self.argv,
            cwd: match &self.layout.workspace {
                Some(mount) => Some(mount.workspace.canonical.clone()),
                None => env::current_dir().ok(),
            },
        }
    }

    /// The workspace's paths that the command could not read.
    pub fn withheld(&self) -> Vec<Denied> {
        let mount = self.layout.workspace.as_ref();
        mount.map(|mount| mount.withheld("")).unwrap_or_default()
    }

    /// Keeps the changes to the workspace under `execution_id`, and applies them if the command has succeeded. Call
    /// this only if its processes are known to be gone. This blocks.
    pub fn conclude(
        &mut self,
        execution_id: &str,
        has_succeeded: bool,
    ) -> Option<Result<Concluded, Failure>> {
        let max_growth = self.granted.limits.amount(Limit::DiskGrowth);
        let finished = self
            .checkout
            .take()?
            .finish(execution_id, &self.egress.mask, max_growth);
        Some(finished.map(|changes| changes.conclude(has_succeeded)))
    }
}

/// A command has no limit on its time or its output, unless a flag sets one.
fn decide(grants: &Grants) -> Result<Granted, Failure> {
    let mut granted = grants.decide_without_manifest()?;
    if granted.state {
        return Err(
            Code::INVALID_CONFIG.because("`run` keeps no state; grant a folder with --allow-write")
        );
    }
    for limit in [Limit::Timeout, Limit::Cpu, Limit::Output] {
        if !grants.sets(limit) {
            granted.limits.remove(limit);
        }
    }
    Ok(granted)
}

/// The program, if it is named by a path.
fn program_path(argv: &mut [OsString]) -> Option<&mut OsString> {
    argv.first_mut()
        .filter(|program| program.as_bytes().contains(&b'/'))
}

/// The path of a program that is in the workspace. A relative path is tried from there first, where it would start.
fn find_in_workspace(program: &Path, workspace: &Workspace) -> Option<PathBuf> {
    let from = |path: PathBuf| {
        let path = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        (path.starts_with(workspace.path()) && path.is_file()).then_some(path)
    };
    from(workspace.path().join(program)).or_else(|| from(std::path::absolute(program).ok()?))
}

/// Grants read access to a program that the operator named by its path. Only that file is exposed, not its folder.
fn grant_program(program: &mut OsString, granted: &mut Granted) -> Result<(), Failure> {
    let path = Path::new(program);
    let cannot_start = |reason: String| {
        Code::START_FAILED.because(format!("cannot start {}: {reason}", path.display()))
    };
    let mut file =
        GrantedPath::new(path, Access::Read).map_err(|error| cannot_start(error.to_string()))?;
    if !file.canonical.is_file() {
        return Err(cannot_start("it is not a file".into()));
    }
    // A venv's python is a symlink, and finds its venv from the path that it was started by. So `..` is resolved in the
    // folder only, and the file name is kept.
    if file
        .named
        .components()
        .any(|part| part == Component::ParentDir)
        && let (Some(folder), Some(name)) = (file.named.parent(), file.named.file_name())
    {
        file.named = folder
            .canonicalize()
            .map_err(|error| cannot_start(error.to_string()))?
            .join(name);
    }
    *program = file.named.clone().into();
    if !file.is_in(&granted.system) {
        granted.paths.push(file);
    }
    Ok(())
}
