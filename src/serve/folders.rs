//! The folders that are served: finding their skills, and reloading a skill when it is edited.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tracing::{info, warn};
use walkdir::WalkDir;

use super::server::Server;
use crate::exec::Warmup;
use crate::manifest::Source;
use crate::manifest::folder::{Folder, find_manifests};
use crate::policy::Grants;
use crate::registry::{Origin, Skill};
use crate::result::{Code, Failure};

/// How far below a served folder a skill may be.
const MAX_DEPTH: usize = 4;
const MAX_SKILLS: usize = 10_000;

pub struct Folders {
    roots: Vec<PathBuf>,
    pub flags: Grants,
    /// By the path of each manifest.
    entries: BTreeMap<PathBuf, Entry>,
}

#[derive(Default)]
struct Entry {
    /// The folder's stamp at the last load. `None` makes the next refresh load it.
    stamp: Option<u64>,
    /// `None` if the manifest has never been read, or another manifest has its id.
    served: Option<ServedSkill>,
}

/// A skill's id, with its last version that loaded or else the reason why there is none.
type ServedSkill = (String, Result<Skill, Failure>);

impl Folders {
    pub fn new(server: &Server, roots: Vec<PathBuf>, flags: Grants) -> Result<Self, Failure> {
        flags.decide_without_manifest()?;
        for root in &roots {
            fs::metadata(root).map_err(|error| {
                Code::INVALID_CONFIG.because(format!("cannot serve {}: {error}", root.display()))
            })?;
            if manifests_under(root).is_empty()
                && let Err(failure) = find_manifests(root)
            {
                log_failure("folder_empty", root, &failure);
            }
        }
        let mut folders = Self {
            roots,
            flags,
            entries: BTreeMap::new(),
        };
        folders.refresh(server);
        Ok(folders)
    }

    /// After a config reload, drops every loaded version: its grants may have changed. Each manifest keeps its id.
    pub fn invalidate(&mut self) {
        for entry in self.entries.values_mut() {
            entry.stamp = None;
            if let Some((_, skill)) = &mut entry.served {
                *skill = Err(Code::INVALID_MANIFEST.because("its manifest no longer loads"));
            }
        }
    }

    /// Loads the skills that are new or edited, and drops those that are gone. Returns whether there were any.
    pub fn refresh(&mut self, server: &Server) -> bool {
        let paths: Vec<_> = self
            .roots
            .iter()
            .flat_map(|root| manifests_under(root))
            .take(MAX_SKILLS)
            .collect();
        let mut removed = std::mem::take(&mut self.entries);
        for path in &paths {
            self.entries
                .entry(path.clone())
                .or_insert_with(|| removed.remove(path).unwrap_or_default());
        }
        let mut changed = !removed.is_empty();
        let mut stamps = BTreeMap::new();
        for path in paths {
            let folder = path
                .parent()
                .filter(|folder| !folder.as_os_str().is_empty())
                .unwrap_or(Path::new("."));
            let stamp = *stamps.entry(folder.to_owned()).or_insert_with(|| {
                Folder::stamp(
                    &fs::canonicalize(folder).unwrap_or_default(),
                    server.database.folder(),
                )
            });
            let entry = &self.entries[&path];
            // A manifest whose id was taken gets another try when any manifest is removed.
            let id_may_be_free = entry.served.is_none() && !removed.is_empty();
            if entry.stamp != Some(stamp) || id_may_be_free {
                let served = self.load(server, &path);
                self.entries.insert(
                    path,
                    Entry {
                        stamp: Some(stamp),
                        served,
                    },
                );
                changed = true;
            }
        }
        if changed {
            let skills = self
                .entries
                .values()
                .filter_map(|entry| entry.served.clone());
            server.supervisor.registry.served.replace(skills.collect());
        }
        changed
    }

    /// What to serve for the manifest at `path`. After an edit that does not load, that is the last version that did.
    fn load(&self, server: &Server, path: &Path) -> Option<ServedSkill> {
        let previous = &self.entries[path].served;
        let has_good_version = matches!(previous, Some((_, Ok(_))));
        let event = if has_good_version {
            "edit_ignored"
        } else {
            "not_served"
        };
        let log_broken = |failure: &Failure| log_failure(event, path, failure);

        let source = Source::read(path).and_then(|source| self.check_id_is_free(path, source));
        let Ok(source) = source.inspect_err(log_broken) else {
            return previous.clone();
        };
        let id = source.manifest.id.to_string();
        let origin = Origin::Served(source.folder.digest(server.database.folder()));
        let loaded = Skill::load_from(
            origin,
            source,
            &self.flags,
            &server.supervisor.host,
            Warmup::Now,
        );
        match loaded.inspect_err(log_broken) {
            Ok(skill) => {
                log_loaded(server, &id, path);
                Some((id, Ok(skill)))
            }
            Err(_) if has_good_version => previous.clone(),
            Err(failure) => Some((id, Err(failure))),
        }
    }

    /// The manifest that had an id first keeps it.
    fn check_id_is_free(&self, path: &Path, source: Source) -> Result<Source, Failure> {
        let id = source.manifest.id.as_str();
        match self.entries.iter().find(|(other, entry)| {
            *other != path && entry.served.as_ref().is_some_and(|(taken, _)| taken == id)
        }) {
            Some((other, _)) => Err(Code::INVALID_MANIFEST
                .because(format!("the id {id} is that of {}", other.display()))),
            None => Ok(source),
        }
    }
}

/// The manifests at `root`, or else in the folders below it. No symlink is followed, and no skill's folder is entered.
fn manifests_under(root: &Path) -> Vec<PathBuf> {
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
        let is_ignored = entry.depth() > 0 && (name.starts_with('.') || name == "node_modules");
        let here = if is_ignored {
            Vec::new()
        } else {
            find_manifests(entry.path()).unwrap_or_default()
        };
        if entry.path().is_dir()
            && (is_ignored || !here.is_empty() || entry.path().join("SKILL.md").exists())
        {
            walk.skip_current_dir();
        }
        found.extend(here);
    }
    found
}

fn log_loaded(server: &Server, id: &str, path: &Path) {
    let path = &*path.to_string_lossy();
    match server.database.read(|tx| tx.aliases(id)) {
        Ok(Some(_)) => warn!(
            event = "shadowed",
            skill_id = id,
            path,
            "{id} is published, and that is what is served"
        ),
        _ => info!(event = "loaded", skill_id = id, path, "serving {id}"),
    }
}

fn log_failure(event: &str, path: &Path, failure: &Failure) {
    let path = &*path.to_string_lossy();
    warn!(
        event,
        path,
        code = failure.code,
        suggestion = failure.suggestion,
        "{}",
        failure.message
    );
}
