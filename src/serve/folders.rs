//! The folders that are served: finding their skills, and loading each again when it is edited.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use walkdir::WalkDir;

use super::Gateway;
use crate::exec::Warmup;
use crate::manifest::Source;
use crate::manifest::folder::{Folder, find_manifests};
use crate::policy::Grants;
use crate::registry::Origin;
use crate::registry::Skill;
use crate::result::{Code, Failure};

/// How far below a named folder a skill may be.
const MAX_DEPTH: usize = 4;
const MAX_SKILLS: usize = 10_000;

pub struct Folders {
    roots: Vec<PathBuf>,
    pub flags: Grants,
    /// By the path of each manifest.
    known: BTreeMap<PathBuf, Known>,
}

#[derive(Default)]
struct Known {
    stamp: Option<u64>,
    /// Its id, with its last good version or else why there is none.
    state: Option<(String, Result<Skill, Failure>)>,
}

impl Folders {
    pub fn new(gateway: &Gateway, roots: Vec<PathBuf>, flags: Grants) -> Result<Self, Failure> {
        flags.unasked()?;
        for root in &roots {
            fs::metadata(root).map_err(|error| {
                Code::INVALID_CONFIG.because(format!("cannot serve {}: {error}", root.display()))
            })?;
            if let (true, Err(failure)) = (manifests(root).is_empty(), find_manifests(root)) {
                report(gateway, "folder_empty", root, &failure);
            }
        }
        let mut folders = Self {
            roots,
            flags,
            known: BTreeMap::new(),
        };
        folders.refresh(gateway);
        Ok(folders)
    }

    /// After the operator's word has changed no old version may stay, good as it was. Each keeps its id.
    pub fn forget(&mut self) {
        for known in self.known.values_mut() {
            known.stamp = None;
            known.state = known.state.take().map(|(id, _)| {
                (
                    id,
                    Err(Code::INVALID_MANIFEST.because("its manifest no longer loads")),
                )
            });
        }
    }

    /// Returns whether anything changed.
    pub fn refresh(&mut self, gateway: &Gateway) -> bool {
        let paths: Vec<_> = self
            .roots
            .iter()
            .flat_map(|root| manifests(root))
            .take(MAX_SKILLS)
            .collect();
        let mut old = std::mem::take(&mut self.known);
        self.known = paths
            .iter()
            .map(|path| (path.clone(), Known::default()))
            .collect();
        for (path, known) in &mut self.known {
            *known = old.remove(path).unwrap_or_default();
        }
        let mut changed = !old.is_empty();
        let mut stamps = BTreeMap::new();
        for path in paths {
            let folder = path
                .parent()
                .filter(|folder| !folder.as_os_str().is_empty())
                .unwrap_or(Path::new("."));
            let stamp = || {
                Folder::stamp(
                    &fs::canonicalize(folder).unwrap_or_default(),
                    gateway.reader.folder(),
                )
            };
            let stamp = Some(*stamps.entry(folder.to_owned()).or_insert_with(stamp));
            // One that was kept out by another with its id gets another try when that one goes.
            let known = &self.known[&path];
            if known.stamp != stamp || (known.state.is_none() && !old.is_empty()) {
                let state = self.load(gateway, &path);
                self.known.insert(path, Known { stamp, state });
                changed = true;
            }
        }
        if changed {
            let skills = self.known.values().filter_map(|known| known.state.clone());
            gateway.supervisor.registry.served.replace(skills.collect());
        }
        changed
    }

    fn load(&self, gateway: &Gateway, path: &Path) -> Option<(String, Result<Skill, Failure>)> {
        let last_good = self.known[path]
            .state
            .clone()
            .filter(|(_, skill)| skill.is_ok());
        let broken = |failure: &Failure| {
            report(
                gateway,
                if last_good.is_some() {
                    "edit_ignored"
                } else {
                    "not_served"
                },
                path,
                failure,
            )
        };
        let source = Source::read(path).and_then(|source| self.check_id(path, source));
        let Ok(source) = source.inspect_err(broken) else {
            return self.known[path].state.clone();
        };
        let id = source.manifest.id.to_string();
        let origin = Origin::Served(source.folder.digest(gateway.reader.folder()));
        match Skill::load_from(
            origin,
            source,
            &self.flags,
            &gateway.supervisor.host,
            Warmup::Now,
        )
        .inspect_err(broken)
        {
            Err(failure) => last_good.or(Some((id, Err(failure)))),
            Ok(skill) => {
                let facts = json!({"skill_id": id, "path": path.to_string_lossy()});
                match gateway.reader.read(|tx| tx.aliases(&id)) {
                    Ok(Some(_)) => gateway.log.warn(
                        "shadowed",
                        &format!("{id} is published, and that is what is served"),
                        facts,
                    ),
                    _ => gateway.log.info("loaded", &format!("serving {id}"), facts),
                }
                Some((id, Ok(skill)))
            }
        }
    }

    /// Whoever has an id keeps it.
    fn check_id(&self, path: &Path, source: Source) -> Result<Source, Failure> {
        let id = source.manifest.id.as_str();
        match self.known.iter().find(|(other, known)| {
            *other != path && known.state.as_ref().is_some_and(|(taken, _)| taken == id)
        }) {
            Some((other, _)) => Err(Code::INVALID_MANIFEST
                .because(format!("the id {id} is that of {}", other.display()))),
            None => Ok(source),
        }
    }
}

/// Those at `root`, or else in the folders below it. No symlink is followed, and no skill's folder entered.
fn manifests(root: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let mut walk = WalkDir::new(root)
        .max_depth(MAX_DEPTH)
        .sort_by_file_name()
        .into_iter();
    while let Some(entry) = walk.next() {
        let Some(entry) = entry
            .ok()
            .filter(|entry| entry.depth() == 0 || entry.file_type().is_dir())
        else {
            continue;
        };
        let name = entry.file_name().to_string_lossy();
        let is_foreign = entry.depth() > 0 && (name.starts_with('.') || name == "node_modules");
        let here = if is_foreign {
            Vec::new()
        } else {
            find_manifests(entry.path()).unwrap_or_default()
        };
        if entry.path().is_dir()
            && (is_foreign || !here.is_empty() || entry.path().join("SKILL.md").exists())
        {
            walk.skip_current_dir();
        }
        found.extend(here);
    }
    found
}

fn report(gateway: &Gateway, event: &str, path: &Path, failure: &Failure) {
    gateway.log.warn(event, &failure.message, json!({"path": path.to_string_lossy(), "code": failure.code, "suggestion": failure.suggestion}));
}
