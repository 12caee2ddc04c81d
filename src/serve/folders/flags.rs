//! A server's grant flags, and which of its folders' skills each one reaches.
//!
//! A flag names a skill by its path, and never by its id: any manifest can claim any id.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde_json::json;
use tracing::{info, warn};

use super::find::skipped_under;
use crate::base::text;
use crate::manifest::Source;
use crate::manifest::grant::{Grant, flag};
use crate::policy::Grants;
use crate::policy::settings::SkillSettings;
use crate::policy::share::{self, CREDENTIALS, Share};
use crate::registry::Skill;
use crate::result::{Code, Failure};

pub struct Flags {
    /// All but the credentials.
    pub shared: Grants,
    /// The credentials that name a skill, each with that skill's folder or manifest.
    named: Vec<(PathBuf, Grant)>,
    /// The credentials that name none. They are for `only_skill`.
    unnamed: Vec<Grant>,
    /// The manifest of the skill, if the folders had exactly one at the start. One that is added later does not change that.
    only_skill: Option<PathBuf>,
}

impl Flags {
    /// `manifests` are those that are under `roots` at the start.
    pub fn new(
        mut shared: Grants,
        roots: &[PathBuf],
        manifests: &[PathBuf],
    ) -> Result<Self, Failure> {
        let mut named = Vec::new();
        let mut unnamed = Vec::new();
        for kind in CREDENTIALS {
            for written in shared.settings.take(kind) {
                let mut parts = written.as_bytes().rsplitn(2, |byte| *byte == b':');
                let name = OsStr::from_bytes(parts.next().unwrap_or_default());
                let grant = kind
                    .parse(name)
                    .map_err(|reason| Code::INVALID_CONFIG.because(reason))?;
                match parts.next().map(OsStr::from_bytes) {
                    Some(skill) => named.push((locate(skill, &grant, roots, manifests)?, grant)),
                    None => unnamed.push(grant),
                }
            }
        }
        shared.decide_without_manifest()?;
        Ok(Self {
            shared,
            named,
            unnamed,
            only_skill: match manifests {
                [only] if roots.iter().all(|root| skipped_under(root).is_empty()) => {
                    Some(only.clone())
                }
                _ => None,
            },
        })
    }

    /// Whether a flag names the skill with this manifest.
    pub fn name(&self, manifest: &Path) -> bool {
        self.named_for(manifest).next().is_some()
    }

    fn named_for(&self, manifest: &Path) -> impl Iterator<Item = &Grant> {
        let named = self.named.iter();
        named.filter_map(|(place, grant)| share::is_at(manifest, place).then_some(grant))
    }

    fn is_only_skill(&self, source: &Source) -> bool {
        let only = self.only_skill.as_ref();
        only.is_some_and(|only| share::is_at(&source.path, only))
    }

    pub fn for_skill(&self, source: &Source) -> Grants {
        let mut grants = self.shared.clone();
        let is_only_skill = self.is_only_skill(source);
        if is_only_skill {
            for grant in &self.unnamed {
                grants.settings.allow(grant.kind(), grant.value());
            }
        }
        let mut own = SkillSettings::default();
        for grant in self.named_for(&source.path) {
            own.allow(grant.kind(), grant.value());
        }
        grants.share = Some(Share {
            manifest: source.path.clone(),
            own,
        });
        grants.has_shared_policy = !is_only_skill;
        grants
    }

    /// The grants of the flags that reach the skill in `source`.
    pub fn reaching(&self, source: &Source) -> Vec<Grant> {
        let mut reaching = self.for_skill(source).asked_for(&source.manifest.needs);
        reaching.extend(self.named_for(&source.path).cloned());
        reaching
    }

