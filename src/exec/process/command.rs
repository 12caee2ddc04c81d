//! `sandbox run`: runs any command in a sandbox, with no manifest, schemas or state.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use sandbox_runner::{Access, Call, CallOptions, Pipes, Running, Stream};

use super::environment::{self, environment};
use super::program;
use super::sandboxes::{Protection, Sandboxes};
use super::view::{self, Layout};
use crate::base::limits::Limit;
use crate::base::mask::Mask;
use crate::broker::{Egress, Traffic};
use crate::exec::host::Host;
use crate::policy::Grants;
use crate::policy::granted::Granted;
use crate::policy::path::GrantedPath;
use crate::result::{Code, Failure};

/// A command, ready for the runner.
pub struct Command {
    pool: Sandboxes,
    layout: Layout,
    argv: Vec<OsString>,
    /// The current folder, if the command may read it. Otherwise the command starts in its home folder.
    cwd: Option<PathBuf>,
    has_folder: bool,
    on_terminal: bool,
    egress: Egress,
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
        let mut granted = grants.decide_without_manifest()?;
        if granted.state {
            return Err(Code::INVALID_CONFIG
                .because("`run` keeps no state; grant a folder with --allow-write"));
        }
        for limit in [Limit::Timeout, Limit::Cpu, Limit::Output] {
            if !grants.sets(limit) {
                granted.limits.remove(limit);
            }
        }
        let cwd = env::current_dir()
            .ok()
            .filter(|cwd| granted.covers(cwd, Access::Read));
        if let Some(program) = argv
            .first_mut()
            .filter(|program| program.as_bytes().contains(&b'/'))
        {
            grant_program(program, &mut granted)?;
        }
        let layout = Layout::new(&granted, folder, host)?;
        let egress = host.broker.prepare_egress(&*host.config()?, &granted, "")?;
        let pool = program::pool(&granted, host, layout.view.clone(), Some(stdio))?;
        pool.warm();
        Ok(Self {
            egress,
            pool,
            layout,
            argv,
            cwd,
            has_folder: folder.is_some(),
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
            if self.has_folder {
                env.insert("SKILL_DIR".into(), [root, view::FOLDER].concat().into());
            }
            env.extend(self.egress.env.clone());
            Ok(Call {
                argv: self.argv.clone(),
                env: env.into_iter().collect(),
                cwd: self
                    .cwd
                    .clone()
                    .map_or_else(|| [root, self.layout.home].concat().into(), OsString::from),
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

    pub async fn traffic(&self) -> Option<Traffic> {
        self.egress.close().await
    }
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
