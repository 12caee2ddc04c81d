//! `sandbox connect`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{BINARY, Fixture, assert_holds, feed, host};

const AGENTS: [(&str, &str, &str); 5] = [
    ("claude", ".mcp.json", "mcpServers"),
    ("codex", ".codex/config.toml", "mcp_servers"),
    ("cursor", ".cursor/mcp.json", "mcpServers"),
    ("vscode", ".vscode/mcp.json", "servers"),
    ("gemini", ".gemini/settings.json", "mcpServers"),
];

/// A folder `project`, and a user who has `sandbox` on the `PATH` and no other variable but `HOME`.
struct Project(Fixture);

impl Project {
    fn new() -> Self {
        let mut place = Fixture::empty();
        host(&place.path(""), "mkdir project user");
        let bin = Path::new(BINARY).parent().unwrap().to_str().unwrap();
        place.env = [("PATH", bin.into()), ("HOME", place.text_path("user"))].into();
        Self(place)
    }

    fn with(file: &str, text: impl AsRef<[u8]>) -> Self {
        let project = Self::new();
        project.0.write(&format!("project/{file}"), text);
        project
    }

    /// Asserts the exit code, and returns stdout and then stderr.
    #[track_caller]
    fn connect(&self, words: &str, exit: i32) -> String {
        let mut command = Command::new(BINARY);
        command
            .arg("connect")
            .args(words.split(' '))
            .env_clear()
            .envs(&self.0.env);
        let output = command
            .current_dir(self.0.path("project"))
            .output()
            .unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(exit), "{said}");
        said
    }

    fn text(&self, file: &str) -> String {
        fs::read_to_string(self.0.path("project").join(file)).unwrap()
    }

    fn entry(&self, file: &str, key: &str) -> Value {
        let text = self.text(file);
        let all: Value = text
            .parse()
            .unwrap_or_else(|_| json!(text.parse::<toml::Table>().unwrap()));
        all[key]["sandbox"].clone()
    }
}

#[test]
fn each_agents_entry_starts_a_server_on_this_state_folder_and_holds_no_secret() {
    for (agent, file, key) in AGENTS {
        let mut project = Project::new();
        project.0.publish("1.0.0", "echo 1", "", &[]);
        project.0.env.insert("SANDBOX_HOME", "../home".into());
        project.0.env.insert("SANDBOX_TOKEN", "s3cret".into());
        let printed = project.connect(&format!("{agent} --print"), 0);
        assert_eq!(host(&project.0.path("project"), "ls -A"), "");
        assert_holds(project.connect(agent, 0), &[file, "now starts"]);
        assert_eq!(project.text(file), printed);
        assert!(
            printed.contains("SANDBOX_TOKEN") && !printed.contains("s3cret"),
            "{printed}"
        );
        let again = project.connect(agent, 0);
        assert!(
            again.contains("already") && !again.contains("warning"),
            "{again}"
        );
        assert_eq!(project.text(file), printed);

        let entry = project.entry(file, key);
        let text = |value: &Value| value.as_str().unwrap().replace("${workspaceFolder}", ".");
        let arguments = Vec::from_iter(entry["args"].as_array().unwrap().iter().map(text));
        assert_eq!(arguments, ["mcp", "--workspace", "."]);
        let mut server = Command::new(text(&entry["command"]));
        server
            .args(arguments)
            .current_dir(project.0.path("project"))
            .env_clear();
        server
            .env("PATH", &project.0.env["PATH"])
            .env("SANDBOX_HOME", text(&entry["env"]["SANDBOX_HOME"]));
        let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}});
        let lines = [
            json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}),
            json!({"jsonrpc": "2.0", "id": 2, "method": "tools/list"}),
        ];
        let output = feed(
            &mut server,
            format!("{}\n{}\n", lines[0], lines[1]).as_bytes(),
        );
        assert_holds(String::from_utf8_lossy(&output.stdout), &["test__skill"]);
    }
}

#[test]
fn an_entry_names_this_machines_paths_only_where_it_must() {
    let (_, file, key) = AGENTS[1];
    let mut project = Project::new();
    project
        .0
        .env
        .insert("XDG_CONFIG_HOME", project.0.text_path("user/.config"));
    project.connect("codex", 0);
    let mut wanted = json!({"command": "sandbox", "args": ["mcp", "--workspace", "."], "tool_timeout_sec": 3600});
    assert_eq!(project.entry(file, key), wanted);

    project.0.env.remove("PATH");
    project.0.env.insert("XDG_STATE_HOME", "/state".into());
    project
        .0
        .env
        .insert("HTTPS_PROXY", "http://me:s3cret@proxy.test".into());
    project.connect("codex", 0);
    wanted["command"] = json!(fs::canonicalize(BINARY).unwrap());
    wanted["env"] = json!({"XDG_STATE_HOME": "/state"});
    wanted["env_vars"] = json!(["HTTPS_PROXY"]);
    assert_eq!(project.entry(file, key), wanted);
}

