//! One caller behaves, while the others do all that they can to be in its way.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Scope, sleep};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::admission::{peak, serve_with_descriptors};
use crate::support::http::Served;
use crate::support::{Fixture, needs};

const GOOD_CALLS: usize = 2000;
const GOOD_CONNECTIONS: usize = 4;
const OWN_MEMORY: usize = 128 << 20;
/// A run ends after this long, and the good calls that were not made count as failed.
const MAX_TIME: Duration = Duration::from_secs(300);
/// On a fast machine, the neighbours go on until each has had its turn.
const MIN_TIME: Duration = Duration::from_secs(20);

struct Neighbours<'a> {
    place: &'a Fixture,
    server: &'a Served,
    began: Instant,
    is_over: AtomicBool,
    /// How often each neighbour had each outcome.
    outcomes: Mutex<BTreeMap<(&'static str, String), usize>>,
}

impl Neighbours<'_> {
    fn goes_on(&self) -> bool {
        !self.is_over.load(Ordering::Relaxed) && self.began.elapsed() < MAX_TIME
    }

    fn pause(&self, millis: u64) {
        for _ in 0..millis / 50 {
            if self.goes_on() {
                sleep(Duration::from_millis(50));
            }
        }
    }

    /// Has `count` threads repeat `act`, with a pause after each time.
    fn start<'s>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        (name, count, pause): (&'static str, usize, u64),
        act: &'s (impl Fn() -> io::Result<String> + Sync),
    ) {
        for _ in 0..count {
            scope.spawn(move || {
                while self.goes_on() {
                    let outcome = act().unwrap_or_else(|_| "cut off".into());
                    if self.goes_on() {
                        *self
                            .outcomes
                            .lock()
                            .unwrap()
                            .entry((name, outcome))
                            .or_default() += 1;
                    }
                    self.pause(pause);
                }
            });
        }
    }

    fn send(&self, request: &str) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect(&self.server.url["http://".len()..])?;
        stream.set_read_timeout(Some(Duration::from_millis(500)))?;
        stream.set_write_timeout(Some(Duration::from_secs(5)))?;
        stream.write_all(request.as_bytes())?;
        Ok(stream)
    }

    /// Waits until the server sends something or closes the connection.
    fn wait(&self, stream: &TcpStream) -> io::Result<()> {
        loop {
            match stream.peek(&mut [0]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && self.goes_on() => {}
                peeked => return peeked.map(drop),
            }
        }
    }

    /// The error's code, or `success`.
    fn outcome(&self, stream: TcpStream) -> io::Result<String> {
        self.wait(&stream)?;
        let mut reader = BufReader::new(stream);
        while reader.skip_until(b'\n')? > "\r\n".len() {}
        let mut results = serde_json::Deserializer::from_reader(reader).into_iter::<Value>();
        let result = results.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        Ok(result["error"]["code"].as_str().unwrap_or("success").into())
    }

    /// One call of `skill`, by a caller of its own.
    fn calling(&self, name: &str, skill: &str, input: Value) -> impl Fn() -> io::Result<String> {
        let request = self
            .server
            .dispatch(skill, input, &[&self.place.bearer(name, "read_only")]);
        move || self.outcome(self.send(&request)?)
    }

    fn lock_the_store(&self) -> io::Result<String> {
        let store = rusqlite::Connection::open(self.place.path("home/state.db")).unwrap();
        store.busy_timeout(Duration::from_secs(60)).unwrap();
        store.execute_batch("BEGIN IMMEDIATE").unwrap();
        self.pause(1500);
        Ok("held".into())
    }
}

