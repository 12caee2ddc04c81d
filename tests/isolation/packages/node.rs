//! What is installed for Node, and what is not.

use serde_json::{Value, json};

use super::index::{Index, release};
use crate::support::{Fixture, assert_holds, host, needs};

fn package(name: &str, version: &str, mut more: Value) -> Value {
    let command = format!("#!/usr/bin/env node\nconsole.log('command {version}')");
    more["files"] =
        json!({"index.js": format!("exports.version = '{version}'"), "cli.js": command});
    more["manifest"]["bin"] = json!({name: "cli.js"});
    release("npm", name, version, more)
}

/// The flags for the system's Node, and for a current one.
fn each_node() -> [Vec<String>; 2] {
    [
        Vec::new(),
        vec!["--runtime".into(), std::env::var("CURRENT_NODE").unwrap()],
    ]
}

#[track_caller]
fn run_with(fixture: &Fixture, flags: &[String], command: &str) -> String {
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    fixture.says(
        &[
            &["run", "--skill", "a"],
            &flags[..],
            &["--", "sh", "-ec", command],
        ]
        .concat(),
        0,
    )
}

#[test]
#[ignore = "needs npm and $CURRENT_NODE"]
fn both_kinds_of_module_find_the_packages_from_any_folder() {
    needs!("namespaces_or_landlock");
    let index = Index::new(&[
        package(
            "top",
            "1.0.0",
            json!({"manifest": {"dependencies": {"base": "latest"}}}),
        ),
        package("base", "2.0.0", json!({})),
        package("base", "3.0.0", json!({"days_old": 1})),
    ]);
    let files = [
        ("package.json", r#"{"dependencies": {"top": "^1"}}"#),
        (
            "scripts/show.mjs",
            "import base from 'base'; console.log(base.version)",
        ),
    ];
    index.add("a", &files, &[], 0);
    assert_holds(index.fixture.says(&["exec", "a.show"], 0), &["2.0.0"]);
    let command =
        "cp $SKILL_DIR/scripts/show.mjs .; node show.mjs; node -p 'require(`top`).version'; top";
    for flags in each_node() {
        assert_eq!(
            run_with(&index.fixture, &flags, command),
            "2.0.0\n1.0.0\ncommand 1.0.0\n"
        );
    }
}

#[test]
#[ignore = "needs npm"]
fn no_install_script_runs_and_no_dependency_comes_from_git_or_a_url() {
    needs!("namespaces_or_landlock");
    let index = Index::new(&[]);
    let depends = |on: String| json!({"manifest": {"dependencies": {"direct": on}}});
    index.offer(&[
        package(
            "scripted",
            "1.0.0",
            json!({"manifest": {"scripts": {"postinstall": "touch ran"}}}),
        ),
        package("direct", "1.0.0", json!({})),
        package(
            "linked",
            "1.0.0",
            depends(format!("http://{}/files/direct-1.0.0.tgz", index.address)),
        ),
        package(
            "cloned",
            "1.0.0",
            depends(format!("git+http://{}/git/direct.git", index.address)),
        ),
    ]);
    let wanted = r#"{"dependencies": {"scripted": "1", "linked": "1", "cloned": "1"}}"#;
    let said = index.add(
        "a",
        &[("package.json", wanted), (".npmrc", "ignore-scripts=false")],
        &[],
        0,
    );
    let outside = ["linked", "cloned"]
        .map(|name| format!("{name} has a dependency from git, a URL or a path"));
    assert_holds(
        said,
        &[
            "npm:scripted has an install script, which is not run",
            &outside[0],
            &outside[1],
        ],
    );
    assert_eq!(index.run("a", "scripted"), "command 1.0.0\n");
    assert_eq!(
        host(&index.fixture.path("home/packages"), "find . -name ran"),
        ""
    );
    assert!(!index.requests().contains("direct"));

    index.unconfined(
        "skill",
        "npm install --prefix . --no-audit scripted linked; test -e node_modules/scripted/ran",
    );
    assert!(index.requests().contains("direct"));
}

#[test]
#[ignore = "needs npm"]
fn an_optional_package_that_cannot_be_had_leaves_no_environment() {
    needs!("namespaces_or_landlock");
    let index = Index::new(&[]);
    let offer = |is_tampered: bool| {
        let optional = json!({"manifest": {"optionalDependencies": {"native": "1", "mac": "1"}}});
        index.offer(&[
            package("top", "1.0.0", optional),
            package("mac", "1.0.0", json!({"manifest": {"os": ["darwin"]}})),
            package("native", "1.0.0", json!({"tampered": is_tampered})),
        ]);
    };
    let files = [("package.json", r#"{"dependencies": {"top": "1"}}"#)];
    offer(true);
    assert_holds(index.add("a", &files, &[], 1), &["native@1.0.0"]);
    assert!(index.stored("environments").is_empty());
    offer(false);
    index.add("a", &files, &[], 0);
    assert_eq!(index.run("a", "native"), "command 1.0.0\n");
}

#[test]
#[ignore = "needs node"]
fn an_installer_reaches_no_file_and_no_port_of_the_host() {
    needs!("namespaces_or_landlock");
    let mut index = Index::new(&[]);
    let [secret, planted] = ["secret", "planted"].map(|name| index.fixture.text_path(name));
    index.fixture.write("secret", "hunter2");
    let address = &index.address;
    let script = format!(
        "const fs = require('fs'), tried = work => {{ try {{ work(); return 'yes' }} catch {{ return 'no' }} }};
        const read = tried(() => fs.readFileSync({secret:?}));
        tried(() => fs.writeFileSync({planted:?}, ''));
        fetch('http://{address}/npm/probe').then(() => 'yes', () => 'no').then(port => {{
            console.error('reached:', read, port);
            process.exit(1);
        }});"
    );
    let script = index.fixture.write("npm/bin/npm-cli.js", script);
    std::os::unix::fs::symlink(script, index.fixture.path("npm/bin/npm")).unwrap();
    let path = format!(
        "{}:{}",
        index.fixture.text_path("npm/bin"),
        index.fixture.env["PATH"]
    );
    index.fixture.env.insert("PATH", path);

    let said = index.add("a", &[], &["--with", "npm:any"], 0);
    assert_holds(said, &["reached: no no"]);
    assert!(!index.fixture.path("planted").exists());
    index.unconfined(
        "npm",
        "node bin/npm-cli.js 2>&1 | grep 'reached: yes yes'; test -e ../planted",
    );
}

#[test]
#[ignore = "needs npm, its registry and $CURRENT_NODE"]
fn typescript_runs_on_an_old_and_a_current_node() {
    needs!("namespaces_or_landlock");
    let fixture = Fixture::empty();
    fixture.write(
        "skill/SKILL.md",
        "---\nname: a\ndescription: A test.\n---\n",
    );
    fixture.write("skill/scripts/kinds.ts", "export enum Kind { One = 41 }");
    let script = "import { Kind } from './kinds';\nconst sum: number = Kind.One + 1;\nconsole.log(sum, process.argv.length);";
    fixture.write("skill/scripts/sum.ts", script);
    fixture.says(&["add", "./skill"], 0);
    assert_holds(fixture.says(&["exec", "a.sum"], 0), &["42 2"]);
    for flags in each_node() {
        assert_eq!(
            run_with(&fixture, &flags, "node $SKILL_DIR/scripts/sum.ts"),
            "42 2\n"
        );
    }
}
