//! For tests of flows. The flow is `skill/flow.yaml`, and its name is `test.flow`.

use serde_json::{Value, json};

use super::{Fixture, Reply};

pub const FLOW: &str = "test.flow";
/// Notes its input's `as`, fails with its `fail` if that is there, and otherwise gives its input back.
pub const ACT: &str = r#"in=$(cat); [ "$in" ] || exit; as=${in#*'"as":"'}; echo "${as%%'"'*}" >>$RUNS
case $in in
*'"fail":"crash"'*) kill -9 $$;;
*'"fail":"hang"'*) sleep 20;;
*'"fail":"hold"'*) for _ in $(seq 2000); do [ -e $RUNS.go ] && break; sleep 0.01; done;;
*'"fail":"LATER"'*) [ -e $RUNS.go ] || { echo '{"error":{"code":"LATER","retryable":true}}'; exit 1; };;
*'"fail":"'*) code=${in#*'"fail":"'}; echo "{\"error\":{\"code\":\"${code%%'"'*}\",\"details\":{\"n\":7}}}"; exit 1;;
esac; printf %s "$in""#;

impl Fixture {
    /// `rest` is the flow after its name. Its own skills are `./act`, and the idempotent `./safe`.
    pub fn flow(rest: &str) -> Self {
        let place = Self::empty();
        place.part("act", ACT, "errors.FATAL.level = 'unrecoverable'");
        place.part("safe", ACT, "idempotent = true\nretry.max_attempts = 1");
        place.set_flow(rest);
        place
    }

    pub fn set_flow(&self, rest: &str) {
        self.write("skill/flow.yaml", format!("name: {FLOW}\n{rest}\n"));
    }

    pub fn part(&self, name: &str, script: &str, rest: &str) {
        let command = json!(["sh", "-c", script]);
        let runs = self.write("shared/.keep", "").replace(".keep", "runs");
        self.write(
            &format!("skill/{name}/skill.toml"),
            format!("id = '{name}'\ncommand = {command}\nenv.RUNS = {runs:?}\n{rest}\n"),
        );
    }

    /// Publishes `script` as `id`, from a folder of its own.
    pub fn publish_as(&self, id: &str, script: &str, rest: &str, flags: &[&str]) {
        self.part(id, script, rest);
        self.says(
            &[
                &["publish", &format!("skill/{id}"), "--allow-write", "shared"],
                flags,
            ]
            .concat(),
            0,
        );
    }

    pub fn run_flow(&self, input: Value, flags: &[&str]) -> Reply {
        self.call(input, &[&["--allow-write", "shared"], flags].concat())
    }

    /// Lets each step succeed that waits (`hold`) or fails for now (`LATER`).
    pub fn release_waiting_skills(&self) {
        self.write("shared/runs.go", "");
    }
}

/// A step that calls `./act` under its own id. `more` goes on in its input, and `rest` in the step.
pub fn step(id: &str, more: &str, rest: &str) -> String {
    format!("- {{ id: {id}, skill: ./act, input: {{ as: {id}, {more} }}, {rest} }}\n")
}

impl Reply {
    /// Each step, as `id` if it succeeded, and otherwise with its code or status.
    pub fn steps(&self) -> String {
        let one = |step: &Value| match step["code"].as_str().or(step["status"].as_str()).unwrap() {
            "success" => step["id"].as_str().unwrap().to_owned(),
            other => format!("{}:{other}", step["id"].as_str().unwrap()),
        };
        Vec::from_iter(self.json["steps"].as_array().into_iter().flatten().map(one)).join(" ")
    }
}
