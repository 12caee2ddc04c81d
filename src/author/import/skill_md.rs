//! `SKILL.md`: YAML front matter, and then instructions. Many are written for readers that are more
//! lenient than YAML, so whatever has a clear meaning loads, with a warning.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::base::text;

const KEYS: [&str; 6] = [
    "name",
    "description",
    "license",
    "compatibility",
    "metadata",
    "allowed-tools",
];
const MAX_DESCRIPTION: usize = 1024;
const MAX_FRONT_MATTER: usize = 64 << 10;

#[derive(Debug, PartialEq, Eq)]
pub struct SkillFile {
    pub name: Option<String>,
    pub description: String,
    pub body: String,
}

#[derive(Deserialize)]
struct FrontMatter {
    name: Option<String>,
    description: Option<String>,
}

impl SkillFile {
    /// Errors and warnings complete a sentence that begins with the file's name.
    pub fn parse(bytes: &[u8], warnings: &mut Vec<String>) -> Result<Self, String> {
        let text = text::decode(bytes)?.replace("\r\n", "\n");
        let (mut front_matter, body) = split(&text)?;
        let mut seen = BTreeSet::new();
        let mut keys = entries(&front_matter).filter_map(|entry| Some(entry.split_once(':')?.0));
        if let Some(key) = keys.find(|key| !seen.insert(*key)) {
            return Err(format!(
                "has {:?} twice in its front matter",
                text::shorten(key, 80)
            ));
        }
        drop(keys);
        if let Err(error) = yaml::<FrontMatter>(&front_matter) {
            let mut repaired_keys = Vec::new();
            front_matter = entries(&front_matter)
                .map(|entry| repair(entry, &mut repaired_keys))
                .collect();
            yaml::<FrontMatter>(&front_matter).map_err(|_| error)?;
            warnings.extend(repaired_keys.iter().map(|key| {
                format!("is not valid YAML under {key:?}, which was read as plain text")
            }));
        }
        let keys = yaml::<BTreeMap<String, IgnoredAny>>(&front_matter)?.into_keys();
        let extra: Vec<_> = keys.filter(|key| !KEYS.contains(&key.as_str())).collect();
        if !extra.is_empty() {
            warnings.push(format!(
                "has keys that the format does not: {}",
                text::shorten(&extra.join(", "), 200)
            ));
        }

        let FrontMatter { name, description } = yaml(&front_matter)?;
        let description = description.unwrap_or_default().trim().to_owned();
        match description.chars().count() {
            0 => return Err("has no description in its front matter".into()),
            1..=MAX_DESCRIPTION => {}
            length => warnings.push(format!("has a description of {length} characters, where the format allows {MAX_DESCRIPTION}")),
        }
        Ok(Self {
            name,
            description,
            body,
        })
    }
}

/// Every field of a `SKILL.md`'s front matter, if that is valid YAML as it stands.
pub fn front_matter(bytes: &[u8]) -> Option<serde_json::Value> {
    let text = text::decode(bytes).ok()?.replace("\r\n", "\n");
    yaml(&split(&text).ok()?.0).ok()
}

/// Splits `text` into front matter and body. The front matter is padded with empty lines, to keep its line numbers.
fn split(text: &str) -> Result<(String, String), String> {
    let is_fence = |line: &&str| line.trim_end() == "---";
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    let start = lines
        .iter()
        .take_while(|line| line.trim().is_empty())
        .count();
    if !lines.get(start).is_some_and(is_fence) {
        return Err(
            "does not begin with front matter: a name and a description between two lines of ---"
                .into(),
        );
    }
    let rest = &lines[start + 1..];
    let end = rest
        .iter()
        .position(is_fence)
        .ok_or("has no line of --- to end its front matter")?;
    let front_matter = "\n".repeat(start + 1) + &rest[..end].concat();
    if front_matter.len() > MAX_FRONT_MATTER {
        return Err(format!(
            "has more than {} KiB of front matter",
            MAX_FRONT_MATTER >> 10
        ));
    }
    Ok((front_matter, rest[end + 1..].concat()))
}

fn yaml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_saphyr::from_str(text).map_err(|error| {
        format!(
            "has front matter that cannot be read: {}",
            error.without_snippet()
        )
    })
}

/// Each top-level key, with the lines that belong to it.
fn entries(front_matter: &str) -> impl Iterator<Item = &str> {
    let starts = front_matter.match_indices('\n').map(|(at, _)| at + 1);
    let ends = starts
        .filter(|start| front_matter[*start..].starts_with(char::is_alphanumeric))
        .chain([front_matter.len()]);
    ends.scan(0, |start, end| {
        Some(&front_matter[std::mem::replace(start, end)..end])
    })
}

/// Rewrites an entry as a block of text if YAML cannot read its value as text, as with `Use when: asked`.
fn repair(entry: &str, repaired_keys: &mut Vec<String>) -> String {
    match entry.split_once(':') {
        Some((key, value)) if yaml::<FrontMatter>(entry).is_err() => {
            repaired_keys.push(key.into());
            format!(
                "{key}: >-\n  {}\n",
                value.split_whitespace().collect::<Vec<_>>().join(" ")
            )
        }
        _ => entry.into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_description_with_a_colon_loads_as_typed(words in "[A-Z][a-z]{1,5}: [a-z]{1,5}( [!-\"$-~é]{1,6}){0,5}") {
            let file = format!("---\nname: a\ndescription: {words}\nlicense: MIT\n---\nBody");
            let mut warnings = Vec::new();
            let wanted = SkillFile { name: Some("a".into()), description: words, body: "Body".into() };
            prop_assert_eq!(SkillFile::parse(file.as_bytes(), &mut warnings), Ok(wanted));
            prop_assert_eq!(warnings.len(), 1);
        }
    }
}
