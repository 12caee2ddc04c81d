//! Shows a change set as a unified diff.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use similar::{ChangeTag, TextDiff};

use super::change_set::ChangeSet;
use super::step::{State, Step, notable};
use crate::base::text;

/// A larger file is only described.
const MAX_TEXT_BYTES: u64 = 1 << 20;
/// After this long on one file, a longer diff than the shortest will do.
const TIMEOUT: Duration = Duration::from_secs(1);

pub fn write(set: &ChangeSet, out: &mut impl Write) -> io::Result<()> {
    for (changed, (change, step)) in notable(&set.steps) {
        let path = text::printable(&changed.to_string_lossy());
        let Some(step) = step else {
            writeln!(out, "{} {path}", change.name())?;
            write_git_files(&set.steps, changed, out)?;
            continue;
        };
        let texts = text_of(set, &step.before)?.zip(text_of(set, &step.after)?);
        let texts = texts.filter(|(before, after)| before != after);
        if texts.is_some() && is_only_text(step) {
            writeln!(out, "{} {path}", change.name())?;
        } else {
            let sides = [&step.before, &step.after]
                .into_iter()
                .filter(|state| !state.is_absent());
            let sides = Vec::from_iter(sides.map(describe)).join(" -> ");
            writeln!(out, "{} {path} ({sides})", change.name())?;
        }
        if let Some((before, after)) = texts {
            write_hunks(step, &path, &before, &after, out)?;
        }
    }
    Ok(())
}

/// Names the files that changed in a repository's folder, without those that every commit changes and those that are
/// only samples.
fn write_git_files(steps: &[Step], folder: &Path, out: &mut impl Write) -> io::Result<()> {
    const ROUTINE: [&str; 4] = ["COMMIT_EDITMSG", "index", "logs", "objects"];
    for step in steps
        .iter()
        .filter(|step| !step.before.is_folder() && !step.after.is_folder())
    {
        if let Ok(within) = Path::new(&step.path).strip_prefix(folder)
            && within.extension().is_none_or(|ending| ending != "sample")
            && !ROUTINE.iter().any(|name| within.starts_with(name))
        {
            writeln!(
                out,
                "  {} {}",
                step.change().name(),
                text::printable(&within.to_string_lossy())
            )?;
        }
    }
    Ok(())
}

/// Whether the lines of a diff say all that there is to say.
fn is_only_text(step: &Step) -> bool {
    match (&step.before, &step.after) {
        (State::File(before), State::File(after)) => before.mode == after.mode,
        (State::Absent, State::File(after)) => after.mode == 0o644,
        (State::File(_), State::Absent) => true,
        _ => false,
    }
}

fn describe(state: &State) -> String {
    match state {
        State::Absent => String::new(),
        State::Folder { mode } => format!("folder, mode {mode:o}"),
        State::File(content) => format!("{}, mode {:o}", ByteSize(content.length), content.mode),
        State::Link(target) => format!("symlink to {}", text::printable(&target.to_string_lossy())),
        State::Lost => "changed by somebody else during the call".into(),
    }
}

/// What is no file counts as empty. `None` for a file that is large or binary.
fn text_of(set: &ChangeSet, state: &State) -> io::Result<Option<String>> {
    Ok(match state {
        State::File(content) if content.length > MAX_TEXT_BYTES => None,
        State::File(content) => {
            let bytes = set.read(content)?;
            let text = str::from_utf8(&bytes)
                .map(Into::into)
                .or_else(|_| text::decode(&bytes));
            text.ok()
                .filter(|text| !text.contains('\0'))
                .map(Into::into)
        }
        _ => Some(String::new()),
    })
}

fn write_hunks(
    step: &Step,
    path: &str,
    before: &str,
    after: &str,
    out: &mut impl Write,
) -> io::Result<()> {
    for (mark, side, state) in [("---", "a", &step.before), ("+++", "b", &step.after)] {
        match state {
            State::File(_) => writeln!(out, "{mark} {side}/{path}")?,
            _ => writeln!(out, "{mark} /dev/null")?,
        }
    }
    // A lone carriage return is no line's end.
    let [before, after] = [before, after].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let diff = TextDiff::configure()
        .timeout(TIMEOUT)
        .diff_slices(&before, &after);
    for hunk in diff.unified_diff().iter_hunks() {
        writeln!(out, "{}", hunk.header())?;
        for change in hunk.iter_changes() {
            let sign = match change.tag() {
                ChangeTag::Equal => ' ',
                ChangeTag::Delete => '-',
                ChangeTag::Insert => '+',
            };
            let line: &str = change.value();
            let end = ["\r\n", "\n"].into_iter().find(|end| line.ends_with(end));
            let body = &line[..line.len() - end.map_or(0, str::len)];
            let body = Vec::from_iter(body.split('\t').map(text::printable)).join("\t");
            write!(
                out,
                "{sign}{body}{}",
                end.unwrap_or("\n\\ No newline at end of file\n")
            )?;
        }
    }
    Ok(())
}
