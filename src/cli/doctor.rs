//! `sandbox doctor`. The probe is the real thing: a whole sandbox is built, and a program runs in it.

use std::fs;
use std::io::{self, IsTerminal};

use clap::Args;
use sandbox_runner::{Capture, Ending, Runner, Stream, landlock_abi};
use serde::Serialize;

use super::{runtime, table};
use crate::call::command::Command;
use crate::call::verdict;
use crate::failure::{Code, Failure};
use crate::home::Home;
use crate::store::{self, Store};
use crate::{Grants, Isolation, json};

const EXAMPLES: &str = "\
Examples:
  sandbox doctor
  sandbox doctor --json

It exits with 2 if no skill can run on this host.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Doctor {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    /// Absent if no skill can run here.
    #[serde(skip_serializing_if = "Option::is_none")]
    isolation: Option<Isolation>,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    ok: bool,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
}

impl Check {
    fn passed(name: &'static str, detail: impl Into<String>) -> Self {
        Self {
            name,
            ok: true,
            detail: detail.into(),
            remedy: None,
        }
    }

    fn failed(name: &'static str, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            name,
            ok: false,
            detail: detail.into(),
            remedy: Some(remedy.into()),
        }
    }
}

impl Doctor {
    pub fn main(self, runner: &Runner) -> u8 {
        let probed = probe(runner);
        let checks = vec![isolation(&probed), landlock(landlock_abi()), state()];
        let report = Report {
            isolation: probed.as_ref().ok().cloned(),
            checks,
        };
        let _ = if self.json {
            json::print(io::stdout(), &report, io::stdout().is_terminal())
        } else {
            print(report)
        };
        probed.map_or_else(|failure| failure.exit_code(), |_| 0)
    }
}

fn print(report: Report) -> io::Result<()> {
    table::print(report.checks.into_iter().flat_map(|check| {
        let line = [
            check.name.into(),
            if check.ok { "yes" } else { "no" }.into(),
            check.detail,
        ];
        std::iter::once(line).chain(
            check
                .remedy
                .map(|remedy| [String::new(), String::new(), remedy]),
        )
    }))
}

fn probe(runner: &Runner) -> Result<Isolation, Failure> {
    let grants = Grants::new().limit("timeout", "10s");
    let command = Command::new(vec!["true".into()], &grants, [Stream::Pipe; 3])?;
    let run = async {
        let (running, pipes) = runner.open(&command.spec)?.start(&command.call).await?;
        running
            .exchange(
                pipes,
                Capture {
                    stdin: b"",
                    stdout: 0,
                    stderr: 0,
                },
                std::future::pending(),
            )
            .await
    };
    let outcome = runtime()?
        .block_on(run)
        .map_err(verdict::not_run)?
        .0
        .outcome;
    match outcome.ending {
        Ending::Exited(0) => Ok(Isolation::new(outcome.isolation)),
        ending => {
            Err(Code::START_FAILED.because(format!("`true` failed in a sandbox: {ending:?}")))
        }
    }
}

fn isolation(probed: &Result<Isolation, Failure>) -> Check {
    match probed {
        Ok(Isolation {
            level,
            layers,
            memory,
            ..
        }) => Check::passed(
            "isolation",
            format!("{level}: {}; memory by {memory}", layers.join(", ")),
        ),
        Err(failure) if failure.is(Code::ISOLATION_UNAVAILABLE) => {
            let setting = |name: &str| {
                fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()
            };
            Check::failed("isolation", &failure.message, namespace_remedy(setting))
        }
        Err(failure) => Check::failed(
            "isolation",
            &failure.message,
            "This is not a missing feature: try again, and report it if it stays.",
        ),
    }
}

fn namespace_remedy(setting: impl Fn(&str) -> Option<String>) -> String {
    let switches = [
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("user.max_user_namespaces", "0", "15000"),
        ("user.max_net_namespaces", "0", "15000"),
    ];
    match switches.into_iter().find(|(name, off, _)| setting(name).is_some_and(|value| value.trim() == *off)) {
        Some((name, _, on)) => format!("This host restricts namespaces. As root: sysctl -w {name}={on}"),
        None => "It takes Linux 5.14 or later, with user namespaces. In Docker, add --security-opt \
                 seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined"
            .into(),
    }
}

fn landlock(abi: Option<u32>) -> Check {
    match abi {
        Some(abi @ 9..) => Check::passed("landlock", format!("ABI {abi}")),
        Some(abi @ 2..) => {
            let detail =
                "before ABI 9, a program with a granted path gets Unix sockets only as pairs";
            Check::passed("landlock", format!("ABI {abi}; {detail}"))
        }
        _ => Check::failed(
            "landlock",
            "mounts alone guard the files, and a FIFO in a read-only folder can be written",
            "It takes Linux 5.19 or later, with landlock in the lsm= list of the kernel's command line.",
        ),
    }
}

fn state() -> Check {
    let store = Home::find()
        .map(|home| Store::new(home.state))
        .ok_or_else(store::homeless);
    match store.and_then(|store| store.check().map(|()| store)) {
        Ok(store) => Check::passed("state", store.folder().to_string_lossy()),
        Err(failure) => Check::failed(
            "state",
            failure.message,
            failure.suggestion.unwrap_or_default(),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_names_the_switch_that_is_off() {
        let ubuntu = |name: &str| {
            Some(
                if name.contains("max") {
                    "9000\n"
                } else {
                    "1\n"
                }
                .into(),
            )
        };
        assert!(
            namespace_remedy(ubuntu).ends_with("kernel.apparmor_restrict_unprivileged_userns=0")
        );
        assert!(namespace_remedy(|_| None).contains("Docker"));
    }
}
