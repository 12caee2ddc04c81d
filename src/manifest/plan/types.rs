//! A parsed flow: its steps, and the links between them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use serde_json::Value;

use crate::base::id::SkillName;
use crate::base::text;
use crate::manifest::folder::is_path;
use crate::manifest::json_template::JsonTemplate;
use crate::manifest::recovery::Retry;
use crate::manifest::template::{Field, INPUT};
use crate::result::{Code, Failure};

/// A step's position in its file, from 0.
pub type Index = usize;

/// The key of `on_failure` that matches every failure that no other key does.
pub const ANY: &str = "any";

/// The maximum number of mistakes to look for. Each can cost a search for the name that was meant.
pub const MAX_MISTAKES: usize = 20;
/// An error message. It completes a sentence that begins with the step.
pub const UNDO_WITH_DEDUPE: &str =
    "has an undo, and its skill has dedupe, so a later flow would take the undone work for its own";

/// A flow's file, parsed.
#[derive(Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The steps in topological order: each comes after all that lead to it.
    pub order: Vec<Index>,
    pub output: Option<Located<JsonTemplate>>,
    pub deadline: Option<Duration>,
    /// Error messages, each with its file and line. They do not stop the parsing, so that `sandbox check` can list all
    /// of them.
    pub mistakes: Vec<String>,
}

#[derive(Debug)]
pub struct Step {
    pub id: Located<String>,
    pub action: Action,
    pub undo: Option<Action>,
    pub needs: Option<Located<Vec<Index>>>,
    pub on_success: Option<Located<Index>>,
    /// The handler of each failure, by an error's code, a status, or [`ANY`].
    pub on_failure: BTreeMap<String, Located<Index>>,
    pub when: Option<Located<Condition>>,
    pub recovers: bool,
}

/// A call that a step makes: its main one, or its undo.
#[derive(Debug)]
pub struct Action {
    pub skill: Located<Callee>,
    pub input: Option<Located<JsonTemplate>>,
    /// The timeout of each attempt.
    pub timeout: Option<Duration>,
    pub retry: Option<Located<Retry>>,
}

#[derive(Debug, serde::Deserialize)]
#[serde(try_from = "String")]
pub enum Callee {
    Published(SkillName),
    /// One of the flow's own skills, by its path in the flow's folder.
    Own(String),
}

/// A step's `when`.
#[derive(Debug)]
pub struct Condition {
    pub value: JsonTemplate,
    pub test: Test,
}

#[derive(Debug)]
pub enum Test {
    /// The value is present, and is not null, false, zero or empty.
    Truthy,
    Equals(Value),
    NotEquals(Value),
}

/// A value from a flow's file, with the line that it is on.
#[derive(Debug)]
pub struct Located<T> {
    pub value: T,
    pub line: usize,
}

/// An edge that leads to a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// The given step succeeded or was skipped. It is just above this step in the file, or names it under `on_success`.
    After(Index),
    /// The given step failed, and its failure was routed to this step.
    Failure(Index),
}

/// The document that a placeholder reads from.
pub enum Origin {
    Input,
    /// The failure that was routed here.
    Error,
    Payload(Index),
    /// A step's `status`, `error`, `fallback` and `files`.
    Facts(Index),
}

impl Plan {
    /// Fails if the plan has a mistake.
    pub fn check(&self) -> Result<(), Failure> {
        match &self.mistakes[..] {
            [] => Ok(()),
            [one] => Err(Code::INVALID_MANIFEST.because(one)),
            [first, more @ ..] => Err(Code::INVALID_MANIFEST
                .because(first)
                .suggest(format!("`sandbox check` lists {} more.", more.len()))),
        }
    }

    /// Every step's call and undo.
    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.steps.iter().flat_map(Step::actions)
    }

    /// The links that lead to a step. Once its `needs` are met, any one link lets it run. With no link, the `needs` are
    /// enough.
    pub fn links(&self, index: Index) -> Vec<Link> {
        let mut links = Vec::new();
        for (from, step) in self.steps.iter().enumerate() {
            if step.on_success.as_ref().is_some_and(|to| to.value == index) {
                links.push(Link::After(from));
            }
            if step.on_failure.values().any(|to| to.value == index) {
                links.push(Link::Failure(from));
            }
        }
        if links.is_empty() && self.steps[index].needs.is_none() {
            links.extend(index.checked_sub(1).map(Link::After));
        }
        links
    }

    /// The document that `field` reads, and the path within it. An error completes a sentence that begins with the
    /// placeholder.
    pub fn origin<'a>(&self, field: &'a Field) -> Result<(Origin, Vec<&'a str>), String> {
        const FACTS: [&str; 4] = ["status", "error", "fallback", "files"];
        let segments = Vec::from_iter(field.segments());
        let (origin, rest) = match segments[..] {
            [INPUT, ..] => (Origin::Input, 1),
            ["error", ..] => (Origin::Error, 1),
            ["steps", id, "payload", ..] => (Origin::Payload(self.find(id)?), 3),
            ["steps", id, fact, ..] if FACTS.contains(&fact) => (Origin::Facts(self.find(id)?), 2),
            ["steps", ..] => {
                return Err(format!(
                    "must go on with a step's id, and then payload, {}",
                    FACTS.join(", ")
                ));
            }
            _ => {
                return Err(format!(
                    "must begin with steps, error or a dot; the flow's input has {{{{.{field}}}}}"
                ));
            }
        };
        Ok((origin, segments[rest..].to_vec()))
    }

    fn find(&self, id: &str) -> Result<Index, String> {
        let found = self.steps.iter().position(|step| step.id.value == id);
        found.ok_or_else(|| format!("names the unknown step {:?}", text::shorten(id, 64)))
    }
}

impl Step {
    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        std::iter::once(&self.action).chain(&self.undo)
    }

    pub fn needed(&self) -> &[Index] {
        self.needs.as_ref().map_or(&[], |needs| &needs.value)
    }
}

impl Link {
    /// The step that the link starts at.
    pub fn from(self) -> Index {
        match self {
            Self::After(step) | Self::Failure(step) => step,
        }
    }
}

impl TryFrom<String> for Callee {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        if is_path(Path::new(&written)) {
            return Ok(Self::Own(written));
        }
        written.try_into().map(Self::Published)
    }
}

impl fmt::Display for Callee {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Published(name) => name.fmt(formatter),
            Self::Own(path) => path.fmt(formatter),
        }
    }
}
