//! Timing contenders against each other.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use sandbox::{Request, Sandbox, Skill};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::http::Served;

pub const INPUT: &str = r#"{"city":"Oslo","days":3}"#;

/// Returns what the program echoed, or a result that holds it.
pub type Call<'a> = Box<dyn FnMut() -> String + 'a>;

pub struct Contender<'a> {
    name: &'static str,
    peer: Option<&'static str>,
    /// The most that this may take, as a multiple of its peer.
    most: Option<f64>,
    call: Call<'a>,
    times: Vec<Duration>,
}

impl<'a> Contender<'a> {
    pub fn new(name: &'static str, target: Option<(&'static str, f64)>, call: Call<'a>) -> Self {
        Self {
            name,
            peer: target.map(|(peer, _)| peer),
            most: target.map(|(_, most)| most),
            call,
            times: Vec::new(),
        }
    }

    /// Gives it a peer, with no target.
    pub fn beside(self, peer: &'static str) -> Self {
        Self {
            peer: Some(peer),
            ..self
        }
    }

    /// In milliseconds, once the contest is over.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.times[self.times.len() * percent / 100].as_secs_f64() * 1000.0
    }
}

fn measure(call: &mut Call) -> Duration {
    let began = Instant::now();
    let output = call();
    let took = began.elapsed();
    assert!(output.contains(INPUT), "{output:.2000}");
    took
}

/// `settle` passes after each call, so that none pays for the clean-up that another has left.
pub fn interleave(contenders: &mut [Contender], rounds: usize, settle: Duration) {
    let mut chance = SmallRng::seed_from_u64(1);
    let warm_up = rounds.div_ceil(25).max(2);
    for round in 0..warm_up + rounds {
        // What ran just before leaves the caches warm or cold, so nobody may always follow the same one.
        let mut order = Vec::from_iter(&mut *contenders);
        order.shuffle(&mut chance);
        for contender in order {
            let took = measure(&mut contender.call);
            contender.times.extend((round >= warm_up).then_some(took));
            thread::sleep(settle);
        }
    }
    println!("\nInterleaved, {rounds} rounds:");
    report(contenders, true);
}

pub fn back_to_back(contenders: &mut [Contender], calls: usize) {
    for contender in &mut *contenders {
        contender.times = (0..calls).map(|_| measure(&mut contender.call)).collect();
    }
    println!("\nBack to back, {calls} calls each:");
    report(contenders, false);
}

/// Returns the calls per second of `threads` callers, each of which `make` gives its call.
pub fn saturate<'a>(
    name: &str,
    threads: usize,
    time: Duration,
    make: impl Fn() -> Call<'a> + Sync,
) -> f64 {
    let began = Instant::now();
    let caller = || {
        let mut call = make();
        Vec::from_iter(std::iter::from_fn(|| {
            (began.elapsed() < time).then(|| measure(&mut call))
        }))
    };
    let mut times: Vec<_> = thread::scope(|scope| {
        Vec::from_iter((0..threads).map(|_| scope.spawn(caller)))
            .into_iter()
            .flat_map(|one| one.join().unwrap())
            .collect()
    });
    let rate = times.len() as f64 / began.elapsed().as_secs_f64();
    times.sort();
    println!(
        "  {name:22} {rate:6.0} calls/s   p99 {:6.2?}",
        times[times.len() * 99 / 100]
    );
    rate
}

fn report(contenders: &mut [Contender], judged: bool) {
    contenders
        .iter_mut()
        .for_each(|contender| contender.times.sort());
    for contender in &*contenders {
        let [median, p95, p99] = [50, 95, 99].map(|percent| contender.percentile(percent));
        print!(
            "  {:22} median {median:6.2} ms   p95 {p95:6.2}   p99 {p99:6.2}",
            contender.name
        );
        if let Some(peer) = contender.peer {
            let ratio = median
                / contenders
                    .iter()
                    .find(|other| other.name == peer)
                    .unwrap()
                    .percentile(50);
            print!("   {ratio:.2} x {peer}");
            if judged && let Some(most) = contender.most {
                print!(
                    " ({} {most:.2})",
                    if ratio <= most { "within" } else { "OVER" }
                );
            }
        }
        println!();
    }
}

/// A command that is given the input on stdin, with `home` for its state folder.
pub fn command(home: &Path, words: &[&str]) -> Call<'static> {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).env("SANDBOX_HOME", home);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    Box::new(move || {
        let mut child = command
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
    })
}

/// A call on a connection that stays open.
pub fn over_http(server: &Served, id: &str, input: Value) -> Call<'static> {
    let mut connection = server.connect();
    let request = server.dispatch(id, input, &[]);
    Box::new(move || {
        connection.send(&request);
        connection.unparsed_answer().text
    })
}

/// A call through the library.
pub fn library<'a>(runtime: &'a Runtime, sandbox: &'a Sandbox, skill: &'a Skill) -> Call<'a> {
    Box::new(move || {
        serde_json::to_string(&runtime.block_on(sandbox.call(skill, Request::from_json(INPUT))))
            .unwrap()
    })
}

pub fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}
