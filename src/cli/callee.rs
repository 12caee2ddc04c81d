//! The skill that `exec` calls. Under `--every` it follows edits, as a served skill does.

use std::path::PathBuf;

use super::output::warn;
use super::target;
use crate::manifest::Source;
use crate::pipeline::{Supervisor, Target};
use crate::policy::Grants;
use crate::registry::Skill;
use crate::registry::reload::{ConfigWatch, ScanTimer, WatchedSkill};
use crate::result::Failure;

pub struct Callee<'a> {
    supervisor: &'a Supervisor,
    path_or_name: PathBuf,
    flags: Grants,
    /// `None` for a published skill, which the registry resolves for each call.
    by_path: Option<WatchedSkill>,
    /// `None` if there is only one call.
    watch: Option<(ConfigWatch, ScanTimer)>,
}

impl<'a> Callee<'a> {
    pub fn for_one_call(supervisor: &'a Supervisor, path_or_name: PathBuf, flags: Grants) -> Self {
        let mut callee = Self::new(supervisor, path_or_name, flags);
        callee.load();
        callee
    }

    pub fn for_many_calls(
        supervisor: &'a Supervisor,
        path_or_name: PathBuf,
        flags: Grants,
    ) -> Self {
        let mut callee = Self::new(supervisor, path_or_name, flags);
        let config = ConfigWatch::new(&supervisor.host, &callee.flags);
        callee.watch = Some((config, ScanTimer::new()));
        callee.refresh();
        callee
    }

    fn new(supervisor: &'a Supervisor, path_or_name: PathBuf, flags: Grants) -> Self {
        Self {
            supervisor,
            by_path: target::is_path(&path_or_name).then(WatchedSkill::default),
            path_or_name,
            flags,
            watch: None,
        }
    }

    /// Takes in any edit of the skill, of `config.toml` or of a policy.
    pub fn refresh(&mut self) {
        let Supervisor { host, registry, .. } = self.supervisor;
        let Some((config, timer)) = &mut self.watch else {
            return;
        };
        let is_reconfigured = config.reload(host, registry, &self.flags, warn_of_ignored_edit);
        let Some(watched) = &mut self.by_path else {
            return;
        };
        if is_reconfigured {
            watched.invalidate();
            timer.reset();
        }
        let stamp = timer.run_if_due(|| WatchedSkill::stamp(&self.path_or_name, host));
        if stamp.is_some_and(|stamp| watched.has_changed(stamp)) {
            self.load();
        }
    }

    fn load(&mut self) {
        let Some(watched) = &mut self.by_path else {
            return;
        };
        let host = &self.supervisor.host;
        let updated = watched.update(Source::read(&self.path_or_name), |source| {
            if let Some(warning) = host.config()?.unapplied_settings(&source) {
                warn(&warning);
            }
            Skill::load(source, &self.flags, host)
        });
        if let (Err(failure), Ok(_)) = (updated, &watched.skill) {
            warn_of_ignored_edit(&failure);
        }
    }

    pub fn target(&self) -> Target {
        match &self.by_path {
            None => Target::Name(
                self.path_or_name.to_string_lossy().into(),
                self.flags.clone(),
            ),
            Some(watched) => match &watched.skill {
                Ok(skill) => Target::Loaded(skill.clone()),
                Err(refusal) => self.refused(refusal.clone()),
            },
        }
    }

    /// The target of a call that is refused before it is made.
    pub fn refused(&self, refusal: Failure) -> Target {
        let label = self.by_path.as_ref().and_then(|skill| skill.label.clone());
        Target::Refused(label, refusal)
    }
}

fn warn_of_ignored_edit(failure: &Failure) {
    warn(&format!("an edit is ignored: {}", failure.message));
}
