//! What a call costs, beside a bare spawn and bubblewrap. docs/performance.md has the method.

mod contest;
mod crowd;
mod flows;
mod gateway;
#[path = "../../tests/support/http.rs"]
mod http;
mod postgres;
mod search;
mod workspace;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use contest::{Call, Contender, INPUT, command};
use http::Served;
use sandbox::{Grants, Sandbox};

const ROUNDS: usize = 500;
const SETTLE: Duration = Duration::from_millis(5);
/// Long enough for the next Python to start.
const PYTHON_SETTLE: Duration = Duration::from_millis(50);
const CALLERS: usize = 8;
const SATURATION: Duration = Duration::from_secs(10);
const BINARY: &str = env!("CARGO_BIN_EXE_sandbox");
const PYTHON: [&str; 3] = [
    "/usr/bin/python3",
    "-c",
    "import json, sys; json.dump(json.load(sys.stdin), sys.stdout, separators=(',', ':'))",
];
const MANIFEST: &str = r#"
id = "bench.echo"
command = ["./echo"]
input.schema = "schema.json"
output.schema = "schema.json"
"#;
const SCHEMA: &str = r#"{
    "type": "object",
    "required": ["city"],
    "additionalProperties": false,
    "properties": {"city": {"type": "string", "minLength": 1}, "days": {"type": "integer", "minimum": 1}}
}"#;

const BARE: &str = "bare spawn";
const BWRAP: &str = "bwrap, like mounts";
const LIBRARY: &str = "library, reused slot";
const BY_ID: &str = "exec by id";

/// With no argument, all but `gateway`, which needs mosquitto, `search`, which downloads a model, and `postgres`, which needs `BENCH_STORE`.
fn main() {
    let scratch = tempfile::tempdir().unwrap();
    let scratch = scratch.path();
    let wanted = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let echo = build_skill(&scratch.join("skill"));
    match wanted.as_deref() {
        None => {
            calls(scratch, &echo);
            flows::compare(scratch, ROUNDS / 2, SETTLE);
            workspace::compare(scratch, ROUNDS / 5, SETTLE);
        }
        Some("calls") => calls(scratch, &echo),
        Some("flows") => flows::compare(scratch, ROUNDS / 2, SETTLE),
        Some("workspace") => workspace::compare(scratch, ROUNDS / 5, SETTLE),
        Some("gateway") => gateway::compare(scratch),
        Some("search") => search::measure(scratch, ROUNDS),
        Some("postgres") => postgres::compare(scratch, ROUNDS, SETTLE),
        Some(other) => {
            panic!("{other:?} is none of calls, flows, workspace, gateway, search and postgres")
        }
    }
}

