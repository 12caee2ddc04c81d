//! Real programs give under the default policy what they give outside.

use std::process::Command;

use serde_json::json;

use crate::support::{Fixture, assert_holds, feed, host, needs};

/// Runs `script` with the system's own programs, outside and then inside under 128 MiB.
#[track_caller]
fn same_inside(script: &str, files: &[(&str, &str)], wanted: &str) {
    let place = Fixture::empty();
    for (name, content) in files {
        place.write(&format!("skill/{name}"), content);
    }
    let mut outside = Command::new("sh");
    let mut inside = place.sandbox(&["run", "--memory", "128MiB", "--allow-read", ".", "--", "sh"]);
    outside
        .env_clear()
        .env("PATH", "/usr/local/bin:/usr/bin:/bin")
        .env("LANG", "C.UTF-8");
    for command in [&mut outside, &mut inside] {
        let output = feed(
            command
                .args(["-c", script])
                .current_dir(place.path("skill")),
            b"",
        );
        assert_eq!(
            String::from_utf8_lossy(&output.stdout),
            wanted,
            "{command:?} {output:?}"
        );
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn shell_pipelines() {
    let script = r#"seq 1000 | grep 7 | sort -rn | head -3 | sed 's/^/n/' | tr '\n' ' '; yes | head -1
        d=$(mktemp -d); echo hi >"$d/f"; tar -C "$d" -cf - f | gzip | gunzip | tar -xOf -; rm -r "$d"
        bash -c 'cat <(echo sub) <<<here -'"#;
    same_inside(script, &[], "n997 n987 n979 y\nhi\nsub\nhere\n");
}

#[test]
#[ignore = "needs jq"]
fn jq() {
    same_inside("echo '[1, 2, 3]' | jq -c 'map(. * 2)'", &[], "[2,4,6]\n");
}

#[test]
#[ignore = "needs python3"]
fn python() {
    let files = [("main.py", include_str!("programs/main.py"))];
    same_inside(
        "python3 main.py",
        &files,
        "threads 4950\nsubprocess hi\nasyncio hi\nsqlite3 42\ncopy 751\n",
    );
    needs!("namespaces");
    same_inside(
        "python3 main.py more",
        &files,
        "fork 285\nspawn 285\nserver ping\npty ok\n",
    );
}

#[test]
#[ignore = "needs Debian's python3-venv"]
fn python_from_a_venv_whose_base_is_elsewhere() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    // As under pyenv, the venv's python leads to a folder that is not the system's.
    place.write("base/bin/python3", "");
    place.install(
        "base/bin/python3",
        &std::fs::read("/usr/bin/python3").unwrap(),
    );
    let mut venv = Command::new(place.path("base/bin/python3"));
    assert!(
        venv.args(["-m", "venv", "--without-pip"])
            .arg(place.path("venv"))
            .status()
            .unwrap()
            .success()
    );
    let run = |grants: &[&str]| {
        let program = [
            "--",
            "skill/../venv/bin/python",
            "-c",
            "import sys; print(sys.prefix)",
        ];
        place
            .sandbox(&[&["run", "--allow-read", "venv"], grants, &program].concat())
            .output()
            .unwrap()
    };
    assert!(run(&["--allow-read", "base"]).stdout.ends_with(b"/venv\n"));

    place.set(&[&place.text_path("venv/bin/python")], "");
    place
        .exec(&["--allow-read", "venv"])
        .fails("START_FAILED", "base/bin/python3");
}

#[test]
#[ignore = "needs Debian's python3-numpy"]
fn numpy_within_a_few_threads() {
    let script =
        "import numpy; print(int((numpy.ones((200, 200)) @ numpy.ones((200, 200))).sum()))";
    let skill = Fixture::command(&["/usr/bin/python3", "-c", script], "limits.processes = 1");
    assert_eq!(skill.exec(&[]).payload(), 8_000_000);
}

#[test]
#[ignore = "needs node"]
fn node_with_webassembly() {
    let files = [("main.js", include_str!("programs/main.js"))];
    let wanted = "wasm 65536\nchild hi\nworker 42\n";
    same_inside("node main.js", &files, wanted);
    needs!("namespaces");
    same_inside("node main.js more", &files, &format!("{wanted}http ok\n"));
}

#[test]
#[ignore = "needs a JDK"]
fn java() {
    let place = Fixture::empty();
    place.write("skill/Main.java", include_str!("programs/Main.java"));
    assert!(
        Command::new("javac")
            .arg(place.path("skill/Main.java"))
            .status()
            .unwrap()
            .success()
    );
    let script = "java -cp . Main";
    let outside = Command::new("sh")
        .args(["-c", script])
        .current_dir(place.path("skill"))
        .output()
        .unwrap();
    place.set(&["sh", "-c", script], "limits.memory = '128MiB'");
    let wanted = json!({"churned": 1000, "child": "hi", "sum": 499500});
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&outside.stdout).unwrap(),
        wanted
    );
    assert_eq!(place.exec(&[]).payload(), &wanted);
}

#[test]
#[ignore = "needs Debian's php-cli"]
fn php_loads_its_extensions_unless_their_settings_are_withheld() {
    let script = "echo (int) extension_loaded('ctype'), (int) extension_loaded('posix');";
    same_inside(&format!("php -r \"{script}\""), &[], "11");

    needs!("namespaces_or_landlock");
    let skill = Fixture::command(&["php", "-r", script], "output.format = 'text'");
    let folder = host(&skill.path(""), "php -r 'echo PHP_CONFIG_FILE_SCAN_DIR;'");
    let ctype = format!("{folder}/../../mods-available/ctype.ini");
    assert_eq!(skill.exec(&["--policy", "strict"]).text(), "11");
    assert_eq!(skill.exec(&["--deny", &ctype]).text(), "01");
    assert_eq!(skill.exec(&["--allow-read", &ctype]).text(), "11");
    skill.write(
        "bare.toml",
        "extends = 'default'\nfilesystem.packaged = false",
    );
    assert_eq!(skill.exec(&["--policy", "bare.toml"]).text(), "00");
    let granted = skill.exec(&["--policy", "bare.toml", "--allow-read", "/etc/php"]);
    assert_eq!(granted.text(), "11");
}

#[test]
#[ignore = "needs a host with dpkg and apt"]
fn the_hosts_own_settings_are_out_of_sight_until_granted() {
    needs!("namespaces_or_landlock");
    // Anyone may read these, and the second is as its package installed it.
    for path in [
        "/etc/shells",
        "/etc/apt/apt.conf.d/01autoremove",
        "/var/lib/dpkg/status",
    ] {
        let script = format!("if true <{path}; then echo 1; else echo 0; fi");
        let skill = Fixture::sh(&script, "");
        assert_eq!(skill.exec(&["--allow-read", path]).payload(), 1, "{path}");
        assert_eq!(skill.exec(&[]).payload(), 0, "{path}");
    }
}

#[test]
#[ignore = "needs python3"]
fn a_command_can_use_sendfile_and_a_skill_is_told_to_fall_back() {
    let script = "import os; os.sendfile(1, os.open('/bin/sh', os.O_RDONLY), 1, 3)";
    let skill = Fixture::command(&["python3", "-c", script], "");
    assert_eq!(
        skill.says(&["run", "--", "python3", "-c", script], 0),
        "ELF"
    );
    assert_holds(&skill.exec(&[]).json["stderr"], &["Invalid argument"]);
}
