//! The folders that are served: keeping their skills loaded, each under an id of its own.

mod find;
mod flags;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use tracing::{info, warn};

use super::server::Server;
use crate::base::text;
use crate::exec::Warmup;
use crate::manifest::Source;
use crate::manifest::folder::find_manifests;
use crate::policy::Grants;
use crate::registry::reload::{ConfigWatch, ScanTimer, WatchedSkill};
use crate::registry::{Origin, Skill};
use crate::result::{Code, Failure};
pub use find::{manifests_under, skipped_under};
use flags::{Flags, flag_of};

const MAX_SKILLS: usize = 10_000;

pub struct Folders {
    roots: Vec<PathBuf>,
    flags: Flags,
    config: ConfigWatch,
    /// By the path of each manifest.
    entries: BTreeMap<PathBuf, Entry>,
    timer: ScanTimer,
}

#[derive(Default)]
struct Entry {
    watched: WatchedSkill,
    /// The id in its manifest, while another manifest has that id.
    waits_for: Option<String>,
}

impl Entry {
    /// Returns why the skill is not served. It gives up any id that it had, or two manifests could never swap theirs.
    fn wait_for(&mut self, id: &str, holder: &Path) -> Failure {
        self.watched.forget();
        self.waits_for = Some(id.into());
        Code::INVALID_MANIFEST.because(format!("the id {id} is that of {}", holder.display()))
    }
}

impl Folders {
    pub fn new(server: &Server, roots: Vec<PathBuf>, flags: Grants) -> Result<Self, Failure> {
        let config = ConfigWatch::new(&server.supervisor.host, &flags);
        for root in &roots {
            fs::metadata(root).map_err(|error| {
                Code::INVALID_CONFIG.because(format!("cannot serve {}: {error}", root.display()))
            })?;
            if manifests_under(root).is_empty()
                && let Err(failure) = find_manifests(root)
            {
                log_failure("folder_empty", root, &failure);
            }
            log_skipped(root);
        }
        let mut folders = Self {
            flags: Flags::new(flags, &roots, &manifests(&roots))?,
            roots,
            config,
            entries: BTreeMap::new(),
            timer: ScanTimer::new(),
        };
        let registry = &server.supervisor.registry;
        registry
            .server_flags
            .get_or_init(|| folders.flags.shared.clone());
        folders.refresh(server);
        let entries = folders.entries.values();
        let skills = Vec::from_iter(entries.flat_map(|entry| &entry.watched.skill));
        folders.flags.log_reach(skills.iter().copied());
        if !folders.flags.shared.limit_flags.is_empty() {
            let releases = server.database.read(|tx| tx.all_releases())?;
            folders.flags.log_limits(
                &skills,
                releases.iter().any(|release| release.added.is_some()),
            );
        }
        Ok(folders)
    }

    /// Takes in any edit of the folders, of `config.toml` or of a policy. Returns whether the skills may have changed.
    pub fn refresh(&mut self, server: &Server) -> bool {
        let supervisor = &server.supervisor;
        let is_reconfigured = self.config.reload(
            &supervisor.host,
            &supervisor.registry,
            &self.flags.shared,
            |failure| warn!(event = "edit_ignored", "{}", failure.message),
        );
        if is_reconfigured {
            info!(event = "reloaded", "the configuration has been read again");
            for entry in self.entries.values_mut() {
                entry.watched.invalidate();
            }
            self.timer.reset();
        }
        let scanned = self
            .timer
            .run_if_due(|| scan(&self.roots, &mut self.entries, server));
        let Some(scan) = scanned.filter(|scan| scan.has_removed || !scan.edited.is_empty()) else {
            return is_reconfigured;
        };
        for path in scan.edited {
            self.load(server, &path);
        }
        for path in self.waiting_for_free_id() {
            self.load(server, &path);
        }

        let served = self.entries.values().filter_map(|Entry { watched, .. }| {
            Some((watched.label.as_ref()?.id.clone(), watched.skill.clone()))
        });
        supervisor.registry.served.replace(served.collect());
        true
    }

    fn waiting_for_free_id(&self) -> Vec<PathBuf> {
        let is_free = |id: &String| self.holder_of(id).is_none();
        let entries = self.entries.iter();
        let freed = entries.filter(|(_, entry)| entry.waits_for.as_ref().is_some_and(is_free));
        freed.map(|(path, _)| path.clone()).collect()
    }

