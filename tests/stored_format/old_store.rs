//! Restores the fixture in a temporary folder.

use std::fs::{self, Permissions};
use std::ops::Deref;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::support::services::psql;
use crate::support::{Fixture, Reply};

/// The folder in which the fixture was made.
const OLD_ROOT: &str = "/tmp/sandbox-format-1";
/// The text whose hash is the grants digest of the skill `rich`.
const RICH_GRANTS: &str = include_str!("../fixtures/format-1/rich-grants.txt");

/// A copy of the store that the released binary wrote.
pub struct OldStore {
    pub place: Fixture,
    /// What the released binary answered, and the files beside the store.
    pub facts: Value,
}

impl OldStore {
    pub fn sqlite() -> Self {
        let old = Self::with_files(include_str!("../fixtures/format-1/sqlite.json"));
        old.sql(&old.relocate(include_str!("../fixtures/format-1/sqlite.sql")));
        old
    }

    /// In a new database. The state folder has no `registry/`, so the published files come from the database.
    #[cfg(feature = "postgres")]
    pub fn postgres(server: &crate::support::services::Service) -> Self {
        let mut old = Self::with_files(include_str!("../fixtures/format-1/postgres.json"));
        let name = format!("test_{}", uuid::Uuid::new_v4().simple());
        psql(&server.url(), &format!("CREATE DATABASE {name}"));
        let url = format!("postgres://test@127.0.0.1:{}/{name}", server.port);
        let dump = old.relocate(include_str!("../fixtures/format-1/postgres.sql"));
        let mut load = std::process::Command::new("psql");
        load.args(["-Xq1", "-v", "ON_ERROR_STOP=1", "-f", "-", &url]);
        load.env("PGCLIENTENCODING", "UTF8");
        let loaded = crate::support::feed(&mut load, dump.as_bytes());
        assert!(loaded.status.success(), "{loaded:?}");
        old.place.env.insert("SANDBOX_STORE", url);
        old
    }

    fn with_files(facts: &str) -> Self {
        let mut place = Fixture::empty();
        let runs = place.write("shared/runs", "");
        place.env = [("RUNS", runs), ("SANDBOX_NODE", "reader".into())].into();
        let facts: Value = facts.parse().unwrap();
        let [old_name, new_name] = [OLD_ROOT, &root(&place)].map(local_state_folder);
        for (path, file) in facts["files"].as_object().unwrap() {
            let path = path.replace(&old_name, &new_name);
            if let Some(target) = file["link"].as_str() {
                symlink(target, place.path(&path)).unwrap();
                continue;
            }
            let (text, mode) = match file["program"].as_str() {
                Some(text) => (text, 0o755),
                None => (file.as_str().unwrap(), 0o644),
            };
            fs::set_permissions(place.write(&path, text), Permissions::from_mode(mode)).unwrap();
        }
        Self { place, facts }
    }

    /// Rewrites the things in `dump` that depend on the folder that it was made in: the paths in a release's terms and of
    /// a result's saved files, the health key of a skill that was run by its path, and the digest of grants that name
    /// paths.
    fn relocate(&self, dump: &str) -> String {
        let new_root = root(self);
        let grants_digest = |root: &str| sha256(&RICH_GRANTS.trim_end().replace(OLD_ROOT, root));
        assert!(dump.contains(&grants_digest(OLD_ROOT)));
        let relocate_row = |line: &str| {
            let table = line.strip_prefix("INSERT INTO ").unwrap_or_default();
            match table.trim_start_matches("public.").split(' ').next() {
                Some("releases") => line.replace(OLD_ROOT, &new_root),
                Some("kept") => {
                    line.replace(&format!("{OLD_ROOT}/out/"), &format!("{new_root}/out/"))
                }
                Some("health") => line
                    .replace(&hex::encode(OLD_ROOT), &hex::encode(&new_root))
                    .replace(&grants_digest(OLD_ROOT), &grants_digest(&new_root)),
                _ => line.into(),
            }
        };
        dump.split_inclusive('\n').map(relocate_row).collect()
    }

    /// The entries of one section of the facts.
    pub fn all(&self, section: &str) -> &serde_json::Map<String, Value> {
        let entries = self.facts[section].as_object().unwrap();
        assert!(!entries.is_empty());
        entries
    }

    /// `value`, with its paths moved to this copy's folder.
    pub fn with_new_paths(&self, value: &Value) -> Value {
        let text = value.to_string().replace(OLD_ROOT, &root(self));
        text.parse().unwrap()
    }

    pub fn secret(&self, token: &str) -> &str {
        self.facts["tokens"][token].as_str().unwrap()
    }

    /// The arguments of `exec` in a call that the fixture has under `name`.
    pub fn words(&self, name: &str) -> Vec<&str> {
        let words = self.facts["calls"][name]["words"].as_array().unwrap();
        words.iter().map(|word| word.as_str().unwrap()).collect()
    }

    /// Makes that call again.
    pub fn repeat(&self, name: &str) -> Reply {
        let words = self.words(name);
        self.dispatch(words[0], &words[1..])
    }

    /// Ends every call that waits in a "hold" step.
    pub fn let_go(&self) {
        self.write("shared/runs.go", "");
    }

    /// Adds `lines` to config.toml, in place of any line that sets the same key.
    pub fn configure(&self, lines: &[&str]) {
        let text = fs::read_to_string(self.path("home/config.toml")).unwrap();
        let key = |line: &str| line.split(' ').next().map(String::from);
        let kept = text
            .lines()
            .filter(|old| lines.iter().all(|new| key(new) != key(old)));
        let all = Vec::from_iter(kept.chain(lines.iter().copied()));
        self.write("home/config.toml", all.join("\n"));
    }

    /// The first column of each row, which must be text.
    pub fn select(&self, query: &str) -> Vec<String> {
        if let Some(url) = self.env.get("SANDBOX_STORE") {
            return psql(url, query).lines().map(String::from).collect();
        }
        let store = rusqlite::Connection::open(self.path("home/state.db")).unwrap();
        let mut statement = store.prepare(query).unwrap();
        let rows = statement.query_map([], |row| row.get(0)).unwrap();
        rows.map(Result::unwrap).collect()
    }

    /// The same, for a column of JSON.
    pub fn select_json(&self, query: &str) -> Value {
        let rows = self.select(query);
        assert!(!rows.is_empty(), "{query}");
        Value::from_iter(rows.iter().map(|row| row.parse::<Value>().unwrap()))
    }
}

impl Deref for OldStore {
    type Target = Fixture;

    fn deref(&self) -> &Fixture {
        &self.place
    }
}

fn root(place: &Fixture) -> String {
    place.text_path("")
}

/// The name that version 0.1.0 gives the `$SKILL_STATE` folder of `local/counter.skill.toml` under `root`.
fn local_state_folder(root: &str) -> String {
    let digest = sha256(&format!("{root}/local/counter.skill.toml\0counter"));
    format!("counter-{}", &digest[..32])
}

pub fn sha256(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

/// Asserts that `new` has all that `old` has. An object may have gained keys.
#[track_caller]
pub fn assert_keeps(new: &Value, old: &Value, at: &str) {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            for (key, old) in old {
                let new = new.get(key).unwrap_or(&Value::Null);
                assert_keeps(new, old, &format!("{at}.{key}"));
            }
        }
        (Value::Array(new), Value::Array(old)) if new.len() == old.len() => {
            for (index, old) in old.iter().enumerate() {
                assert_keeps(&new[index], old, &format!("{at}[{index}]"));
            }
        }
        _ => assert_eq!(new, old, "at {at}"),
    }
}
