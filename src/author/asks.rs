//! What a skill asks of the host, in plain words.

use crate::base::limits::Limit;
use crate::base::names::HostPath;
use crate::manifest::skill_toml::Manifest;
use crate::policy::Grants;
use crate::result::{Code, Failure};

/// One sentence for each thing.
pub fn describe(manifest: &Manifest, grants: &Grants) -> Result<Vec<String>, Failure> {
    let mut sentences = listed("It asks to ", requests(manifest));
    if sentences.is_empty() {
        sentences
            .push("It asks for none of the host's files or variables, and for no network.".into());
    }

    let mut limits = grants.unasked()?.limits;
    let settled = grants.settle(&manifest.limits, &manifest.needs);
    limits.overlay(
        settled
            .as_ref()
            .map_or(&manifest.limits, |granted| &granted.limits),
    );
    let [timeout, cpu, memory, disk, processes] = [
        Limit::Timeout,
        Limit::Cpu,
        Limit::Memory,
        Limit::Disk,
        Limit::Processes,
    ]
    .map(|limit| limits.show(limit));
    let subject = if manifest.command.program.is_empty() {
        "Each of its own skills"
    } else {
        "It"
    };
    sentences.push(format!(
        "{subject} may run for {timeout}, with {cpu} of CPU time, {memory} of memory, {disk} of scratch space and {processes} processes."
    ));

    let facts = [
        (
            "It takes files in",
            manifest
                .input
                .files
                .iter()
                .map(|field| format!("{:?}", field.0))
                .collect(),
        ),
        ("Its caller must hold", manifest.permissions.clone()),
        (
            "By its own word, its side effects are",
            manifest.side_effects.clone(),
        ),
    ];
    sentences.extend(listed("", facts));
    sentences.extend(
        manifest
            .confirm
            .then(|| "Each call must be confirmed.".into()),
    );
    match settled {
        Ok(_) => {}
        Err(refusal) if refusal.is(Code::GRANT_REQUIRED) => {
            let remedy = refusal
                .suggestion
                .unwrap_or_else(|| format!("The cause: {}.", refusal.message));
            sentences.push(format!("It will not run with these grants. {remedy}"));
        }
        Err(failure) => return Err(failure),
    }
    Ok(sentences)
}

/// What `new` asks for and `old` did not. Each completes "it asks to …".
pub fn more(old: &Manifest, new: &Manifest) -> Vec<String> {
    let added =
        requests(new)
            .into_iter()
            .zip(requests(old))
            .map(|((words, mut items), (_, before))| {
                items.retain(|item| !before.contains(item));
                (words, items)
            });
    let raised = new
        .limits
        .iter()
        .filter(|(limit, amount)| old.limits.get(*limit).is_none_or(|before| *amount > before));
    let raised = (
        "have",
        raised
            .map(|(limit, _)| format!("{} = {}", limit.key(), new.limits.show(limit)))
            .collect(),
    );
    let only = |items: &[String], without: &[String]| {
        items
            .iter()
            .filter(|item| !without.contains(item))
            .cloned()
            .collect()
    };
    let others = [
        (
            "have the side effects",
            only(&new.side_effects, &old.side_effects),
        ),
        (
            "be called only by those who hold",
            only(&new.permissions, &old.permissions),
        ),
        (
            "be called by those who lack",
            only(&old.permissions, &new.permissions),
        ),
        (
            "run",
            Vec::from_iter((old.confirm && !new.confirm).then(|| "unconfirmed".into())),
        ),
        (
            "be",
            Vec::from_iter(
                (new.idempotent && !old.idempotent).then(|| "retried, as idempotent".into()),
            ),
        ),
        (
            "do without",
            Vec::from_iter((old.dedupe.is_some() && new.dedupe.is_none()).then(|| "dedupe".into())),
        ),
    ];
    let lists = added
        .chain([raised])
        .chain(others)
        .filter(|(_, items)| !items.is_empty());
    lists
        .map(|(words, items)| format!("{words} {}", items.join(", ")))
        .collect()
}

fn requests(manifest: &Manifest) -> [(&'static str, Vec<String>); 10] {
    let needs = &manifest.needs;
    let paths = |paths: &[HostPath]| {
        paths
            .iter()
            .map(|path| path.0.display().to_string())
            .collect()
    };
    [
        ("read the host's", paths(&needs.read)),
        ("change the host's", paths(&needs.write)),
        (
            "connect to",
            needs.hosts.iter().map(ToString::to_string).collect(),
        ),
        (
            "see your variables",
            needs.env.iter().map(|name| name.0.clone()).collect(),
        ),
        (
            "see the secrets",
            needs.secrets.iter().map(|name| name.0.clone()).collect(),
        ),
        (
            "use the clients",
            needs.clients.iter().map(ToString::to_string).collect(),
        ),
        ("use the devices", paths(&needs.devices)),
        (
            "make the system calls",
            needs.syscalls.iter().map(|name| name.0.clone()).collect(),
        ),
        (
            "call the skills",
            needs
                .all_skills()
                .into_iter()
                .map(ToString::to_string)
                .collect(),
        ),
        (
            "keep",
            Vec::from_iter(needs.state.then(|| "a private folder between calls".into())),
        ),
    ]
}

fn listed<'a>(
    opening: &str,
    lists: impl IntoIterator<Item = (&'a str, Vec<String>)>,
) -> Vec<String> {
    let lists = lists.into_iter().filter(|(_, items)| !items.is_empty());
    lists
        .map(|(words, items)| format!("{opening}{words} {}.", items.join(", ")))
        .collect()
}
