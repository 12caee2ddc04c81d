//! A call with 8 MB in and 8 MB out, beside the same bytes through a bare `cat` and one parse of each.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::BINARY;
use crate::contest::{self, Contender, INPUT};
use crate::http::Served;

const BYTES: usize = 8_000_000;
const MANIFEST: &str = "id = 'bench.cat'
command = ['cat']
input.schema = { type = 'object', required = ['data'] }
output.schema = { type = 'object', required = ['data'] }
";

pub fn compare(scratch: &Path, rounds: usize, settle: Duration) {
    let folder = scratch.join("cat");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("skill.toml"), MANIFEST).unwrap();
    let server = Served::start(
        Command::new(BINARY)
            .args(["serve", folder.to_str().unwrap(), "--listen", "0"])
            .env("SANDBOX_HOME", scratch.join("cat-home")),
        &scratch.join("cat.log"),
    );

    let record = json!({"name": "A row of a table", "count": 12345, "note": "x".repeat(50)});
    let records = vec![&record; BYTES / (record.to_string().len() + 1)];
    let mut contenders = Vec::new();
    for (bare, ours, data) in [
        (
            "cat, one string",
            "HTTP, one string",
            json!("x".repeat(BYTES)),
        ),
        ("cat, records", "HTTP, records", json!(records)),
    ] {
        let input = json!({"first": INPUT.parse::<Value>().unwrap(), "data": data});
        let text = input.to_string();
        let call = contest::over_http(&server, "bench.cat", input);
        contenders.extend([
            Contender::new(bare, None, Box::new(move || through_cat(&text))),
            Contender::new(ours, Some((bare, 3.0)), call),
        ]);
    }
    contest::interleave(&mut contenders, rounds, settle);
}

fn through_cat(input: &str) -> String {
    input.parse::<Value>().unwrap();
    let mut cat = Command::new("cat");
    let mut cat = cat
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = cat.stdin.take().unwrap();
    let output = thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        cat.wait_with_output().unwrap()
    });
    let output = String::from_utf8(output.stdout).unwrap();
    output.parse::<Value>().unwrap();
    output
}
