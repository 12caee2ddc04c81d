//! The code in SKILL.md: its `pip install` and `npm install` commands, and its Python examples.

use std::path::Path;

use super::files::{self, EDITABLE, INDEX_OPTIONS, OWN_INDEX};
use super::list::{List, Requirement};
use super::warnings;
use crate::manifest::folder::Folder;
use crate::packages::requirement::normalize;

const MAX_COMMANDS: usize = 200;
const SOURCE: &str = "SKILL.md";
/// The words that may come before `install` or `add`.
const LAUNCHERS: [&str; 8] = ["$", "#", "sudo", "python", "-m", "uv", "pip", "npm"];
/// Words of a sentence that goes on after the command.
const CONJUNCTIONS: [&str; 3] = ["or", "and", "then"];
const FILE_OPTIONS: [&str; 2] = ["-r", "--requirement"];
/// The options that take no value and change nothing for us. A command with any other is not plain.
const SWITCHES: [&str; 18] = [
    "-U",
    "--upgrade",
    "-q",
    "--quiet",
    "--user",
    "--system",
    "--no-cache-dir",
    "--break-system-packages",
    "-g",
    "--global",
    "-D",
    "--save-dev",
    "--dev",
    "-S",
    "--save",
    "--no-save",
    "-E",
    "--save-exact",
];
/// What a writer puts in place of a name. Some of these are registered, by strangers.
const PLACEHOLDERS: [&str; 14] = [
    "package",
    "packages",
    "package-name",
    "packagename",
    "pkg",
    "name",
    "library",
    "module",
    "foo",
    "bar",
    "x",
    "xxx",
    "dependencies",
    "requirements-txt",
];

pub struct Instructions {
    commands: Vec<Command>,
    /// The text of each block of Python.
    pub examples: Vec<String>,
}

/// A line of a block of code, or a span of code in a sentence.
struct Command {
    text: String,
    /// Whether its line, the comment or sentence above it, or its heading calls it optional.
    is_optional: bool,
    /// Whether the words before it warn against it.
    is_warned_of: bool,
}

impl Instructions {
    pub fn read(markdown: &str) -> Self {
        let mut instructions = Self {
            commands: Vec::new(),
            examples: Vec::new(),
        };
        let says_optional = |text: &str| text.to_lowercase().contains("optional");
        // The fence and the language of the block that the line is in.
        let mut block: Option<(&str, &str)> = None;
        let (mut in_heading, mut in_lead) = (false, false);
        let mut is_block_warned_of = false;
        let markdown = markdown.replace("\r\n", "\n").replace("\\\n", " ");
        for line in markdown.lines() {
            let content = line.trim();
            let is_optional = in_heading || says_optional(content);
            let mut add = |text: &str, is_optional, is_warned_of| {
                if may_install(text) {
                    instructions.commands.push(Command {
                        text: text.into(),
                        is_optional,
                        is_warned_of,
                    });
                }
            };
            let language = content.trim_start_matches(['`', '~']);
            let fence = &content[..content.len() - language.len()];
            match block {
                Some((open, _)) if content.starts_with(open) && language.is_empty() => {
                    block = None;
                    in_lead = false;
                    is_block_warned_of = false;
                }
                Some((_, language)) => {
                    add(content, is_optional || in_lead, is_block_warned_of);
                    if content.starts_with('#') {
                        in_lead = says_optional(content);
                    }
                    if let ("python" | "py", Some(example)) =
                        (language, instructions.examples.last_mut())
                    {
                        example.extend([line, "\n"]);
                    }
                }
                None if fence.len() >= 3 && !language.contains('`') => {
                    block = Some((fence, language.trim()));
                    instructions.examples.push(String::new());
                }
                None if content.is_empty() => {}
                None => {
                    let mut pieces = content.split('`');
                    let mut is_warned_of = false;
                    while let Some((lead, span)) = pieces.next().zip(pieces.next()) {
                        is_warned_of = warnings::is_against_span(lead)
                            || (is_warned_of && warnings::continues(lead));
                        add(span, is_optional, is_warned_of);
                        is_warned_of &= may_install(span);
                    }
                    is_block_warned_of = warnings::is_against_block(content);
                    in_lead = says_optional(content);
                    if content.starts_with('#') {
                        in_heading = in_lead;
                    }
                }
            }
        }
        instructions
    }

    /// Adds what the commands install. Where several name one package, they are choices, and the first is taken.
    pub fn add_installs(&self, list: &mut List, folder: &Folder) {
        if self.commands.len() > MAX_COMMANDS {
            list.note(format!(
                "{SOURCE}: only its first {MAX_COMMANDS} install commands were read"
            ));
        }
        for command in self.commands.iter().take(MAX_COMMANDS) {
            let text = command.text.split(" #").next().unwrap_or_default();
            for part in split_commands(text) {
                let words = shlex::split(part.trim().trim_start_matches('#')).unwrap_or_default();
                match install_arguments(&words) {
                    Some(_) if command.is_warned_of => {
                        list.refuse(SOURCE, part.trim(), "it seems to warn against that")
                    }
                    Some((prefix, arguments)) => {
                        add_install(list, folder, prefix, arguments, command.is_optional)
                    }
                    None => {}
                }
            }
        }
    }
}

