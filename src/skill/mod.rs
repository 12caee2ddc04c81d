//! A skill: its manifest, its schemas, and what the operator grants it. Loading one runs none of
//! its code, and reads nothing outside its folder on its word.

#[cfg(any(feature = "postgres", feature = "oci"))]
pub(crate) mod archive;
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
mod names;
pub(crate) mod plan;
pub(crate) mod policy;
pub(crate) mod recovery;
mod runtime;
pub(crate) mod schema;
pub(crate) mod script;
pub(crate) mod snapshot;
mod source;
pub(crate) mod stencil;
pub(crate) mod template;
pub(crate) mod tool;
pub(crate) mod units;
pub(crate) mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sandbox_runner::{Node, Pool, Stream, Unstartable};
use sha2::{Digest, Sha256};

use crate::failure::{Code, Failure};
use crate::host::Host;
use crate::json::Json;
use granted::Granted;
pub use grants::Grants;
pub(crate) use grants::Terms;
use limits::Limit;
use names::Names;
use plan::Plan;
use schema::Schema;
pub(crate) use source::{Named, Source};
use view::Layout;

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
    names: Names,
    pub(crate) layout: Layout,
    pub(crate) work: Work,
    /// Of its folder, if somebody loads it again when that changes.
    pub(crate) digest: Option<String>,
}

/// What a call of a skill does.
#[expect(clippy::large_enum_variant, reason = "most skills are programs")]
pub(crate) enum Work {
    Program(Program),
    Flow(Flow),
}

pub(crate) struct Program {
    /// The words that start it.
    pub start: Result<Vec<String>, Unstartable>,
    pub pool: Pool,
}

pub(crate) struct Flow {
    /// Its own skills, by their paths as its steps write them.
    pub parts: BTreeMap<String, Arc<Skill>>,
    pub deadline: Option<Duration>,
}

/// What a skill has from the registry.
#[derive(PartialEq)]
pub(crate) struct Published {
    pub lineage: String,
    pub digest: String,
    /// The name of its manifest, as a folder may have several.
    pub manifest: String,
    pub terms: Terms,
}

/// How a skill is loaded.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    /// Its first sandbox is built meanwhile.
    Warm,
    /// It may never be called.
    Cold,
}

impl Skill {
    pub(crate) fn load(source: Source, grants: &Grants, host: &Host) -> Result<Self, Failure> {
        Self::load_as(source, None, grants, host, Start::Warm)
    }

    pub(crate) fn load_as(
        source: Source,
        published: Option<Published>,
        grants: &Grants,
        host: &Host,
        start: Start,
    ) -> Result<Self, Failure> {
        let names = Names::new(&source, published.as_ref());
        let skill = Self::assemble(source, names, grants, host, start)?;
        Ok(Self {
            digest: published.as_ref().map(|published| published.digest.clone()),
            published,
            ..skill
        })
    }

    fn assemble(
        mut source: Source,
        names: Names,
        grants: &Grants,
        host: &Host,
        start: Start,
    ) -> Result<Self, Failure> {
        source.plan.as_ref().map_or(Ok(()), Plan::check)?;
        let (manifest, parts) = (&source.manifest, std::mem::take(&mut source.parts));
        grants.check_paths(&source.folder)?;
        let granted = grants.settle(&manifest.limits, &manifest.needs)?;
        let mut layout = Layout::new(&granted, Some(&source.folder.path), host)?;
        let work = match &source.plan {
            None => Work::Program(Program::new(&source, &granted, &mut layout, host, start)?),
            Some(plan) => {
                let load = |(path, part): (String, Source)| {
                    let names = names.of_part(&path, &part);
                    Ok((
                        path,
                        Arc::new(Self::assemble(part, names, grants, host, Start::Cold)?),
                    ))
                };
                // For many skills, a flag is only the most that one may ask for.
                let flag = grants
                    .limits()
                    .ok()
                    .filter(|_| !grants.on_request)
                    .and_then(|flags| flags.time(Limit::Timeout));
                Work::Flow(Flow {
                    parts: parts
                        .into_iter()
                        .map(load)
                        .collect::<Result<_, Failure>>()?,
                    deadline: flag.or(plan.deadline),
                })
            }
        };
        let (input, output) = (source.input_schema()?, source.output_schema()?);
        Ok(Self {
            blank: source.blank_fallback(output.as_ref())?,
            input,
            output,
            published: None,
            digest: None,
            source,
            names,
            layout,
            granted,
            work,
        })
    }

    /// Its id, such as `weather.forecast`.
    pub fn id(&self) -> &str {
        &self.names.id
    }

    /// Whether it is one of a flow's own.
    pub(crate) fn is_part(&self) -> bool {
        self.id() != self.source.manifest.id.as_str()
    }

    pub(crate) fn is_flow(&self) -> bool {
        matches!(self.work, Work::Flow(_))
    }

    /// Closes the sandboxes that no call has needed since the last time. Returns whether any is left.
    pub(crate) fn shrink(&self) -> bool {
        match &self.work {
            Work::Program(program) => program.pool.shrink(),
            Work::Flow(flow) => flow.parts.values().filter(|part| part.shrink()).count() > 0,
        }
    }

    /// A name that no other skill can take, for what is kept of it.
    pub(crate) fn identity(&self) -> String {
        self.names.identity.clone()
    }

    /// What its health is kept under.
    pub(crate) fn health_key(&self) -> PathBuf {
        self.names.health.clone()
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
            api: _,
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

impl Program {
    /// Adds to `layout` what the manifest asks for.
    fn new(
        source: &Source,
        granted: &Granted,
        layout: &mut Layout,
        host: &Host,
        start: Start,
    ) -> Result<Self, Failure> {
        let manifest = &source.manifest;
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
        if !takes_files && start == Start::Warm {
            pool.warm();
        }
        Ok(Self {
            start: script::start(&manifest.command.program, &source.folder),
            pool,
        })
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
