//! The digest of a program's limits and grants. A health record stores it, and holds only while it stays the same.
//!
//! So the text that is hashed is a stored format: if it changed, every unhealthy skill would be healthy after an upgrade.
//! The names in it are part of that format, and do not follow the code's. tests/fixtures/format-1/rich-grants.txt is an
//! example. A new kind of grant adds to the end of the text, and only for a program that has such a grant.

use sandbox_runner::{Access, Action, Syscalls};
use url::Host;

use super::granted::Granted;
use super::path::GrantedPath;
use super::runtime::Runtime;
use crate::base::digest::sha256;
use crate::base::limits::{DEFAULT_DISK_GROWTH, Limit, Limits};
use crate::base::names::Variable;
use crate::manifest::hosts::HostRule;

/// The text has at least this many system calls, however many a later kernel adds.
const SYSCALLS: usize = 470;

impl Granted {
    pub fn digest(&self) -> String {
        // Every field is named, so that a new one must be weighed here.
        let Self {
            limits,
            memory_slack,
            system,
            runtimes,
            paths,
            env,
            syscalls,
            devices,
            state,
            hosts,
            secrets,
            clients,
            protected,
            // The digest of an added skill's folder covers its packages.
            packages: _,
            // What this shows follows the host's packages, as the content of `/usr` does.
            packaged: _,
            min_level: _,
            health: _,
            recovery: _,
            skills: _,
            api: _,
        } = self;
        let mut paths: Vec<_> = paths.iter().map(path_text).collect();
        paths.sort();
        let variable = |name: &Variable| format!("Variable({:?})", name.0);
        let mut parts = vec![
            limits_text(limits),
            memory_slack.to_string(),
            format!("[{}]", join(system, |path| format!("{path:?}"))),
            format!("[{}]", join(runtimes, runtime_text)),
            format!("[{}]", join(paths, |path| format!("{path:?}"))),
            format!("{{{}}}", join(env, variable)),
            format!("Syscalls([{}])", syscalls_text(syscalls)),
            format!("{{{}}}", join(devices, |path| format!("{path:?}"))),
            state.to_string(),
            format!(
                "(Hosts({{{}}}), {{{}}}, {{{}}})",
                join(&hosts.0, host_text),
                join(secrets, variable),
                join(clients, |name| format!("ClientName(\"{name}\")")),
            ),
        ];
        if !protected.denied.is_empty() {
            parts.push(format!(
                "Denied({})",
                join(&protected.denied, |path| format!("{path:?}"))
            ));
        }
        sha256(format!("({})", parts.join(", ")))
    }
}

fn join<T>(items: impl IntoIterator<Item = T>, text: impl Fn(T) -> String) -> String {
    Vec::from_iter(items.into_iter().map(text)).join(", ")
}

fn limits_text(limits: &Limits) -> String {
    // The text has this limit only where it was changed.
    let implied = (Limit::DiskGrowth, DEFAULT_DISK_GROWTH);
    let stated = limits.iter().filter(|limit| *limit != implied);
    let amounts = join(stated, |(limit, amount)| {
        let name = match limit {
            Limit::Timeout => "Timeout",
            Limit::Cpu => "Cpu",
            Limit::Memory => "Memory",
            Limit::OpenFiles => "OpenFiles",
            Limit::Processes => "Processes",
            Limit::Disk => "Disk",
            Limit::DiskGrowth => "DiskGrowth",
            Limit::Output => "Output",
            Limit::OutputFiles => "OutputFiles",
            Limit::Connections => "Connections",
            Limit::Concurrency => "Concurrency",
        };
        format!("{name}: {amount}")
    });
    let rate = match limits.rate {
        Some(rate) => format!(
            "Some(Rate {{ count: {}, period: {:?} }})",
            rate.count, rate.period
        ),
        None => "None".into(),
    };
    format!("Limits {{ amounts: {{{amounts}}}, rate: {rate} }}")
}

fn runtime_text(runtime: &Runtime) -> String {
    let env = join(&runtime.env, |(name, value)| {
        format!("({name:?}, {value:?})")
    });
    format!("Runtime {{ bin: {:?}, env: [{env}] }}", runtime.bin)
}

fn path_text(path: &GrantedPath) -> String {
    let access = match path.access {
        Access::Read => "Read",
        Access::Write => "Write",
        Access::ReadDevice => "ReadDevice",
        Access::Device => "Device",
    };
    format!("{:?} {access}", path.canonical)
}

fn syscalls_text(syscalls: &Syscalls) -> String {
    let mut actions = syscalls.by_number().to_vec();
    while actions.len() > SYSCALLS && actions.last() == Some(&Action::Deny) {
        actions.pop();
    }
    join(actions, |action| match action {
        Action::Allow => "Allow".into(),
        Action::Absent => "Absent".into(),
        Action::Deny => "Deny".into(),
        Action::Kill => "Kill".into(),
    })
}

fn host_text(rule: &HostRule) -> String {
    let host = match &rule.target.host {
        Host::Domain(name) => format!("Domain({name:?})"),
        Host::Ipv4(address) => format!("Ipv4({address})"),
        Host::Ipv6(address) => format!("Ipv6({address})"),
    };
    let protocol = match rule.protocol {
        sandbox_runner::Protocol::Tcp => "",
        sandbox_runner::Protocol::Udp => " Udp",
    };
    format!(
        "HostRule {{ under: {}, target: Target {{ host: {host}, port: {} }} }}{protocol}",
        rule.is_wildcard, rule.target.port
    )
}