    /// Logs a line for each limit that some of the folders' skills do not get. Every added skill gets it.
    pub fn log_limits(&self, skills: &[&Skill], has_added_skill: bool) {
        let limits = self.shared.limits().unwrap_or_default();
        for (limit, amount) in limits.iter() {
            let lower = skills
                .iter()
                .filter(|skill| skill.definition.granted.limits.amount(limit) < amount);
            let lower = Vec::from_iter(lower.map(|skill| skill.id().to_owned()));
            let is_asked_for =
                |skill: &&Skill| skill.definition.manifest().limits.get(limit).is_some();
            let reaches_one =
                has_added_skill || lower.len() < skills.len() || skills.iter().any(is_asked_for);
            let written = self
                .shared
                .limit_flags
                .iter()
                .find(|(key, _)| key == limit.key());
            let flag = flag(limit.key(), written.map_or("", |(_, amount)| amount));
            let suggestion = "It sets the limit of an added skill. For a folder's skill it is only the most that the \
                manifest's [limits] may ask for.";
            if !reaches_one {
                warn!(
                    event = "flag_unused",
                    flag, suggestion, "{flag} reaches no skill"
                );
            } else if !lower.is_empty() {
                info!(
                    event = "limit_not_raised",
                    flag,
                    suggestion,
                    "{flag} does not raise the limit of {}",
                    text::some_of(&lower)
                );
            }
        }
    }

    /// Logs a line for each grant, with the skills that it reaches.
    pub fn log_reach<'a>(&self, skills: impl Iterator<Item = &'a Skill>) {
        let reached: Vec<_> = skills
            .map(|skill| (skill.id(), self.reaching(&skill.definition.source)))
            .collect();
        let mut grants = self.shared.settings.grants().unwrap_or_default();
        for grant in self.named.iter().map(|(_, grant)| grant) {
            if !grants.contains(grant) {
                grants.push(grant.clone());
            }
        }
        for grant in &self.unnamed {
            if self.only_skill.is_some() {
                grants.push(grant.clone());
                continue;
            }
            let flag = flag_of(grant);
            let example = grant.kind().flag(&format!("FOLDER:{}", grant.value()));
            warn!(
                event = "grant_withheld",
                flag,
                suggestion = format!("Name the skill's folder: {example}"),
                "{flag} reaches no skill: it names none, and there is not exactly one"
            );
        }
        for grant in grants {
            let ids = reached.iter().filter(|(_, given)| given.contains(&grant));
            let ids = Vec::from_iter(ids.map(|(id, _)| *id));
            let flag = flag_of(&grant);
            if ids.is_empty() {
                let suggestion = format!(
                    "A folder's skill must ask for it. For an added or published skill: sandbox grant NAME {flag}"
                );
                warn!(event = "granted", flag, skills.json = %json!(ids), suggestion, "{flag} reaches no skill");
            } else {
                info!(event = "granted", flag, skills.json = %json!(ids), "{flag} reaches {}", ids.join(", "));
            }
        }
    }
}

pub fn flag_of(grant: &Grant) -> String {
    grant.kind().flag(&grant.value())
}

/// The folder or manifest that `skill` means in a flag. It is a path if it has a slash, and otherwise a name in one of
/// `roots`. Only the operator chooses those names, unlike the ones further down.
fn locate(
    skill: &OsStr,
    grant: &Grant,
    roots: &[PathBuf],
    manifests: &[PathBuf],
) -> Result<PathBuf, Failure> {
    let mut places = if skill.as_bytes().contains(&b'/') {
        vec![PathBuf::from(skill)]
    } else {
        roots.iter().map(|root| root.join(skill)).collect()
    };
    places.retain(|place| manifests.iter().any(|found| share::is_at(found, place)));
    if let [place] = &places[..] {
        return Ok(place.clone());
    }
    let flag_for = |place: &Path| {
        let value = format!("{}:{}", place.display(), grant.value());
        grant.kind().flag(&value)
    };
    let problem = if places.is_empty() {
        // Most likely it is an id.
        let has_id = |found: &&PathBuf| {
            Source::read(found).is_ok_and(|source| skill == source.manifest.id.as_str())
        };
        let found = manifests.iter().filter(has_id);
        places.extend(found.map(|manifest| share::place_of(manifest).to_owned()));
        "no served skill's folder or manifest"
    } else {
        "more than one folder"
    };
    let flags = Vec::from_iter(
        places
            .iter()
            .map(|place| flag_for(&Path::new(".").join(place))),
    );
    let suggestion = if flags.is_empty() {
        "Write the path of the folder that holds the skill's manifest.".into()
    } else {
        format!("Write its path: {}", flags.join(", or "))
    };
    Err(Code::INVALID_CONFIG
        .because(format!("{} names {problem}", flag_for(skill.as_ref())))
        .suggest(suggestion))
}
