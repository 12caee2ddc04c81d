//! Decides what a server starts ahead of a skill's next call: the program itself, if its manifest asks for that, or
//! else the interpreter of a script.

use std::sync::{Arc, Mutex};

use sandbox_runner::{Action, Call};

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
        if !programs.iter().any(|(_, kept)| Arc::ptr_eq(kept, program)) {
            programs.push((command, Arc::clone(program)));
        }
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
            // This is known before a warm sandbox is taken for it.
            if call("").is_none() {
                return;
            }
            if let Some(kept) = kept {
                kept.keep(command.clone(), &program);
            }
            program.pool.prestart(call).await;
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

/// The runner's call for what is started ahead. `None` if the command turns out not to be a script's.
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
        Some(call)
    } else {
        warm::stand_in(call, root)
    }
}