fn calls(scratch: &Path, echo: &str) {
    // Each has a store of its own: one that another process holds open is quicker to open.
    let [folder, python, own, networked, home, small, large, served] = [
        "skill",
        "python",
        "library",
        "networked",
        "home",
        "small",
        "large",
        "served",
    ]
    .map(|name| scratch.join(name));
    fs::create_dir(&python).unwrap();
    fs::write(
        python.join("skill.toml"),
        format!("id = 'bench.python'\nprestart = true\ncommand = {PYTHON:?}"),
    )
    .unwrap();
    let [folder, python] = [&folder, &python].map(|path| path.to_str().unwrap());
    for home in [&small, &large, &served] {
        command(home, &[BINARY, "publish", folder])();
        command(home, &[BINARY, "exec", "bench.echo"])();
    }
    crowd::fill(&large).unwrap();

    let runtime = contest::runtime();
    let sandbox = Sandbox::with_home(&own);
    let skill = sandbox.load(folder, &Grants::new()).unwrap();
    let library = |sandbox, skill| contest::library(&runtime, sandbox, skill);
    // One supervisor serves a skill with no network beside one that has it.
    fs::create_dir(&networked).unwrap();
    fs::write(
        networked.join("config.toml"),
        "clients.crm.url = 'https://localhost:1'",
    )
    .unwrap();
    let brokering = Sandbox::with_home(&networked);
    let [offline, online] = [
        Grants::new(),
        Grants::new().allow_host("localhost:1").allow_client("crm"),
    ]
    .map(|grants| brokering.load(folder, &grants).unwrap());

    fs::write(served.join("config.toml"), "serve.pool_idle = '5s'").unwrap();
    let server = Served::start(
        Command::new(BINARY)
            .args(["serve", python, "--listen", "0"])
            .env("SANDBOX_HOME", &served),
        &served.join("log"),
    );
    let over_http = |id| -> Call {
        let mut connection = server.connect();
        let request = server.dispatch(id, INPUT.parse().unwrap(), &[]);
        Box::new(move || connection.ask(&request).text)
    };

    let system = system_mounts(&home);
    let bwrap = |wanted: fn(&str) -> bool| {
        let mut words = Vec::from_iter("bwrap --unshare-all --die-with-parent --new-session --proc /proc --dev /dev --tmpfs /tmp".split(' '));
        words.extend(
            system
                .iter()
                .filter(|path| wanted(path))
                .flat_map(|path| ["--ro-bind", path, path]),
        );
        words.extend(["--ro-bind", folder, "/skill", "/skill/echo"]);
        command(&home, &words)
    };

    let mut contenders = [
        Contender::new(BARE, None, command(&home, &[echo])),
        Contender::new("over HTTP", Some((BARE, 2.0)), over_http("bench.echo")),
        Contender::new(LIBRARY, Some((BARE, 1.8)), library(&sandbox, &skill)),
        Contender::new(
            "beside a broker",
            Some((LIBRARY, 1.05)),
            library(&brokering, &offline),
        ),
        Contender::new("with a host and client", None, library(&brokering, &online)),
        Contender::new(BWRAP, None, bwrap(|_| true)),
        Contender::new("bwrap, /usr only", None, bwrap(|path| path == "/usr")),
        Contender::new(
            "sandbox run",
            Some((BWRAP, 0.8)),
            command(&home, &[BINARY, "run", "--", echo]),
        ),
        Contender::new(
            "sandbox exec",
            Some((BWRAP, 1.0)),
            command(&home, &[BINARY, "exec", folder]),
        ),
        Contender::new(
            BY_ID,
            Some((BWRAP, 1.0)),
            command(&small, &[BINARY, "exec", "bench.echo"]),
        ),
        Contender::new(
            "the same, large store",
            Some((BY_ID, 1.1)),
            command(&large, &[BINARY, "exec", "bench.echo"]),
        ),
    ];
    contest::interleave(&mut contenders, ROUNDS, SETTLE);
    contest::back_to_back(&mut contenders[..3], ROUNDS);

    let pythons = &mut [
        Contender::new("python3", None, command(&home, &PYTHON)),
        Contender::new(
            "prestarted, over HTTP",
            Some(("python3", 1.0 / 3.0)),
            over_http("bench.python"),
        ),
    ];
    contest::interleave(pythons, ROUNDS / 2, PYTHON_SETTLE);

    println!("\nWith {CALLERS} callers for {SATURATION:?}:");
    let theirs = contest::saturate(BWRAP, CALLERS, SATURATION, || bwrap(|_| true));
    let ours = contest::saturate("over HTTP", CALLERS, SATURATION, || over_http("bench.echo"));
    println!("  {:.2} x {BWRAP} (at least 3)", ours / theirs);
    memory(&server, "with its pools full");
    queries(&large);
    std::thread::sleep(Duration::from_secs(11));
    memory(&server, "idle (at most 25)");
}

fn memory(server: &Served, when: &str) {
    let tree = server.tree();
    let held: u64 = tree
        .iter()
        .map(|process| http::kilobytes(process, "smaps_rollup", "Pss:"))
        .sum();
    println!(
        "\nThe server holds {:.1} MB in {} processes, {when}",
        held as f64 * 1.024e-3,
        tree.len()
    );
}

fn queries(home: &Path) {
    println!(
        "\nWith {} skills and {} records, the worst of five:",
        crowd::SKILLS,
        crowd::RECORDS
    );
    for words in [
        "audit export --skill bench.echo --since 7d",
        "audit export --skill other.7 --since 7d",
        "list",
    ] {
        let mut query = command(
            home,
            &Vec::from_iter([BINARY].into_iter().chain(words.split(' '))),
        );
        let timed = (0..5)
            .map(|_| (Instant::now(), query()))
            .map(|(began, said)| (began.elapsed(), said.lines().count()));
        let (took, lines) = timed.max().unwrap();
        println!("  {words:44} {took:8.0?} for {lines} lines");
    }
}

/// Returns the program's path.
fn build_skill(folder: &Path) -> String {
    fs::create_dir(folder).unwrap();
    fs::write(folder.join("skill.toml"), MANIFEST).unwrap();
    fs::write(folder.join("schema.json"), SCHEMA).unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/echo.c");
    let echo = folder.join("echo");
    assert!(
        Command::new("cc")
            .args(["-O2", "-static", source, "-o"])
            .arg(&echo)
            .status()
            .unwrap()
            .success()
    );
    echo.to_str().unwrap().into()
}

/// The host paths that the default policy really mounts on this machine.
fn system_mounts(home: &Path) -> Vec<String> {
    let mounts = command(
        home,
        &[BINARY, "run", "--", "cat", "-", "/proc/self/mounts"],
    )();
    let paths = mounts.lines().filter_map(|line| line.split(' ').nth(1));
    let ours = |path: &&str| {
        ["/", "/etc"].contains(path) || path.starts_with("/dev") || path.starts_with("/proc")
    };
    paths.filter(|path| !ours(path)).map(String::from).collect()
}
