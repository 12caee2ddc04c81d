//! Environments on disk: shared, whole, and removed.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::json;

use super::index::{Index, release, wheel};
use crate::support::{assert_holds, host, needs};

const REQUIREMENTS: &str = "requirements.txt";

fn counts(index: &Index) -> [usize; 3] {
    ["environments", "wheels", "work"].map(|part| index.stored(part).len())
}

#[test]
#[ignore = "needs uv, on PATH or in $TEST_VENV"]
fn environments_share_their_wheels_and_go_with_their_last_skill() {
    needs!("namespaces_or_landlock");
    let index = Index::new(&[wheel("one", "1.0"), wheel("two", "1.0")]);
    for (name, requirements) in [("a", "one"), ("b", "one>=1"), ("c", "one\ntwo")] {
        index.add(name, &[(REQUIREMENTS, requirements)], &[], 0);
    }
    assert_eq!(counts(&index), [2, 2, 0]);
    let links = "find environments -name 'one.*pyc' -printf '%n '";
    assert_eq!(host(&index.fixture.path("home/packages"), links), "3 3 ");

    index.fixture.write("home/packages/work/killed/half", "");
    for (name, left) in [("c", [1, 1, 0]), ("a", [1, 1, 0]), ("b", [0, 0, 0])] {
        assert_eq!(index.run("b", "one"), "command 1.0\n");
        index.fixture.says(&["remove", name, "--all"], 0);
        assert_eq!(counts(&index), left, "{name}");
    }
}

#[test]
#[ignore = "needs uv, on PATH or in $TEST_VENV"]
fn a_wheel_with_odd_data_leaves_the_environment_usable() {
    needs!("namespaces_or_landlock");
    let long = format!("#!python\n{}print('end')", "\n".repeat(20_000));
    let files =
        json!({"files": {"odd-1.0.data/data/versions/x": "", "odd-1.0.data/scripts/long": long}});
    let index = Index::new(&[release("wheel", "odd", "1.0", files)]);
    index.add("a", &[(REQUIREMENTS, "odd")], &[], 0);
    assert_eq!(index.run("a", "long"), "end\n");
}

#[test]
fn a_skill_without_packages_is_told_that_it_gets_another_python() {
    let script = "# /// script\n# requires-python = '>=3.99'\n# ///\nprint()";
    let said = Index::new(&[]).add("a", &[("scripts/a.py", script)], &[], 0);
    assert_holds(said, &["it asks for Python >=3.99, and gets the system's"]);
}

