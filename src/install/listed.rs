//! The skills that a source has, each with its id.

use std::path::{Path, PathBuf};

use super::candidate::Named;
use super::fetch::Fetched;
use super::find;
use crate::author::id::id_segment;
use crate::base::text;
use crate::result::{Code, Failure};
use crate::store::{Added, Origin};

pub struct Listed {
    pub commit: Option<String>,
    pub skills: Vec<Named>,
    /// Those whose name cannot be read, by their paths.
    pub broken: Vec<(String, Failure)>,
    pub notes: Vec<String>,
    pub top: PathBuf,
}

impl Listed {
    /// `skip` has canonical paths that are not searched.
    pub fn read(
        Fetched {
            top,
            commit,
            mut notes,
        }: Fetched,
        origin: &Origin,
        skip: &[PathBuf],
    ) -> Result<Self, Failure> {
        let found = find::find(&top, &origin.under, skip)?;
        notes.extend(found.note);
        let mut skills = Vec::new();
        let mut broken = Vec::new();
        for place in found.places {
            match Named::read(&top, &place, origin.prefix.as_deref()) {
                Ok(skill) => skills.push(skill),
                Err(mut failure) => {
                    // The path of a download means nothing to the operator.
                    failure.message = failure.message.replace(&format!("{}/", top.display()), "");
                    broken.push((
                        Path::new(".").join(place.path).display().to_string(),
                        failure,
                    ));
                }
            }
        }
        Ok(Self {
            commit,
            skills,
            broken,
            notes,
            top,
        })
    }

    /// A skill may be named by its id, or as its `SKILL.md` has it.
    pub fn keep_only(&mut self, names: &[String], origin: &Origin) -> Result<(), Failure> {
        let prefix = origin
            .prefix
            .as_ref()
            .map_or(String::new(), |prefix| format!("{prefix}."));
        let is_named = |skill: &Named, name: &String| {
            [
                name.clone(),
                format!("{prefix}{name}"),
                format!("{prefix}{}", id_segment(name)),
            ]
            .contains(&skill.id.to_string())
        };
        self.broken
            .retain(|(path, _)| names.iter().any(|name| Path::new(path).ends_with(name)));
        for name in names {
            let is_broken = self
                .broken
                .iter()
                .any(|(path, _)| Path::new(path).ends_with(name));
            if !is_broken && !self.skills.iter().any(|skill| is_named(skill, name)) {
                let all = Vec::from_iter(self.skills.iter().map(|skill| skill.id.to_string()));
                let hint = text::did_you_mean(name, all.iter().map(String::as_str));
                return Err(Code::SKILL_NOT_FOUND
                    .because(format!(
                        "{} has no skill called {name:?}{hint}",
                        origin.source
                    ))
                    .suggest(format!("It has: {}", text::some_of(&all))));
            }
        }
        self.skills
            .retain(|skill| names.iter().any(|name| is_named(skill, name)));
        self.notes.clear();
        Ok(())
    }

    /// The skill that `added` came from. It may have moved, if no other has its name.
    pub fn take(&mut self, added: &Added) -> Result<Named, Failure> {
        let all = self.skills.iter().enumerate();
        let named = Vec::from_iter(all.filter(|(_, skill)| skill.id.as_str() == added.name));
        let in_place = named.iter().find(|(_, skill)| skill.path == added.path);
        let broken = self
            .broken
            .iter()
            .find(|(path, _)| Path::new(path) == Path::new(".").join(&added.path));
        match (in_place, broken, &named[..]) {
            (Some((index, _)), ..) | (None, None, [(index, _)]) => Ok(self.skills.remove(*index)),
            (None, Some((_, failure)), _) => Err(failure.clone()),
            _ => Err(Code::SKILL_NOT_FOUND
                .because(format!(
                    "{} no longer has it at {:?}",
                    added.origin.source, added.path
                ))
                .suggest(format!(
                    "The version that you have stays. To remove it: sandbox remove {} --all",
                    added.name
                ))),
        }
    }
}
