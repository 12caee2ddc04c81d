//! What a call costs, beside a bare spawn and bubblewrap. docs/performance.md has the method.

mod contest;
mod crowd;
mod flows;
mod gateway;
#[path = "../../tests/support/http.rs"]
mod http;
mod large;
mod postgres;
mod scripts;
mod search;
mod workspace;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use contest::{Contender, INPUT, command};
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
const BWRAP: &str = "bubblewrap";
const LIBRARY: &str = "library, reused slot";
const BY_ID: &str = "exec by id";

/// With no argument, all but those that need more: `scripts` needs `BENCH_VENV`, `gateway` needs mosquitto, `search`
/// downloads a model, and `postgres` needs `BENCH_STORE`.
fn main() {
    let scratch = tempfile::tempdir().unwrap();
    let scratch = scratch.path();
    let wanted = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let echo = build_skill(&scratch.join("skill"));
    match wanted.as_deref() {
        None => {
            calls(scratch, &echo);
            large::compare(scratch, ROUNDS / 10, SETTLE);
            flows::compare(scratch, ROUNDS / 2, SETTLE);
            workspace::compare(scratch, ROUNDS / 5, SETTLE);
        }
        Some("calls") => calls(scratch, &echo),
        Some("large") => large::compare(scratch, ROUNDS / 10, SETTLE),
        Some("scripts") => scripts::compare(scratch, ROUNDS / 20),
        Some("flows") => flows::compare(scratch, ROUNDS / 2, SETTLE),
        Some("workspace") => workspace::compare(scratch, ROUNDS / 5, SETTLE),
        Some("gateway") => gateway::compare(scratch),
        Some("search") => search::measure(scratch, ROUNDS),
        Some("postgres") => postgres::compare(scratch, ROUNDS, SETTLE),
        Some(other) => {
            panic!(
                "{other:?} is none of calls, large, scripts, flows, workspace, gateway, search and postgres"
            )
        }
    }
}

fn calls(scratch: &Path, echo: &str) {
    // Each has a store of its own: one that another process holds open is quicker to open.
    let [
        folder,
        python,
        own,
        networked,
        home,
        small,
        large,
        served,
        plain,
    ] = [
        "skill",
        "python",
        "library",
        "networked",
        "home",
        "small",
        "large",
        "served",
        "landlock",
    ]
    .map(|name| scratch.join(name));
    fs::create_dir(&python).unwrap();
    fs::write(
        python.join("skill.toml"),
        format!("id = 'bench.python'\nprestart = true\ncommand = {PYTHON:?}"),
    )
    .unwrap();
    let [folder, python] = [&folder, &python].map(|path| path.to_str().unwrap());
    for home in [&small, &large, &served, &plain] {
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
    // A launcher with a seccomp filter that refuses namespaces, as a container's does.
    let launcher = compile("tests/support/without.c", &scratch.join("without"));
    let at_landlock =
        |words: &[&str]| command(&home, &[&[&launcher, "namespaces", BINARY], words].concat());
    let landlock_server = Served::start(
        Command::new(&launcher)
            .args(["namespaces", BINARY, "serve", "--listen", "0"])
            .env("SANDBOX_HOME", &plain),
        &plain.join("log"),
    );
    let result = landlock_server.call("bench.echo", INPUT.parse().unwrap(), &[]);
    assert_eq!(result.json["isolation"]["level"], "landlock");
    let over_http = |id| contest::over_http(&server, id, INPUT.parse().unwrap());
    let landlock_http =
        || contest::over_http(&landlock_server, "bench.echo", INPUT.parse().unwrap());

    let bwrap = || {
        let usual = "bwrap --unshare-all --die-with-parent --new-session --ro-bind /usr /usr --proc /proc --dev /dev --tmpfs /tmp";
        let mut words = Vec::from_iter(usual.split(' '));
        words.extend(["--ro-bind", folder, "/skill", "/skill/echo"]);
        command(&home, &words)
    };

    let mut contenders = [
        Contender::new(BARE, None, command(&home, &[echo])),
        Contender::new("over HTTP", Some((BARE, 1.5)), over_http("bench.echo")),
        Contender::new(LIBRARY, Some((BARE, 1.8)), library(&sandbox, &skill)),
        Contender::new(
            "beside a broker",
            Some((LIBRARY, 1.05)),
            library(&brokering, &offline),
        ),
        Contender::new("with a host and client", None, library(&brokering, &online)),
        Contender::new(BWRAP, None, bwrap()),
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
        Contender::new("landlock: over HTTP", None, landlock_http()).beside(BARE),
        Contender::new("landlock: run", None, at_landlock(&["run", "--", echo])).beside(BWRAP),
        Contender::new("landlock: exec", None, at_landlock(&["exec", folder])).beside(BWRAP),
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
    let theirs = contest::saturate(BWRAP, CALLERS, SATURATION, bwrap);
    let ours = contest::saturate("landlock: over HTTP", CALLERS, SATURATION, landlock_http);
    println!("  {:.2} x {BWRAP}", ours / theirs);
    // It would share the other server's pages, and so halve their PSS.
    drop(landlock_server);
    let ours = contest::saturate("over HTTP", CALLERS, SATURATION, || over_http("bench.echo"));
    println!("  {:.2} x {BWRAP} (at least 4)", ours / theirs);
    memory(&server, "with its pools full");
    queries(&large);
    std::thread::sleep(Duration::from_secs(16));
    memory(&server, "idle (at most 12)");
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
    compile("benches/echo.c", &folder.join("echo"))
}

/// Builds a static program from one of the project's C files, and returns its path.
fn compile(source: &str, program: &Path) -> String {
    let built = Command::new("cc")
        .args(["-O2", "-static", "-o"])
        .arg(program)
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(source))
        .status();
    assert!(built.unwrap().success());
    program.to_str().unwrap().into()
}
