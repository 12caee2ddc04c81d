//! The command line: arguments and printing. Not part of the library's API.

mod doctor;
mod exec;
mod grants;
mod health;
mod relay;
mod run;
mod signals;
mod table;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use sandbox_runner::Runner;

use crate::failure::{Code, Failure};
use crate::text::printable;

/// Run a skill that nobody vouches for: one call, one confined process, one JSON result.
#[derive(Parser)]
#[command(name = "sandbox", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Call a skill, and print the result as JSON
    Exec(exec::Exec),
    /// Run any command in a sandbox
    Run(run::Run),
    /// List the skills that have run and their health, or reset one
    Health(health::Health),
    /// Say what this host can enforce, and how to get the rest
    Doctor(doctor::Doctor),
}

/// The whole of the `sandbox` program.
pub fn main() -> ExitCode {
    // These commands make one call, whose namespaces take longer than anything else here.
    let name = std::env::args_os().nth(1).unwrap_or_default();
    let runner = if name == "exec" || name == "run" {
        Runner::fork()
    } else {
        Runner::new()
    };
    let code = match Cli::try_parse().map(|cli| cli.command) {
        Ok(Command::Exec(exec)) => exec.main(runner),
        Ok(Command::Run(run)) => run.main(&runner),
        Ok(Command::Health(health)) => health
            .main()
            .map_or_else(|failure| complain(&failure), |()| 0),
        Ok(Command::Doctor(doctor)) => doctor.main(&runner),
        Err(error) => {
            let _ = error.print();
            // Under `run`, every other exit code is the program's.
            if name == "run" && error.use_stderr() {
                run::OUR_FAILURE
            } else {
                error.exit_code() as u8
            }
        }
    };
    code.into()
}

/// Tells a person of a failure, and returns its exit code.
fn complain(failure: &Failure) -> u8 {
    say(&format!("sandbox: {failure}"));
    if let Some(suggestion) = &failure.suggestion {
        say(&format!("  {suggestion}"));
    }
    failure.exit_code()
}

/// One line on stderr, which may be closed, and may quote a skill.
fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

fn runtime() -> Result<tokio::runtime::Runtime, Failure> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(internal)
}

fn internal(error: io::Error) -> Failure {
    Code::INTERNAL.because(error.to_string())
}
