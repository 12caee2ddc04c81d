//! For tests of published skills. The id is `test.skill`, unless the manifest's text begins with another.

use std::fs;
use std::process::Child;

use serde_json::{Value, json};

use super::{Fixture, Reply};

pub const ID: &str = "test.skill";

impl Fixture {
    /// Writes a version whose program is `script`. `$RUNS` is a file that `--allow-write shared` lets it write.
    pub fn version(&self, version: &str, script: &str, rest: &str) {
        fs::create_dir_all(self.path("shared")).unwrap();
        let (id, rest) = rest.strip_prefix("id = ").map_or((ID, rest), |rest| {
            rest.split_once('\n').unwrap_or((rest, ""))
        });
        let command = json!(["sh", "-c", script]);
        let runs = self.path("shared/runs");
        self.write("skill/skill.toml", format!("id = '{id}'\nversion = '{version}'\ncommand = {command}\nenv.RUNS = {runs:?}\n{rest}\n"));
    }

    /// Publishes a version that may write `$RUNS`, and returns what was said.
    #[track_caller]
    pub fn publish(&self, version: &str, script: &str, rest: &str, flags: &[&str]) -> String {
        self.version(version, script, rest);
        self.says(
            &[&["publish", "./skill", "--allow-write", "shared"], flags].concat(),
            0,
        )
    }

    /// A fixture in which each of `versions` is published, and answers with its own number.
    pub fn with_versions(versions: &[&str]) -> Self {
        let place = Self::empty();
        for version in versions {
            place.publish(version, &format!("echo '\"{version}\"'"), "", &[]);
        }
        place
    }

    pub fn start(&self, name: &str, flags: &[&str]) -> Child {
        self.sandbox(&[&["exec", name], flags].concat())
            .spawn()
            .unwrap()
    }

    pub fn dispatch(&self, name: &str, flags: &[&str]) -> Reply {
        self.start(name, flags).into()
    }

    /// The lines that skills have written to `$RUNS`.
    pub fn runs(&self) -> Vec<String> {
        fs::read_to_string(self.path("shared/runs"))
            .unwrap_or_default()
            .lines()
            .map(String::from)
            .collect()
    }

    /// What a command that succeeds prints on stdout.
    #[track_caller]
    pub fn prints(&self, args: &[&str]) -> String {
        let output = self.sandbox(args).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.prints(&[args, &["--json"]].concat())).unwrap()
    }

    #[track_caller]
    pub fn json_lines(&self, args: &[&str]) -> Vec<Value> {
        self.prints(args)
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    #[track_caller]
    pub fn audit(&self, flags: &[&str]) -> Vec<Value> {
        self.json_lines(&[&["audit", "export"], flags].concat())
    }

    #[track_caller]
    pub fn token(&self, name: &str, permissions: &str) -> String {
        self.prints(&["token", "create", name, "--permission", permissions])
    }

    /// The header with a new token.
    pub fn bearer(&self, name: &str, permissions: &str) -> String {
        format!("Authorization: Bearer {}", self.token(name, permissions))
    }

    /// The prefix of a `seq` in its audit chain: nothing, or on PostgreSQL its node's name.
    pub fn chain(&self) -> String {
        fs::read_to_string(self.path("home/node"))
            .map_or(String::new(), |node| format!("{}=", node.trim()))
    }

    /// Changes the store behind the sandbox's back.
    pub fn sql(&self, statements: &str) {
        if let Some(url) = self.env.get("SANDBOX_STORE") {
            return drop(super::services::psql(url, statements));
        }
        rusqlite::Connection::open(self.path("home/state.db"))
            .unwrap()
            .execute_batch(statements)
            .unwrap();
    }
}

impl From<Child> for Reply {
    fn from(call: Child) -> Self {
        call.wait_with_output().unwrap().into()
    }
}

/// The value of `key` in each of `records`.
pub fn each(records: &[Value], key: &str) -> Value {
    records.iter().map(|record| record[key].clone()).collect()
}

impl Fixture {
    /// Publishes an echo for each id, with the rest of its manifest.
    pub fn stock(skills: &[(&str, &str)]) -> Self {
        let place = Self::empty();
        for (id, rest) in skills {
            place.write(
                &format!("stock/{id}.skill.toml"),
                format!("id = '{id}'\ncommand = ['cat']\n{rest}"),
            );
        }
        place.says(&["publish", "./stock"], 0);
        place
    }

    /// The ids that `sandbox search` gives.
    #[track_caller]
    pub fn finds(&self, query: &str, flags: &[&str]) -> Value {
        each(
            self.json(&[&["search", query], flags].concat())
                .as_array()
                .unwrap(),
            "skill_id",
        )
    }
}

impl Fixture {
    /// Writes the SSH keys `name` and `name.pub`, and returns the path of the public one.
    pub fn ssh_key(&self, name: &str) -> String {
        let seed = std::array::from_fn(|index| name.as_bytes()[index % name.len()]);
        let key = ssh_key::PrivateKey::from(ssh_key::private::Ed25519Keypair::from_seed(&seed));
        self.write(name, key.to_openssh(ssh_key::LineEnding::LF).unwrap());
        self.write(
            &format!("{name}.pub"),
            key.public_key().to_openssh().unwrap() + " vendor@example.com\n",
        )
    }

    /// Takes in only the skills that the key `name` has signed.
    pub fn trust(&self, name: &str) {
        self.write(
            "home/config.toml",
            format!("trust.keys = ['{}']", self.ssh_key(name)),
        );
    }
}
