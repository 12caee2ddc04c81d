//! The name of each script, which is the last segment of its id.

use std::collections::HashSet;
use std::path::Path;

use super::scripts::{Script, Scripts};
use crate::author::id::id_segment;
use crate::base::text;

const MAX_SCRIPT_NAME: usize = 40;

impl Scripts {
    pub fn named_entries(&self) -> Vec<(String, &Script)> {
        let entries = Vec::from_iter(self.entries());
        script_names(&entries).into_iter().zip(entries).collect()
    }
}

/// Names each script by the shortest form that no other script shares: its stem, its stem with its folders, or its
/// whole path. If there is none, the stem gets a number.
fn script_names(scripts: &[&Script]) -> Vec<String> {
    let forms = |script: &&Script| {
        let is_package = script.stem() == "__main__" && script.folder().file_name().is_some();
        let without_extension = if is_package {
            script.folder().into()
        } else {
            script.path.with_extension("")
        };
        let stem = Path::new(without_extension.file_name().unwrap_or_default());
        let path = &script.path;
        let short = |path| Path::strip_prefix(path, "scripts").unwrap_or(path);
        [stem, short(&without_extension), short(path), path].map(|path| {
            text::tail(&id_segment(&path.to_string_lossy()), MAX_SCRIPT_NAME).to_owned()
        })
    };
    let all: Vec<_> = scripts.iter().map(forms).collect();
    let mut taken = HashSet::new();
    let name = |own: &[String; 4]| {
        let unique = (0..4).filter(|form| {
            all.iter()
                .filter(|other| other[*form] == own[*form])
                .count()
                == 1
        });
        let numbered = (1..).map(|number| {
            format!(
                "{}-{number}",
                if own[0].is_empty() { "script" } else { &own[0] }
            )
        });
        let mut candidates = unique.map(|form| own[form].clone()).chain(numbered);
        candidates
            .find(|name| !name.is_empty() && taken.insert(name.clone()))
            .unwrap_or_default()
    };
    all.iter().map(name).collect()
}
