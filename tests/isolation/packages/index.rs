//! A fixture whose operator has set pip and npm to an index on loopback.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::support::Fixture;

pub struct Index {
    pub fixture: Fixture,
    /// As in `127.0.0.1:4000`.
    pub address: String,
    server: Child,
}

/// A release of `kind` "wheel", "sdist" or "npm". `index.py` reads the keys of `more`.
pub fn release(kind: &str, name: &str, version: &str, mut more: Value) -> Value {
    more["kind"] = kind.into();
    more["name"] = name.into();
    more["version"] = version.into();
    more
}

pub fn wheel(name: &str, version: &str) -> Value {
    release("wheel", name, version, json!({}))
}

impl Index {
    pub fn new(releases: &[Value]) -> Self {
        Self::start(Fixture::empty(), "http", releases)
    }

    /// An index on HTTPS, with a certificate that nobody trusts, in `index/certificate.pem`.
    pub fn secure(releases: &[Value]) -> Self {
        let fixture = Fixture::empty();
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        fixture.write("index/certificate.pem", made.cert.pem());
        fixture.write(
            "index/identity.pem",
            made.cert.pem() + &made.signing_key.serialize_pem(),
        );
        Self::start(fixture, "https", releases)
    }

    fn start(mut fixture: Fixture, scheme: &str, releases: &[Value]) -> Self {
        let script = fixture.write("index/index.py", include_str!("index.py"));
        let mut server = Command::new("/usr/bin/python3");
        let server = server.arg(script).arg(fixture.path("index"));
        let mut server = server
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut port = String::new();
        BufReader::new(server.stdout.take().unwrap())
            .read_line(&mut port)
            .unwrap();
        let address = format!("127.0.0.1:{}", port.trim());
        let [path, venv] =
            ["PATH", "TEST_VENV"].map(|name| std::env::var(name).unwrap_or_default());
        fixture.env.extend([
            ("PATH", format!("{path}:{venv}/bin")),
            ("HOME", fixture.text_path("user")),
            ("XDG_CONFIG_HOME", String::new()),
            ("UV_NO_CONFIG", "1".into()),
            ("UV_DEFAULT_INDEX", String::new()),
            ("UV_INDEX_URL", String::new()),
            ("PIP_INDEX_URL", format!("{scheme}://{address}/simple")),
            ("PIP_FIND_LINKS", String::new()),
            ("npm_config_registry", format!("{scheme}://{address}/npm")),
        ]);
        let index = Self {
            fixture,
            address,
            server,
        };
        index.offer(releases);
        index
    }

    pub fn offer(&self, releases: &[Value]) {
        self.fixture
            .write("index/releases.json", json!(releases).to_string());
    }

    /// A line for each request so far: its method, its path and its credential.
    pub fn requests(&self) -> String {
        fs::read_to_string(self.fixture.path("index/requests")).unwrap_or_default()
    }

    /// Writes the skill `name`, adds it, and returns what that printed.
    #[track_caller]
    pub fn add(&self, name: &str, files: &[(&str, &str)], flags: &[&str], exit: i32) -> String {
        let header = format!("---\nname: {name}\ndescription: A test.\n---\n");
        self.fixture.write(&format!("{name}/SKILL.md"), header);
        for (path, content) in files {
            self.fixture.write(&format!("{name}/{path}"), content);
        }
        self.fixture
            .says(&[&["add", &format!("./{name}")], flags].concat(), exit)
    }

    /// What a shell command prints with the packages of the skill `name`.
    #[track_caller]
    pub fn run(&self, name: &str, command: &str) -> String {
        self.fixture
            .says(&["run", "--skill", name, "--", "sh", "-ec", command], 0)
    }

    /// The entries of `environments`, `wheels` or `work`.
    pub fn stored(&self, part: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.fixture.path("home/packages").join(part));
        entries
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
            .collect()
    }

    /// Runs a shell command on the host, with the operator's settings.
    #[track_caller]
    pub fn unconfined(&self, folder: &str, command: &str) {
        let mut sh = Command::new("sh");
        let sh = sh
            .args(["-ec", command])
            .current_dir(self.fixture.path(folder));
        let set = self
            .fixture
            .env
            .iter()
            .filter(|(_, value)| !value.is_empty());
        let output = sh.envs(set).env("NO_PROXY", "127.0.0.1").output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        // It exits when its stdin closes, which this does first.
        self.server.wait().unwrap();
    }
}
