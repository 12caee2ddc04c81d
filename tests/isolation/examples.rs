//! The example skills, and Debian's own programs as skills.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Fixture, Reply, assert_holds, host};

const SKILLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/skills");

/// A copy of an example that finds Debian's programs, whatever else is installed.
fn example(name: &str) -> Fixture {
    let (skill, manifest) = (
        Fixture::empty(),
        fs::read_to_string(format!("{SKILLS}/{name}/skill.toml")),
    );
    skill.write(
        "skill/skill.toml",
        format!("env.PATH = '/usr/bin'\n{}", manifest.unwrap()),
    );
    skill
}

#[test]
fn the_readmes_first_command() {
    let exec = Fixture::empty()
        .sandbox(&["exec", &format!("{SKILLS}/system-load"), "--input", "{}"])
        .output();
    let reply = Reply::from(exec.unwrap());
    assert!(reply.payload()["memory_total_bytes"].as_u64().unwrap() > 1 << 20);
}

#[test]
#[ignore = "needs python3, jq, sqlite3, git and ImageMagick"]
fn each_example_passes_its_check_and_its_cases() {
    let place = Fixture::empty();
    let skills: Vec<_> = fs::read_dir(SKILLS)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert_ne!(skills.len(), 0);
    for skill in &skills {
        let skill = skill.to_str().unwrap();
        assert!(
            !place.says(&["check", skill], 0).contains("warning"),
            "{skill}"
        );
        place.says(&["test", skill], 0);
        place.says(&["test", skill, "--generate", "15"], 0);
    }
}

#[test]
#[ignore = "needs Debian's jq"]
fn jq() {
    let skill = example("json-query");
    let data = json!([{"n": 1}, {"n": 5}]);
    let query = |filter| skill.call(json!({"data": data, "filter": filter}), &[]);
    assert_eq!(query(".[].n * 2").payload(), &json!([2, 10]));
    query(".[").fails("FILTER_INVALID", "syntax error");
}

#[test]
#[ignore = "needs Debian's sqlite3"]
fn sqlite3() {
    let skill = example("sqlite-query");
    host(
        &skill.path(""),
        "sqlite3 a.db 'pragma journal_mode = wal; create table t (n); insert into t values (2), (3)'",
    );
    let before = fs::read(skill.path("a.db")).unwrap();
    let query = |sql| skill.call(json!({"sql": sql}), &["--file", "database=a.db"]);
    assert_eq!(
        query("-- all\nselect sum(n) as total from t").text(),
        "total\n5\n"
    );
    query("delete from t").fails("QUERY_FAILED", "readonly");
    assert_eq!(fs::read(skill.path("a.db")).unwrap(), before);
}

#[test]
#[ignore = "needs Debian's git"]
fn git() {
    let skill = Fixture::manifest(
        "command = ['/usr/bin/git', '-C', '{{repository}}', { each = 'args' }]
        input.files = ['repository']\noutput.format = 'text'\nexit_codes.other = 'GIT'",
    );
    let commit = "git -c user.name=n -c user.email=n@example.com commit -qm";
    let history = format!(
        "git init -q r; cd r; echo 1 >f; git add f; {commit} one; echo 2 >f; {commit} two f; git log -p"
    );
    let outside = host(
        &skill.path(""),
        &format!("export GIT_CONFIG_GLOBAL=/dev/null; {history}"),
    );
    let git = |args: Value| {
        skill.call(
            json!({"args": args}),
            &["--file", "repository=r", "--out", "made"],
        )
    };
    assert_eq!(git(json!(["log", "-p"])).text(), outside);
    git(json!(["branch", "new"])).payload();
    assert_eq!(host(&skill.path("r"), "git branch --list new"), "");
    git(json!(["clone", "-q", ".", "/out/copy"])).payload();
    assert_eq!(host(&skill.path("made/copy"), "git show HEAD~:f"), "1\n");
}

#[test]
#[ignore = "needs Debian's ImageMagick"]
fn imagemagick() {
    let skill = example("image-resize");
    host(
        &skill.path(""),
        "convert -size 200x100 gradient:red-blue a.png; convert a.png -resize 50 outside.png",
    );
    let reply = skill.call(
        json!({"width": 50.0}),
        &["--file", "image=a.png", "--out", "made"],
    );
    assert_eq!(reply.payload(), &json!({"width": 50, "height": 25}));
    let pixels = |file| host(&skill.path(""), &format!("identify -format '%m %#' {file}"));
    assert_eq!(pixels("made/resized.png"), pixels("outside.png"));
    assert_holds(pixels("outside.png"), &["PNG"]);
}
