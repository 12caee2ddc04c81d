//! Tells a model which added skills there are, and how to use them, in few bytes however many there are.
//!
//! Claude Code cuts a server's instructions and each tool's description at 2,048 characters. Codex shows about the first
//! 250 until its model asks for the tools, and can then repeat the whole for each tool. So a few names and the rules
//! come first, then every name, and then what else fits.

use super::endpoint::Endpoint;
use crate::admin::catalog::Listing;
use crate::base::text;
use crate::policy::access::Caller;

/// What every client shows of one text.
pub const SHOWN_BYTES: usize = 2000;
const MAX_BYTES: usize = 4000;
const FIRST_NAMES_BYTES: usize = 150;
/// With less room than this for each description, only the names are given.
const MIN_DESCRIPTION_BYTES: usize = 60;
const MAX_PATH_BYTES: usize = 200;

/// `None` if the caller is not offered the shared tools.
pub fn for_caller(endpoint: &Endpoint, caller: &Caller, listings: &[Listing]) -> Option<String> {
    if !endpoint.shares_tools(listings) {
        return None;
    }
    let mut text = format!(
        "{} If one fits your task, read it with read_skill first, and follow it. search_skills finds skills by task.",
        first_names(listings)
    );
    match endpoint.server.workspace() {
        Some(workspace) if endpoint.runs_commands(caller) => {
            let path = text::printable(&workspace.path().to_string_lossy());
            text += &format!(
                " run_command runs a skill's scripts, or your own code, in a sandbox with that skill's packages. It \
                 starts in the workspace, {}: use paths relative to that.",
                text::shorten(&path, MAX_PATH_BYTES)
            );
        }
        Some(_) => {
            text +=
                " call_skill runs a skill's script in the workspace: use paths relative to that."
        }
        None => {
            text +=
                " call_skill runs a skill's script, which sees only the files that you pass to it."
        }
    }
    text += "\n\n";
    let shown = SHOWN_BYTES.saturating_sub(text.len());
    Some(text.clone() + &index(listings, shown, MAX_BYTES - text.len()))
}

/// A model that sees no skill's name has no reason to look for more.
fn first_names(listings: &[Listing]) -> String {
    let added = listings.iter().filter(|listing| listing.added().is_some());
    let names = Vec::from_iter(added.map(|listing| listing.skill_id.as_str()));
    let mut length = 0;
    let fits = |name: &&&str| {
        length += name.len() + 2;
        length <= FIRST_NAMES_BYTES
    };
    let first = &names[..names.iter().take_while(fits).count()];
    match names.len() - first.len() {
        _ if first.is_empty() => "This server has skills for particular tasks.".into(),
        0 => format!("Skills: {}.", first.join(", ")),
        more => format!("Skills: {} and {more} others.", first.join(", ")),
    }
}

/// The added skills among `listings`, in at most `budget` bytes, of which a model may see only the first `shown`.
pub fn index(listings: &[Listing], shown: usize, budget: usize) -> String {
    let added = listings.iter().filter(|listing| listing.added().is_some());
    let skills = Vec::from_iter(added.map(|listing| {
        let description = listing.description.as_deref().unwrap_or_default();
        (listing.skill_id.as_str(), one_line(description))
    }));
    if skills.is_empty() {
        return "There is no added skill yet. The user adds one with `sandbox add`.".into();
    }
    described(&skills, shown).unwrap_or_else(|| {
        let names = names(&skills, budget);
        let rest = described(&skills, budget.saturating_sub(names.len() + 2));
        rest.map_or(names.clone(), |rest| format!("{names}\n\n{rest}"))
    })
}

/// A line for each skill. What short descriptions leave of their share goes to the long ones.
fn described(skills: &[(&str, String)], budget: usize) -> Option<String> {
    let list = |limit: usize| {
        let line = |(name, description): &(&str, String)| {
            format!("\n- {name}: {}", text::shorten(description, limit))
        };
        let lines = String::from_iter(skills.iter().map(line));
        format!("The skills, as their authors describe them:{lines}")
    };
    let limits = Vec::from_iter(MIN_DESCRIPTION_BYTES..=budget);
    let fitting = limits.partition_point(|limit| list(*limit).len() <= budget);
    let list = list(*limits[..fitting].last()?);
    (list.len() <= budget).then_some(list)
}

fn names(skills: &[(&str, String)], budget: usize) -> String {
    const ENDING_BYTES: usize = 60;
    let mut list = format!("The {} skills:", skills.len());
    for (index, (name, _)) in skills.iter().enumerate() {
        if list.len() + name.len() + ENDING_BYTES > budget {
            let left = skills.len() - index;
            return format!("{list} and {left} more, which search_skills finds.");
        }
        list.extend([" ", name]);
    }
    list
}

/// A skill's words on one line, with nothing that is invisible to the user or looks like a client's own markup.
pub fn one_line(written: &str) -> String {
    let is_invisible = |character| matches!(character, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{e0000}'..='\u{e0fff}');
    let spaced = Vec::from_iter(written.split_whitespace()).join(" ");
    let cleaned = spaced.chars().filter_map(|character| match character {
        '<' => Some('‹'),
        '>' => Some('›'),
        _ if text::is_control(character) || is_invisible(character) => None,
        _ => Some(character),
    });
    cleaned.collect()
}
