//! A view as host paths, and the Landlock rules that keep a program to them.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use landlock::RulesetCreated;

use super::Site;
use crate::error::Fault;
use crate::landlock::{allow, allow_listing, build};
use crate::view::{MACHINE_FACTS, locate, under};
use crate::{Access, Node, Owner, View};

pub struct Reach {
    paths: Vec<(PathBuf, Access)>,
    /// The folders in those that the view covers up.
    hidden: Vec<PathBuf>,
}

impl Reach {
    pub fn new(view: &View, site: &Site) -> Self {
        let host = binds(view).map(|(_, source, access, owner)| match &site.copy {
            Some(copy) if owner == Owner::Program => (copy.clone(), access),
            _ => (source.into(), access),
        });
        let private = view.nested().filter_map(|(path, node, enclosing)| {
            let access = match (node, enclosing) {
                (Node::Scratch | Node::Seeded, None) => Access::Write,
                (Node::Inputs, None) => Access::Read,
                _ => return None,
            };
            Some((under(&site.root, path), access))
        });
        let facts = MACHINE_FACTS.map(|fact| (PathBuf::from(fact), Access::Read));
        Self {
            paths: host
                .chain(private)
                .chain(facts.into_iter().filter(|(fact, _)| fact.exists()))
                .collect(),
            hidden: hidden(view),
        }
    }

    /// Whether the program may read the canonical `path`.
    pub fn shows(&self, path: &Path) -> bool {
        self.around(path).next().is_some()
    }

    /// Whether it may change it.
    pub fn lets_change(&self, path: &Path) -> bool {
        self.around(path).any(|access| access == Access::Write) && !self.holds_hidden(path)
    }

    pub fn rules(&self, terminals: &[OwnedFd]) -> Result<RulesetCreated, Fault> {
        build(terminals, |ruleset| {
            self.paths.iter().try_for_each(|(path, access)| {
                let named = |error: io::Error| {
                    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
                };
                self.allow(ruleset, path, *access).map_err(named)
            })
        })
    }

    /// A rule holds for all that is below it. So the folders on the way to a hidden one can only be
    /// listed, and each of their other entries gets a rule of its own.
    fn allow(&self, ruleset: &mut RulesetCreated, path: &Path, access: Access) -> io::Result<()> {
        if self.is_hidden(path) {
            return Ok(());
        } else if !self.holds_hidden(path) {
            return allow(ruleset, locate(path)?, access);
        }
        allow_listing(ruleset, locate(path)?)?;
        for entry in fs::read_dir(path)? {
            // A symlink needs no rule, and an entry that has gone can have none.
            let _ = self.allow(ruleset, &entry?.path(), access);
        }
        Ok(())
    }

    fn around(&self, path: &Path) -> impl Iterator<Item = Access> {
        let around = self
            .paths
            .iter()
            .filter(move |(top, _)| path.starts_with(top) && !self.is_hidden(path));
        around.map(|(_, access)| *access)
    }

    fn is_hidden(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| path.starts_with(hidden))
    }

    fn holds_hidden(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| hidden.starts_with(path))
    }
}

/// Each bind's path in the view, its source, its access and its owner.
pub fn binds(view: &View) -> impl Iterator<Item = (&Path, &Path, Access, Owner)> {
    view.iter().filter_map(|(path, node)| match node {
        Node::Bind {
            source,
            access,
            owner,
        } => Some((path, Path::new(source), *access, *owner)),
        _ => None,
    })
}

/// The host folders that a shelf covers.
pub fn hidden(view: &View) -> Vec<PathBuf> {
    let shelves = view.iter().filter(|(_, node)| **node == Node::Shelf);
    let covered = shelves.filter_map(|(shelf, _)| {
        let sources = binds(view)
            .filter_map(|(at, source, ..)| Some(source.join(shelf.strip_prefix(at).ok()?)));
        sources.last()
    });
    covered.collect()
}