    /// Loads the manifest at `path`. The manifest that had an id first keeps it, except against one that the operator
    /// has named.
    fn load(&mut self, server: &Server, path: &Path) {
        let mut entry = self.entries.remove(path).unwrap_or_default();
        entry.waits_for = None;
        let mut source = Source::read(path);
        if let Ok(read) = &source
            && let id = read.manifest.id.as_str()
            && let Some(holder) = self.holder_of(id).cloned()
        {
            let config = server.config().unwrap_or_default();
            let is_named = |manifest| self.flags.name(manifest) || config.names(manifest);
            if is_named(path) && !is_named(&holder) {
                let unnamed = self.entries.entry(holder.clone()).or_default();
                log_failure("not_served", &holder, &unnamed.wait_for(id, path));
            } else {
                source = Err(entry.wait_for(id, &holder));
            }
        }
        let updated = entry.watched.update(source, |source| {
            let host = &server.supervisor.host;
            if let Some(warning) = host.config()?.unapplied_settings(&source) {
                warn!(event = "settings_not_applied", "{warning}");
            }
            let origin = Origin::Served(source.folder.digest(server.database.folder()));
            let grants = self.flags.for_skill(&source);
            Skill::load_from(origin, source, &grants, host, Warmup::Now)
        });
        match (updated, &entry.watched.skill) {
            (Ok(()), Ok(skill)) => self.log_loaded(server, skill, path),
            (Err(failure), Ok(_)) => log_failure("edit_ignored", path, &failure),
            (_, Err(failure)) => log_failure("not_served", path, failure),
        }
        self.entries.insert(path.into(), entry);
    }

    fn holder_of(&self, id: &str) -> Option<&PathBuf> {
        let holds = |entry: &Entry| {
            entry
                .watched
                .label
                .as_ref()
                .is_some_and(|label| label.id == id)
        };
        let mut entries = self.entries.iter();
        entries.find_map(|(path, entry)| holds(entry).then_some(path))
    }

    fn log_loaded(&self, server: &Server, skill: &Skill, path: &Path) {
        let id = skill.id();
        let path = &*path.to_string_lossy();
        if let Ok(Some(_)) = server.database.read(|tx| tx.aliases(id)) {
            return warn!(
                event = "shadowed",
                skill_id = id,
                path,
                "{id} is published, and that is what is served"
            );
        }
        let reaching = self.flags.reaching(&skill.definition.source);
        let flags = Vec::from_iter(reaching.iter().map(flag_of));
        info!(event = "loaded", skill_id = id, path, flags.json = %json!(flags), "serving {id}");
    }
}

struct Scan {
    /// The manifests that are new or edited, in the order in which they were found.
    edited: Vec<PathBuf>,
    has_removed: bool,
}

/// Gives each manifest under `roots` an entry, and drops the entries of those that are gone.
fn scan(roots: &[PathBuf], entries: &mut BTreeMap<PathBuf, Entry>, server: &Server) -> Scan {
    let mut removed = std::mem::take(entries);
    let mut stamps = BTreeMap::new();
    let mut edited = Vec::new();
    for path in manifests(roots) {
        let stamp = *stamps
            .entry(path.parent().map(PathBuf::from))
            .or_insert_with(|| WatchedSkill::stamp(&path, &server.supervisor.host));
        let entry = entries
            .entry(path.clone())
            .or_insert_with(|| removed.remove(&path).unwrap_or_default());
        if entry.watched.has_changed(stamp) {
            edited.push(path);
        }
    }
    Scan {
        edited,
        has_removed: !removed.is_empty(),
    }
}

fn manifests(roots: &[PathBuf]) -> Vec<PathBuf> {
    let found = roots.iter().flat_map(|root| manifests_under(root));
    found.take(MAX_SKILLS).collect()
}

/// The canonical paths of `roots`, and of the folders of the skills in them.
pub fn skill_places(roots: &[PathBuf]) -> Vec<PathBuf> {
    let manifests = manifests(roots);
    let folders = manifests
        .iter()
        .map(|manifest| Path::new(".").join(manifest).with_file_name(""));
    let places = roots.iter().cloned().chain(folders);
    places
        .filter_map(|place| place.canonicalize().ok())
        .collect()
}

fn log_skipped(root: &Path) {
    let (links, unimported): (Vec<_>, Vec<_>) = skipped_under(root)
        .into_iter()
        .partition(|path| path.is_symlink());
    let kinds = [
        (
            links,
            "symlinks are not followed",
            "Name the folder that a link leads to.",
        ),
        (
            unimported,
            "they have a SKILL.md and no manifest",
            "Add them: sandbox add FOLDER",
        ),
    ];
    for (paths, reason, suggestion) in kinds {
        let paths = Vec::from_iter(paths.iter().map(|path| path.display().to_string()));
        if !paths.is_empty() {
            warn!(
                event = "skipped",
                suggestion,
                "these are not served, as {reason}: {}",
                text::some_of(&paths)
            );
        }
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
