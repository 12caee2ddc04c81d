//! A view translated to host paths, and the Landlock rules that confine a program to those paths.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use landlock::RulesetCreated;

use super::slot_folder::{SCRATCH_PREFIX, SlotFolder};
use crate::error::Fault;
use crate::landlock::{allow, allow_listing, build};
use crate::view::{Access, MACHINE_INFO_FILES, Node, Owner, View, join_under, open_path, reaches};

pub struct AllowedPaths {
    paths: Vec<(PathBuf, Access)>,
    /// What the view hides inside `paths`. Another of `paths` may lie inside one of these.
    hidden: Vec<PathBuf>,
    /// What the view has copies of. The host may have removed some since.
    originals: Vec<PathBuf>,
    listable: Vec<PathBuf>,
}

impl AllowedPaths {
    pub fn new(view: &View, slot_folder: &SlotFolder) -> Self {
        let host = view
            .binds()
            .map(|(_, source, access, owner)| match &slot_folder.copy {
                Some(copy) if owner == Owner::Program => (copy.clone(), access),
                _ => (source.into(), access),
            });
        let private = view.nested().filter_map(|(path, node, enclosing)| {
            let is_private = matches!(node, Node::Scratch | Node::Seeded | Node::Inputs { .. });
            (is_private && enclosing.is_none())
                .then(|| (join_under(&slot_folder.root, path), Access::Write))
        });
        let info_files = MACHINE_INFO_FILES.map(|file| (PathBuf::from(file), Access::Read));
        let listable = view.iter().filter_map(|(_, node)| match node {
            Node::Copy { listable, .. } => Some(listable),
            _ => None,
        });
        Self {
            originals: view.originals().map(PathBuf::from).collect(),
            listable: listable.flatten().map(PathBuf::from).collect(),
            paths: host
                .chain(private)
                .chain(info_files.into_iter().filter(|(file, _)| file.exists()))
                .collect(),
            hidden: view.hidden_host_paths(),
        }
    }

    /// Whether the program may read the canonical `path`.
    pub fn can_read(&self, path: &Path) -> bool {
        self.access_to(path).next().is_some()
            || self.originals.iter().any(|top| path.starts_with(top))
            || self.listable.iter().any(|folder| folder == path)
    }

    /// Whether the program may change the canonical `path`.
    pub fn can_write(&self, path: &Path) -> bool {
        self.access_to(path).any(|access| access == Access::Write) && !self.contains_hidden(path)
    }

    pub fn rules(&self, terminals: &[OwnedFd]) -> Result<RulesetCreated, Fault> {
        build(terminals, |ruleset| {
            for original in self.originals.iter().flat_map(|path| open_path(path)) {
                allow(ruleset, original, Access::Read)?;
            }
            for folder in self.listable.iter().flat_map(|path| open_path(path)) {
                allow_listing(ruleset, folder)?;
            }
            self.paths.iter().try_for_each(|(path, access)| {
                let named = |error: io::Error| {
                    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
                };
                self.allow(ruleset, path, *access).map_err(named)
            })
        })
    }

    /// A Landlock rule applies to everything below its path. So a folder that contains something
    /// hidden may only be listed, and each of its other entries gets a rule of its own.
    fn allow(&self, ruleset: &mut RulesetCreated, path: &Path, access: Access) -> io::Result<()> {
        if self.hidden.iter().any(|hidden| hidden == path) {
            return Ok(());
        } else if !self.contains_hidden(path) {
            return allow(ruleset, open_path(path)?, access);
        }
        allow_listing(ruleset, open_path(path)?)?;
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            if !entry
                .file_name()
                .as_bytes()
                .starts_with(SCRATCH_PREFIX.as_bytes())
            {
                // Errors are ignored: a symlink needs no rule, and a removed entry cannot have one.
                let _ = self.allow(ruleset, &entry.path(), access);
            }
        }
        Ok(())
    }

    /// The access given by each allowed path that contains `path`, with nothing hidden in between.
    fn access_to(&self, path: &Path) -> impl Iterator<Item = Access> {
        let reaching = self
            .paths
            .iter()
            .filter(move |(top, _)| reaches(top, path, &self.hidden));
        reaching.map(|(_, access)| *access)
    }

    fn contains_hidden(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| hidden.starts_with(path))
    }
}
