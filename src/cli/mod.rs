//! The command line: arguments and printing. Not part of the library's API.

mod audit;
mod catalogue;
mod check;
mod doctor;
mod eval;
mod exec;
mod explain;
mod grants;
mod health;
mod import;
mod init;
#[cfg(feature = "oci")]
mod oci;
mod publish;
mod relay;
mod run;
mod search;
mod serve;
mod signals;
#[cfg(feature = "postgres")]
mod store;
mod table;
mod target;
mod terminal;
mod test;
mod token;
mod versions;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use sandbox_runner::Runner;

use crate::base::text::printable;
use crate::base::units::Unit;
use crate::result::{Code, Failure};

const EXAMPLES: &str = "\
Examples:
  sandbox import ./downloaded-skill      Write manifests for a SKILL.md folder's scripts
  sandbox check ./downloaded-skill       See what it asks of this host
  sandbox exec ./greet --input '{\"name\": \"Ada\"}'
  sandbox run --allow-read . -- sh ./untrusted.sh
  sandbox init ./my-skill && sandbox test ./my-skill
  sandbox publish ./my-skill && sandbox exec my-skill && sandbox audit

`sandbox COMMAND --help` has more.";

const COMPLETION_EXAMPLES: &str = "\
Examples:
  sandbox completions bash > ~/.local/share/bash-completion/completions/sandbox
  sandbox completions fish > ~/.config/fish/completions/sandbox.fish";

/// Run a skill that nobody vouches for: one call, one confined process, one JSON result.
#[derive(Parser)]
#[command(name = "sandbox", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// Deferred, so that a call builds no other command's flags.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Call a skill, and print the result as JSON
    Exec(exec::Exec),
    /// Run any command in a sandbox
    Run(run::Run),
    /// Serve skills over HTTP and MCP, with a page for people
    Serve(serve::Serve),
    /// Serve skills as MCP tools, over stdin and stdout
    Mcp(serve::Mcp),
    /// Run the jobs that servers have taken
    #[cfg(feature = "redis")]
    Worker(serve::Worker),
    /// Write a manifest for each script of a SKILL.md folder
    Import(import::Import),
    /// Start a new skill, with tests
    Init(init::Init),
    /// Find a skill's mistakes and say what it asks of the host, without running it
    Check(check::Check),
    /// Run a skill's test cases
    Test(test::Test),
    /// Store a version of a skill, with its grants, to be called by its id
    Publish(publish::Publish),
    /// Put a skill in an OCI registry
    #[cfg(feature = "oci")]
    Push(oci::Push),
    /// Get a skill from an OCI registry, into a new folder
    #[cfg(feature = "oci")]
    Pull(oci::Pull),
    /// List the published skills
    List(catalogue::List),
    /// Say what there is to know of a published skill
    Show(catalogue::Show),
    /// Find the published skills that fit a request
    Search(search::Search),
    /// Write the catalogue, as Markdown or as tool definitions
    Catalog(search::Catalog),
    /// Measure how well a set of queries finds its skills
    Eval(eval::Eval),
    /// Give a version a share of the calls to the stable one
    Canary(versions::Canary),
    /// Make a version the stable one
    Promote(versions::Promote),
    /// Withdraw the canary, or else go back to the stable version before
    Rollback(versions::Rollback),
    /// Keep a version for those who name it exactly, and for nobody else
    Deprecate(versions::Deprecate),
    /// Delete a version and its files
    Remove(versions::Remove),
    /// Make, list and revoke callers' tokens
    Token(token::Token),
    /// Say who called what, and check that nobody has changed that
    Audit(audit::Audit),
    /// Print the attempts and stderr of a call or a trace, as JSON lines
    Logs(audit::Logs),
    /// List the skills that have run and their health; probe or reset one
    Health(health::Health),
    /// Move the store from SQLite to PostgreSQL
    #[cfg(feature = "postgres")]
    Store(store::Store),
    /// Say what this host can enforce, and how to get the rest
    Doctor(doctor::Doctor),
    /// Print a shell's completion script
    #[command(after_help = COMPLETION_EXAMPLES)]
    Completions { shell: Shell },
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
        Ok(Command::Run(run)) => run.main(runner),
        Ok(Command::Serve(serve)) => finish(serve.main()),
        Ok(Command::Mcp(mcp)) => finish(mcp.main()),
        #[cfg(feature = "redis")]
        Ok(Command::Worker(worker)) => finish(worker.main()),
        #[cfg(feature = "oci")]
        Ok(Command::Push(push)) => finish(push.main()),
        #[cfg(feature = "oci")]
        Ok(Command::Pull(pull)) => finish(pull.main()),
        #[cfg(feature = "postgres")]
        Ok(Command::Store(store)) => finish(store.main()),
        Ok(Command::Import(import)) => finish(import.main()),
        Ok(Command::Init(init)) => finish(init.main()),
        Ok(Command::Check(check)) => check.main().unwrap_or_else(|failure| complain(&failure)),
        Ok(Command::Test(test)) => test.main().unwrap_or_else(|failure| complain(&failure)),
        Ok(Command::Publish(publish)) => {
            publish.main().unwrap_or_else(|failure| complain(&failure))
        }
        Ok(Command::List(list)) => finish(list.main()),
        Ok(Command::Show(show)) => finish(show.main()),
        Ok(Command::Search(search)) => finish(search.main()),
        Ok(Command::Catalog(catalog)) => finish(catalog.main()),
        Ok(Command::Eval(eval)) => eval.main().unwrap_or_else(|failure| complain(&failure)),
        Ok(Command::Canary(canary)) => finish(canary.main()),
        Ok(Command::Promote(promote)) => finish(promote.main()),
        Ok(Command::Rollback(rollback)) => finish(rollback.main()),
        Ok(Command::Deprecate(deprecate)) => finish(deprecate.main()),
        Ok(Command::Remove(remove)) => finish(remove.main()),
        Ok(Command::Token(token)) => finish(token.main()),
        Ok(Command::Audit(audit)) => finish(audit.main()),
        Ok(Command::Logs(logs)) => finish(logs.main()),
        Ok(Command::Health(health)) => health.main().unwrap_or_else(|failure| complain(&failure)),
        Ok(Command::Completions { shell }) => finish(completions(shell)),
        Ok(Command::Doctor(doctor)) => doctor.main(runner),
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

