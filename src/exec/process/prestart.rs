//! Decides what a server starts ahead of a skill's next call: the program itself, if its manifest asks for that, or
//! else the interpreter of a script.

use std::sync::{Arc, Mutex};

use sandbox_runner::{Access, Action, Call};

use super::attempt::egress;
use super::invocation::Invocation;
use super::program::Program;
use super::warm;
use super::workspace::Mount;
use crate::base::sync::lock;
use crate::broker::Egress;
use crate::exec::attempt::{Attempt, Prestart};
use crate::exec::definition::Definition;
use crate::exec::transcript::STDERR_WINDOW;

/// For each skill. A caller can spell one script's command in any number of ways.
const MAX_WORKSPACE_PROGRAMS: usize = 8;

/// The programs that have an interpreter waiting for a workspace, each with its [`script_command`].
#[derive(Default)]
pub struct WorkspacePrograms(Mutex<Vec<(Option<String>, Arc<Program>)>>);

impl WorkspacePrograms {
    pub fn find(&self, attempt: &Attempt, mount: &Mount) -> Option<Arc<Program>> {
        let command = script_command(attempt);
        let programs = lock(&self.0);
        let found = programs.iter().find(|(its_command, program)| {
            *its_command == command && program.layout.workspace.as_ref() == Some(mount)
        });
        found.map(|(_, program)| Arc::clone(program))
    }

    fn keep(&self, command: Option<String>, program: &Arc<Program>) {
        let mut programs = lock(&self.0);
        programs.retain(|(_, kept)| !Arc::ptr_eq(kept, program));
        programs.push((command, Arc::clone(program)));
        let surplus = programs.len().saturating_sub(MAX_WORKSPACE_PROGRAMS);
        let oldest = Vec::from_iter(programs.drain(..surplus));
        // Closing a sandbox can block.
        drop(programs);
        drop(oldest);
    }

    /// Drops the programs that no call has needed since the last time. Returns whether any is left.
    pub fn shrink(&self) -> bool {
        let mut left = std::mem::take(&mut *lock(&self.0));
        left.retain(|(_, program)| program.pool.shrink() || Arc::strong_count(program) > 1);
        let mut programs = lock(&self.0);
        programs.append(&mut left);
        !programs.is_empty()
    }
}

/// What starts `program` for another call like `attempt`. A program in a workspace must then be `kept`.
pub fn after(
    attempt: &Attempt,
    program: Arc<Program>,
    kept: Option<Arc<WorkspacePrograms>>,
) -> Option<Prestart> {
    let command = script_command(attempt);
    if !program.is_prestarted {
        let is_script = match &program.start {
            _ if attempt.skill.manifest().is_callers_code => command.is_some(),
            Ok(words) => warm::is_interpreter(&words[0]),
            Err(_) => false,
        };
        // An interpreter falls back to a cold start by executing the command. A call with host files has a sandbox of
        // its own, and so has taken no waiting one.
        let can_execute = attempt.skill.granted.syscalls.get("execve") == Action::Allow;
        if !is_script || !can_execute || !attempt.input.files.host.is_empty() {
            return None;
        }
    }
    let skill = Arc::clone(attempt.skill);
    Some(Box::new(move |host| {
        Box::pin(async move {
            // The next call reports a secret or a client that is missing.
            let Ok(egress) = egress(&host, &skill) else {
                return;
            };
            let call = |root: &str| call(&program, &skill, &egress, command.as_deref(), root);
            let kind = match program.is_prestarted {
                true => sandbox_runner::Prestart::Program,
                false => sandbox_runner::Prestart::StandIn,
            };
            // Whether there is a call is known before a warm sandbox is taken for it.
            if call("").is_some()
                && program.pool.prestart(kind, call).await
                && let Some(kept) = kept
            {
                kept.keep(command, &program);
            }
        })
    }))
}

/// If the call's shell command only runs one of the skill's scripts, that command without the script's arguments.
fn script_command(attempt: &Attempt) -> Option<String> {
    if !attempt.skill.manifest().is_callers_code {
        return None;
    }
    let command = attempt.input.document.root().get("command")?.text();
    warm::script_command(&command, &attempt.skill.source.folder)
}

/// The runner's call for what is started ahead. `None` if the command turns out not to be a script that can wait.
fn call(
    program: &Program,
    skill: &Definition,
    egress: &Egress,
    command: Option<&str>,
    root: &str,
) -> Option<Call> {
    let mut arguments = Invocation::leading_arguments(skill, root, program.own_files(skill, root));
    arguments.extend(command.map(|command| command.to_owned().into()));
    let mut call = program.call(skill, &arguments, egress, root);
    call.capture.as_mut()?.live_stderr = Some(STDERR_WINDOW);
    if program.is_prestarted {
        return Some(call);
    }
    let granted = &skill.granted;
    let workspace = program
        .layout
        .workspace
        .iter()
        .map(|mount| &mount.workspace);
    let writable = granted
        .paths
        .iter()
        .chain(workspace)
        .filter(|path| path.access == Access::Write);
    let covered = Vec::from_iter(writable.flat_map(|path| [&*path.named, &*path.canonical]));
    let interpreters = granted
        .packages
        .iter()
        .flat_map(|packages| &packages.interpreters);
    let runtimes = granted
        .paths
        .iter()
        .filter(|path| path.is_runtime)
        .chain(interpreters);
    let runtimes = Vec::from_iter(runtimes.map(|path| &*path.canonical));
    if !warm::starts_without(&call, &covered, &runtimes) {
        return None;
    }
    warm::stand_in(call, root)
}
