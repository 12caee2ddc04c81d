//! Loading a skill whose every file may be broken or hostile.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::Fixture;

#[test]
fn a_broken_manifest_is_named_with_its_line() {
    let cases = [
        (
            "[limits]\ntimout = '1s'",
            "skill.toml:4: unknown key \"timout\"; did you mean \"timeout\"?",
        ),
        (
            "descripton = ''",
            "skill.toml:3: unknown key \"descripton\"; did you mean \"description\"?",
        ),
        (
            "\n[limits]\ncpu = '1s'\nmemory = 50",
            "skill.toml:6: 50 needs a unit, such as \"50MiB\"",
        ),
        ("version = '1.0'", "skill.toml:3: \"1.0\" is not a version"),
        ("name = 'open", "skill.toml:3:"),
        ("name\u{a0}= ''", r#"in "name\u{a0}= ''""#),
        (
            "[errors.X]\nlevel = 'catastrophic'",
            "skill.toml:4: unknown value \"catastrophic\"",
        ),
        (
            "env.SKILL_OUT = '/'",
            "skill.toml:3: SKILL_OUT cannot be set",
        ),
        (
            "input.schema = { type = 'strng' }",
            "skill.toml:3: the schema is not valid at \"#/type\"",
        ),
        (
            "input.schema = { '$ref' = '#' }",
            "skill.toml:3: the schema loops",
        ),
        (
            "output.schema = 'absent.json'",
            "skill.toml:3: cannot read the schema \"absent.json\"",
        ),
    ];
    for (rest, words) in cases {
        Fixture::sh("echo 1", rest)
            .exec(&[])
            .fails("INVALID_MANIFEST", words);
    }
    let skill = Fixture::empty();
    let deep = format!("id = {}", "[".repeat(100_000));
    let whole: [(&[u8], _); 6] = [
        (b"id = 'a'", "\"command\" is missing"),
        (
            b"id = 'a'\ncommand = 'echo 1'",
            "skill.toml:2: command must be an array",
        ),
        (
            b"id = 'A b'\ncommand = ['x']",
            "skill.toml:1: \"A b\" is not an id",
        ),
        (b"id = 'caf\xe9'", "not UTF-8"),
        (deep.as_bytes(), "skill.toml:1:"),
        (&[b'#'; 2 << 20], "larger than 1MiB"),
    ];
    for (manifest, words) in whole {
        skill.write("skill/skill.toml", manifest);
        skill.exec(&[]).fails("INVALID_MANIFEST", words);
    }
}

#[test]
fn files_saved_on_windows_work() {
    let skill = Fixture::empty();
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    skill.write(
        "skill/skill.toml",
        windows("id = 'a:b'\ncommand = ['sh', '-c', '''\ncat\n''']\ninput.schema = 's.json'\n"),
    );
    skill.write("skill/s.json", windows("{\n\"required\": [\"a\"]\n}\n"));
    skill.write("input.json", windows("{\n\"a\": 1\n}\n"));
    let reply = skill.exec(&["--input", "@input.json"]);
    assert_eq!(
        (
            reply.payload()["a"].as_i64(),
            reply.json["skill_id"].as_str()
        ),
        (Some(1), Some("a.b"))
    );
}

#[test]
fn loading_never_reads_outside_the_folder() {
    let skill = Fixture::empty();
    let outside = skill.write("outside.json", "{}");
    skill.write("skill/schemas/real.json", "{}");
    symlink("schemas/real.json", skill.path("skill/inside.json")).unwrap();
    symlink("../outside.json", skill.path("skill/link.json")).unwrap();
    nix::unistd::mkfifo(
        &skill.path("skill/fifo.json"),
        nix::sys::stat::Mode::S_IRWXU,
    )
    .unwrap();
    let with = |schema: &str| {
        skill.set(&["echo", "1"], &format!("input.schema = {schema}"));
        skill.exec(&[])
    };
    assert_eq!(with("'inside.json'").payload(), 1);
    for path in ["../outside.json", "link.json", &outside] {
        with(&format!("'{path}'")).fails("INVALID_MANIFEST", "outside the skill's folder");
    }
    with(&format!("{{ '$ref' = 'file://{outside}' }}"))
        .fails("INVALID_MANIFEST", "within its own schema");
    with("'fifo.json'").fails("INVALID_MANIFEST", "not a regular file");

    fs::rename(skill.path("skill/skill.toml"), skill.path("skill.toml")).unwrap();
    symlink("../skill.toml", skill.path("skill/skill.toml")).unwrap();
    skill
        .exec(&[])
        .fails("INVALID_MANIFEST", "outside the skill's folder");
}

#[test]
fn a_manifest_that_links_to_a_folder_does_not_make_that_the_skill() {
    let skill = Fixture::empty();
    skill.write("a.skill.toml", "id = 'a'\ncommand = ['echo', '1']");
    symlink("..", skill.path("skill/skill.toml")).unwrap();
    let named = skill
        .sandbox(&["exec", "skill/skill.toml"])
        .output()
        .unwrap();
    crate::support::Reply::from(named).fails("INVALID_MANIFEST", "outside the skill's folder");
}

#[test]
fn a_folder_may_hold_several_manifests() {
    let skill = Fixture::empty();
    skill
        .exec(&[])
        .fails("SKILL_NOT_FOUND", "holds no skill.toml");
    skill.write(
        "skill/one.skill.toml",
        "id = 'one'\ncommand = ['echo', '1']",
    );
    assert_eq!(skill.exec(&[]).payload(), 1);
    skill.write(
        "skill/two.skill.toml",
        "id = 'two'\ncommand = ['echo', '2']",
    );
    skill.exec(&[]).fails(
        "SKILL_NOT_FOUND",
        "\"one.skill.toml\" or \"two.skill.toml\"",
    );
    let named = skill
        .sandbox(&["exec", "skill/two.skill.toml"])
        .output()
        .unwrap();
    assert_eq!(crate::support::Reply::from(named).payload(), 2);
}

#[test]
fn a_program_that_cannot_start_says_why() {
    let skill = Fixture::probe("echo", "");
    let binary = fs::read(skill.path("skill/probe")).unwrap();
    let mut foreign = binary.clone();
    let mut no_loader = binary.clone();
    // A machine that no emulator is registered for.
    foreign[18] = 75;
    no_loader[binary.windows(4).position(|name| name == b"/ld-").unwrap() + 1] = b'X';
    let cases: [(&[u8], _); 6] = [
        (
            b"#!/opt/none/python\n",
            "the interpreter \"/opt/none/python\"",
        ),
        (b"#!/bin/sh\r\necho 1\r\n", "CRLF"),
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte-order mark"),
        (b"echo 1\n", "neither a binary nor a script"),
        (&foreign, "another architecture"),
        (&no_loader, "the ELF loader \"/lib"),
    ];
    skill.set(&["./main"], "");
    skill
        .exec(&[])
        .fails("START_FAILED", "\"./main\" was not found");
    skill.write("skill/main", &binary);
    skill.exec(&[]).fails("START_FAILED", "execute bit");
    for (content, words) in cases {
        skill.install("skill/main", content);
        let reply = skill.exec(&[]);
        reply.fails("START_FAILED", words);
        assert_eq!(reply.json["health"], "healthy");
    }
    skill.install(
        "skill/main",
        b"#!/usr/bin/env sh\necho 1 | awk '{print $1 + 1}'\n",
    );
    assert_eq!(skill.exec(&[]).payload(), 2);
}
