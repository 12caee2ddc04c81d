//! The executor operations for a local program.

use super::attempt;
use super::invocation::Invocation;
use super::program::Program;
use crate::exec::attempt::{Attempt, Attempted, Observed, Warmup};
use crate::exec::definition::Definition;
use crate::exec::host::Host;
use crate::exec::input::Input;
use crate::manifest::Source;
use crate::policy::granted::Granted;
use crate::result::{Effect, Failure};

pub struct Process(Program);

impl Process {
    pub fn load(
        source: &Source,
        granted: &Granted,
        host: &Host,
        warmup: Warmup,
    ) -> Result<Self, Failure> {
        let program = Program::new(source, granted, host)?;
        // A call with `--file` gets a sandbox of its own, and would not use this one.
        if warmup == Warmup::Now && source.manifest.input.files.is_empty() {
            program.pool.warm();
        }
        Ok(Self(program))
    }

    pub fn check_input(skill: &Definition, input: &Input) -> Result<(), Failure> {
        Invocation::check(skill, &input.document)
    }

    pub async fn attempt(&self, host: &Host, attempt: Attempt<'_>) -> Attempted {
        let mut observed = Observed::default();
        let ran = attempt::run(&self.0, host, &attempt, &mut observed).await;
        let (effect, output) = match ran {
            Ok(output) => (Effect::of_started(output.as_ref().err()), output),
            Err(not_started) => (Effect::NotStarted, Err(not_started)),
        };
        Attempted {
            effect,
            output,
            observed,
        }
    }

    /// Only a command that takes nothing from the input can be started ahead, and the manifest has been checked for
    /// that.
    pub async fn prestart(&self, host: &Host, skill: &Definition) {
        // The next call reports a secret or a client that is missing.
        let Ok(egress) = attempt::egress(host, skill) else {
            return;
        };
        let call = |root: &str| {
            let arguments = Invocation::constant_arguments(skill, root);
            self.0.call(skill, &arguments, &egress, root)
        };
        self.0.pool.prestart(call).await;
    }

    pub fn shrink(&self) -> bool {
        self.0.pool.shrink()
    }
}
