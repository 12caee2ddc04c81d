//! Shows a plan of `add`, `update` or `sync`, asks where that is due, applies it, and says what came of it.

use std::io::{self, IsTerminal};
use std::time::Duration;

use clap::Args;

use super::output::{eprint_line, print_line, warn};
use crate::admin::AdminSession;
use crate::base::units::Unit;
use crate::base::{progress, text};
use crate::install::needs::Needs;
use crate::install::{self, Applied, Plan, Planner, Step, Stored};
use crate::packages::Options;
use crate::policy::Terms;
use crate::result::Failure;
use crate::store::Release;

#[derive(Args)]
pub struct ApplyFlags {
    /// Take the changes to skills that are added already, without asking
    #[arg(long, short)]
    yes: bool,
    /// Install no package that is newer than this; 0 takes any [default: 7d]
    #[arg(long, value_name = "TIME", value_parser = age)]
    pub min_age: Option<Duration>,
}

#[derive(Default)]
struct Counts {
    added: usize,
    updated: usize,
    unchanged: usize,
    without_packages: usize,
    declined: usize,
    refused: usize,
}

impl ApplyFlags {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.min_age = self.min_age.unwrap_or(options.min_age);
        options
    }
}

fn age(written: &str) -> Result<Duration, String> {
    match written {
        "0" => Ok(Duration::ZERO),
        time => Unit::Time.parse(time).map(Duration::from_millis),
    }
}

/// Returns the exit code, which is 1 if any skill is not as it was asked for.
pub fn carry_out(
    session: &AdminSession,
    planner: &Planner,
    plan: Plan,
    grants: &Terms,
    options: Options,
    flags: &ApplyFlags,
) -> Result<u8, Failure> {
    let Plan {
        mut steps,
        unchanged,
        mut refused,
        notes,
    } = plan;
    let mut counts = Counts {
        unchanged: unchanged.len(),
        ..Counts::default()
    };
    if !show_changes_and_ask(planner, &steps, flags.yes) {
        counts.declined = steps
            .extract_if(.., |step| !step.changes.is_empty())
            .count();
    }

    let mut needs = Vec::new();
    let bar = progress::count("Installing", steps.len());
    install::apply(session, steps, grants, options, |id, outcome| {
        bar.inc(1);
        match outcome {
            Err(failure) => refused.push((id.into(), failure)),
            Ok(applied) => {
                bar.suspend(|| report(&applied, &mut counts));
                needs.push((applied.release, applied.needs));
            }
        }
    })?;
    drop(bar);

    if let ([release], []) = (&unchanged[..], &needs[..]) {
        print_line(&format!("{} is up to date", release.name()));
        needs.push((release.clone(), Stored::read(session, release)?.needs));
    }
    for note in notes {
        warn(&note);
    }
    counts.refused = refused.len();
    for (skill, failure) in refused {
        eprint_line(&format!("sandbox: left out {skill}: {}", failure.message));
        if let Some(suggestion) = failure.suggestion {
            eprint_line(&format!("  {suggestion}"));
        }
    }
    print_line(&counts.sentence());
    needs.sort_by(|one, other| one.0.skill_id.cmp(&other.0.skill_id));
    let mut has_advice = false;
    for (release, needs) in &needs {
        has_advice |= print_needs(release, needs);
    }
    if has_advice {
        print_line("");
        print_line(
            "Nothing of that was granted. It is read from the skills' own files, so grant only what you trust them with.",
        );
    }
    Ok(u8::from(
        counts.refused + counts.declined + counts.without_packages > 0,
    ))
}

