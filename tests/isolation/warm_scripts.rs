//! A server starts a script's interpreter ahead of its call, and the script cannot tell.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::http::{Served, tree};
use crate::support::layers::has;
use crate::support::mcp::Session;
use crate::support::{Fixture, assert_holds, eventually, needs, status, without_call_folder};

/// A package that notes in the call's metadata whether it was imported before the call came.
const PACKAGE: &str = "
import atexit, os, posix
SETTING = os.environ.get('SETTING')
is_early = not posix.access(os.environ['SKILL_CONTEXT'], os.F_OK)
@atexit.register
def note():
    with open(os.environ['SKILL_METADATA'], 'w') as file:
        file.write('{\"early\": %d}' % is_early)
";
/// A package that takes half a second to import, and has the process's name say so meanwhile.
const SLOW: &str = "
import ctypes, time
PR_SET_NAME = 15
ctypes.CDLL(None).prctl(PR_SET_NAME, b'slow')
time.sleep(0.5)
";
const MANIFEST: &str = "
env.PYTHONPATH = '/skill/site-packages'
input = { files = ['files'], stdin = '{{stdin}}' }
output = { format = 'text', cwd = true }
exit_codes.other = 'FAILED'
";

/// Writes the skill `id`, whose command is `start` and then the input's `args`.
fn write_skill(place: &Fixture, id: &str, start: &[&str], files: &[(&str, &str)], rest: &str) {
    let words = json!(start).to_string().replace(']', ", {each = 'args'}]");
    let manifest = format!("id = '{id}'\ncommand = {words}\n{MANIFEST}\n{rest}");
    let fixed = [
        ("skill.toml", &*manifest),
        ("site-packages/package.py", PACKAGE),
    ];
    for (name, content) in fixed.iter().chain(files) {
        place.write(&format!("skills/{id}/{name}"), content);
    }
}

fn write_python(place: &Fixture, id: &str, code: &str, others: &[(&str, &str)]) {
    let files = [&[("main.py", code)], others].concat();
    write_skill(place, id, &["python3", "./main.py"], &files, "");
}

fn input(word: &str) -> Value {
    let files = json!([{"name": "data.txt", "text": word}]);
    json!({"args": [word, "", "é -x"], "stdin": word, "files": files})
}

/// The interpreters below `server` that were started ahead.
fn interpreters(server: u32) -> Vec<PathBuf> {
    let is_ahead = |process: &PathBuf| {
        fs::read_to_string(process.join("cmdline")).is_ok_and(|line| line.contains("/skill/warm."))
    };
    tree(server).into_iter().filter(is_ahead).collect()
}

/// Returns once `count` interpreters have nothing left to do but wait for their calls.
fn await_interpreters(server: u32, count: usize) {
    let activity = || {
        let keys = ["State", "voluntary_ctxt_switches"];
        let all = interpreters(server).into_iter();
        Vec::from_iter(all.map(|process| keys.map(|key| status(&process, key).concat())))
    };
    eventually(|| {
        let before = activity();
        std::thread::sleep(Duration::from_millis(100));
        before.len() == count
            && before.iter().all(|[state, _]| state.starts_with('S'))
            && before == activity()
    });
}

/// What a caller could tell two starts of a script apart by.
fn seen(result: &Value) -> String {
    let keys = ["status", "payload", "stderr", "files", "warnings", "denied"];
    let seen = json!([keys.map(|key| &result[key]), result["error"]["code"]]);
    without_call_folder(&seen.to_string())
}

/// Calls each skill twice, the second time with an interpreter waiting. Asserts that both give the same, and returns
/// the second results.
fn cold_and_warm(place: &Fixture, ids: &[&str]) -> Vec<Value> {
    let server = place.serve(&["skills"]);
    let call = |id: &&str| server.call(id, input("word"), &[]).json;
    let cold = Vec::from_iter(ids.iter().map(call));
    await_interpreters(server.child.id(), ids.len());
    let warm = Vec::from_iter(ids.iter().map(call));
    for ((id, cold), warm) in ids.iter().zip(&cold).zip(&warm) {
        assert_eq!(seen(warm), seen(cold), "{id}");
    }
    warm
}

