//! A skill: its manifest, its schemas, and what the operator grants it. Loading one runs none of
//! its code, and reads nothing outside its folder on its word.

pub(crate) mod card;
pub(crate) mod command;
pub(crate) mod document;
pub(crate) mod environment;
pub(crate) mod exit_codes;
pub(crate) mod folder;
pub(crate) mod granted;
pub(crate) mod grants;
pub(crate) mod hosts;
pub(crate) mod id;
pub(crate) mod limits;
pub(crate) mod manifest;
pub(crate) mod policy;
pub(crate) mod recovery;
mod runtime;
pub(crate) mod schema;
pub(crate) mod script;
pub(crate) mod snapshot;
pub(crate) mod stencil;
pub(crate) mod template;
pub(crate) mod units;
pub(crate) mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use sandbox_runner::{Node, Pool, Stream, Unstartable};
use sha2::{Digest, Sha256};

use crate::failure::{Code, Failure};
use crate::host::Host;
use crate::json::Json;
use document::Document;
use folder::Folder;
use granted::Granted;
pub use grants::Grants;
pub(crate) use grants::Terms;
use manifest::Manifest;
use schema::Schema;
use std::os::unix::ffi::OsStrExt;
use view::Layout;

/// The most placeholders and file fields in a manifest. Each costs a look through its schema.
const MAX_FIELDS: usize = 256;

/// A loaded skill, with its grants. It keeps sandboxes ready between calls, so load it once and
/// share it. After editing anything in its folder, load it again.
pub struct Skill {
    pub(crate) source: Source,
    pub(crate) input: Option<Schema>,
    pub(crate) output: Option<Schema>,
    /// Its static fallback with nothing filled in, which meets the output's schema.
    pub(crate) blank: Option<Json>,
    pub(crate) granted: Granted,
    pub(crate) published: Option<Published>,
    /// The words that start its program.
    pub(crate) start: Result<Vec<String>, Unstartable>,
    pub(crate) layout: Layout,
    pub(crate) pool: Pool,
    /// Of its folder, if somebody loads it again when that changes.
    pub(crate) digest: Option<String>,
}

/// What a skill has from the registry.
#[derive(PartialEq)]
pub(crate) struct Published {
    pub lineage: String,
    pub digest: String,
    pub terms: Terms,
}

/// A manifest that has been read, and where it is.
pub(crate) struct Source {
    pub manifest: Manifest,
    pub folder: Folder,
    /// The manifest's path in the canonical folder.
    pub path: PathBuf,
    document: Document,
}

/// What a skill that is run by its path is known by.
#[derive(Clone)]
pub(crate) struct Named {
    pub id: String,
    pub version: String,
    pub path: String,
}

impl Source {
    pub fn named(&self) -> Named {
        Named {
            id: self.manifest.id.to_string(),
            version: self.manifest.version.0.to_string(),
            path: self.path.to_string_lossy().into(),
        }
    }

    pub fn read(path: &Path) -> Result<Self, Failure> {
        let named = folder::find_manifest(path)?;
        let invalid = |message| Code::INVALID_MANIFEST.because(message);
        let unreadable = |error| invalid(format!("cannot read {}: {error}", named.display()));
        let folder = Folder::of(&named).map_err(unreadable)?;
        let name = Path::new(named.file_name().unwrap_or_default());
        let bytes = folder.read(name).map_err(unreadable)?;
        let document = Document::new(named.to_string_lossy(), &bytes).map_err(invalid)?;
        let mut manifest: Manifest = document.parse().map_err(invalid)?;
        if manifest.prestart
            && (manifest
                .command
                .words
                .iter()
                .any(|word| !word.fields().is_empty())
                || !manifest.input.files.is_empty())
        {
            return Err(invalid(format!(
                "{}: prestart needs all of the input on stdin, with no placeholder in the command and no files",
                named.display()
            )));
        }
        let stand_in = manifest
            .fallback
            .as_ref()
            .and_then(|fallback| fallback.skill.as_ref())
            .map(|name| &name.id);
        if manifest.needs.skills.iter().any(|id| Some(id) != stand_in) {
            return Err(Code::GRANT_REQUIRED.because(
                "the skill asks for needs.skills, which this version grants only for a fallback",
            ));
        }
        manifest.needs.skills = stand_in.into_iter().cloned().collect();
        if manifest.fields().count() + manifest.input.files.len() > MAX_FIELDS {
            return Err(invalid(format!(
                "{} has more than {MAX_FIELDS} placeholders and file fields",
                named.display()
            )));
        }
        Ok(Self {
            manifest,
            path: folder.path.join(name),
            folder,
            document,
        })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.document.text == other.document.text
    }

    pub fn input_schema(&self) -> Result<Option<Schema>, Failure> {
        self.schema(self.manifest.input.schema.as_ref())
    }

    pub fn output_schema(&self) -> Result<Option<Schema>, Failure> {
        self.schema(self.manifest.output.schema.as_ref())
    }

