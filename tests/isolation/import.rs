//! `sandbox import`.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::support::{Fixture, Reply, assert_holds, host};

const SKILL_MD: &str = "---\nname: demo\ndescription: Does things.\n---\nRun them.\n";

fn folder(files: &[(&str, &str)]) -> Fixture {
    let skill = Fixture::empty();
    for (name, content) in [("SKILL.md", SKILL_MD)].iter().chain(files) {
        skill.write(&format!("skill/{name}"), content);
    }
    skill
}

/// Imports it, and returns the names of the manifests that it then has.
#[track_caller]
fn import(skill: &Fixture) -> Vec<String> {
    skill.says(&["import", "skill"], 0);
    let names = host(&skill.path("skill"), "LC_ALL=C ls");
    names
        .lines()
        .filter_map(|name| Some(name.strip_suffix(".skill.toml")?.into()))
        .collect()
}

fn manifest(skill: &Fixture, name: &str) -> String {
    fs::read_to_string(skill.path(&format!("skill/{name}.skill.toml"))).unwrap()
}

fn call(skill: &Fixture, name: &str, input: Value) -> Reply {
    let mut exec = skill.sandbox(&[
        "exec",
        &format!("skill/{name}.skill.toml"),
        "--input",
        &input.to_string(),
    ]);
    exec.output().unwrap().into()
}

#[test]
fn an_imported_script_takes_arguments_files_and_stdin_and_gives_text_and_files() {
    let skill = folder(&[
        (
            "scripts/Join_Up.sh",
            "echo \"$1\"; cat \"$2\" - data/own >\"$3\"; : >here",
        ),
        ("data/own", "3"),
    ]);
    assert_eq!(import(&skill), ["join_up"]);
    let input = json!({"args": ["--x y", "/in/a", "/out/all"], "files": [{"name": "a", "text": "1"}], "stdin": "2"});
    let reply = call(&skill, "join_up", input);
    assert_eq!(
        (reply.text(), reply.files()),
        ("--x y\n", vec!["all", "here"])
    );
    assert_eq!(
        [&reply.json["skill_id"], &reply.json["files"][0]["base64"]],
        ["demo.join_up", "MTIz"]
    );
    assert!(!skill.says(&["check", "./skill"], 0).contains("warning"));
}

#[test]
fn any_exit_is_a_recoverable_failure_in_the_scripts_words() {
    let skill = folder(&[("lint", "#!/bin/sh\necho '2 problems'; exit $1")]);
    import(&skill);
    for exit in [1, 2, 255] {
        let reply = call(&skill, "lint", json!({"args": [exit]}));
        assert_eq!(reply.fails("FAILED", "2 problems")["level"], "recoverable");
        assert_eq!(reply.json["health"], "healthy");
    }
}

#[test]
fn only_entry_scripts_get_a_manifest() {
    let main = "if __name__ == '__main__':\n    print(1)\n";
    let skill = folder(&[
        ("scripts/run.py", &format!("import helper\n{main}")),
        ("scripts/run.sh", ". \"$(dirname \"$0\")/common.sh\""),
        ("scripts/common.sh", "A=1"),
        ("scripts/helper.py", "#!/usr/bin/env python3\ndef f(): pass"),
        ("scripts/plain.py", "import sys\nprint(sys.argv)"),
        ("scripts/__init__.py", ""),
        ("scripts/by-shebang", "#!/usr/bin/env perl\nprint 1"),
        ("scripts/lib.js", "module.exports = {}"),
        (
            "scripts/cli.js",
            "console.log(process.argv, require('./lib'))",
        ),
        ("tests/test_run.py", main),
        ("node_modules/x/cli.js", "process.argv"),
        ("inner/SKILL.md", SKILL_MD),
        ("inner/other.py", main),
    ]);
    assert_eq!(
        import(&skill),
        ["by-shebang", "cli", "plain", "run-py", "run-sh"]
    );
}