#[test]
fn connecting_only_adds_lines_in_the_files_own_style() {
    let json = "\u{feff}// Mine\n{\n\t\"z\":   1.50,\n\t\"servers\": {\n\t\t/* one */\n\t\t\"a\": {\"url\": \"http://a\"}, // two\n\t},\n}";
    let toml = "\u{feff}# Mine\nz.a   = 1.50\nmodel = 'm'\nz.b = 2\n\n[mcp_servers.a] # one\n  url = 'http://a'\n# two\n";
    for (agent, file, text, added) in [
        (
            "vscode",
            ".vscode/mcp.json",
            json,
            "\n\t\t\"sandbox\": {\r\n\t\t\t\"type\"",
        ),
        (
            "codex",
            ".codex/config.toml",
            toml,
            "\n[mcp_servers.sandbox]\r\n",
        ),
    ] {
        let before = text.replace('\n', "\r\n");
        let project = Project::with(file, &before);
        let path = project.0.path("project").join(file);
        fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
        project.connect(agent, 0);
        let after = project.text(file);
        let mut lines = after.split_inclusive('\n');
        assert!(
            before
                .split_inclusive('\n')
                .all(|old| lines.any(|new| new == old)),
            "{after}"
        );
        assert!(after.contains(added), "{after:?}");
        assert_eq!(after.matches('\n').count(), after.matches("\r\n").count());
        assert_eq!(
            fs::metadata(&path).unwrap().permissions().mode() & 0o777,
            0o640
        );
    }
}

#[test]
fn an_entry_keeps_its_own_keys_and_arguments_and_they_are_pointed_out() {
    let json = r#"{"mcpServers": {"sandbox": {"command": "sandbox", "env": {"K": "s3cret"},
        "args": ["mcp", "--workspace=sub", /* why */ "--allow-read", "/a", "--timeout", "1m"]}}}"#;
    let toml = "[mcp_servers.sandbox]\ncommand = 'sandbox'\ntool_timeout_sec = 9\nenv.K = 's3cret'\n\
        args = [\"mcp\", \"--workspace=sub\", # why\n \"--allow-read\", \"/a\", \"--timeout\", \"1m\"]\n";
    for (agent, file, before) in [
        ("gemini", ".gemini/settings.json", json),
        ("codex", ".codex/config.toml", toml),
    ] {
        let project = Project::with(file, before);
        for _ in 0..2 {
            let said = project.connect(&format!("{agent} -- --timeout 2m --allow-read /b"), 0);
            assert_holds(
                &said,
                &[
                    "keeps what it had: --workspace=sub, --allow-read /a",
                    "env.K",
                ],
            );
            assert!(!said.contains("s3cret"));
            assert_eq!(
                project.text(file),
                before.replace(r#""1m""#, r#""2m", "--allow-read", "/b""#)
            );
        }
    }
}

#[test]
fn a_broken_file_or_another_server_of_our_name_is_refused_and_left_as_it_is() {
    let deep = "[".repeat(100_000);
    let large = " ".repeat(2 << 20);
    for (agent, text, cause) in [
        (0, "{\n\"a\": 1\n\"b\": 2}", ".mcp.json:2: Expected comma"),
        (0, "[]", "must be an object"),
        (0, r#"{"mcpServers": []}"#, "must be an object"),
        (
            0,
            r#"{"mcpServers": {"sandbox": {"url": "http://a"}}}"#,
            "rename or remove",
        ),
        (
            0,
            r#"{"mcpServers": {}, "mcpServers": {"sandbox": {"command": "sh", "args": ["mcp"]}}}"#,
            "rename or remove",
        ),
        (0, &deep, "nesting"),
        (0, &large, "larger than"),
        (1, "a = 1\nkey = s3cret\n", "config.toml:2: "),
        (1, "[[mcp_servers]]\n", "must be an object"),
    ] {
        let (agent, file, _) = AGENTS[agent];
        let project = Project::with(file, text);
        let said = project.connect(agent, 2);
        assert!(said.contains(cause) && !said.contains("s3cret"), "{said}");
        assert_eq!(project.text(file), text);
    }
    let project = Project::new();
    assert_holds(
        project.connect("claude -- --timout 1m", 2),
        &["would not start", "--timout"],
    );
    assert!(
        !project
            .connect("claude -- --token=s3cret", 2)
            .contains("s3cret")
    );
    assert_eq!(host(&project.0.path("project"), "ls -A"), "");
    host(&project.0.path("project"), "mkfifo .mcp.json");
    assert_holds(project.connect("claude", 2), &["not a regular file"]);
}

#[test]
fn a_comment_that_the_agent_cannot_read_stays_with_a_warning() {
    let project = Project::with(".mcp.json", "{\n  // Mine\n}\n");
    assert_holds(
        project.connect("claude", 0),
        &["cannot read its file until you mend .mcp.json:2"],
    );
    assert_holds(project.text(".mcp.json"), &["// Mine", "--workspace"]);
}

#[test]
fn nothing_is_written_through_a_symlink_that_leads_out_or_into_the_users_own_settings() {
    let mut project = Project::with("shared/mcp.json", "{}");
    symlink("shared", project.0.path("project/.cursor")).unwrap();
    project.connect("cursor", 0);
    assert_holds(project.text("shared/mcp.json"), &["--workspace"]);

    project.0.write("outside/a.json", "{}");
    for (agent, link, target, cause) in [
        (
            "claude",
            ".mcp.json",
            "../outside/a.json",
            "out of the project",
        ),
        ("vscode", ".vscode", "../outside", "out of the project"),
        ("gemini", ".gemini", "../outside/new", "symlink to nothing"),
    ] {
        symlink(target, project.0.path("project").join(link)).unwrap();
        assert_holds(project.connect(agent, 2), &[cause]);
    }
    assert_eq!(
        host(&project.0.path("outside"), "ls -A; cat a.json"),
        "a.json\n{}"
    );

    project.0.env.insert("HOME", project.0.text_path("project"));
    assert_holds(project.connect("codex", 2), &["every project"]);
}
