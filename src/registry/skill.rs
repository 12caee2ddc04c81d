//! A loaded skill: its definition, and the means to run it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::base::limits::Limit;
use crate::exec::process::view::Layout;
use crate::exec::{Definition, Executor, Host, Input, Names, Published, Warmup};
use crate::manifest::Source;
use crate::manifest::plan::Plan;
use crate::policy::Grants;
use crate::result::Failure;

/// A loaded skill, with its grants. It keeps sandboxes ready between calls, so load it once and share it. A clone
/// shares those sandboxes. After editing anything in its folder, load it again.
#[derive(Clone)]
pub struct Skill {
    pub(crate) definition: Arc<Definition>,
    pub(crate) work: Arc<Work>,
}

/// What a call of a skill does. A flow's steps go through the pipeline again, so a flow is not an executor.
pub enum Work {
    Leaf(Executor),
    Flow(Flow),
}

pub struct Flow {
    /// The skills in the flow's own folder, by their paths as its steps write them.
    pub own_skills: BTreeMap<String, Skill>,
    pub deadline: Option<Duration>,
}

/// Where a skill comes from.
pub enum Origin {
    /// A path, which is read once.
    Path,
    /// A folder that a server loads again when it changes, with the folder's digest.
    Served(String),
    Published(Box<Published>),
}

impl Skill {
    /// Loads a skill from a path, for a call that is about to come. Loading blocks, and runs none of the skill's code.
    pub(crate) fn load(source: Source, grants: &Grants, host: &Host) -> Result<Self, Failure> {
        Self::load_from(Origin::Path, source, grants, host, Warmup::Now)
    }

    pub(crate) fn load_from(
        origin: Origin,
        source: Source,
        grants: &Grants,
        host: &Host,
        warmup: Warmup,
    ) -> Result<Self, Failure> {
        let lineage = match &origin {
            Origin::Published(published) => Some(published.lineage.as_str()),
            Origin::Path | Origin::Served(_) => None,
        };
        let names = Names::new(&source, lineage);
        let grants = match origin {
            Origin::Published(_) => grants,
            Origin::Path | Origin::Served(_) => &host.config()?.grants_at_path(&source, grants),
        };
        Self::assemble(origin, source, names, grants, host, warmup)
    }

    fn assemble(
        origin: Origin,
        mut source: Source,
        names: Names,
        grants: &Grants,
        host: &Host,
        warmup: Warmup,
    ) -> Result<Self, Failure> {
        source.plan.as_ref().map_or(Ok(()), Plan::check)?;
        let own_skills = std::mem::take(&mut source.own_skills);
        grants.check_paths(&source.folder)?;
        let granted = grants.decide(&source.manifest.limits, &source.manifest.needs)?;
        // Before the schemas, so that a sandbox is built while they compile.
        let work = match &source.plan {
            None => Work::Leaf(Executor::load(&source, &granted, host, warmup)?),
            Some(plan) => {
                // A flow is refused the same grants as a program, even if none of its steps would get them.
                Layout::new(&granted, Some(&source.folder.path), host)?;
                Work::Flow(Flow::load(plan, own_skills, &names, grants, host)?)
            }
        };
        let input = source.input_schema()?;
        let output = source.output_schema()?;
        let (digest, published) = match origin {
            Origin::Path => (None, None),
            Origin::Served(digest) => (Some(digest), None),
            Origin::Published(published) => (Some(published.digest.clone()), Some(*published)),
        };
        let definition = Definition {
            blank_fallback: source.blank_fallback(output.as_ref())?,
            hidden_folders: host.private_folders(),
            source,
            input,
            output,
            granted,
            published,
            names,
            digest,
        };
        Ok(Self {
            definition: definition.into(),
            work: work.into(),
        })
    }

    /// Its id, such as `weather.forecast`.
    pub fn id(&self) -> &str {
        self.definition.id()
    }

    /// See [`Executor::check_input`].
    pub(crate) fn check_input(&self, input: &Input) -> Result<(), Failure> {
        match &*self.work {
            Work::Leaf(executor) => executor.check_input(&self.definition, input),
            Work::Flow(_) => Ok(()),
        }
    }

    /// Closes the sandboxes that no call has needed since the last time. Returns whether any is left.
    pub(super) fn shrink(&self) -> bool {
        match &*self.work {
            Work::Leaf(executor) => executor.shrink(),
            Work::Flow(flow) => flow.own_skills.values().filter(|own| own.shrink()).count() > 0,
        }
    }

    /// Whether this skill has a clone, as it does while a call runs.
    pub(super) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.work) > 1
    }

    /// Whether both come from one load.
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.work, &other.work)
    }
}

impl Flow {
    fn load(
        plan: &Plan,
        own_skills: BTreeMap<String, Source>,
        names: &Names,
        grants: &Grants,
        host: &Host,
    ) -> Result<Self, Failure> {
        let load = |(path, own): (String, Source)| {
            let names = names.of_own_skill(&path, &own);
            let grants = host.config()?.grants_at_path(&own, grants);
            Ok((
                path,
                Skill::assemble(Origin::Path, own, names, &grants, host, Warmup::OnFirstCall)?,
            ))
        };
        // When the grants are shared by many skills, `--timeout` is only the maximum that each may ask for, not a
        // deadline.
        let timeout_flag = match grants.limits() {
            Ok(flags) if grants.share.is_none() => flags.time(Limit::Timeout),
            _ => None,
        };
        Ok(Self {
            own_skills: own_skills
                .into_iter()
                .map(load)
                .collect::<Result<_, Failure>>()?,
            deadline: timeout_flag.or(plan.deadline),
        })
    }
}

impl fmt::Debug for Skill {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Skill")
            .field("id", &self.id())
            .field("path", &self.definition.source.path)
            .finish_non_exhaustive()
    }
}
