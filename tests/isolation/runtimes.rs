//! `--runtime`.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::{Fixture, assert_holds, host, needs};

#[test]
fn a_runtime_is_first_on_path_and_read_only() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::command(&["uname"], "output.format = 'text'");
    skill.write("prefix/lib/data", "own");
    skill.write("prefix/bin/uname", "");
    skill.install(
        "prefix/bin/uname",
        b"#!/bin/sh\nf=${0%/bin/*}/lib/data; (echo x >>$f); cat $f",
    );
    assert_eq!(skill.exec(&[]).text(), "Linux\n");
    assert_eq!(skill.exec(&["--runtime", "prefix"]).text(), "own");
    assert_holds(
        skill.says(&["run", "--runtime", "prefix", "--", "uname"], 0),
        &["own", "lib/data: "],
    );
}

#[test]
fn what_is_no_runtime_is_refused_with_what_to_name() {
    let skill = Fixture::sh("echo 1", "");
    for file in [
        "project/.venv/bin/x",
        "pyenv/versions/3/x",
        "pyenv/bin/x",
        "old/pyvenv.cfg",
        "old/bin/x",
    ] {
        skill.write(file, "");
    }
    symlink(skill.path("gone/bin/python3"), skill.path("old/bin/python")).unwrap();
    let cases = [
        ("none", "No such file"),
        ("project", "did you mean the .venv in it?"),
        ("project/.venv/bin", "name the prefix"),
        ("pyenv", "name one version"),
        ("old", "gone/bin/python3, is gone"),
    ];
    for (folder, words) in cases {
        skill
            .exec(&["--runtime", folder])
            .fails("INVALID_CONFIG", words);
    }
}

#[test]
fn a_venv_that_came_with_a_skill_opens_nothing_else() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::empty();
    let secrets = [
        "private/bin/tool",
        "private/lib/secret",
        "base/secret",
        "base/bin/secret",
    ]
    .map(|file| skill.write(file, "secret"));
    let library = skill.write("base/lib/python3.11/os.py", "library");
    skill.install("base/bin/python3", b"");
    skill.install("private/bin/tool", b"secret");
    symlink(skill.path("private/lib"), skill.path("base/lib64")).unwrap();
    let read = format!("cat {library} {} 2>&-; :", secrets.join(" "));

    let cases = [
        ("private/bin", "private/bin/tool", ""),
        ("private/bin", "private", ""),
        ("base/bin", "base/secret", "library"),
        ("base/bin", "base/bin/python3", "library"),
    ];
    for (number, (home, python, wanted)) in cases.into_iter().enumerate() {
        let venv = format!("venv{number}");
        skill.write(
            &format!("{venv}/pyvenv.cfg"),
            format!("home = {}\n", skill.text_path(home)),
        );
        fs::create_dir(skill.path(&format!("{venv}/bin"))).unwrap();
        symlink(
            skill.path(python),
            skill.path(&format!("{venv}/bin/python")),
        )
        .unwrap();
        assert_eq!(
            skill.lines(&read, &["--runtime", &venv]).concat(),
            wanted,
            "{python}"
        );
    }
}

#[test]
fn a_missing_interpreter_or_program_names_the_flag() {
    let skill = Fixture::command(&["./main"], "");
    skill.install("skill/main", b"#!/usr/bin/env python9\n");
    assert_holds(
        skill.exec(&[]).fails("START_FAILED", "python9"),
        &["--runtime DIR"],
    );
    assert_holds(
        Fixture::sh("no-such-tool", "")
            .exec(&[])
            .fails("EXECUTION_CRASHED", "127"),
        &["--runtime DIR"],
    );
}

#[test]
#[ignore = "needs Debian's python3-venv"]
fn a_venv_brings_its_base_interpreter() {
    let skill = Fixture::command(
        &[
            "python3",
            "-c",
            "import json, os, sqlite3; print(json.dumps(os.__file__))",
        ],
        "",
    );
    // As under pyenv or uv, the base is not among the system's folders.
    host(
        &skill.path(""),
        "mkdir -p base/bin base/lib; cp /usr/bin/python3 base/bin; cp -rL $(python3 -c 'import os; print(os.path.dirname(os.__file__))') base/lib",
    );
    for (venv, how) in [("linked", "--symlinks"), ("copied", "--copies")] {
        host(
            &skill.path(""),
            &format!("base/bin/python3 -m venv --without-pip {how} {venv}"),
        );
        assert_holds(
            skill.exec(&["--runtime", venv]).payload(),
            &[&skill.text_path("base/lib")],
        );
    }
}

#[test]
#[ignore = "needs a venv with numpy, named by $TEST_VENV"]
fn numpy_from_a_venv() {
    let venv = std::env::var("TEST_VENV").expect("TEST_VENV names a venv with numpy");
    let script = "import json, numpy; print(json.dumps([numpy.__file__, numpy.linalg.det([[2, 0], [0, 4]]).round()]))";
    let skill = Fixture::command(&["python3", "-c", script], "");
    let reply = skill.exec(&["--runtime", &venv]);
    assert_holds(&reply.payload()[0], &[&venv]);
    assert_eq!(reply.payload()[1], 8.0);

    skill.set(&["python3", "-S", "-c", script], "");
    assert_holds(
        skill.exec(&[]).fails("EXECUTION_CRASHED", "exited with 1"),
        &["--runtime DIR"],
    );
}
