//! The command line: arguments and printing. Not part of the library's API.

mod add;
mod audit;
mod callee;
mod catalog;
mod check;
mod client;
mod connect;
mod doctor;
mod eval;
mod exec;
mod explain;
mod grant;
mod grants;
mod health;
mod import;
mod init;
mod installing;
mod lock;
#[cfg(feature = "oci")]
mod oci;
mod output;
mod pack;
mod period;
mod prompt;
mod publish;
mod relay;
mod run;
mod runtime;
mod search;
mod secret;
mod serve;
mod signals;
#[cfg(feature = "postgres")]
mod store;
mod table;
mod target;
mod terminal;
mod test;
mod token;
mod verify;
mod versions;
mod workspace;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use sandbox_runner::Runner;

use crate::result::Failure;

const EXAMPLES: &str = "\
Examples:
  sandbox add OWNER/REPO                 Add a collection of skills, with their packages
  sandbox mcp --workspace .              Let an agent use them in this project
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
    /// Add `sandbox mcp` to an agent's settings for this project
    Connect(connect::Connect),
    /// Run the jobs that servers have taken
    #[cfg(feature = "redis")]
    Worker(serve::Worker),
    /// Add the skills of a folder, a git repository or an OCI registry, with their packages
    Add(add::Add),
    /// Show how added skills have changed in their sources, and take the changes
    Update(add::Update),
    /// Print a lock file of the added skills and their packages
    Lock(lock::Lock),
    /// Make the added skills match a lock file
    Sync(lock::Sync),
    /// Give an added or published skill more, or take it away
    Grant(grant::Grant),
    /// Show what a call changed in its workspace
    Diff(workspace::Diff),
    /// Apply the changes that a dry run or a failed call left aside
    Apply(workspace::Apply),
    /// Take back what a call changed in its workspace
    Undo(workspace::Undo),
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
    /// Write a skill to one signed file, which `publish` and `add` take
    Pack(pack::Pack),
    /// Put a skill in an OCI registry
    #[cfg(feature = "oci")]
    Push(oci::Push),
    /// Get a skill from an OCI registry, into a new folder
    #[cfg(feature = "oci")]
    Pull(oci::Pull),
    /// List the published skills
    List(catalog::List),
    /// Say what there is to know of a published skill
    Show(catalog::Show),
    /// Find the published skills that fit a request
    Search(search::Search),
    /// Write the catalog, as Markdown or as tool definitions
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
    /// Add, list and remove the APIs that skills can call without seeing a key
    Client(client::Client),
    /// Store, list and remove secrets
    Secret(secret::Secret),
    /// Make, list and revoke callers' tokens
    Token(token::Token),
    /// Say who called what, and check that nobody has changed that
    Audit(audit::Audit),
    /// Print the attempts and stderr of a call or a trace, as JSON lines
    Logs(audit::Logs),
    /// List the skills that have run and their health; probe or reset one
    Health(health::Health),
    /// Check the store, the audit log and each published file
    Verify(verify::Verify),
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
    // These commands make one call, and creating its namespaces is the slowest step, so the runner starts on that
    // first.
    let name = std::env::args_os().nth(1).unwrap_or_default();
    let runner = if name == "exec" || name == "run" {
        Runner::fork()
    } else {
        Runner::new()
    };
    let code = match Cli::try_parse() {
        Ok(cli) => cli
            .command
            .run(runner)
            .unwrap_or_else(|failure| explain::fail(&failure)),
        Err(error) => {
            if let (Err(lost), false) = (error.print(), error.use_stderr()) {
                output::set_lost(lost);
            }
            // Under `run`, every other exit code is the program's.
            if name == "run" && error.use_stderr() {
                run::OUR_FAILURE
            } else {
                error.exit_code() as u8
            }
        }
    };
    if name == "run" {
        output::exit_code_of_program(code).into()
    } else {
        output::exit_code(code).into()
    }
}

impl Command {
    /// Returns the exit code.
    fn run(self, runner: Runner) -> Result<u8, Failure> {
        workspace::recover();
        match self {
            Self::Exec(exec) => Ok(exec.main(runner)),
            Self::Run(run) => Ok(run.main(runner)),
            Self::Serve(serve) => serve.main().map(|()| 0),
            Self::Mcp(mcp) => mcp.main().map(|()| 0),
            #[cfg(feature = "redis")]
            Self::Worker(worker) => worker.main().map(|()| 0),
            Self::Add(add) => add.main(),
            Self::Update(update) => update.main(),
            Self::Lock(lock) => lock.main().map(|()| 0),
            Self::Sync(sync) => sync.main(),
            Self::Grant(grant) => grant.main().map(|()| 0),
            Self::Diff(diff) => diff.main().map(|()| 0),
            Self::Apply(apply) => apply.main().map(|()| 0),
            Self::Undo(undo) => undo.main().map(|()| 0),
            Self::Import(import) => import.main().map(|()| 0),
            Self::Init(init) => init.main().map(|()| 0),
            Self::Check(check) => check.main(),
            Self::Test(test) => test.main(),
            Self::Publish(publish) => publish.main(),
            Self::Pack(pack) => pack.main().map(|()| 0),
            #[cfg(feature = "oci")]
            Self::Push(push) => push.main().map(|()| 0),
            #[cfg(feature = "oci")]
            Self::Pull(pull) => pull.main().map(|()| 0),
            Self::List(list) => list.main().map(|()| 0),
            Self::Show(show) => show.main().map(|()| 0),
            Self::Search(search) => search.main().map(|()| 0),
            Self::Catalog(catalog) => catalog.main().map(|()| 0),
            Self::Eval(eval) => eval.main(),
            Self::Canary(canary) => canary.main().map(|()| 0),
            Self::Promote(promote) => promote.main().map(|()| 0),
            Self::Rollback(rollback) => rollback.main().map(|()| 0),
            Self::Deprecate(deprecate) => deprecate.main().map(|()| 0),
            Self::Remove(remove) => remove.main().map(|()| 0),
            Self::Connect(connect) => connect.main().map(|()| 0),
            Self::Client(client) => client.main().map(|()| 0),
            Self::Secret(secret) => secret.main().map(|()| 0),
            Self::Token(token) => token.main().map(|()| 0),
            Self::Audit(audit) => audit.main().map(|()| 0),
            Self::Logs(logs) => logs.main().map(|()| 0),
            Self::Health(health) => health.main(),
            Self::Verify(verify) => verify.main(),
            #[cfg(feature = "postgres")]
            Self::Store(store) => store.main().map(|()| 0),
            Self::Doctor(doctor) => Ok(doctor.main(runner)),
            Self::Completions { shell } => Ok(completions(shell)),
        }
    }
}

fn completions(shell: Shell) -> u8 {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sandbox", &mut script);
    output::print(&String::from_utf8_lossy(&script));
    0
}