#[test]
#[ignore = "needs uv, on PATH or in $TEST_VENV"]
fn an_environment_stays_while_a_call_uses_it() {
    needs!("namespaces_or_landlock");
    let index = Index::new(&[wheel("one", "1.0")]);
    index.add("a", &[(REQUIREMENTS, "one")], &[], 0);
    index.add("b", &[], &[], 0);
    let mut command = index.fixture.sandbox(&[
        "run",
        "--skill",
        "a",
        "--",
        "sh",
        "-c",
        "echo; read go; one",
    ]);
    let mut call = command.stdin(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(call.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();

    let mut removal = index
        .fixture
        .sandbox(&["remove", "a", "--all"])
        .spawn()
        .unwrap();
    let mut said = BufReader::new(removal.stderr.take().unwrap()).lines();
    assert_holds(said.next().unwrap().unwrap(), &["Waiting"]);
    index.fixture.says(&["remove", "b", "--all"], 0);
    writeln!(call.stdin.take().unwrap()).unwrap();
    assert_eq!(lines.next().unwrap().unwrap(), "command 1.0");
    call.wait().unwrap();
    assert!(removal.wait().unwrap().success());
}

#[test]
#[ignore = "needs npm, and uv on PATH or in $TEST_VENV"]
fn a_file_with_a_wrong_hash_leaves_no_environment() {
    needs!("namespaces_or_landlock");
    let index = Index::new(&[]);
    let cases = [
        ("wheel", (REQUIREMENTS, "good\nbad"), "Hash mismatch"),
        (
            "npm",
            ("package.json", r#"{"dependencies": {"bad": "1"}}"#),
            "EINTEGRITY",
        ),
    ];
    for (kind, file, words) in cases {
        let before = index.stored("environments");
        let bad = json!({"tampered": true, "files": {"extra.txt": "more"}});
        index.offer(&[wheel("good", "1.0"), release(kind, "bad", "1.0.0", bad)]);
        assert_holds(index.add(kind, &[file], &[], 1), &["cannot install", words]);
        assert_eq!(index.stored("environments"), before);

        index.offer(&[
            wheel("good", "1.0"),
            release(kind, "bad", "1.0.0", json!({})),
        ]);
        index.add(kind, &[file], &[], 0);
    }
}

#[test]
#[ignore = "needs uv, on PATH or in $TEST_VENV"]
fn an_environment_whose_python_has_gone_is_refused_until_it_is_built_again() {
    needs!("namespaces_or_landlock");
    let mut index = Index::new(&[wheel("one", "1.0")]);
    let copy = "name=$(basename $(realpath /usr/bin/python3)); mkdir -p own/bin own/lib; \
        cp /usr/bin/$name own/bin; cp -rL /usr/lib/$name own/lib; echo own/bin/$name";
    let python = index
        .fixture
        .text_path(host(&index.fixture.path(""), copy).trim());
    index.fixture.env.insert("UV_PYTHON", python.clone());
    index.add("a", &[(REQUIREMENTS, "one")], &[], 0);
    assert_holds(
        index.run("a", "python -c 'import one, os; print(os.__file__)'"),
        &["own/lib"],
    );

    fs::remove_file(&python).unwrap();
    let refused = index
        .fixture
        .says(&["run", "--skill", "a", "--", "one"], 125);
    assert_holds(refused, &[&python, "which is gone", "sandbox update"]);
    index.fixture.says(&["update", "--yes"], 0);
    assert_eq!(index.run("a", "one"), "command 1.0\n");
}

#[test]
#[ignore = "needs npm, and uv on PATH or in $TEST_VENV"]
fn a_lock_file_gives_the_same_packages_behind_another_mirror_and_rollback_the_earlier_ones() {
    needs!("namespaces_or_landlock");
    let node = |version: &str| {
        release(
            "npm",
            "two",
            version,
            json!({"files": {"index.js": format!("console.log('{version}')")}}),
        )
    };
    let all = [
        wheel("one", "1.0"),
        node("1.0.0"),
        wheel("one", "2.0"),
        node("2.0.0"),
    ];
    let index = Index::new(&all[..2]);
    index.add("a", &[(REQUIREMENTS, "one")], &["--with", "npm:two"], 0);
    let locked = index.fixture.says(&["lock"], 0);
    let versions = |index: &Index| index.run("a", "one; node -e 'require(`two`)'");

    let mirror = Index::new(&all);
    host(
        &index.fixture.path(""),
        &format!("cp -r a {}", mirror.fixture.text_path("a")),
    );
    let sync = |text: &str, exit| {
        mirror.fixture.says(
            &["sync", &mirror.fixture.write("skills.lock", text), "--yes"],
            exit,
        )
    };
    let hostile = locked.replace("\"1.0\"", "\"1.0 --index-url x\"");
    assert_holds(sync(&hostile, 2), &["needs a plain name and one version"]);
    assert_eq!(mirror.requests(), "");
    sync(&locked, 0);
    assert_eq!(versions(&mirror), "command 1.0\n1.0.0\n");

    mirror
        .fixture
        .says(&["update", "--upgrade-packages", "--yes"], 0);
    assert_eq!(versions(&mirror), "command 2.0\n2.0.0\n");
    mirror.fixture.says(&["rollback", "a"], 0);
    assert_eq!(versions(&mirror), "command 1.0\n1.0.0\n");
}
