//! A skill: its manifest, its schemas, and what the operator grants it. Loading one runs none of
//! its code, and reads nothing outside its folder on its word.

pub(crate) mod command;
pub(crate) mod document;
pub(crate) mod environment;
pub(crate) mod exit_codes;
pub(crate) mod folder;
pub(crate) mod grants;
pub(crate) mod hosts;
pub(crate) mod id;
pub(crate) mod limits;
pub(crate) mod manifest;
pub(crate) mod policy;
mod runtime;
pub(crate) mod schema;
pub(crate) mod script;
pub(crate) mod template;
pub(crate) mod units;
pub(crate) mod view;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use sandbox_runner::{Node, Pool, Stream, Unstartable};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use crate::failure::{Code, Failure};
use crate::host::Host;
use document::Document;
use folder::Folder;
use grants::Granted;
pub use grants::Grants;
use limits::Limit;
use manifest::Manifest;
use schema::Schema;
use view::Layout;

/// The most placeholders and file fields in a manifest. Each costs a look through its schema.
const MAX_FIELDS: usize = 256;

/// A loaded skill, with its grants. It keeps sandboxes ready between calls, so load it once and
/// share it. After editing anything in its folder, load it again.
pub struct Skill {
    pub(crate) source: Source,
    pub(crate) input: Option<Schema>,
    pub(crate) output: Option<Schema>,
    pub(crate) granted: Granted,
    /// The words that start its program.
    pub(crate) start: Result<Vec<String>, Unstartable>,
    pub(crate) layout: Layout,
    pub(crate) pool: Pool,
    /// A permit for each call that may run at once.
    pub(crate) turns: Semaphore,
}

/// A manifest that has been read, and where it is.
pub(crate) struct Source {
    pub manifest: Manifest,
    pub folder: Folder,
    /// The manifest's path in the canonical folder.
    pub path: PathBuf,
    document: Document,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let named = folder::find_manifest(path)?;
        let invalid = |message| Code::INVALID_MANIFEST.because(message);
        let unreadable = |error| invalid(format!("cannot read {}: {error}", named.display()));
        let folder = Folder::of(&named).map_err(unreadable)?;
        let name = Path::new(named.file_name().unwrap_or_default());
        let bytes = folder.read(name).map_err(unreadable)?;
        let document = Document::new(named.to_string_lossy(), &bytes).map_err(invalid)?;
        let manifest: Manifest = document.parse().map_err(invalid)?;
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

    pub fn input_schema(&self) -> Result<Option<Schema>, Failure> {
        self.schema(self.manifest.input.schema.as_ref())
    }

    pub fn output_schema(&self) -> Result<Option<Schema>, Failure> {
        self.schema(self.manifest.output.schema.as_ref())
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
        Ok(Self {
            input: source.input_schema()?,
            output: source.output_schema()?,
            start: script::start(&manifest.command.program, &source.folder),
            turns: Semaphore::new(granted.limits.amount(Limit::Concurrency) as usize),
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
