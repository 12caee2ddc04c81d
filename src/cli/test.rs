//! `sandbox test`.

use std::path::PathBuf;

use clap::Args;
use tokio::runtime::Runtime;

use super::explain;
use super::grants::GrantFlags;
use super::output::{internal, print_line};
use super::runtime::runtime;
use super::signals::Signals;
use super::target::{self, TokenFlag};
use crate::author::cases;
use crate::author::generate::Generator;
use crate::base::text;
use crate::pipeline::Request;
use crate::pipeline::{self, Storage, Supervisor, Target};
use crate::registry::Skill;
use crate::result::{CallResult, Code, Failure, Source};

/// How many generated inputs in a row the schema may refuse before the generator gives up.
const MAX_TRIES: usize = 200;

const EXAMPLES: &str = r#"Examples:
  sandbox test ./greet
  sandbox test ./greet --generate 100 --seed 7

The cases of skill.toml or flow.yaml are in tests.toml beside it, and those of NAME.skill.toml or NAME.yaml
in NAME.tests.toml:
  [[case]]
  input = { name = "Ada" }
  payload = "Hello, Ada"

Exit codes: 0 all passed, 1 one failed, 2 the skill or its cases would not load, or there are none."#;

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Test {
    /// The path of a manifest or of a folder of them, or a published id
    skill: PathBuf,
    /// Also try this many inputs made from the schema; each must get a payload or the skill's own error
    #[arg(long, value_name = "N", default_value_t = 0)]
    generate: u32,
    /// Picks the generated inputs
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Confirm each call, for a skill that asks for that
    #[arg(long)]
    confirm: bool,
    #[command(flatten)]
    token: TokenFlag,
    #[command(flatten)]
    grants: GrantFlags,
}

impl Test {
    pub fn main(self) -> Result<u8, Failure> {
        let grants = self.grants.into();
        // With no state, no case counts for or against the skill's health.
        let mut run = TestRun {
            supervisor: target::supervisor(Storage::Nothing),
            runtime: runtime()?,
            signals: Signals::catch().map_err(internal)?,
            confirm: self.confirm,
            passed: 0,
            failed: 0,
        };
        for opened in target::sources(&self.skill, &grants, &self.token)? {
            let (source, grants) = opened?;
            let calls_others =
                source.plan.is_some() || source.manifest.needs.skills().next().is_some();
            run.supervisor = if calls_others && !source.manifest.needs.all_skills().is_empty() {
                target::supervisor(Storage::PublishedOnly)
            } else {
                target::supervisor(Storage::Nothing)
            };
            let skill = Skill::load(source, &grants, &run.supervisor.host)?;
            for case in cases::read(&skill.definition.source)? {
                let result = run.call(&skill, case.input.clone())?;
                run.report(&skill, &case.name, case.expected.check(&result), &result);
            }
            run.run_generated(&skill, self.generate, self.seed)?;
        }
        if run.passed + run.failed == 0 {
            let failure = Code::INVALID_MANIFEST
                .because(format!("{} has no test case", self.skill.display()));
            return Err(failure
                .suggest("`sandbox test --help` shows how to write one. Or pass --generate 20."));
        }
        print_line(&format!("{} passed, {} failed", run.passed, run.failed));
        Ok(u8::from(run.failed > 0))
    }
}

struct TestRun {
    supervisor: Supervisor,
    runtime: &'static Runtime,
    signals: &'static Signals,
    confirm: bool,
    passed: u32,
    failed: u32,
}

impl TestRun {
    /// A signal cancels the call, and then ends the run.
    fn call(&self, skill: &Skill, input: String) -> Result<CallResult, Failure> {
        let request = Request {
            confirm: self.confirm,
            ..Request::from_json(input)
        };
        let result = self.runtime.block_on(pipeline::run_until(
            &self.supervisor,
            Target::Loaded(skill.clone()),
            &request,
            self.signals.wait(),
        ));
        self.signals.check()?;
        Ok(result)
    }

    fn run_generated(&mut self, skill: &Skill, count: u32, seed: u64) -> Result<(), Failure> {
        let mut generator = Generator::new(skill, seed);
        let refused = |result: &CallResult| {
            result
                .error
                .as_ref()
                .is_some_and(|error| error.is(Code::INVALID_INPUT))
        };
        for number in 1..=count {
            let mut tries = 0;
            let (result, input) = loop {
                let input = generator.input().to_string();
                let result = self.call(skill, input.clone())?;
                tries += 1;
                if !refused(&result) || tries == MAX_TRIES {
                    break (result, input);
                }
            };
            let name = format!("generated {number} of seed {seed}");
            let verdict = match &result.error {
                Some(error) if refused(&result) => {
                    let reason = format!(
                        "no valid input came of {MAX_TRIES} tries, so give the schema examples: {error}"
                    );
                    self.report(skill, &name, Err(reason), &result);
                    return Ok(());
                }
                Some(error) if error.source == Source::Sandbox => {
                    Err(format!("{error}; the input was {input}"))
                }
                _ => Ok(()),
            };
            self.report(
                skill,
                &format!("{name}: {}", text::shorten(&input, 60)),
                verdict,
                &result,
            );
        }
        Ok(())
    }

    fn report(
        &mut self,
        skill: &Skill,
        name: &str,
        verdict: Result<(), String>,
        result: &CallResult,
    ) {
        let Err(reason) = verdict else {
            self.passed += 1;
            return print_line(&format!("ok    {}: {name}", skill.id()));
        };
        self.failed += 1;
        print_line(&format!("FAIL  {}: {name}", skill.id()));
        let suggestion = result
            .error
            .as_ref()
            .and_then(|error| error.suggestion.clone());
        for line in [reason]
            .into_iter()
            .chain(explain::facts(result))
            .chain(suggestion)
        {
            print_line(&format!("      {line}"));
        }
    }
}
