//! `sandbox doctor`. It probes the host by building a real sandbox and running a program in it.

use std::fs;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::Args;
use sandbox_runner::{Cgroup, Ending, Level, Runner, Stream, landlock_abi};
use serde::Serialize;

use super::output::print_json;
use super::runtime::runtime;
use super::table;
use crate::config::home::Home;
use crate::exec::Host;
use crate::exec::process::command::Command;
use crate::exec::process::packaged::Packaged;
use crate::exec::process::verdict;
use crate::packages::programs;
use crate::pipeline::{Storage, Supervisor};
use crate::policy::Grants;
use crate::result::{Code, Failure, Isolation};
use crate::store::Store;

const EXAMPLES: &str = "\
Examples:
  sandbox doctor
  sandbox doctor --json

It exits with 2 if no skill can run on this host, or only with --allow-weak-isolation.";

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
    pub fn main(self, runner: Runner) -> u8 {
        let host = Host::new(runner, Home::find());
        let probed = probe(&host);
        let mut checks = vec![isolation(&probed)];
        let exit = if checks[0].ok { 0 } else { 2 };
        checks.extend(namespaces(host.runner.fallback_reason(), probed.is_ok()));
        checks.push(landlock(landlock_abi()));
        checks.extend(
            probed
                .iter()
                .flat_map(|isolation| &isolation.missing)
                .map(|protection| missing(protection)),
        );
        checks.extend([cgroup(&host, probed.as_ref().ok()), state(), packaged()]);
        checks.push(installer("uv", programs::uv()));
        checks.push(installer("npm", programs::npm().map(|npm| npm.script)));
        let report = Report {
            isolation: probed.ok(),
            checks,
        };
        if self.json {
            print_json(&report, io::stdout().is_terminal());
        } else {
            print(report);
        }
        exit
    }
}

fn print(report: Report) {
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

fn probe(host: &Host) -> Result<Isolation, Failure> {
    let grants = Grants::new().limit("timeout", "10s").allow_weak_isolation();
    let command = Command::new(host, vec!["true".into()], &grants, None, [Stream::Pipe; 3])?;
    let finished = runtime()?.block_on(async {
        let (running, _pipes, _) = command.start().await?;
        running
            .wait(std::future::pending())
            .await
            .map_err(verdict::from_runner_error)
    })?;
    match finished.outcome.ending {
        Ending::Exited(0) => Ok(Isolation::new(&finished.isolation)),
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
        }) => {
            let detail = format!("{level}: {}; memory by {memory}", layers.join(", "));
            if level == Level::Weak.name() {
                let remedy = "Turn on namespaces or Landlock. Until then a skill runs only with --allow-weak-isolation, \
                              and can open whatever its user can.";
                return Check::failed("isolation", detail, remedy);
            }
            Check::passed("isolation", detail)
        }
        Err(failure) => Check::failed(
            "isolation",
            &failure.message,
            "It takes Linux 5.14 or later, with seccomp and /proc.",
        ),
    }
}

/// Only adding a skill that has packages needs one.
fn installer(name: &'static str, found: Result<PathBuf, Failure>) -> Check {
    match found {
        Ok(path) => Check::passed(name, path.to_string_lossy()),
        Err(failure) => Check::failed(
            name,
            failure.message,
            failure.suggestion.unwrap_or_default(),
        ),
    }
}

/// `None` if the probe failed before it tried to create namespaces.
fn namespaces(refusal: Option<String>, probed: bool) -> Option<Check> {
    let setting =
        |name: &str| fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok();
    match refusal {
        Some(refusal) => Some(Check::failed(
            "namespaces",
            refusal,
            namespace_remedy(setting),
        )),
        None => probed.then(|| {
            Check::passed(
                "namespaces",
                "user, PID, mount, network, IPC, UTS and cgroup",
            )
        }),
    }
}

fn namespace_remedy(setting: impl Fn(&str) -> Option<String>) -> String {
    let is = |name, off| setting(name).is_some_and(|value| value.trim() == off);
    let switches = [
        ("kernel.unprivileged_userns_clone", "1"),
        ("user.max_user_namespaces", "15000"),
        ("user.max_net_namespaces", "15000"),
    ];
    match switches.into_iter().find(|(name, _)| is(name, "0")) {
        Some((name, on)) => format!("This host restricts namespaces. As root: sysctl -w {name}={on}"),
        None if is("kernel.apparmor_restrict_unprivileged_userns", "1") => {
            "AppArmor restricts them. Install the profile deploy/sandbox.apparmor, as docs/hosts.md shows.".into()
        }
        None => "Docker forbids them unless it is given --security-opt seccomp=unconfined --security-opt \
                 apparmor=unconfined, which weakens the container itself."
            .into(),
    }
}

