//! A flow's file, as a manifest and a plan of steps. Like any manifest it is hostile, and only asks.

mod graph;
pub mod parts;
mod written;
mod yaml;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde_json::Value;

use super::json_template::JsonTemplate;
use super::recovery::Retry;
use super::template::{Field, INPUT};
use crate::base::id::SkillName;
use crate::result::{Code, Failure};
pub use written::read;

/// A step's place in its file.
pub type Index = usize;

/// The route for a failure that no other names.
pub const ANY: &str = "any";

/// No more are looked for. Each can cost a search for the name that was meant.
pub const MAX_MISTAKES: usize = 20;
/// It completes a sentence that begins with the step.
pub const UNDO_WITH_DEDUPE: &str =
    "has an undo, and its skill has dedupe, so a later flow would take the undone work for its own";

#[derive(Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// Each step comes after all that lead to it.
    pub order: Vec<Index>,
    pub output: Option<Lined<JsonTemplate>>,
    pub deadline: Option<Duration>,
    /// Each with its file and line. They are kept so that `check` can find the rest as well.
    pub mistakes: Vec<String>,
}

#[derive(Debug)]
pub struct Step {
    pub id: Lined<String>,
    pub action: Action,
    pub undo: Option<Action>,
    pub needs: Option<Lined<Vec<Index>>>,
    pub on_success: Option<Lined<Index>>,
    /// By an error's code, a status, or [`ANY`].
    pub on_failure: BTreeMap<String, Lined<Index>>,
    pub when: Option<Lined<Condition>>,
    pub recovers: bool,
}

/// A call.
#[derive(Debug)]
pub struct Action {
    pub skill: Lined<Callee>,
    pub input: Option<Lined<JsonTemplate>>,
    /// Of each attempt.
    pub timeout: Option<Duration>,
    pub retry: Option<Lined<Retry>>,
}

#[derive(Debug, serde::Deserialize)]
#[serde(try_from = "String")]
pub enum Callee {
    Published(SkillName),
    /// A path in the flow's folder.
    Own(String),
}

#[derive(Debug)]
pub struct Condition {
    pub value: JsonTemplate,
    pub test: Test,
}

#[derive(Debug)]
pub enum Test {
    /// It is none of absent, null, false, zero and empty.
    Set,
    Equals(Value),
    Differs(Value),
}

/// Something that a file says, and where.
#[derive(Debug)]
pub struct Lined<T> {
    pub value: T,
    pub line: usize,
}

/// What leads to a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// That step succeeded or was skipped, and is above it or names it under `on_success`.
    After(Index),
    /// That step failed, and was routed here.
    Failure(Index),
}

/// What a placeholder reads. The rest of its segments lead into that.
pub enum Origin {
    Input,
    /// The failure that was routed here.
    Error,
    Payload(Index),
    /// A step's `status`, `error`, `fallback` and `files`.
    Facts(Index),
}

impl Plan {
    pub fn check(&self) -> Result<(), Failure> {
        match &self.mistakes[..] {
            [] => Ok(()),
            [one] => Err(Code::INVALID_MANIFEST.because(one)),
            [first, more @ ..] => Err(Code::INVALID_MANIFEST
                .because(first)
                .suggest(format!("`sandbox check` lists {} more.", more.len()))),
        }
    }

    /// Each step's own call, and its undoing.
    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.steps.iter().flat_map(Step::actions)
    }

    /// Any one of these lets a step run, once it has its `needs`. With none, those alone do.
    pub fn links(&self, index: Index) -> Vec<Link> {
        let mut links = Vec::new();
        for (from, step) in self.steps.iter().enumerate() {
            links.extend(
                step.on_success
                    .as_ref()
                    .filter(|to| to.value == index)
                    .map(|_| Link::After(from)),
            );
            links.extend(
                step.on_failure
                    .values()
                    .find(|to| to.value == index)
                    .map(|_| Link::Failure(from)),
            );
        }
        if links.is_empty() && self.steps[index].needs.is_none() {
            links.extend(index.checked_sub(1).map(Link::After));
        }
        links
    }

    /// An error completes a sentence that begins with the placeholder.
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
        found.ok_or_else(|| {
            format!(
                "names the unknown step {:?}",
                crate::base::text::shorten(id, 64)
            )
        })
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
    pub fn from(self) -> Index {
        match self {
            Self::After(step) | Self::Failure(step) => step,
        }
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