/// The good caller uses each of `skills` skills in turn.
fn soak(descriptors: Option<u32>, skills: usize) {
    let place = Fixture::empty();
    for number in 0..skills {
        place.offer(&format!("echo{number}"), "exec cat", "");
    }
    place.offer("crash", "kill -SEGV $$", "");
    place.offer("hang", "exec sleep 20", "limits.timeout = '4s'");
    place.offer("spin", "while :; do :; done", "limits.timeout = '1s'");
    place.offer(
        "nap",
        "exec sleep 9",
        "limits.concurrency = 20\noutput.format = 'text'",
    );
    place.offer(
        "big",
        "head -c 6000000 /dev/zero | tr '\\0' a",
        "output.format = 'text'",
    );
    // Otherwise health would soon refuse the neighbours' calls.
    place.write(
        "p.toml",
        "extends = 'default'\nhealth = { wait = '0ms', max_wait = '0ms', timeouts = 1000 }",
    );
    place.write(
        "home/config.toml",
        format!("serve = {{ own_memory = '{OWN_MEMORY}B', request_timeout = '3s' }}"),
    );
    let flags = ["skills", "--policy", "p.toml"];
    let server = &match descriptors {
        Some(descriptors) => serve_with_descriptors(&place, descriptors, &flags),
        None => place.serve(&flags),
    };
    let at_start = peak(server);
    let good = place.bearer("good", "read_only");
    let all = Neighbours {
        place: &place,
        server,
        began: Instant::now(),
        is_over: AtomicBool::new(false),
        outcomes: Mutex::default(),
    };

    let crash = all.calling("crasher", "crash", json!({}));
    let hang = all.calling("hanger", "hang", json!({}));
    let spin = all.calling("spinner", "spin", json!({}));
    let flood = all.calling("flooder", "nap", json!({}));
    let uploader = place.bearer("uploader", "read_only");
    let half = server.request(
        "POST /dispatch",
        &[&uploader, "Content-Length: 2000000"],
        "{",
    );
    let upload = || all.outcome(all.send(&half)?);
    let big = server.dispatch("big", json!({}), &[&place.bearer("reader", "read_only")]);
    let read = || {
        let mut stream = all.send(&big)?;
        all.wait(&stream)?;
        all.pause(8000);
        stream.read_exact(&mut vec![0; 6_000_000])?;
        Ok("read".into())
    };
    let idle = || all.outcome(all.send("GET /")?);
    let lock = || all.lock_the_store();

    let failures = std::thread::scope(|scope| {
        all.start(scope, ("crash", 1, 1000), &crash);
        all.start(scope, ("hang", 4, 1000), &hang);
        all.start(scope, ("spin", 6, 10_000), &spin);
        all.start(scope, ("flood", 80, 5000), &flood);
        all.start(scope, ("upload", 12, 1000), &upload);
        all.start(scope, ("read", 2, 5000), &read);
        all.start(scope, ("idle", 100, 200), &idle);
        all.start(scope, ("lock", 1, 8000), &lock);
        let call_all = |first: usize| {
            let mut connection = server.connect();
            let numbers = (first..GOOD_CALLS).step_by(GOOD_CONNECTIONS);
            let failures = numbers.filter_map(|number| {
                if !all.goes_on() {
                    return Some("the time ran out".into());
                }
                let skill = format!("echo{}", number % skills);
                let answer = connection.ask(&server.dispatch(&skill, json!(number), &[&good]));
                (answer.json["payload"] != number).then_some(answer.text)
            });
            Vec::from_iter(failures)
        };
        let failures = std::thread::scope(|scope| {
            let threads = Vec::from_iter(
                (0..GOOD_CONNECTIONS).map(|first| scope.spawn(move || call_all(first))),
            );
            Vec::from_iter(threads.into_iter().flat_map(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|_| vec!["a connection was lost".into()])
            }))
        });
        sleep(MIN_TIME.saturating_sub(all.began.elapsed()));
        all.is_over.store(true, Ordering::Relaxed);
        failures
    });

    let outcomes = all.outcomes.lock().unwrap();
    println!(
        "{:.0?}, {} MiB at the start and {} MiB at the peak, {outcomes:?}",
        all.began.elapsed(),
        at_start >> 20,
        peak(server) >> 20
    );
    assert!(
        failures.is_empty(),
        "{} failed: {}",
        failures.len(),
        failures[0]
    );
    assert!(peak(server) - at_start <= OWN_MEMORY);
    let expected = [
        ("crash", "EXECUTION_CRASHED"),
        ("hang", "TIMEOUT"),
        ("spin", "TIMEOUT"),
        ("flood", "BUSY"),
        ("upload", "BAD_REQUEST"),
        ("read", "cut off"),
        ("idle", "cut off"),
        ("lock", "held"),
    ];
    for (name, outcome) in expected {
        assert!(outcomes.contains_key(&(name, outcome.into())), "{name}");
    }
    assert!(outcomes.keys().all(|(_, outcome)| outcome != "INTERNAL"));
}

/// The two runs are one test, so that they do not share the cores.
#[test]
#[ignore = "keeps every core busy for a minute or two"]
fn a_good_callers_calls_all_succeed_among_bad_neighbours() {
    needs!("sqlite");
    soak(None, 1);
    soak(Some(1024), 1000);
}