#[test]
#[ignore = "needs python3"]
fn a_script_that_is_part_of_a_package_runs_as_one() {
    let show = "\nif __name__ == '__main__':\n    print(N)\n";
    let skill = folder(&[
        ("scripts/util.py", "N = 7"),
        (
            "scripts/absolute.py",
            &format!("from scripts.util import N{show}"),
        ),
        ("scripts/relative.py", &format!("from .util import N{show}")),
        ("scripts/sibling.py", &format!("from util import N{show}")),
        (
            "scripts/both.py",
            &format!("import util\nfrom scripts.util import N{show}"),
        ),
        ("scripts/tool/__main__.py", "from ..util import N\nprint(N)"),
        (
            "scripts/windows.py",
            &format!("\u{feff}#!/usr/bin/python3\nN = 7{show}").replace('\n', "\r\n"),
        ),
    ]);
    let names = import(&skill);
    assert_eq!(
        names,
        ["absolute", "both", "relative", "sibling", "tool", "windows"]
    );
    for name in names {
        assert_eq!(call(&skill, &name, json!({})).text(), "7\n", "{name}");
    }
}

#[test]
fn usage_is_read_without_running_anything() {
    let skill = Fixture::empty();
    let touched = skill.text_path("touched");
    let python = format!(
        "\"\"\"Plots \\d \"'\" {{{{x}}}}.\"\"\"\nopen({touched:?}, 'w')\np.add_argument('--dpi', default=300, help='Dots per inch')\n"
    );
    skill.write("skill/SKILL.md", SKILL_MD);
    skill.write("skill/plot.py", python);
    skill.write(
        "skill/pack.sh",
        format!("#!/bin/sh\n# Packs\u{1b}[2J a folder.\ntouch {touched}\necho \"Usage: pack DIR\""),
    );
    import(&skill);
    assert_holds(
        manifest(&skill, "plot"),
        &[
            "Does things.",
            "Plots",
            "--dpi VALUE (default 300): Dots per inch",
        ],
    );
    assert_holds(
        manifest(&skill, "pack"),
        &["Packs[2J a folder.", "Usage: pack DIR"],
    );
    skill.says(&["check", "./skill"], 0);
    assert!(!skill.path("touched").exists());
}

#[test]
fn import_overwrites_nothing_and_follows_no_link() {
    let skill = folder(&[("a.sh", "true"), ("b.sh", "true"), ("a.skill.toml", "mine")]);
    symlink(skill.path("victim"), skill.path("skill/b.skill.toml")).unwrap();
    symlink(
        skill.write("secret.sh", "# secret"),
        skill.path("skill/c.sh"),
    )
    .unwrap();
    assert_holds(
        skill.says(&["import", "skill"], 0),
        &["kept", "\"c.sh\" was left out: it leads outside"],
    );
    assert_eq!(manifest(&skill, "a"), "mine");
    assert!(!skill.path("victim").exists() && !skill.path("skill/c.skill.toml").exists());

    fs::remove_file(skill.path("skill/SKILL.md")).unwrap();
    symlink(
        skill.write("SKILL.md", SKILL_MD),
        skill.path("skill/SKILL.md"),
    )
    .unwrap();
    assert_holds(skill.says(&["import", "skill"], 2), &["leads outside"]);
}

#[test]
fn a_prefix_parts_two_skills_of_one_name() {
    let skill = folder(&[("a.sh", "true")]);
    assert_holds(
        skill.says(&["import", "skill", "--prefix", "A B"], 2),
        &["--prefix"],
    );
    skill.says(&["import", "skill", "--prefix", "acme"], 0);
    assert_eq!(call(&skill, "a", json!({})).json["skill_id"], "acme.demo.a");
}

#[test]
fn a_skill_file_saved_on_windows_gives_the_same_manifest() {
    let imported = |text: &str| {
        let skill = folder(&[("SKILL.md", text), ("a.sh", "true")]);
        assert!(!skill.says(&["import", "skill"], 0).contains("warning"));
        manifest(&skill, "a")
    };
    assert_eq!(
        imported(&format!("\u{feff}{}", SKILL_MD.replace('\n', "\r\n"))),
        imported(SKILL_MD)
    );
}

#[test]
fn front_matter_as_people_write_it_loads_with_a_warning() {
    let long = "x".repeat(1100);
    let cases = [
        (
            "name: demo\ndescription: Use when: x".into(),
            "read as plain text",
            "Use when: x",
        ),
        (
            "name: demo\ndescription: Yes\nauthor: me".into(),
            "keys that the format does not: author",
            "Yes",
        ),
        (
            format!("name: demo\ndescription: {long}"),
            "1100 characters",
            &long,
        ),
        (
            "name: My Demo\ndescription: a".into(),
            "does not fit an id",
            "my-demo.a",
        ),
        (
            "description:\n  Use when: x".into(),
            "read as plain text",
            "Use when: x",
        ),
        (
            "description: [Use it]".into(),
            "read as plain text",
            "[Use it]",
        ),
        ("description: a".into(), "has no name", "skill.a"),
    ];
    for (front, warning, written) in cases {
        let skill = folder(&[
            ("SKILL.md", &format!("---\n{front}\n---\n")),
            ("a.sh", "true"),
        ]);
        assert_holds(skill.says(&["import", "skill"], 0), &["warning", warning]);
        assert_holds(manifest(&skill, "a"), &[written]);
    }
}

