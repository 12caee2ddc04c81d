//! What the tests share: a skill in a folder of its own, and the command run on it.

#![allow(
    dead_code,
    unused_imports,
    unused_macros,
    reason = "each test binary uses its own part"
)]

pub mod collection;
pub mod flow;
pub mod gateway;
pub mod http;
pub mod layers;
pub mod mcp;
pub mod registry;
pub mod server;
pub mod services;

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

pub use layers::has;
pub(crate) use layers::needs;

pub const BINARY: &str = env!("CARGO_BIN_EXE_sandbox");

static PROBE: LazyLock<Vec<u8>> = LazyLock::new(|| compile("probe", include_bytes!("probe.c")));
static WITHOUT: LazyLock<Vec<u8>> =
    LazyLock::new(|| compile("without", include_bytes!("without.c")));

/// A virtual machine has no compiler, and comes with the programs.
fn compile(name: &str, source: &[u8]) -> Vec<u8> {
    if has("vm") {
        return fs::read(format!("/bin/{name}")).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join(name);
    let mut cc = Command::new("cc");
    let built = feed(
        cc.args(["-x", "c", "-", "-pthread", "-o"]).arg(&program),
        source,
    );
    assert!(built.status.success(), "{built:?}");
    fs::read(program).unwrap()
}

/// A folder with `skill/` in it, and the state folder `home/` beside that.
pub struct Fixture {
    folder: TempDir,
    /// The kernel features to hide from its commands, as `without.c` names them.
    lacking: Option<&'static str>,
    /// Variables for its commands, beside `SANDBOX_HOME`.
    pub env: BTreeMap<&'static str, String>,
}

impl Fixture {
    pub fn empty() -> Self {
        let fixture = Self {
            folder: tempfile::tempdir().unwrap(),
            lacking: None,
            env: std::env::var("TEST_STORE")
                .iter()
                .map(|server| ("SANDBOX_STORE", services::new_database(server)))
                .collect(),
        };
        fs::create_dir(fixture.path("skill")).unwrap();
        fixture
    }

    /// `rest` is the manifest after its `id` and `command`.
    pub fn command(words: &[&str], rest: &str) -> Self {
        let fixture = Self::empty();
        fixture.set(words, rest);
        fixture
    }

    /// `rest` is the manifest after its `id`.
    pub fn manifest(rest: &str) -> Self {
        let fixture = Self::empty();
        fixture.write("skill/skill.toml", format!("id = \"test.skill\"\n{rest}\n"));
        fixture
    }

    pub fn sh(script: &str, rest: &str) -> Self {
        Self::command(&["sh", "-c", script], rest)
    }

    /// `words` are the arguments of `probe.c`, split at spaces.
    pub fn probe(words: &str, rest: &str) -> Self {
        let fixture = Self::empty();
        fixture.set_probe(words, rest);
        fixture
    }

    pub fn lacking(self, features: &'static str) -> Self {
        self.install("without", &WITHOUT);
        Self {
            lacking: Some(features),
            ..self
        }
    }

    pub fn set(&self, words: &[&str], rest: &str) {
        self.write(
            "skill/skill.toml",
            format!("id = \"test.skill\"\ncommand = {}\n{rest}\n", json!(words)),
        );
    }

    pub fn set_probe(&self, words: &str, rest: &str) {
        self.set(
            &[&["./probe"], &words.split(' ').collect::<Vec<_>>()[..]].concat(),
            rest,
        );
        self.install("skill/probe", &PROBE);
    }

    /// A skill that sends its input's `say` to the address in `variable`, and gives the answer.
    pub fn talker(variable: &str, rest: &str) -> Self {
        Self::probe(
            &format!("talk {variable}"),
            &format!("input.stdin = '{{{{say}}}}'\noutput.format = 'text'\n{rest}"),
        )
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        fs::canonicalize(&self.folder)
            .unwrap()
            .join(relative)
            .components()
            .collect()
    }

    pub fn text_path(&self, relative: &str) -> String {
        self.path(relative).to_str().unwrap().into()
    }

    /// Returns the file's path.
    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        fs::write(self.path(relative), content).unwrap();
        self.text_path(relative)
    }

    /// Writes an executable. Another process does it, because a file that this one has open for
    /// writing while another test forks cannot be executed for a moment.
    pub fn install(&self, relative: &str, content: &[u8]) {
        let mut sh = Command::new("sh");
        let sh = sh
            .args(["-c", r#"cat >"$0" && chmod 755 "$0""#])
            .arg(self.path(relative));
        assert!(feed(sh, content).status.success());
    }

    pub fn sandbox(&self, args: &[&str]) -> Command {
        let mut command =
            Command::new(self.lacking.map_or(BINARY.into(), |_| self.path("without")));
        command
            .args(
                self.lacking
                    .into_iter()
                    .flat_map(|features| [features, BINARY]),
            )
            .arg(args[0]);
        if ["exec", "run", "test", "publish", "serve", "mcp"].contains(&args[0])
            && self.lacking.is_none()
            && !has("namespaces_or_landlock")
        {
            command.arg("--allow-weak-isolation");
        }
        if self.lacking.is_none() && layers::root_cannot_idmap() {
            host(&self.path(""), "chown -hR 65534 .");
        }
        command
            .args(&args[1..])
            .env("SANDBOX_HOME", self.path("home"))
            .env_remove("SANDBOX_TOKEN")
            .current_dir(self.path(""));
        for name in ["SANDBOX_STORE", "SANDBOX_REDIS", "SANDBOX_NODE"] {
            command.env_remove(name);
        }
        command.envs(&self.env);
        for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
            command.env_remove(name).env_remove(name.to_uppercase());
        }
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn exec_command(&self, flags: &[&str]) -> Command {
        self.sandbox(&[&["exec", "./skill"], flags].concat())
    }

    pub fn exec(&self, flags: &[&str]) -> Reply {
        Reply::from(self.exec_command(flags).output().unwrap())
    }

    pub fn call(&self, input: Value, flags: &[&str]) -> Reply {
        self.exec(&[&["--input", &input.to_string()], flags].concat())
    }

    /// Runs a command that prints no result. Asserts its exit code, and returns stdout and then stderr.
    #[track_caller]
    pub fn says(&self, args: &[&str], exit: i32) -> String {
        let output = self.sandbox(args).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(exit), "{said}");
        said
    }

    /// `sandbox serve`, on a port of its own unless `flags` say where.
    pub fn serve(&self, flags: &[&str]) -> http::Served {
        let listen = if flags.contains(&"--listen") {
            &[][..]
        } else {
            &["--listen", "0"]
        };
        http::Served::start(
            &mut self.sandbox(&[&["serve"], listen, flags].concat()),
            &self.path("serve.log"),
        )
    }

    /// Writes the skill `id` under `skills/`. It asks to write `$RUNS`, which `--allow-write shared` grants.
    pub fn offer(&self, id: &str, script: &str, rest: &str) {
        let command = json!(["sh", "-c", script]);
        let shared = self.write("shared/.keep", "").replace("/.keep", "");
        let needs = if script.contains("RUNS") {
            format!("needs.write = [{shared:?}]\nenv.RUNS = '{shared}/runs'")
        } else {
            String::new()
        };
        // By a rename, so that a server never sees half of it.
        self.write(
            "draft",
            format!("id = '{id}'\ncommand = {command}\n{needs}\n{rest}\n"),
        );
        fs::create_dir_all(self.path(&format!("skills/{id}"))).unwrap();
        fs::rename(
            self.path("draft"),
            self.path(&format!("skills/{id}/skill.toml")),
        )
        .unwrap();
    }

    /// What the probe prints with no sandbox around it.
    pub fn outside(&self, words: &str) -> Value {
        let output = Command::new(self.path("skill/probe"))
            .args(words.split(' '))
            .output()
            .unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    }

    /// What a script prints in the sandbox, line by line. It must succeed.
    pub fn lines(&self, script: &str, flags: &[&str]) -> Vec<String> {
        self.set(&["sh", "-c", &format!("({script}) >&2 && echo 1")], "");
        let reply = self.exec(flags);
        reply.payload();
        reply.json["stderr"]
            .as_str()
            .unwrap_or_default()
            .lines()
            .map(String::from)
            .collect()
    }
}

/// One result, checked against what holds for all of them.
#[derive(Debug)]
pub struct Reply {
    pub json: Value,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Reply {
    fn from(output: Output) -> Self {
        let json: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let error = &json["error"];
        let for_operator = [
            "INVALID_MANIFEST",
            "INVALID_CONFIG",
            "GRANT_REQUIRED",
            "ISOLATION_UNAVAILABLE",
            "START_FAILED",
        ];
        let (status, exit) = match error["level"].as_str() {
            None => ("success", 0),
            // Work may be done. Where the error does not say so, a fallback skill or a flow's steps did it.
            Some("transient")
                if (error["source"] == "sandbox" && error["details"]["outcome"] == "unknown")
                    || (output.status.code() == Some(5)
                        && ["steps", "fallback", "warnings"]
                            .iter()
                            .any(|key| json.get(key).is_some())) =>
            {
                ("temp_failure", 5)
            }
            Some("transient") => ("temp_failure", 3),
            Some("catastrophic") => ("catastrophic", 4),
            _ if error["source"] == "sandbox"
                && for_operator.iter().any(|code| error["code"] == *code) =>
            {
                ("perm_failure", 2)
            }
            _ => ("perm_failure", 1),
        };
        assert_eq!(
            (json["status"].as_str(), output.status.code()),
            (Some(status), Some(exit)),
            "{json}"
        );
        assert_ne!(
            json.get("payload").is_some(),
            json.get("error").is_some(),
            "{json}"
        );
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self {
            json,
            stdout,
            stderr,
        }
    }
}

impl Reply {
    #[track_caller]
    pub fn payload(&self) -> &Value {
        self.json
            .get("payload")
            .unwrap_or_else(|| panic!("{}", self.json))
    }

    /// The payload of a skill whose output is text.
    #[track_caller]
    pub fn text(&self) -> &str {
        self.payload()["text"].as_str().unwrap()
    }

    /// The name of each file that came back.
    pub fn files(&self) -> Vec<&str> {
        let files = self.json["files"].as_array().into_iter().flatten();
        files.map(|file| file["name"].as_str().unwrap()).collect()
    }

    /// The error's code, or `success`.
    pub fn code(&self) -> &str {
        self.json["error"]["code"].as_str().unwrap_or("success")
    }

    /// Asserts the code, and that the message holds `words`. Returns the error.
    #[track_caller]
    pub fn fails(&self, code: &str, words: &str) -> &Value {
        let error = &self.json["error"];
        assert_eq!(self.code(), code, "{}", self.json);
        assert!(
            error["message"].as_str().unwrap().contains(words),
            "no {words:?} in {error}"
        );
        error
    }

    /// Whether the call timed out because the host was too busy to run it. That does not count against a skill.
    pub fn was_starved(&self) -> bool {
        self.json["error"]["details"]["starved_ms"].is_u64()
    }

    /// The errno of the probe's attempt, or 0 if it succeeded.
    #[track_caller]
    pub fn errno(&self) -> i32 {
        self.payload()["errno"].as_i64().unwrap() as i32
    }
}

#[track_caller]
pub fn assert_holds(text: impl ToString, all: &[&str]) {
    let text = text.to_string();
    for words in all {
        assert!(text.contains(words), "no {words:?} in {text}");
    }
}

/// Runs `script` on the host, in `folder`. It must succeed.
#[track_caller]
pub fn host(folder: &Path, script: &str) -> String {
    let mut sh = Command::new("sh");
    sh.args(["-ec", script])
        .current_dir(folder)
        .env("PATH", "/usr/bin:/bin");
    let output = feed(&mut sh, b"");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn feed(command: &mut Command, input: &[u8]) -> Output {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

/// The folder in /proc of each live process whose command line holds `marker`.
pub fn processes(marker: &str) -> Vec<PathBuf> {
    let marked = |folder: &PathBuf| {
        let is_process = folder
            .file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .parse::<u32>()
            .is_ok();
        is_process
            && fs::read(folder.join("cmdline"))
                .is_ok_and(|line| String::from_utf8_lossy(&line).contains(marker))
    };
    fs::read_dir("/proc")
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(marked)
        .collect()
}

/// The words on the line `key` of a process's status.
pub fn status(process: &Path, key: &str) -> Vec<String> {
    let status = fs::read_to_string(process.join("status")).unwrap_or_default();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    line.unwrap_or_default()
        .split_whitespace()
        .map(String::from)
        .collect()
}

/// Waits for `condition`, for well under the half minute that the probe's processes live.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(
            began.elapsed() < Duration::from_secs(15),
            "it never happened"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// `text` without the path of the call's folder. Without namespaces, `/in` and `/out` are under that host folder.
pub fn without_call_folder(text: &str) -> String {
    let root = regex::Regex::new(r"[\w/.-]*/sandbox-\w+/call").unwrap();
    root.replace_all(text, "").into()
}