    /// A static fallback cannot fail, so it must meet the schema even with nothing to fill it.
    pub fn blank_fallback(&self, output: Option<&Schema>) -> Result<Option<Json>, Failure> {
        let Some(stencil) = self
            .manifest
            .fallback
            .as_ref()
            .and_then(|fallback| fallback.payload.as_ref())
        else {
            return Ok(None);
        };
        let blank = stencil.get_ref().fill(&|_| None).and_then(|blank| {
            match output.map(|schema| schema.check(&blank)) {
                Some(Err(problems)) => Err(format!(
                    "must meet the output's schema, even with every placeholder empty: {}",
                    problems[0]
                )),
                _ => Ok(Some(blank)),
            }
        });
        blank.map_err(|reason| {
            Code::INVALID_MANIFEST.because(
                self.document
                    .at(stencil.span(), &format!("the fallback's payload {reason}")),
            )
        })
    }

    fn schema(
        &self,
        written: Option<&toml::Spanned<toml::Value>>,
    ) -> Result<Option<Schema>, Failure> {
        let load = |written: &toml::Spanned<toml::Value>| {
            let schema = Schema::load(written.get_ref(), &self.folder);
            schema.map_err(|reason| {
                Code::INVALID_MANIFEST.because(self.document.at(written.span(), &reason))
            })
        };
        written.map(load).transpose()
    }
}

impl Skill {
    pub(crate) fn load(source: Source, grants: &Grants, host: &Host) -> Result<Self, Failure> {
        let manifest = &source.manifest;
        grants.check_paths(&source.folder)?;
        let granted = grants.settle(&manifest.limits, &manifest.needs)?;
        let mut layout = Layout::new(&granted, Some(&source.folder.path), host)?;
        if manifest.output.cwd {
            let added = layout.add_cwd(&source.folder.path);
            added.map_err(|message| Code::INVALID_MANIFEST.because(message))?;
        }
        let takes_files = !manifest.input.files.is_empty();
        if takes_files {
            layout.view.insert(view::IN, Node::Inputs);
        }
        if granted.state {
            layout.view.insert(view::STATE, Node::Seeded);
        }

        let pool = granted.pool(host, layout.view.clone(), [Stream::Pipe; 3])?;
        // The first sandbox is built while the schemas compile, unless the call may need its own.
        if !takes_files {
            pool.warm();
        }
        let (input, output) = (source.input_schema()?, source.output_schema()?);
        Ok(Self {
            blank: source.blank_fallback(output.as_ref())?,
            input,
            output,
            published: None,
            start: script::start(&manifest.command.program, &source.folder),
            digest: None,
            source,
            layout,
            granted,
            pool,
        })
    }

    /// Its id, such as `weather.forecast`.
    pub fn id(&self) -> &str {
        self.source.manifest.id.as_str()
    }

    /// A name that no other skill can take, for what is kept of it. The operator chose where the
    /// manifest is, or published it; an id alone is the skill's own word, which any can copy.
    pub(crate) fn identity(&self) -> String {
        let place = match &self.published {
            Some(published) => published.lineage.as_bytes(),
            None => self.source.path.as_os_str().as_bytes(),
        };
        let digest = Sha256::digest([place, b"\0", self.id().as_bytes()].concat());
        format!("{}-{}", self.id(), hex::encode(&digest[..16]))
    }

    /// What its health is kept under.
    pub(crate) fn health_key(&self) -> PathBuf {
        match self.published {
            Some(_) => format!("{}@{}", self.id(), self.source.manifest.version.0).into(),
            None => self.source.path.clone(),
        }
    }

    /// What its callers must hold.
    pub(crate) fn permissions(&self) -> BTreeSet<&String> {
        let added = self
            .published
            .iter()
            .flat_map(|published| &published.terms.permissions);
        self.source
            .manifest
            .permissions
            .iter()
            .chain(added)
            .collect()
    }

    /// Its variables, in a sandbox whose private folders are under `root`.
    pub(crate) fn env(&self, root: &str) -> BTreeMap<OsString, OsString> {
        let mut env =
            environment::environment(&self.granted, &self.layout, &self.source.manifest.env, root);
        let ours = [
            ("SKILL_OUT", view::OUT),
            ("SKILL_CONTEXT", view::CONTEXT),
            ("SKILL_METADATA", view::METADATA),
        ];
        let ours = ours
            .into_iter()
            .chain(self.granted.state.then_some(("SKILL_STATE", view::STATE)));
        env.extend(ours.map(|(name, path)| (name.into(), [root, path].concat().into())));
        env
    }

    /// A digest that changes with its limits and grants.
    pub(crate) fn grants_digest(&self) -> String {
        let Granted {
            limits,
            memory_slack,
            system,
            runtimes,
            paths,
            env,
            syscalls,
            devices,
            state,
            hosts,
            secrets,
            clients,
            least: _,
            health: _,
            recovery: _,
            skills: _,
        } = &self.granted;
        let mut paths: Vec<_> = paths
            .iter()
            .map(|path| format!("{:?} {:?}", path.canonical, path.access))
            .collect();
        paths.sort();
        hex::encode(Sha256::digest(format!(
            "{:?}",
            (
                limits,
                memory_slack,
                system,
                runtimes,
                paths,
                env,
                syscalls,
                devices,
                state,
                (hosts, secrets, clients)
            )
        )))
    }
}

impl fmt::Debug for Skill {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Skill")
            .field("id", &self.id())
            .field("path", &self.source.path)
            .finish_non_exhaustive()
    }
}
