//! The lock file: exactly which skills and packages are added. It holds no grant, as it may come from anyone.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::address;
use super::names::Taken;
use super::requirements::check_extra;
use super::stored::Stored;
use crate::admin::AdminSession;
use crate::base::document::Document;
use crate::base::id::SkillId;
use crate::base::units::Unit;
use crate::packages::Lock;
use crate::result::{Code, Failure};
use crate::store::{Added, Origin};

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 64 << 20;
const HEADER: &str = "# Written by `sandbox lock`. `sandbox sync` adds exactly these skills and packages, and grants nothing.\n";

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct LockFile {
    version: u32,
    #[serde(default)]
    skills: BTreeMap<String, Entry>,
    /// By their ids, as many skills may share one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    packages: BTreeMap<String, Lock>,
}

/// [`Added`] and [`Origin`] say what each field means.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    source: String,
    #[serde(rename = "ref")]
    reference: Option<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    under: String,
    prefix: Option<String>,
    commit: Option<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    path: String,
    digest: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    with: Vec<String>,
    packages: Option<String>,
}

/// One skill of a lock file. `added` has no scripts, which only its files can tell.
pub struct Locked {
    pub added: Added,
    pub lock: Lock,
}

/// The lock file of the skills that are added. A source within the folder `here` gets a relative path, which holds in
/// another copy of the project.
pub fn write(
    session: &AdminSession,
    here: &Path,
    warnings: &mut Vec<String>,
) -> Result<String, Failure> {
    session.require_admin("write a lock file")?;
    let mut file = LockFile {
        version: VERSION,
        skills: BTreeMap::new(),
        packages: BTreeMap::new(),
    };
    for (release, added) in Taken::read(session)?.added() {
        let Added {
            name,
            origin,
            commit,
            path,
            digest,
            with,
            packages,
            scripts: _,
        } = added.clone();
        match Stored::read(session, release)?.lock {
            Some(lock) => file.packages.extend(packages.clone().map(|id| (id, lock))),
            None => warnings.push(format!(
                "{name} is locked without its packages; `sandbox update {name}` installs them"
            )),
        }
        let Origin {
            mut source,
            reference,
            under,
            prefix,
        } = origin;
        if let Ok(inner) = Path::new(&source).strip_prefix(here) {
            source = format!("./{}", inner.display());
        }
        file.skills.insert(
            name,
            Entry {
                source,
                reference,
                under,
                prefix,
                commit,
                path,
                digest,
                with,
                packages,
            },
        );
    }
    let text = toml::to_string(&file).map_err(|error| Code::INTERNAL.because(error.to_string()))?;
    Ok(format!("{HEADER}{text}"))
}

pub fn read(path: &Path) -> Result<Vec<Locked>, Failure> {
    let shown = path.display();
    let read = || {
        let mut bytes = Vec::new();
        let opened =
            File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        if opened.map_err(|error| format!("cannot read {shown}: {error}"))? as u64 > MAX_BYTES {
            return Err(format!(
                "{shown} is larger than {}",
                Unit::Size.show(MAX_BYTES)
            ));
        }
        let file: LockFile = Document::new(shown.to_string(), &bytes)?.parse()?;
        if file.version != VERSION {
            return Err(format!(
                "{shown} has the format {}, and this sandbox reads {VERSION}",
                file.version
            ));
        }
        let folder = Path::new(".").join(path).with_file_name("");
        let entries = file.skills.into_iter().map(|(name, entry)| {
            locked(&name, entry, &file.packages, &folder)
                .map_err(|reason| format!("{shown}: [skills.{name:?}]: {reason}"))
        });
        entries.collect()
    };
    read().map_err(|message| Code::INVALID_CONFIG.because(message))
}

fn locked(
    name: &str,
    entry: Entry,
    locks: &BTreeMap<String, Lock>,
    folder: &Path,
) -> Result<Locked, String> {
    let Entry {
        mut source,
        reference,
        under,
        prefix,
        commit,
        path,
        digest,
        with,
        packages,
    } = entry;
    if source.starts_with("./") {
        let found = folder.join(&source).canonicalize();
        source = found
            .map_err(|error| format!("cannot open {source}: {error}"))?
            .display()
            .to_string();
    }
    let origin = Origin {
        source,
        reference,
        under,
        prefix,
    };
    let is_digest = |commit: &str| {
        hex::decode(commit.trim_start_matches("sha256:")).is_ok_and(|bytes| bytes.len() >= 20)
    };
    match (address::check(&origin)?, &commit) {
        (address::Kind::Folder, None) => {}
        (address::Kind::Folder, Some(_)) => return Err("a folder has no commit".into()),
        (_, None) => return Err("the key \"commit\" is missing".into()),
        (_, Some(commit)) if !is_digest(commit) => {
            return Err(format!("{commit:?} is not a commit"));
        }
        (_, Some(_)) => {}
    }
    address::check_inner_path(&path)?;
    let lock = match packages {
        Some(id) => locks
            .get(&id)
            .cloned()
            .ok_or(format!("there is no [packages.{id:?}]"))?,
        None => Lock::default(),
    };
    let added = Added {
        name: SkillId::try_from(name.to_owned())?.to_string(),
        origin,
        commit,
        path,
        digest,
        scripts: BTreeMap::new(),
        with: with
            .iter()
            .map(|package| check_extra(package))
            .collect::<Result<_, _>>()?,
        packages: (!lock.is_empty()).then(|| lock.id()),
    };
    Ok(Locked { added, lock })
}
