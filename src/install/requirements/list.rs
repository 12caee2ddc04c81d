//! A skill's requirements, as they are gathered.

use std::collections::BTreeSet;

use super::known::is_well_known;
use crate::base::text;
use crate::packages::Requirements;
use crate::packages::requirement::{NodeRequirement, PythonRequirement, split_node};

const MAX_REQUIREMENTS: usize = 500;
/// The most notes, and the most suggestions.
const MAX_SHOWN: usize = 20;

#[derive(Debug, Default, PartialEq)]
pub struct Found {
    pub requirements: Requirements,
    /// What was not taken, and why.
    pub notes: Vec<String>,
    /// The imports that no requirement seems to provide. A name from here is never installed.
    pub suggested: Vec<String>,
}

pub enum Requirement {
    Python(PythonRequirement),
    Node(NodeRequirement),
}

impl Requirement {
    /// As `--with` takes it.
    pub fn parse(written: &str) -> Result<Self, &'static str> {
        match written.strip_prefix("npm:") {
            Some(node) => node.to_owned().try_into().map(Self::Node),
            None => written.to_owned().try_into().map(Self::Python),
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Python(python) => python.name(),
            Self::Node(node) => format!("npm:{}", node.name()),
        }
    }
}

#[derive(Default)]
pub struct List {
    found: Found,
    names: BTreeSet<String>,
    /// The names of what the skill takes from outside the index, where a stranger may have the same name.
    foreign: BTreeSet<String>,
    /// What SKILL.md offers as a choice.
    optional: Vec<String>,
    /// How much has been read of the skill's files.
    pub bytes_read: usize,
}

impl List {
    /// Adds a requirement, as `--with` takes it, or a note that says why not. `source` is where it was written.
    pub fn add(&mut self, source: &str, written: &str) {
        let requirement = match Requirement::parse(written) {
            Ok(requirement) => requirement,
            Err(reason) => {
                if written.contains('@') {
                    self.mark_foreign(written);
                }
                self.mark_egg_foreign(written);
                return self.refuse(source, written, reason);
            }
        };
        let Requirements { python, node, .. } = &mut self.found.requirements;
        if python.len() + node.len() >= MAX_REQUIREMENTS {
            return self.note(format!(
                "only its first {MAX_REQUIREMENTS} requirements were taken"
            ));
        }
        let is_new = self.names.insert(requirement.name());
        match requirement {
            // Two requirements of one project both hold, and may have different markers.
            Requirement::Python(each) if !python.contains(&each) => python.push(each),
            Requirement::Node(each) if is_new => node.push(each),
            _ => {}
        }
    }

    /// Keeps the package that `written` starts with from being taken from the index, wherever else it is named.
    pub fn mark_foreign(&mut self, written: &str) {
        let name = match written.strip_prefix("npm:") {
            Some(node) => format!("npm:{}", split_node(node).0),
            None => written.split('@').next().unwrap_or_default().into(),
        };
        let name = Requirement::parse(&name).map(|each| each.name());
        self.foreign
            .extend(name.ok().filter(|name| !is_well_known(name)));
    }

    /// The same for the project that a URL in `written` names with `#egg=`.
    pub fn mark_egg_foreign(&mut self, written: &str) {
        if let Some((_, rest)) = written.split_once("egg=") {
            self.mark_foreign(rest.split(['&', ' ']).next().unwrap_or_default());
        }
    }

    /// `name` is as [`Requirement::name`] gives it.
    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub fn require_python(&mut self, versions: &str) {
        let all = &mut self.found.requirements.requires_python;
        if !all.contains(versions) && all.len() + versions.len() < 200 {
            *all = [all, versions].join(",").trim_matches(',').into();
        }
    }

    pub fn refuse(&mut self, source: &str, written: &str, reason: &str) {
        // A URL may hold a password.
        let shown = match written.split_once("://") {
            Some((scheme, rest)) => {
                let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                format!(
                    "{scheme}://{}{path}",
                    authority.rsplit('@').next().unwrap_or_default()
                )
            }
            None => written.into(),
        };
        self.note(format!(
            "{source}: `{}` was left out: {reason}",
            text::shorten(&shown, 80)
        ));
    }

    pub fn note(&mut self, note: String) {
        push_shown(&mut self.found.notes, &note);
    }

    pub fn offer(&mut self, written: &str) {
        push_shown(&mut self.optional, written);
    }

    pub fn suggest(&mut self, import: &str) {
        push_shown(&mut self.found.suggested, &text::shorten(import, 60));
    }

    /// `chosen` is what the operator added.
    pub fn finish(mut self, chosen: &[String]) -> Found {
        for each in chosen
            .iter()
            .flat_map(|written| Requirement::parse(written))
        {
            self.foreign.remove(&each.name());
        }
        let Requirements { python, node, .. } = &mut self.found.requirements;
        python.retain(|each| !self.foreign.contains(&each.name()));
        node.retain(|each| !self.foreign.contains(&format!("npm:{}", each.name())));
        let left_out = Vec::from_iter(self.foreign.intersection(&self.names).map(String::as_str));
        if !left_out.is_empty() {
            self.found.notes.push(format!(
                "it takes these from outside your index, so they were left out: {}. If your index has the same packages, use --with",
                text::shorten(&left_out.join(", "), 300)
            ));
        }
        let python = &self.found.requirements.python;
        self.optional.retain(|written| {
            !self.names.contains(written) && python.iter().all(|each| each.as_str() != written)
        });
        if !self.optional.is_empty() {
            let optional = self.optional.join(", ");
            let note =
                format!("SKILL.md has optional packages, which --with would add: {optional}");
            self.found.notes.push(note);
        }
        self.found
    }
}

fn push_shown(all: &mut Vec<String>, one: &str) {
    let one = text::printable(&text::shorten(one, 300));
    if all.len() < MAX_SHOWN && !all.contains(&one) {
        all.push(one);
    }
}
