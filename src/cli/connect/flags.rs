//! The arguments that `sandbox connect` gives to `sandbox mcp`.

use std::ops::Range;

use clap::{Arg, ArgAction, Args, Command};

use crate::cli::serve::Mcp;

pub const WORKSPACE: &str = "--workspace";
pub const TOKEN: &str = "--token";

pub struct McpFlags(Command);

/// A flag with its value, or a word that is no flag.
struct Group<'a> {
    /// Empty if it is no flag.
    flag: &'a str,
    value: Option<&'a str>,
    words: Range<usize>,
}

impl McpFlags {
    pub fn new() -> Self {
        let command = Command::new("sandbox mcp").no_binary_name(true);
        let mut command = Mcp::augment_args(command).disable_help_flag(true);
        command.build();
        Self(command)
    }

    /// Why `sandbox mcp` would refuse `words`, if it would.
    pub fn check(&self, words: &[String]) -> Result<(), String> {
        let parsed = self.0.clone().try_get_matches_from(words);
        parsed.map(drop).map_err(|error| {
            let message = error.to_string();
            let first = message.lines().next().unwrap_or_default();
            first.trim_start_matches("error: ").into()
        })
    }

    pub fn has(&self, words: &[String], flag: &str) -> bool {
        self.groups(words).iter().any(|group| group.flag == flag)
    }

    /// `old`, with what it lacks of `new`. A flag that can be given only once gets its new value, in its old place.
    pub fn merge(&self, old: &[String], new: &[String]) -> Vec<String> {
        let mut merged = old.to_vec();
        for group in self.groups(new) {
            let is_single = self
                .find(group.flag)
                .is_some_and(|arg| matches!(arg.get_action(), ArgAction::Set));
            let same = self
                .groups(&merged)
                .into_iter()
                .find(|old| old.flag == group.flag && (is_single || old.value == group.value));
            match (same.map(|same| same.words), group.value) {
                (None, _) => merged.extend_from_slice(&new[group.words]),
                (Some(words), Some(value)) if is_single && words.len() == 2 => {
                    merged[words.start + 1] = value.into()
                }
                (Some(words), Some(value)) if is_single => {
                    merged[words.start] = format!("{}={value}", group.flag)
                }
                (Some(_), _) => {}
            }
        }
        merged
    }

    /// Each flag of `words` as it can be shown, but for those that `others` has too.
    pub fn beyond(&self, words: &[String], others: &[String]) -> Vec<String> {
        let others = self.groups(others);
        let mut groups = self.groups(words);
        groups.retain(|one| {
            !others
                .iter()
                .any(|other| (other.flag, other.value) == (one.flag, one.value))
        });
        let shown = groups.into_iter().map(|group| match group.flag {
            TOKEN => format!("{TOKEN} …"),
            _ => words[group.words].join(" "),
        });
        shown.collect()
    }

    fn groups<'a>(&self, words: &'a [String]) -> Vec<Group<'a>> {
        let mut groups = Vec::new();
        let mut rest = words.iter().map(String::as_str).enumerate();
        while let Some((start, word)) = rest.next() {
            let mut end = start + 1;
            let (flag, value) = match word.split_once('=') {
                _ if !word.starts_with("--") => ("", Some(word)),
                Some((flag, value)) => (flag, Some(value)),
                None if self
                    .find(word)
                    .is_some_and(|arg| arg.get_action().takes_values()) =>
                {
                    let value = rest.next().map(|(_, value)| value);
                    end += usize::from(value.is_some());
                    (word, value)
                }
                None => (word, None),
            };
            groups.push(Group {
                flag,
                value,
                words: start..end,
            });
        }
        groups
    }

    fn find(&self, flag: &str) -> Option<&Arg> {
        let long = flag.strip_prefix("--")?;
        self.0
            .get_arguments()
            .find(|arg| arg.get_long() == Some(long))
    }
}