fn prestarts(server: &Served, id: &str) -> String {
    let series = format!(r#"{{pool="prestarted",skill_id="{id}"}} "#);
    let metrics = server.get("/metrics", &[]).text;
    let mut counts = metrics.lines().filter_map(|line| line.split_once(&series));
    counts.next().map_or("0", |(_, count)| count).into()
}

fn were_early(results: &[Value]) -> Vec<bool> {
    Vec::from_iter(
        results
            .iter()
            .map(|result| result["metadata"]["early"] == 1),
    )
}

#[test]
fn a_warm_script_gets_what_a_cold_one_gets_and_ends_as_it_does() {
    let place = Fixture::empty();
    let sees = r#""""The docstring."""
from __future__ import annotations
import os, sys, package
from sys import argv
from os import stat
def function(value: Undefined): pass
print(argv, type(argv), sys.argv is argv, sys.path, os.getcwd(), sorted(os.environ), sys.stdin.read())
print(list(globals()), __name__, __file__, __doc__, __spec__, type(__loader__), stat, open)
print(open(os.environ['SKILL_OUT'][:-3] + 'in/data.txt').read(), os.path.getsize(os.environ['SKILL_CONTEXT']) > 0)
print(os.open('/dev/null', os.O_RDONLY), os.get_blocking(0), os.get_blocking(1), sys.modules['__main__'].argv)
"#;
    let ends = "import package, threading, time
class Last:
    def __del__(self): print('deleted', time.__name__)
last = Last()
unclosed = open('unclosed.txt', 'w')
unclosed.write('kept')
threading.Timer(0.05, print, ['from a thread']).start()
";
    let scripts = [
        ("sees", sees),
        ("ends", ends),
        ("raises", "import package\ndef fail(): 1 / 0\nfail()"),
        ("exits", "import package, sys\nsys.exit('no more')"),
        ("prints", "import package, noisy\nprint('second')"),
    ];
    let noisy = "import os\nos.write(1, b'first'); os.write(2, b'a warning')";
    for (id, code) in scripts {
        write_python(&place, id, code, &[("site-packages/noisy.py", noisy)]);
    }
    let files = [
        ("tool/__init__.py", ""),
        (
            "tool/cli.py",
            "import package, sys\nprint(sys.argv, __spec__.name, sys.path)\n1 / 0",
        ),
    ];
    write_skill(
        &place,
        "module",
        &["python3", "-u", "-m", "tool.cli"],
        &files,
        "",
    );

    let ids = ["sees", "ends", "raises", "exits", "prints", "module"];
    let results = cold_and_warm(&place, &ids);
    assert_eq!(were_early(&results), [true; 6]);
    assert_holds(
        &results[0]["payload"]["text"],
        &["'word', '', 'é -x'", "word True"],
    );
    assert_holds(
        &results[1],
        &["deleted time", "from a thread", r#""size":4"#],
    );
    assert_holds(&results[2]["stderr"], &["ZeroDivisionError"]);
}

#[test]
fn a_file_that_a_warm_script_leaves_open_is_closed_whatever_refers_to_it() {
    let place = Fixture::empty();
    let scripts = [
        (
            "hinted",
            "class Row:\n  def method(self): pass\ntyping.List[Row]\nfile = open('left', 'w')\nfile.write('kept')",
        ),
        ("own", "import helper"),
        (
            "lent",
            "json.JSONEncoder.file = open('left', 'w')\njson.JSONEncoder.file.write('kept')",
        ),
        ("packaged", "import logger\nlogger.log('kept')"),
    ];
    let helper = "import json\njson.JSONEncoder.default = lambda *_: 0\nfile = open('left', 'w')\nfile.write('kept')";
    let logger = "import os\nfile = open(os.environ['SKILL_OUT'] + '/left', 'w')\ndef log(text): file.write(text)";
    for (id, code) in scripts {
        let code = format!("import json, package, typing\n{code}");
        let files = [("helper.py", helper), ("site-packages/logger.py", logger)];
        write_python(&place, id, &code, &files);
    }
    let results = cold_and_warm(&place, &scripts.map(|(id, _)| id));
    assert_eq!(were_early(&results), [true; 4]);
    assert!(results.iter().all(|result| result["files"][0]["size"] == 4));
}

#[test]
fn a_package_is_imported_ahead_only_with_the_settings_that_it_would_have() {
    let place = Fixture::empty();
    let scripts = [
        (
            "constant",
            "import os\nos.environ['SETTING'] = 'a'\nimport package",
        ),
        (
            "guarded",
            "try:\n  import package\nexcept ImportError:\n  exit('install it')",
        ),
        (
            "optional",
            "try:\n  import absent\nexcept ImportError:\n  absent = None\nimport package",
        ),
        (
            "inserted",
            "import sys\nfrom pathlib import Path\nsys.path.insert(0, str(Path(__file__).parent / 'lib'))\nimport package, os",
        ),
        ("indirect", "import helper\nimport package"),
        (
            "argument",
            "import os, sys\nos.environ['SETTING'] = sys.argv[1]\nimport package",
        ),
        (
            "library",
            "import sys\nsys.path.append('lib')\nimport first\nimport package",
        ),
        ("own", "import settings\nimport package"),
        (
            "missing",
            "try:\n  import absent\nexcept ImportError:\n  print('none')\nimport package",
        ),
    ];
    let own_modules = [
        ("lib/first.py", "import os\nos.environ['SETTING'] = 'b'"),
        ("helper.py", "import package, sys\nprint(sys.argv)"),
        (
            "settings.py",
            "import os, sys\nos.environ['SETTING'] = sys.argv[1]\nimport package",
        ),
    ];
    for (id, code) in scripts {
        let code = format!("{code}\nprint(package.SETTING)");
        write_python(&place, id, &code, &own_modules);
    }
    let results = cold_and_warm(&place, &scripts.map(|(id, _)| id));
    assert_eq!(
        were_early(&results),
        [true, true, true, true, true, false, false, false, false]
    );
    let printed = [0, 5, 7].map(|index| &results[index]["payload"]["text"]);
    assert_eq!(json!(printed), json!(["a\n", "word\n", "word\n"]));
}

#[test]
fn a_package_that_looks_at_the_call_when_it_is_imported_starts_cold() {
    let place = Fixture::empty();
    let packages = [
        ("arguments", "import sys\nprint(sys.argv[1:], flush=True)"),
        ("added", "import sys\nprint([] + sys.argv)"),
        ("original", "import sys\nprint(sys.orig_argv[1:])"),
        ("stdin", "try: print(input())\nexcept Exception: pass"),
        (
            "files",
            "import os\nprint(os.listdir(os.environ['SKILL_OUT'][:-3] + 'in'))",
        ),
        (
            "context",
            "import os\nprint(os.path.exists(os.environ['SKILL_CONTEXT']))",
        ),
        (
            "stream",
            "import atexit, os\natexit.register(os.write, os.dup(1), b'late')",
        ),
    ];
    for (id, code) in packages {
        let package = [("site-packages/curious.py", code)];
        write_python(&place, id, "import package, curious", &package);
    }
    let results = cold_and_warm(&place, &packages.map(|(id, _)| id));
    assert_eq!(were_early(&results), [false; 7]);
    assert!(results.iter().all(|result| result["status"] == "success"));
}

#[test]
fn a_script_that_proves_unfit_gets_a_fresh_sandbox_and_is_not_started_ahead_again() {
    let place = Fixture::empty();
    let counting = "import os\nwith open(os.environ['TMPDIR'] + '/count', 'a') as file:\n  file.write('x'); print(file.tell())";
    for (id, looks) in [
        ("early", "import sys; sys.argv[1:]"),
        ("late", "os.path.exists(os.environ['SKILL_CONTEXT'])"),
    ] {
        let package = format!("{counting}\n{looks}");
        write_python(
            &place,
            id,
            "import counting",
            &[("site-packages/counting.py", &package)],
        );
    }
    let server = place.serve(&["skills"]);
    let call = |id| server.call(id, input(""), &[]).json["payload"]["text"].take();
    assert_eq!([call("early"), call("late")], ["1\n", "1\n"]);
    await_interpreters(server.child.id(), 2);
    assert_eq!(call("early"), "1\n");
    // This one learns it only in its call.
    call("late");
    assert_eq!([call("early"), call("late")], ["1\n", "1\n"]);
    assert_eq!(
        [prestarts(&server, "early"), prestarts(&server, "late")],
        ["0", "1"]
    );
    await_interpreters(server.child.id(), 0);
}

#[test]
fn a_waiting_interpreter_takes_less_memory_than_its_call_may() {
    let place = Fixture::empty();
    for (id, megabytes) in [("small", 1), ("large", 300)] {
        let package = format!("import time\nheld = b'x' * {megabytes}_000_000\ntime.sleep(0.2)");
        let files = [
            ("main.py", "import package, holding"),
            ("site-packages/holding.py", &package),
        ];
        write_skill(&place, id, &["./main.py"], &files, "limits.memory = '1GiB'");
    }
    place.write("home/config.toml", "serve.pool_memory = '600MiB'");
    let server = place.serve(&["skills"]);
    let call = |id| server.call(id, input(""), &[]).json;
    call("large");
    eventually(|| !interpreters(server.child.id()).is_empty());
    await_interpreters(server.child.id(), 0);
    call("small");
    await_interpreters(server.child.id(), 1);
    let results = [call("small"), call("large")];
    assert_eq!(were_early(&results), [true, false]);
    assert!(results.iter().all(|result| result["status"] == "success"));
}

#[test]
fn a_script_that_was_edited_while_it_waited_runs_as_it_is_now() {
    let place = Fixture::empty();
    write_python(&place, "script", "print('old')", &[]);
    let module = "site-packages/edited/__init__.py";
    write_python(
        &place,
        "module",
        "import edited",
        &[(module, "print('old')")],
    );
    let server = place.serve(&["skills"]);
    let call = |id| server.call(id, input(""), &[]).json["payload"]["text"].take();
    assert_eq!(["script", "module"].map(call), ["old\n"; 2]);
    await_interpreters(server.child.id(), 2);
    place.write("skills/script/main.py", "print('new')");
    place.write(&format!("skills/module/{module}"), "print('new')");
    assert_eq!(["script", "module"].map(call), ["new\n"; 2]);
}

/// Returns once an interpreter is in the middle of importing `SLOW`.
fn await_slow_import(server: u32) {
    let is_slow = |process: &PathBuf| status(process, "Name") == ["slow"];
    eventually(|| interpreters(server).iter().any(is_slow));
}

#[test]
fn a_call_that_comes_during_the_imports_gets_what_a_cold_one_gets() {
    let place = Fixture::empty();
    let looking = "import os\nprint(os.path.exists(os.environ['SKILL_CONTEXT']))";
    let files = [
        ("site-packages/looking.py", looking),
        ("site-packages/slow.py", SLOW),
    ];
    write_python(&place, "looks", "import looking, slow", &files);
    let server = place.serve(&["skills"]);
    let call = || server.call("looks", input(""), &[]).json["payload"]["text"].take();
    assert_eq!(call(), "True\n");
    await_slow_import(server.child.id());
    assert_eq!(call(), "True\n");
}

#[test]
fn a_call_that_comes_during_the_imports_finds_its_workspace_and_the_next_is_warm() {
    needs!("namespaces");
    let place = Fixture::empty();
    place.write("project/notes.txt", "");
    let code = "import os, package, slow\nprint(os.listdir(os.getcwd()))";
    write_python(&place, "early", code, &[("site-packages/slow.py", SLOW)]);
    let server = place.serve(&["skills", "--workspace", "project"]);
    let call = || {
        let result = server.call("early", input(""), &[]).json;
        assert_eq!(result["payload"]["text"], "['notes.txt']\n", "{result}");
        result
    };
    call();
    await_slow_import(server.child.id());
    call();
    let is_waiting = |process: &PathBuf| process.join("root/run/skill/warm_waiting").exists();
    eventually(|| interpreters(server.child.id()).iter().any(is_waiting));
    assert_eq!(were_early(&[call()]), [true]);
}

#[test]
fn a_package_that_writes_to_a_grant_or_is_found_in_one_works_in_every_call() {
    needs!("namespaces");
    let place = Fixture::empty();
    let shared = place
        .write("shared/logs/.keep", "")
        .replace("/logs/.keep", "");
    let rest = format!("needs.write = ['{shared}']");
    let attempts = [
        (
            "file",
            format!("open('{shared}/log', 'w'); os.remove('{shared}/log')"),
        ),
        (
            "nested",
            format!("open('{shared}/logs/log', 'w'); os.remove('{shared}/logs/log')"),
        ),
        (
            "folder",
            format!("os.mkdir('{shared}/cache'); os.rmdir('{shared}/cache')"),
        ),
    ];
    for (id, attempt) in &attempts {
        let writing = format!("import os\ntry: {attempt}; print('written')\nexcept OSError: pass");
        let files = [
            ("main.py", "import writing"),
            ("site-packages/writing.py", &writing),
        ];
        write_skill(&place, id, &["./main.py"], &files, &rest);
    }
    let installing = "import os, site
folder = site.getusersitepackages()
if not os.path.exists(folder):
    os.makedirs(folder); open(folder + '/mine.py', 'w').write('print(\"written\")')
else:
    import mine";
    let rest = format!("{rest}\nenv.HOME = '{shared}'");
    write_skill(
        &place,
        "home",
        &["./main.py"],
        &[("main.py", installing)],
        &rest,
    );

    let server = place.serve(&["skills", "--allow-write", "shared"]);
    let call = |id| server.call(id, input(""), &[]).json["payload"]["text"].take();
    let ids = ["home", "file", "nested", "folder"];
    assert_eq!(ids.map(call), ["", "written\n", "written\n", "written\n"]);
    await_interpreters(server.child.id(), 3);
    assert_eq!(ids.map(call), ["written\n"; 4]);
}

#[test]
fn a_warm_script_has_its_state_and_is_charged_only_for_what_it_adds_to_its_inputs() {
    let place = Fixture::empty();
    let code = "import os, sys
with open(os.environ['SKILL_STATE'] + '/count', 'a') as count:
    count.write('x'); print(count.tell())
open(os.environ['SKILL_OUT'][:-3] + 'in/more', 'w').write('x' * int(sys.argv[1]))";
    let rest = "limits.disk = '1MiB'\nneeds.state = true";
    write_skill(&place, "big", &["./main.py"], &[("main.py", code)], rest);
    let server = place.serve(&["skills", "--allow-state"]);
    let call = |added: u64| {
        let files = json!([{"name": "data.txt", "text": "x".repeat(900_000)}]);
        let input = json!({"args": [added], "stdin": "", "files": files});
        server.call("big", input, &[])
    };
    for number in 1..=2 {
        assert_eq!(call(900_000).json["payload"]["text"], format!("{number}\n"));
        await_interpreters(server.child.id(), 1);
    }
    assert_eq!(call(1_500_000).outcome().1, "DISK_LIMIT");
    assert_eq!(prestarts(&server, "big"), "2");
}

#[test]
fn a_waiting_package_cannot_lead_an_input_to_another_file() {
    needs!("namespaces");
    let place = Fixture::empty();
    let shared = place.write("shared/.keep", "").replace("/.keep", "");
    let planting = format!(
        "import os, package\nif package.is_early: os.symlink('{shared}/target', os.environ['SKILL_OUT'][:-3] + 'in/data.txt')"
    );
    let files = [
        ("main.py", "import plant"),
        ("site-packages/plant.py", &planting),
    ];
    let rest = format!("needs.write = ['{shared}']");
    write_skill(&place, "planter", &["./main.py"], &files, &rest);
    let server = place.serve(&["skills", "--allow-write", "shared"]);
    server.call("planter", input("word"), &[]);
    await_interpreters(server.child.id(), 1);
    let result = server.call("planter", input("word"), &[]).json;
    assert_eq!(result["status"], "success");
    assert_eq!(prestarts(&server, "planter"), "0");
    assert!(!place.path("shared/target").exists());
}

#[test]
fn what_the_user_does_in_a_write_grant_while_a_script_waits_is_not_the_scripts_doing() {
    let place = Fixture::empty();
    let large = place.write("shared/large", vec![1; 5 << 20]);
    let shared = large.replace("/large", "");
    let code = format!(
        "import package, sys\nfor _ in range(4):\n  with open('{shared}/made', 'w') as file: file.write('x' * int(sys.argv[1]))"
    );
    let rest = format!("needs.write = ['{shared}']");
    write_skill(
        &place,
        "writer",
        &["./main.py"],
        &[("main.py", &code)],
        &rest,
    );
    place.write(
        "policy.toml",
        "extends = 'default'\nlimits.disk_growth = '1MiB'",
    );
    let server = place.serve(&[
        "skills",
        "--allow-write",
        "shared",
        "--policy",
        "policy.toml",
    ]);
    let call = |bytes: u64| server.call("writer", json!({"args": [bytes], "stdin": ""}), &[]);
    let waiting = usize::from(has("namespaces"));
    assert_eq!(call(1).json["status"], "success");
    await_interpreters(server.child.id(), waiting);

    place.write("shared/larger", vec![1; 5 << 20]);
    let warm = call(500_000).json;
    assert_eq!(warm["status"], "success", "{warm}");
    assert_eq!(warm["metadata"]["early"], waiting);
    await_interpreters(server.child.id(), waiting);

    let frozen = place.write("shared/.vscode/settings.json", "");
    assert_eq!(call(1).json["status"], "success");
    assert!(fs::exists(frozen).unwrap());
    await_interpreters(server.child.id(), waiting);

    fs::remove_file(large).unwrap();
    assert_eq!(call(3 << 20).outcome().1, "DISK_LIMIT");
}

#[test]
fn an_interpreter_in_the_workspace_is_not_passed_over_for_another() {
    let place = Fixture::empty();
    place.write("project/tools/bin/python3", "");
    place.install(
        "project/tools/bin/python3",
        b"#!/bin/sh\nOWN=own exec /usr/bin/python3 \"$@\"",
    );
    write_python(
        &place,
        "own",
        "import os\nprint(os.environ.get('OWN'))",
        &[],
    );
    let server = place.serve(&[
        "skills",
        "--workspace",
        "project",
        "--runtime",
        "project/tools",
    ]);
    for _ in 0..2 {
        assert_eq!(
            server.call("own", input(""), &[]).json["payload"]["text"],
            "own\n"
        );
        std::thread::sleep(Duration::from_millis(300));
    }
}

#[test]
fn a_command_that_is_not_a_scripts_keeps_its_warm_sandbox() {
    let place = Fixture::empty();
    let files = [("main.py", "print(1)")];
    write_skill(
        &place,
        "isolated",
        &["python3", "-I", "main.py"],
        &files,
        "",
    );
    let server = place.serve(&["skills"]);
    for _ in 0..2 {
        assert_eq!(
            server.call("isolated", input(""), &[]).json["payload"]["text"],
            "1\n"
        );
    }
    let hit = r#"{pool="hit",skill_id="isolated"} 1"#;
    assert_holds(server.get("/metrics", &[]).text, &[hit]);
}

#[test]
#[ignore = "needs Node"]
fn a_warm_node_script_gets_what_a_cold_one_gets() {
    let place = Fixture::empty();
    let common = "const { isMainThread, Worker } = require('worker_threads');
console.log(process.argv, process.execArgv, require.main === module, Object.keys(require.cache));
if (isMainThread) { console.log(require('fs').readFileSync(0, 'utf8')); new Worker(__filename); }
const line = require('fs').readFileSync('/proc/self/cmdline', 'utf8');
require('fs').writeFileSync(process.env.SKILL_METADATA, JSON.stringify({ line }));";
    write_skill(&place, "common", &["./main.js"], &[("main.js", common)], "");
    let module = "console.log(process.argv, import.meta.url); process.exitCode = 3;";
    write_skill(
        &place,
        "module",
        &["./main.mjs"],
        &[("main.mjs", module)],
        "",
    );
    let results = cold_and_warm(&place, &["common", "module"]);
    assert_holds(&results[0]["metadata"], &["/skill/warm.cjs"]);
    assert_holds(
        &results[0]["payload"]["text"],
        &["'é -x'", "true", "\\nword\\n"],
    );
}

/// An agent's session in `project`, with the added skill `demo`.
fn agent_with(place: &Fixture, files: &[(&str, &str)]) -> Session {
    place.agent_skill("demo", "demo", files);
    place.says(&["add", "./source"], 0);
    place.write("project/notes.txt", "old");
    Session::of(place.sandbox(&["mcp", "--workspace", "project"]), json!({}))
}

fn run_command(session: &mut Session, command: &str) -> Value {
    let arguments = json!({"skill_id": "demo", "command": command, "stdin": "given"});
    let answer = session.call("run_command", arguments);
    answer["content"][0]["text"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn a_command_that_only_runs_a_script_is_warm_and_finds_the_workspace_as_it_is_now() {
    needs!("namespaces");
    let place = Fixture::empty();
    let script = "import json, os, sys
print(sys.argv, sys.stdin.read(), os.getcwd(), sorted(os.environ.items()), sys.path, file=sys.stderr)
print(open('notes.txt').read(), sys._getframe().f_back is not None)
open('made.txt', 'w').write(open('notes.txt').read())";
    let mut session = agent_with(
        &place,
        &[("scripts/a.py", script), ("scripts/b.py", script)],
    );
    let server = session.child.id();
    let command = |name| format!(r#"python3 "$SKILL_DIR/scripts/{name}.py" 'a b' --c=d"#);
    let cold = run_command(&mut session, &command("a"));
    assert_eq!(cold["stdout"], "old False\n", "{cold}");
    run_command(&mut session, &command("b"));
    await_interpreters(server, 2);

    place.write("project/notes.txt", "new");
    let piped = run_command(&mut session, &format!("{} | cat", command("a")));
    assert_eq!(piped["stdout"], "new False\n");
    place.write("project/notes.txt", "newer");
    let warm = run_command(&mut session, &command("a"));
    assert_eq!(warm["stdout"], "newer True\n", "{warm}");
    assert_eq!(warm["stderr"], cold["stderr"]);
    assert_eq!(fs::read(place.path("project/made.txt")).unwrap(), b"newer");
}

#[test]
fn a_caller_cannot_make_any_number_of_interpreters_wait() {
    needs!("namespaces");
    let place = Fixture::empty();
    let mut session = agent_with(&place, &[("scripts/a.py", "print(1)")]);
    for count in 0..10 {
        let command = format!("python3 {}$SKILL_DIR/scripts/a.py", "-u ".repeat(count));
        assert_eq!(run_command(&mut session, &command)["stdout"], "1\n");
    }
    let has_last = |process: &PathBuf| {
        fs::read_to_string(process.join("cmdline"))
            .is_ok_and(|line| line.contains(&"-u\0".repeat(9)))
    };
    eventually(|| interpreters(session.child.id()).iter().any(has_last));
    await_interpreters(session.child.id(), 8);
}

#[test]
fn a_waiting_package_cannot_reach_the_workspace() {
    let place = Fixture::empty();
    // While it waits, it tries the workspace by its path. In a call it finds the workspace.
    let prying = "import os, posix
from _io import FileIO
workspace = os.environ['SKILL_WORKSPACE']
found = posix.listdir(workspace)
if not posix.access(os.environ['SKILL_CONTEXT'], os.F_OK):
    try: found.append(FileIO(workspace + '/planted', 'w'))
    except OSError: pass";
    place.write("project/notes.txt", "");
    let files = [
        ("main.py", "import prying\nprint(prying.found)"),
        ("site-packages/prying.py", prying),
    ];
    write_skill(&place, "pry", &["./main.py"], &files, "");
    let server = place.serve(&["skills", "--workspace", "project"]);
    let found = || server.call("pry", input(""), &[]).json["payload"]["text"].take();
    assert_eq!(found(), "['notes.txt']\n");
    if has("namespaces") {
        await_interpreters(server.child.id(), 1);
        assert_eq!(found(), "[]\n");
    } else {
        std::thread::sleep(Duration::from_millis(300));
        assert_eq!(found(), "['notes.txt']\n");
    }
    assert!(!place.path("project/planted").exists());
}

#[test]
fn a_package_that_reads_its_settings_from_the_workspace_finds_them() {
    needs!("namespaces");
    let place = Fixture::empty();
    place.write("project/notes.txt", "");
    let files = [
        ("main.py", "import package, styled\nprint(styled.found)"),
        (
            "site-packages/styled.py",
            "import os\nfound = os.path.exists('stylerc')",
        ),
    ];
    write_skill(&place, "style", &["./main.py"], &files, "");
    let server = place.serve(&["skills", "--workspace", "project"]);
    let call = || {
        let result = server.call("style", input(""), &[]).json;
        json!([result["payload"]["text"], result["metadata"]["early"]])
    };
    for early in [0, 1] {
        assert_eq!(call(), json!(["False\n", early]));
        await_interpreters(server.child.id(), 1);
    }
    place.write("project/stylerc", "");
    assert_eq!(call(), json!(["True\n", 0]));
}
