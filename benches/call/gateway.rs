//! Twenty polls a second: what one server with schedules holds and writes, beside a command for each poll.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use crate::contest::{INPUT, command};
use crate::http::{self, Served};
use crate::{BINARY, MANIFEST};

const POLLS: usize = 20;
/// The state folder has taken its first records by then.
const WARM_UP: Duration = Duration::from_secs(10);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(730);
const PEER_TIME: Duration = Duration::from_secs(30);

/// `BENCH_GATEWAY` is the binary, `BENCH_SKILLS` how many skills the polls are spread over, and `BENCH_MINUTES` how long
/// the server runs. The state folders must be on a disk.
pub fn compare(scratch: &Path) {
    let number = |name, default| env::var(name).map_or(default, |number| number.parse().unwrap());
    let binary = env::var("BENCH_GATEWAY").unwrap_or(BINARY.into());
    let skills = number("BENCH_SKILLS", 1);
    let [folder, served, polled] = ["skill", "served", "polled"].map(|name| scratch.join(name));
    for skill in 0..skills {
        fs::write(
            folder.join("skill.toml"),
            MANIFEST.replace("bench.echo", &format!("meter.m{skill}")),
        )
        .unwrap();
        for home in [&served, &polled] {
            command(
                home,
                &[
                    &binary,
                    "publish",
                    folder.to_str().unwrap(),
                    "--policy",
                    "edge",
                ],
            )();
        }
    }
    let id = |poll| format!("meter.m{}", poll % skills);

    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
        .to_string();
    let _broker = Running(
        Command::new("mosquitto")
            .args(["-p", &port])
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let mut config =
        format!("[outputs.up]\nmqtt = 'mqtt://127.0.0.1:{port}'\ntopic = 'site/{{{{name}}}}'\n");
    for poll in 0..POLLS {
        let input = format!("{{ city = 'unit {poll}' }}");
        config += &format!(
            "[[schedule]]\nname = 'p{poll}'\nskill = '{}'\ninput = {input}\nevery = '1s'\nto = ['up']\n",
            id(poll)
        );
    }
    fs::write(served.join("config.toml"), config).unwrap();
    let mut serve = Command::new(&binary);
    let server = Served::start(
        serve
            .args(["serve", "--listen", "0"])
            .env("SANDBOX_HOME", &served),
        &served.join("log"),
    );
    let time = Duration::from_secs(60 * number("BENCH_MINUTES", 1) as u64);
    let ours = Usage::measure(&[server.child.id()], time);
    let metrics = server.get("/metrics", &[]).text;
    let skipped = metrics
        .lines()
        .filter(|line| line.contains("skipped\"") && !line.ends_with(" 0"));
    println!(
        "\n{} schedules skipped a tick, and {} calls were logged",
        skipped.count(),
        server.logged("call").len()
    );
    assert!(
        server
            .logged("call")
            .iter()
            .all(|call| call["status"] == "success")
            && server.logged("output").is_empty()
    );
    drop(server);

    let pollers = Vec::from_iter((0..POLLS).map(|poll| {
        let mut exec = Command::new(&binary);
        exec.args(["exec", &id(poll), "--every", "1s", "--input", INPUT])
            .env("SANDBOX_HOME", &polled);
        let mut child = exec.stdout(Stdio::piped()).spawn().unwrap();
        let mut results = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .map_while(Result::ok);
        thread::spawn(move || assert!(results.all(|result| result.contains("\"success\""))));
        Running(child)
    }));
    let theirs = Usage::measure(
        &Vec::from_iter(pollers.iter().map(|poller| poller.0.id())),
        PEER_TIME,
    );

    println!(
        "{POLLS} polls a second, of {skills} skills, with a binary of {:.1} MB",
        fs::metadata(&binary).unwrap().len() as f64 / 1e6
    );
    for (name, usage) in [("serve", &ours), ("exec --every", &theirs)] {
        let Usage {
            median_mb,
            most_mb,
            bytes_per_poll,
        } = usage;
        println!(
            "{name:>14}: {median_mb:.1} MB (PSS; at most {most_mb:.1}), and {bytes_per_poll:.0} bytes written for each poll"
        );
    }
    println!(
        "{:>14}: {:.2} of the memory, and {:.4} of the bytes",
        "ratio",
        ours.median_mb / theirs.median_mb,
        ours.bytes_per_poll / theirs.bytes_per_poll
    );
}

/// It is killed when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Of some processes and all that are below them.
struct Usage {
    median_mb: f64,
    most_mb: f64,
    bytes_per_poll: f64,
}

impl Usage {
    fn measure(roots: &[u32], time: Duration) -> Self {
        let sum = |file: &str, key: &str| {
            let processes =
                Vec::<PathBuf>::from_iter(roots.iter().flat_map(|root| http::tree(*root)));
            processes
                .iter()
                .map(|process| http::kilobytes(process, file, key))
                .sum::<u64>() as f64
        };
        thread::sleep(WARM_UP);
        let written = sum("io", "write_bytes:");
        let began = std::time::Instant::now();
        let mut held = Vec::new();
        while began.elapsed() < time {
            held.push(sum("smaps_rollup", "Pss:") * 1.024e-3);
            thread::sleep(SAMPLE_INTERVAL);
        }
        held.sort_by(f64::total_cmp);
        Self {
            median_mb: held[held.len() / 2],
            most_mb: held[held.len() - 1],
            bytes_per_poll: (sum("io", "write_bytes:") - written)
                / (began.elapsed().as_secs_f64() * POLLS as f64),
        }
    }
}
