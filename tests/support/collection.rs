//! A collection of Agent Skills in the fixture's folder `source/`.

use serde_json::Value;

use super::{Fixture, host};

impl Fixture {
    /// Writes the skill `name` at `source/FOLDER`, with these files beside its `SKILL.md`.
    pub fn agent_skill(&self, folder: &str, name: &str, files: &[(&str, &str)]) {
        let text =
            format!("---\nname: {name}\ndescription: What {name} does.\n---\nHow to use {name}.\n");
        self.write(&format!("source/{folder}/SKILL.md"), text);
        for (path, content) in files {
            self.write(&format!("source/{folder}/{path}"), content);
        }
    }

    /// A collection whose one skill, `demo`, has the script `say`.
    pub fn with_demo(script: &str) -> Self {
        let place = Self::empty();
        place.agent_skill("demo", "demo", &[("scripts/say.sh", script)]);
        place
    }

    /// Runs `script` in `source/`, with a git that has none of this machine's settings.
    pub fn git(&self, script: &str) -> String {
        let settings = "export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 EMAIL=a@example.com \
            GIT_AUTHOR_NAME=a GIT_COMMITTER_NAME=a";
        let said = host(
            &self.path("source"),
            &format!("set -e; {settings}; {script}"),
        );
        said.trim().into()
    }

    /// Commits all of `source/`, and returns the commit.
    pub fn commit(&self) -> String {
        self.git("[ -d .git ] || git init -q -b main; git add -A; git commit -qm change; git rev-parse HEAD")
    }

    pub fn source_url(&self) -> String {
        format!("file://{}", self.text_path("source"))
    }

    /// The ids that `sandbox list` shows.
    pub fn listed(&self) -> Value {
        super::registry::each(self.json(&["list"]).as_array().unwrap(), "skill_id")
    }
}