fn landlock(abi: Option<u32>) -> Check {
    let remedy = "It takes Linux 5.19 or later, built with Landlock, and landlock in the lsm= list of the \
                  kernel's command line. On a Raspberry Pi that is in /boot/firmware/cmdline.txt.";
    match abi {
        Some(abi @ 9..) => Check::passed("landlock", format!("ABI {abi}")),
        Some(abi @ 2..) => {
            let detail =
                "before ABI 9, a program with a granted path gets Unix sockets only as pairs";
            Check::passed("landlock", format!("ABI {abi}; {detail}"))
        }
        Some(_) => Check::failed(
            "landlock",
            "ABI 1 lets no file move between folders, so it is used only without namespaces",
            remedy,
        ),
        None => Check::failed(
            "landlock",
            "this kernel has none, or has it turned off",
            remedy,
        ),
    }
}

/// The failed check for a protection that the probe's result lists as missing.
fn missing(protection: &str) -> Check {
    match protection {
        "proc" => Check::failed(
            "proc",
            "no /proc can be mounted, so a skill gets only the files there that describe the machine",
            "In Docker, add --security-opt systempaths=unconfined.",
        ),
        "seccomp_listener" => Check::failed(
            "listener",
            "the kernel answers each system call alone, so none is named in a result",
            "Whatever started this process holds the one seccomp listener, or forbids it. Run outside that.",
        ),
        _ => Check::failed(
            "user",
            "a skill has root's uid, though none of its capabilities",
            "Start the sandbox as another user, or leave it CAP_SETUID and CAP_SETGID.",
        ),
    }
}

fn cgroup(host: &Host, isolation: Option<&Isolation>) -> Check {
    let delegate = "Use a systemd unit with Delegate=yes, such as deploy/sandbox.service, or set cgroup in config.toml.";
    match host.cgroup() {
        Ok(Some(cgroup)) if isolation.is_some_and(|isolation| isolation.memory != "cgroup") => {
            Check::failed(
                "cgroup",
                format!(
                    "{} has no memory controller, so the watchdog limits memory",
                    cgroup.path().display()
                ),
                "On a Raspberry Pi, add cgroup_enable=memory to /boot/firmware/cmdline.txt, and reboot.",
            )
        }
        Ok(Some(cgroup)) => Check::passed("cgroup", cgroup.path().to_string_lossy()),
        Ok(None) => {
            let unusable = Cgroup::delegated().and_then(|path| Cgroup::at(&path).err());
            let cause = unusable.map_or("none is delegated".into(), |error| error.to_string());
            Check::failed(
                "cgroup",
                format!("{cause}, so the watchdog limits memory"),
                delegate,
            )
        }
        Err(failure) => Check::failed(
            "cgroup",
            failure.message,
            failure.suggestion.unwrap_or(delegate.into()),
        ),
    }
}

fn state() -> Check {
    let supervisor = Supervisor::new(Home::find(), Runner::new(), Storage::Everything);
    let database = supervisor.required_store().map(Store::database);
    match database.and_then(|database| database.check().map(|()| database)) {
        Ok(database) => Check::passed("state", database.to_string()),
        Err(failure) => Check::failed(
            "state",
            failure.message,
            failure.suggestion.unwrap_or_default(),
        ),
    }
}

fn packaged() -> Check {
    match Packaged::check() {
        Ok(cache) => Check::passed("packaged", cache.to_string_lossy()),
        Err(error) => Check::failed(
            "packaged",
            format!("{error}, so programs do not get their files in /etc and /var/lib"),
            "Remove the cause, or grant those files with --allow-read or a policy's system list.",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_names_the_switch_that_is_off() {
        let with = |key: &'static str, value: &'static str| {
            namespace_remedy(move |name| name.ends_with(key).then(|| value.into()))
        };
        assert!(with("restrict_unprivileged_userns", "1\n").contains("deploy/sandbox.apparmor"));
        assert!(with("max_user_namespaces", "0\n").ends_with("user.max_user_namespaces=15000"));
        assert!(with("max_user_namespaces", "9000\n").contains("Docker"));
    }
}