/// Returns whether the changes are to be taken.
fn show_changes_and_ask(planner: &Planner, steps: &[Step], is_agreed: bool) -> bool {
    let changed = Vec::from_iter(steps.iter().filter(|step| !step.changes.is_empty()));
    for step in &changed {
        let before = step
            .current
            .as_ref()
            .and_then(|release| release.added.as_ref()?.commit.as_ref());
        let commits = before.zip(step.added.commit.as_ref());
        let commits =
            commits.map(|(before, after)| format!(", from {} to {}", short(before), short(after)));
        print_line(&format!(
            "{} has changed{}:",
            step.added.name,
            commits.unwrap_or_default()
        ));
        for line in &step.changes {
            print_line(&format!("  {line}"));
        }
        let grants = planner.grants_of(step);
        if !grants.is_empty() {
            print_line(&format!("  It would keep its grants: {}", grants.join(" ")));
        }
    }
    if changed.is_empty() || is_agreed {
        return true;
    }
    if !io::stdin().is_terminal() {
        eprint_line("To take these changes, run this again with --yes.");
        return false;
    }
    eprint_line("Take these changes? [y/N]");
    let answer = io::stdin()
        .lines()
        .next()
        .and_then(Result::ok)
        .unwrap_or_default();
    ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

fn report(applied: &Applied, counts: &mut Counts) {
    let release = &applied.release;
    let name = &release.skill_id;
    let mut facts = Vec::new();
    let mut headline = match &applied.previous {
        Some(previous) if previous.version == release.version && !previous.deprecated => {
            counts.unchanged += 1;
            format!("Kept {}", release.name())
        }
        Some(previous) if previous.version != release.version => {
            counts.updated += 1;
            format!(
                "Updated {name} from {} to {}",
                previous.version, release.version
            )
        }
        _ => {
            counts.added += 1;
            format!("Added {}", release.name())
        }
    };
    if let Some(added) = &release.added {
        headline.extend(
            added
                .commit
                .iter()
                .map(|commit| format!(" at {}", short(commit))),
        );
        let scripts = Vec::from_iter(added.scripts.keys().cloned());
        let packages = if added.packages.is_some() {
            &applied.packages[..]
        } else {
            &[]
        };
        let lists = [("scripts", &scripts[..]), ("packages", packages)];
        let lists = lists.iter().filter(|(_, items)| !items.is_empty());
        facts.extend(lists.map(|(kind, items)| format!("; {kind}: {}", text::some_of(items))));
    }
    print_line(&(headline + &facts.concat()));

    let mut lines = applied.notes.clone();
    if let Some(failure) = &applied.packages_failure {
        counts.without_packages += 1;
        lines.push(format!(
            "Its packages were not installed: {}",
            failure.message
        ));
        lines.extend(failure.suggestion.clone());
        lines.push(format!("To try again: sandbox update {name}"));
    }
    if !applied.suggested.is_empty() {
        lines.push(format!(
            "It imports {}, and names no package for that. If you know the package: sandbox update {name} --with PACKAGE",
            text::some_of(&applied.suggested)
        ));
    }
    for line in lines {
        print_line(&format!("  {line}"));
    }
}

/// Returns whether it printed a command that would grant something.
pub fn print_needs(release: &Release, needs: &Needs) -> bool {
    let Some(needed) = needs.describe() else {
        return false;
    };
    print_line("");
    print_line(&format!("{} seems to need {needed}.", release.owner()));
    let line = needs.grant_line(release.owner(), &release.terms.grants.flags());
    line.inspect(|line| print_line(&format!("  {line}")))
        .is_some()
}

fn short(commit: &str) -> &str {
    let digits = commit.rsplit(':').next().unwrap_or(commit);
    digits.get(..12).unwrap_or(digits)
}

impl Counts {
    fn sentence(&self) -> String {
        let counts = [
            (self.added, "added"),
            (self.updated, "updated"),
            (self.unchanged, "up to date"),
            (self.declined, "not updated"),
            (self.refused, "left out"),
            (self.without_packages, "without packages"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count > 0);
        match Vec::from_iter(counts.map(|(count, what)| format!("{count} {what}"))) {
            parts if parts.is_empty() => "No skill is added.".into(),
            parts => format!("Skills: {}.", parts.join(", ")),
        }
    }
}
