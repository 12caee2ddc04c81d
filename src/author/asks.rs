//! What a skill asks of the host, in plain words.

use crate::base::limits::Limit;
use crate::manifest::grant::{Grant, ValueType};
use crate::manifest::skill_toml::Manifest;
use crate::policy::Grants;
use crate::result::{Code, Failure};

/// One sentence for each thing that `manifest` asks for or declares.
pub fn describe(manifest: &Manifest, grants: &Grants) -> Result<Vec<String>, Failure> {
    let mut sentences = Vec::new();
    for request in requests(&manifest.needs.all()) {
        sentences.push(format!("It asks to {request}."));
    }
    if sentences.is_empty() {
        sentences
            .push("It asks for none of the host's files or variables, and for no network.".into());
    }

    let mut limits = grants.decide_without_manifest()?.limits;
    let decided = grants.decide(&manifest.limits, &manifest.needs);
    limits.overlay(
        decided
            .as_ref()
            .map_or(&manifest.limits, |granted| &granted.limits),
    );
    let subject = if manifest.command.program.is_empty() {
        "Each of its own skills"
    } else {
        "It"
    };
    sentences.push(format!(
        "{subject} may run for {}, with {} of CPU time, {} of memory, {} of scratch space and {} processes.",
        limits.show(Limit::Timeout),
        limits.show(Limit::Cpu),
        limits.show(Limit::Memory),
        limits.show(Limit::Disk),
        limits.show(Limit::Processes),
    ));

    let files = manifest
        .input
        .files
        .iter()
        .map(|field| format!("{:?}", field.0));
    let facts = [
        listed("It takes files in", files),
        listed("Its caller must hold", manifest.permissions.clone()),
        listed(
            "By its own word, its side effects are",
            manifest.side_effects.clone(),
        ),
    ];
    sentences.extend(facts.into_iter().flatten().map(|fact| fact + "."));
    if manifest.confirm {
        sentences.push("Each call must be confirmed.".into());
    }
    match decided {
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

/// What `new` asks for and `old` did not. Each phrase completes "it asks to …".
pub fn more(old: &Manifest, new: &Manifest) -> Vec<String> {
    let mut phrases = requests(&added(&old.needs.all(), &new.needs.all()));
    let raised = new
        .limits
        .iter()
        .filter(|(limit, amount)| old.limits.get(*limit).is_none_or(|before| *amount > before))
        .map(|(limit, _)| format!("{} = {}", limit.key(), new.limits.show(limit)));
    let lists = [
        listed("have", raised),
        listed(
            "have the side effects",
            added(&old.side_effects, &new.side_effects),
        ),
        listed(
            "be called only by those who hold",
            added(&old.permissions, &new.permissions),
        ),
        listed(
            "be called by those who lack",
            added(&new.permissions, &old.permissions),
        ),
    ];
    phrases.extend(lists.into_iter().flatten());
    if old.confirm && !new.confirm {
        phrases.push("run unconfirmed".into());
    }
    if new.idempotent && !old.idempotent {
        phrases.push("be retried, as idempotent".into());
    }
    if old.dedupe.is_some() && new.dedupe.is_none() {
        phrases.push("do without dedupe".into());
    }
    phrases
}

/// One phrase for each kind among `needs`, which are in order of kind.
fn requests(needs: &[Grant]) -> Vec<String> {
    let kinds = needs.chunk_by(|one, next| one.kind() == next.kind());
    kinds
        .filter_map(|needs| {
            let syntax = needs[0].kind().syntax();
            if syntax.value == ValueType::Switch {
                return Some(syntax.asks_to.into());
            }
            listed(syntax.asks_to, needs.iter().map(Grant::value))
        })
        .collect()
}

fn added<T: Clone + PartialEq>(old: &[T], new: &[T]) -> Vec<T> {
    new.iter()
        .filter(|item| !old.contains(item))
        .cloned()
        .collect()
}

/// `words` and then `items`, unless there are no items.
fn listed(words: &str, items: impl IntoIterator<Item = String>) -> Option<String> {
    let items = Vec::from_iter(items);
    (!items.is_empty()).then(|| format!("{words} {}", items.join(", ")))
}