fn may_install(code: &str) -> bool {
    ["install ", "uv add ", "npm i "]
        .iter()
        .any(|words| code.contains(words))
}

/// Splits a line at each `;`, `&` and `|` outside quotes.
fn split_commands(line: &str) -> impl Iterator<Item = &str> {
    let mut quote = None;
    line.split(move |character| {
        match (quote, character) {
            (None, '"' | '\'') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            _ => {}
        }
        quote.is_none() && ";&|".contains(character)
    })
}

/// `pip` for `!pip`, `pip3.12` or `.venv/bin/pip`.
fn program(word: &str) -> &str {
    let name = word
        .rsplit('/')
        .next()
        .unwrap_or(word)
        .trim_start_matches(['!', '%']);
    name.trim_end_matches(|last: char| last.is_ascii_digit() || last == '.')
}

/// What follows the verb, if `words` install packages, with the prefix that `--with` has for that installer.
fn install_arguments(words: &[String]) -> Option<(&'static str, &[String])> {
    let verb = words
        .iter()
        .position(|word| !LAUNCHERS.contains(&program(word)))?;
    let prefix = match (program(words[..verb].last()?), words[verb].as_str()) {
        ("pip", "install") | ("uv", "add") => "",
        ("npm", "install" | "i") => "npm:",
        _ => return None,
    };
    let is_end = |word: &String| {
        CONJUNCTIONS.contains(&word.to_lowercase().as_str())
            || word.starts_with("2>")
            || word.starts_with('>')
    };
    Some((prefix, words[verb + 1..].split(is_end).next()?))
}

fn add_install(
    list: &mut List,
    folder: &Folder,
    prefix: &str,
    arguments: &[String],
    is_optional: bool,
) {
    if names_own_index(arguments) {
        // The operator's index may have somebody else's package under these names.
        let in_files = values_of(arguments, &FILE_OPTIONS)
            .flat_map(|file| files::list_requirements(list, folder, Path::new(file)));
        let in_files: Vec<_> = in_files.collect();
        for word in arguments.iter().chain(&in_files) {
            list.mark_foreign(&format!("{prefix}{word}"));
        }
        return list.refuse(SOURCE, &arguments.join(" "), OWN_INDEX);
    }
    arguments
        .iter()
        .for_each(|word| list.mark_egg_foreign(word));
    let mut packages = Vec::new();
    let mut words = arguments.iter();
    while let Some(word) = words.next() {
        let option = word.split('=').next().unwrap_or_default();
        let reason = match option {
            _ if SWITCHES.contains(&option) => continue,
            // Such an index is the public one, which the operator's stands in for.
            _ if FILE_OPTIONS.contains(&option) || INDEX_OPTIONS.contains(&option) => {
                let joined = word.split_once('=').map(|(_, value)| value);
                let value = joined.or_else(|| words.next().map(String::as_str));
                if let Some(file) = value
                    && FILE_OPTIONS.contains(&option)
                    && !is_optional
                {
                    files::read_requirements(list, folder, Path::new(file));
                }
                continue;
            }
            "-e" | "--editable" => EDITABLE,
            _ if option.starts_with('-') => "a skill cannot give the installer options",
            "install" => "it is not one command",
            _ if is_placeholder(word) => return,
            _ => {
                packages.push(format!("{prefix}{word}"));
                continue;
            }
        };
        return list.refuse(SOURCE, &arguments.join(" "), reason);
    }
    for written in packages {
        match Requirement::parse(&written) {
            Ok(requirement) if is_optional || list.has(&requirement.name()) => {
                if !list.has(&requirement.name()) || written.contains('[') {
                    list.offer(&written);
                }
            }
            _ => list.add(SOURCE, &written),
        }
    }
}

fn names_own_index(arguments: &[String]) -> bool {
    values_of(arguments, &INDEX_OPTIONS).any(|index| !files::is_public_index(index))
        || values_of(arguments, &["--registry"]).next().is_some()
}

/// The value of each of these options, which follows an `=` or is the next word.
fn values_of<'a>(arguments: &'a [String], options: &'a [&str]) -> impl Iterator<Item = &'a str> {
    arguments.iter().enumerate().filter_map(|(position, word)| {
        let next = arguments.get(position + 1).map_or("", String::as_str);
        let (option, value) = word.split_once('=').unwrap_or((word, next));
        options.contains(&option).then_some(value)
    })
}

fn is_placeholder(word: &str) -> bool {
    let name = normalize(word.split(['=', '[']).next().unwrap_or_default());
    word.starts_with(['<', '[', '{', '$', '…'])
        || word.contains("...")
        || PLACEHOLDERS.contains(&name.as_str())
        || ["your-", "my-", "some-"]
            .iter()
            .any(|start| name.starts_with(start))
}