#[test]
fn what_is_no_skill_gets_an_exact_message() {
    let cases = [
        ("---\nname: a\nname: b\n---\n", "has \"name\" twice"),
        ("# Title", "does not begin with front matter"),
        ("---\nname: a\n", "no line of ---"),
        ("---\nname: a\n---\n", "has no description"),
    ];
    for (text, words) in cases {
        assert_holds(
            folder(&[("SKILL.md", text)]).says(&["import", "skill"], 2),
            &["skill/SKILL.md", words],
        );
    }
    let skill = folder(&[]);
    assert_holds(skill.says(&["import", "."], 1), &["holds no SKILL.md"]);
    assert_holds(skill.says(&["import", "skill"], 0), &["no entry script"]);
    assert_holds(
        skill.exec(&[]).fails("SKILL_NOT_FOUND", "skill.toml"),
        &["sandbox import ./skill"],
    );
}

#[test]
fn a_script_writes_into_its_own_subfolders_and_only_new_files_come_back() {
    let script = "mkdir __pycache__; : >__pycache__/a.pyc; cat data/deep/own >data/deep/copy; find data -type d";
    let skill = folder(&[("a.sh", script), ("data/deep/own", "1")]);
    import(&skill);
    let reply = call(&skill, "a", json!({}));
    assert_eq!(
        (reply.text(), reply.files()),
        ("data\ndata/deep\n", vec!["data/deep/copy"])
    );
    assert!(reply.json.get("warnings").is_none());
}

#[test]
fn import_says_what_it_left_out_and_what_will_not_run() {
    let skill = folder(&[
        ("top.py", "from . import report\nprint(1)"),
        ("report.py", "print(2)"),
        ("short.py", "import sys;print(3)"),
        ("cut.sh", "#!/bin/\necho 4"),
    ]);
    assert_holds(
        skill.says(&["import", "skill"], 0),
        &["\"top.py\" has a relative import", "no manifest: report.py"],
    );
    assert_eq!(import(&skill), ["cut", "short", "top"]);
    assert_eq!(call(&skill, "cut", json!({})).text(), "4\n");
}

#[test]
fn too_much_code_is_refused() {
    let skill = folder(&[("big.sh", &"#".repeat(1 << 20))]);
    for number in 0..32 {
        symlink("big.sh", skill.path(&format!("skill/{number}.sh"))).unwrap();
    }
    assert_holds(skill.says(&["import", "skill"], 2), &["32 MiB"]);
}

#[test]
fn what_is_no_program_or_cannot_run_here_is_named() {
    let skill = folder(&[
        ("library.py", "#!/usr/bin/env python3\ndef f(): pass"),
        ("library.js", "#!/usr/bin/env node\nmodule.exports = {}"),
        ("types.d.ts", "declare const a: number"),
        ("typed.ts", "#!/usr/bin/env -S npx tsx\nconsole.log(1)"),
        (
            "bare.sh",
            "# Counts.\n# Usage:\ncat <<END\nUsage:\n  bare FILE\nEND",
        ),
    ]);
    skill.write("elsewhere/tool.py", "print(1)");
    symlink("../elsewhere", skill.path("skill/scripts")).unwrap();
    assert_holds(
        skill.says(&["import", "skill"], 0),
        &[
            "taken for helpers, with no manifest: library.js, library.py",
            "\"typed.ts\" is TypeScript, which needs Node 22.18",
            "\"scripts\" was left out: it leads outside the skill's folder",
        ],
    );
    assert_eq!(import(&skill), ["bare", "typed"]);
    assert_holds(manifest(&skill, "typed"), &[r#"["node", "typed.ts""#]);
    assert_holds(manifest(&skill, "bare"), &["Counts.\n\nUsage: bare FILE\n"]);
}
