//! What one call costs, beside a bare spawn and bubblewrap. docs/performance.md has the method.

mod crowd;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use sandbox::{Grants, Request, Sandbox};

const ROUNDS: usize = 500;
const WARM_UP: usize = 20;
/// After each measurement, so that none pays for the clean-up that another left to the kernel.
const SETTLE: Duration = Duration::from_millis(5);
const BINARY: &str = env!("CARGO_BIN_EXE_sandbox");
const INPUT: &str = r#"{"city":"Oslo","days":3}"#;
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
const BY_ID: &str = "exec by id";

struct Contender<'a> {
    name: &'static str,
    /// The peer, and the most that this may take as a multiple of it.
    target: Option<(&'static str, f64)>,
    /// Returns what the program echoed, or a result that holds it.
    call: Box<dyn FnMut() -> String + 'a>,
    times: Vec<Duration>,
}

fn main() {
    let scratch = tempfile::tempdir().unwrap();
    // Each has a store of its own: one that another process holds open is quicker to open.
    let [folder, own, home, small, large] =
        ["skill", "library", "home", "small", "large"].map(|name| scratch.path().join(name));
    let echo = build_skill(&folder);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let sandbox = Sandbox::with_home(&own);
    let skill = sandbox.load(&folder, &Grants::new()).unwrap();
    let library = || {
        let result = runtime.block_on(sandbox.call(&skill, Request::from_json(INPUT)));
        result
            .payload
            .unwrap_or_else(|| panic!("{:?}", result.error))
            .to_string()
    };
    let command = |words: &[&str]| at(&home, words);

    let folder = folder.to_str().unwrap();
    for home in [&small, &large] {
        at(home, &[BINARY, "publish", folder])();
        at(home, &[BINARY, "exec", "bench.echo"])();
    }
    crowd::fill(&large).unwrap();
    let system = system_mounts();
    let bwrap = |wanted: &dyn Fn(&str) -> bool| {
        let mut words = vec![
            "bwrap",
            "--unshare-all",
            "--die-with-parent",
            "--new-session",
        ];
        words.extend([
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--tmpfs",
            "/tmp",
            "--ro-bind",
            folder,
            "/skill",
        ]);
        words.extend(
            system
                .iter()
                .filter(|path| wanted(path))
                .flat_map(|path| ["--ro-bind", path, path]),
        );
        words.push("/skill/echo");
        command(&words)
    };
    let contender = |name, target, call| Contender {
        name,
        target,
        call,
        times: Vec::new(),
    };
    let mut contenders = [
        contender(BARE, None, command(&[&echo])),
        contender(BWRAP, None, bwrap(&|_| true)),
        contender("bwrap, /usr only", None, bwrap(&|path| path == "/usr")),
        contender(
            "sandbox run",
            Some((BWRAP, 0.8)),
            command(&[BINARY, "run", "--", &echo]),
        ),
        contender(
            "sandbox exec",
            Some((BWRAP, 1.0)),
            command(&[BINARY, "exec", folder]),
        ),
        contender(
            BY_ID,
            Some((BWRAP, 1.0)),
            at(&small, &[BINARY, "exec", "bench.echo"]),
        ),
        contender(
            "the same, large store",
            Some((BY_ID, 1.1)),
            at(&large, &[BINARY, "exec", "bench.echo"]),
        ),
        contender("library, reused slot", Some((BARE, 1.8)), Box::new(library)),
    ];

    for round in 0..WARM_UP + ROUNDS {
        for turn in 0..contenders.len() {
            // Each round starts one further on, so that nobody always follows the same one.
            let contender = &mut contenders[(round + turn) % contenders.len()];
            let took = contender.measure();
            contender.times.extend((round >= WARM_UP).then_some(took));
            thread::sleep(SETTLE);
        }
    }
    println!("Interleaved, {ROUNDS} rounds:");
    report(&mut contenders);

    println!("\nBack to back, {ROUNDS} calls each:");
    for contender in &mut contenders {
        contender.times = (0..ROUNDS).map(|_| contender.measure()).collect();
        contender.target = contender.target.map(|(peer, _)| (peer, f64::INFINITY));
    }
    report(&mut contenders);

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
        let mut query = at(
            &large,
            &Vec::from_iter([BINARY].into_iter().chain(words.split(' '))),
        );
        let timed = (0..5)
            .map(|_| (Instant::now(), query()))
            .map(|(began, said)| (began.elapsed(), said.lines().count()));
        let (took, lines) = timed.max().unwrap();
        println!("  {words:44} {took:8.0?} for {lines} lines");
    }
}

fn at(home: &Path, words: &[&str]) -> Box<dyn FnMut() -> String> {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).env("SANDBOX_HOME", home);
    Box::new(move || pipe_through(&mut command))
}

impl Contender<'_> {
    fn measure(&mut self) -> Duration {
        let began = Instant::now();
        let output = (self.call)();
        let took = began.elapsed();
        assert!(output.contains(INPUT), "{} gave {output:?}", self.name);
        took
    }

    fn percentile(&self, percent: usize) -> f64 {
        self.times[self.times.len() * percent / 100].as_secs_f64() * 1000.0
    }
}

fn report(contenders: &mut [Contender]) {
    contenders
        .iter_mut()
        .for_each(|contender| contender.times.sort());
    for contender in &*contenders {
        let (median, p95) = (contender.percentile(50), contender.percentile(95));
        print!(
            "  {:22} median {median:6.2} ms   p95 {p95:6.2} ms",
            contender.name
        );
        if let Some((peer, most)) = contender.target {
            let ratio = median
                / contenders
                    .iter()
                    .find(|other| other.name == peer)
                    .unwrap()
                    .percentile(50);
            print!("   {ratio:.2} x {peer}");
            if most.is_finite() {
                print!(
                    " ({} {most})",
                    if ratio <= most { "within" } else { "OVER" }
                );
            }
        }
        println!();
    }
}

fn pipe_through(command: &mut Command) -> String {
    let piped = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = piped
        .spawn()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    child
        .stdin
        .take()
        .unwrap()
        .write_all(INPUT.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Returns the program's path.
fn build_skill(folder: &Path) -> String {
    fs::create_dir(folder).unwrap();
    fs::write(folder.join("skill.toml"), MANIFEST).unwrap();
    fs::write(folder.join("schema.json"), SCHEMA).unwrap();
    let (source, echo) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/benches/echo.c"),
        folder.join("echo"),
    );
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
fn system_mounts() -> Vec<String> {
    let mounts =
        pipe_through(Command::new(BINARY).args(["run", "--", "cat", "-", "/proc/self/mounts"]));
    let paths = mounts.lines().filter_map(|line| line.split(' ').nth(1));
    let ours = |path: &&str| {
        ["/", "/etc"].contains(path) || path.starts_with("/dev") || path.starts_with("/proc")
    };
    paths.filter(|path| !ours(path)).map(String::from).collect()
}