fn completions(shell: Shell) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sandbox", &mut script);
    io::stdout().write_all(&script).map_err(internal)
}

fn finish(done: Result<(), Failure>) -> u8 {
    done.map_or_else(|failure| complain(&failure), |()| 0)
}

/// Tells a person of a failure, and returns its exit code.
fn complain(failure: &Failure) -> u8 {
    explain::failure(failure, &[]);
    failure.exit_code()
}

/// One line on stderr, which may be closed, and may quote a skill.
fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

/// The same, on stdout.
fn show(line: &str) {
    let _ = writeln!(io::stdout(), "{}", printable(line));
}

/// It is never dropped, as that would wait for the lookup of a name that nobody wants any more.
fn runtime() -> Result<&'static tokio::runtime::Runtime, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    Ok(Box::leak(Box::new(runtime.map_err(internal)?)))
}

/// A reader that has had enough is no failure.
fn printed(done: io::Result<()>) -> Result<(), Failure> {
    done.or_else(|error| {
        (error.kind() == io::ErrorKind::BrokenPipe)
            .then_some(())
            .ok_or_else(|| internal(error))
    })
}

fn period(written: &str) -> Result<Duration, String> {
    let millis = Unit::Time.parse(written)?;
    (millis > 0)
        .then(|| Duration::from_millis(millis))
        .ok_or_else(|| "it must be at least 1ms".into())
}

fn internal(error: io::Error) -> Failure {
    Code::INTERNAL.because(error.to_string())
}
