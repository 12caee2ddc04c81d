//! Any command in a sandbox, with no manifest, contract or state.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use sandbox_runner::{Access, Call, Spec, Stream};

use crate::failure::{Code, Failure};
use crate::home::Home;
use crate::skill::Grants;
use crate::skill::environment::environment;
use crate::skill::grants::{Granted, GrantedPath};
use crate::skill::limits::Limit;
use crate::skill::view::Layout;

/// A command, ready for the runner.
pub struct Command {
    pub spec: Spec,
    pub call: Call,
    pub granted: Granted,
}

impl Command {
    pub fn new(
        mut argv: Vec<OsString>,
        grants: &Grants,
        stdio: [Stream; 3],
    ) -> Result<Self, Failure> {
        let mut granted = grants.unasked()?;
        for limit in [Limit::Timeout, Limit::Cpu, Limit::Output] {
            if !grants.sets(limit) {
                granted.limits.lift(limit);
            }
        }
        let here = env::current_dir()
            .ok()
            .filter(|here| granted.covers(here, Access::Read));
        if let Some(program) = argv
            .first_mut()
            .filter(|program| program.as_bytes().contains(&b'/'))
        {
            lend_program(program, &mut granted)?;
        }
        let layout = Layout::new(&granted, None, Home::find().as_ref());
        let layout = layout.map_err(|message| Code::INVALID_CONFIG.because(message))?;
        let mut env = environment(&granted, &layout, &BTreeMap::new());
        if stdio.contains(&Stream::Terminal) {
            env.extend(env::var_os("TERM").map(|kind| ("TERM".into(), kind)));
        }
        let call = Call {
            argv,
            env: env.into_iter().collect(),
            cwd: here.map_or_else(|| layout.home.into(), OsString::from),
            timeout: granted.limits.time(Limit::Timeout),
            ..Call::default()
        };
        Ok(Self {
            spec: granted.spec(layout.view, stdio),
            call,
            granted,
        })
    }
}

/// The operator who names a program by its path means that file to run. It is shown, and nothing
/// beside it.
fn lend_program(program: &mut OsString, granted: &mut Granted) -> Result<(), Failure> {
    let path = Path::new(program);
    let missing = |reason: String| {
        Code::START_FAILED.because(format!("cannot start {}: {reason}", path.display()))
    };
    let mut file =
        GrantedPath::new(path, Access::Read).map_err(|error| missing(error.to_string()))?;
    if !file.canonical.is_file() {
        return Err(missing("it is not a file".into()));
    }
    // A venv's python is a symlink, and knows its venv only by the path that it was started under.
    if file
        .named
        .components()
        .any(|part| part == Component::ParentDir)
        && let (Some(folder), Some(name)) = (file.named.parent(), file.named.file_name())
    {
        file.named = folder
            .canonicalize()
            .map_err(|error| missing(error.to_string()))?
            .join(name);
    }
    *program = file.named.clone().into();
    if !file.is_in(&granted.system) {
        granted.paths.push(file);
    }
    Ok(())
}
