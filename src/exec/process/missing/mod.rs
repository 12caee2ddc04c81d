//! What a program was refused, and what would give it that. Init reports the system calls and the hosts. The files are
//! found from the program's own words, so they are only named, with care, and never granted.

mod complaints;
mod files;
mod hosts;
mod syscalls;

use std::ffi::OsString;
use std::path::PathBuf;

use sandbox_runner::{Ending, Level, Outcome};

use super::hints;
use super::view::Layout;
use crate::base::limits::Limit;
use crate::base::units::{MAX_AMOUNT, Unit};
use crate::policy::granted::Granted;
use crate::result::{CallResult, Code, Denied, Failure, Source};
pub use files::FILE;
use files::Facts;

/// What is known of a program that has ended.
pub struct Evidence<'a> {
    pub outcome: &'a Outcome,
    pub level: Level,
    pub granted: &'a Granted,
    pub layout: &'a Layout,
    /// The end of its stderr. `None` if that went to a terminal.
    pub log: Option<&'a str>,
    /// Its command line and the folder that this was typed in, if the operator typed it.
    pub argv: &'a [OsString],
    pub cwd: Option<PathBuf>,
}

impl Evidence<'_> {
    /// The system calls and the hosts that it was refused. A program that succeeds has done without its system calls,
    /// so those then have no flag.
    pub fn denied(&self, has_failed: bool) -> Vec<Denied> {
        let syscalls = self.outcome.denied.iter().map(|name| Denied {
            kind: "syscall".into(),
            name: name.clone(),
            flag: has_failed
                .then(|| syscalls::flag(name, self.granted, self.level))
                .flatten(),
        });
        let words = self.argv.iter().map(|word| word.to_string_lossy());
        let words = Vec::from_iter(words.chain(self.log.map(Into::into))).join("\n");
        let hosts = self.outcome.refused_hosts.iter();
        let hosts = hosts.filter_map(|refused| hosts::denied(refused, &words, self.level));
        syscalls.chain(hosts).collect()
    }

    /// The host's files that a failed program seems to have wanted.
    pub fn files(&self) -> Vec<Denied> {
        self.facts().denied()
    }

    /// Why the program may have failed, where that is no grant: a limit, or a rule that no flag lifts.
    pub fn limitation(&self) -> Option<String> {
        let refused_calls = || {
            let names = self.outcome.denied.iter();
            let reasons = names.filter_map(|name| syscalls::reason(name, self.granted, self.level));
            let mut reasons = Vec::from_iter(reasons);
            let last = reasons.pop()?;
            let others = reasons
                .iter()
                .map(|reason| reason.replace(hints::NO_NAMESPACES, "here."));
            Some(Vec::from_iter(others.chain([last])).join(" "))
        };
        let out_of_descriptors = || {
            let limit = self.granted.limits.amount(Limit::OpenFiles);
            self.log?.contains("oo many open files").then(|| {
                format!(
                    "{} more than {limit} open files. If it needs more, pass --open-files {}.",
                    hints::REFUSED,
                    limit * 4
                )
            })
        };
        self.refused_memory()
            .or_else(out_of_descriptors)
            .or_else(|| self.facts().lacking_folder())
            .or_else(refused_calls)
    }

    /// Gives `failure` the suggestion that fits what the program was refused.
    pub fn explain(&self, mut failure: Failure, denied: &[Denied]) -> Failure {
        if !takes_advice(&failure) {
            return failure;
        }
        // A missing module, for one, says more than a system call that a runtime did without.
        let is_explained = self.log.is_some_and(hints::has_other_cause);
        let grant = |of_syscall: bool| {
            let mut of_kind = denied
                .iter()
                .filter(|denied| (denied.kind == "syscall") == of_syscall);
            of_kind.find_map(advice)
        };
        if let Some(bytes) = self.outcome.refused_allocation
            && failure.source == Source::Sandbox
        {
            let limit = self.granted.limits.show(Limit::Memory);
            failure = failure
                .detail("requested_bytes", bytes)
                .detail("limit", limit);
        }
        let suggestion = match is_explained {
            true => grant(false).or_else(|| self.refused_memory()),
            false => grant(false)
                .or_else(|| self.limitation())
                .or_else(|| grant(true)),
        };
        failure.suggestion = suggestion.or(failure.suggestion);
        failure
    }

    /// A program may recover from a refused allocation, and then fail for another reason.
    fn refused_memory(&self) -> Option<String> {
        let bytes = self.outcome.refused_allocation?;
        let log = self.log.unwrap_or_default().to_lowercase();
        let blames_memory = ["alloc", "memory", "mmap", "reserv"]
            .iter()
            .any(|word| log.contains(word));
        if matches!(self.outcome.ending, Ending::Exited(_)) && !log.is_empty() && !blames_memory {
            return None;
        }
        let mut advice = format!(
            "{} {} of memory at once, which may be why. If it needs that, pass --memory, or raise limits.memory in a \
             manifest.",
            hints::REFUSED,
            bytesize::ByteSize(bytes)
        );
        // A program that reserves this much at once reserves a little more besides.
        let slack = bytes.saturating_add(bytes / 8).checked_next_power_of_two();
        if let Some(slack @ ..=MAX_AMOUNT) = slack {
            advice += &format!(
                " If it only reserves that, as a sanitizer does, give it a policy with memory.slack = \"{}\".",
                Unit::Size.show(slack)
            );
        }
        Some(advice)
    }

    fn facts(&self) -> Facts<'_> {
        Facts {
            opened: &self.outcome.opened,
            has_namespaces: self.level == Level::Full,
            granted: self.granted,
            layout: self.layout,
            log: self.log,
            argv: self.argv,
            cwd: self.cwd.as_deref(),
        }
    }
}

/// Has the suggestion of an admin's result name the file that the program wanted, unless it names another grant.
pub fn name_file(result: &mut CallResult) {
    let Some(failure) = result
        .error
        .as_mut()
        .filter(|failure| takes_advice(failure))
    else {
        return;
    };
    let wanted = result
        .denied
        .iter()
        .filter(|denied| ["host", FILE].contains(&denied.kind.as_str()));
    if let Some(advice) = wanted.filter_map(advice).next() {
        failure.suggestion = Some(advice);
    }
}

/// Whether the failure says only that the program ended badly. A skill's own suggestion is left as it is.
fn takes_advice(failure: &Failure) -> bool {
    match failure.source {
        Source::Skill => failure.suggestion.as_deref().is_none_or(hints::is_hint),
        _ => failure.is(Code::EXECUTION_CRASHED),
    }
}

fn advice(Denied { kind, name, flag }: &Denied) -> Option<String> {
    let what = match kind.as_str() {
        "connections" => "a connection".into(),
        "syscall" => format!("the system call {name}"),
        kind => format!("the {kind} {name}"),
    };
    Some(format!(
        "{} {what}, which may be why. If you trust it with that, add: {}",
        hints::REFUSED,
        flag.as_ref()?
    ))
}
