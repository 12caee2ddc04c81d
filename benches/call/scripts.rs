//! Imported scripts over HTTP, beside plain runs of their interpreters.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::json;

use crate::BINARY;
use crate::contest::{self, Contender, INPUT, command};
use crate::http::Served;

/// Long enough for the next interpreter to import pandas.
const SETTLE: Duration = Duration::from_millis(700);
const SKILL_MD: &str = "---\nname: bench\ndescription: Echoes its input.\n---\n";
const PYTHON: &str = "import argparse, sys
import PACKAGE

if __name__ == '__main__':
    parser = argparse.ArgumentParser()
    parser.add_argument('count', type=int)
    print(PACKAGE.array(range(parser.parse_args().count)).sum(), sys.stdin.read())
";
const NODE: &str = "#!/usr/bin/env node
console.log(process.argv[2], require('fs').readFileSync(0, 'utf8'));
";

/// `BENCH_VENV` is a venv that has numpy and pandas.
pub fn compare(scratch: &Path, rounds: usize) {
    let venv = std::env::var("BENCH_VENV").expect("BENCH_VENV names a venv with numpy and pandas");
    let python = format!("{venv}/bin/python3");
    let [folder, home] = ["bench", "scripts-home"].map(|name| scratch.join(name));
    fs::create_dir_all(folder.join("scripts")).unwrap();
    fs::write(folder.join("SKILL.md"), SKILL_MD).unwrap();
    let scripts = [
        (
            "plain numpy",
            "warm numpy",
            &*python,
            "arrays.py",
            PYTHON.replace("PACKAGE", "numpy"),
            Some(0.15),
        ),
        (
            "plain pandas",
            "warm pandas",
            &*python,
            "tables.py",
            PYTHON.replace("PACKAGE", "pandas"),
            Some(0.15),
        ),
        (
            "plain node",
            "warm node",
            "/usr/bin/node",
            "echo.js",
            NODE.into(),
            None,
        ),
    ];
    for (.., name, code, _) in &scripts {
        fs::write(folder.join("scripts").join(name), code).unwrap();
    }
    let folder = folder.to_str().unwrap();
    command(&home, &[BINARY, "import", folder])();
    let server = Served::start(
        Command::new(BINARY)
            .args(["serve", folder, "--runtime", &venv, "--listen", "0"])
            .env("SANDBOX_HOME", &home),
        &scratch.join("scripts.log"),
    );

    let mut contenders = Vec::new();
    for (plain, warm, interpreter, name, _, most) in scripts {
        let path = format!("{folder}/scripts/{name}");
        let id = format!("bench.{}", name.split('.').next().unwrap());
        let mut connection = server.connect();
        let request = server.dispatch(&id, json!({"args": ["100"], "stdin": INPUT}), &[]);
        let call = move || {
            connection.ask(&request).json["payload"]["text"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        contenders.extend([
            Contender::new(plain, None, command(&home, &[interpreter, &path, "100"])),
            Contender::new(warm, most.map(|most| (plain, most)), Box::new(call)).beside(plain),
        ]);
    }
    contest::interleave(&mut contenders, rounds, SETTLE);
}
