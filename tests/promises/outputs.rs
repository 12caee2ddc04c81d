//! `[outputs]`: messages arrive in order and at least once, and what waits for them is bounded.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::support::gateway::schedule;
use crate::support::registry::each;
use crate::support::server::{Server, response};
use crate::support::{Fixture, assert_holds, eventually};

/// Answers with the number of its calls so far.
const COUNTER: &str = r#"echo >>"$RUNS"; wc -l <"$RUNS""#;

/// A server that answers as it is told to, and keeps the payloads of the messages that it has accepted.
struct Collector {
    server: Server,
    status: Arc<Mutex<&'static str>>,
    accepted: Arc<Mutex<Vec<u64>>>,
}

impl Collector {
    /// It always refuses the payload `refused`.
    fn new(status: &'static str, refused: u64) -> Self {
        let status = Arc::new(Mutex::new(status));
        let accepted = Arc::new(Mutex::new(Vec::new()));
        let shared = (Arc::clone(&status), Arc::clone(&accepted));
        let server = Server::new(move |request| {
            let message: Value = request.split_once("\r\n\r\n").unwrap().1.parse().unwrap();
            let payload = message["payload"].as_u64().unwrap();
            let status = *shared.0.lock().unwrap();
            match status {
                "slow" => std::thread::sleep(std::time::Duration::from_secs(20)),
                "200 OK" if payload == refused => return response("422 Unprocessable", ""),
                "200 OK" => shared.1.lock().unwrap().push(payload),
                _ => {}
            }
            response(status, "")
        });
        Self {
            server,
            status,
            accepted,
        }
    }

    fn answer(&self, status: &'static str) {
        *self.status.lock().unwrap() = status;
    }

    fn accepted(&self) -> Vec<u64> {
        self.accepted.lock().unwrap().clone()
    }

    /// A fixture whose counter goes to this server. `rest` is more of the output's keys.
    fn place(&self, rest: &str) -> Fixture {
        let place = Fixture::empty();
        place.publish("1.0.0", COUNTER, "", &[]);
        let output = format!(
            "[outputs.up]\nurl = 'http://{}/in'\n{rest}\n",
            self.server.address()
        );
        place.configure(&(schedule("a", "every = '50ms'\nto = ['up', 'log']") + &output));
        place
    }
}

const WAITING: &str = r#"sandbox_outbox_bytes{output="up"}"#;

#[test]
fn what_an_output_could_not_take_arrives_in_order_after_a_restart() {
    for trouble in ["503 Unavailable", "400 Bad Request", "slow"] {
        let collector = Collector::new("200 OK", 0);
        let place = collector.place("");
        let server = place.serve(&[]);
        eventually(|| collector.accepted().len() >= 2);
        assert_eq!(server.metric(WAITING), 0);
        collector.answer(trouble);
        eventually(|| server.metric(WAITING) > 4000);
        server.stop();
        // The other output has not waited for this one.
        let made = place.runs().len();
        assert_eq!(place.messages("a").len(), made);

        collector.answer("200 OK");
        let server = place.serve(&[]);
        eventually(|| collector.accepted().len() > made + 2 && server.metric(WAITING) == 0);
        server.stop();
        assert_eq!(
            collector.accepted(),
            Vec::from_iter(1..=place.runs().len() as u64)
        );
    }
}

#[test]
fn a_full_outbox_drops_its_oldest_messages_and_says_how_many() {
    let collector = Collector::new("503 Unavailable", 0);
    let place = collector.place("max_size = '5kB'");
    let server = place.serve(&[]);
    eventually(|| server.metric(r#"sandbox_output_dropped_total{output="up"}"#) >= 5);
    assert!((3000..=5000).contains(&server.metric(WAITING)));
    assert_holds(
        &server.logged("messages_dropped")[0],
        &["up: dropped", "full"],
    );
    server.stop();
    let records = place.audit(&["--kind", "messages_dropped"]);
    let dropped: u64 = records
        .iter()
        .map(|record| record["details"]["messages"].as_u64().unwrap())
        .sum();

    collector.answer("200 OK");
    place.configure(&format!(
        "[outputs.up]\nurl = 'http://{}/in'",
        collector.server.address()
    ));
    let _server = place.serve(&[]);
    let wanted = Vec::from_iter(dropped + 1..=place.runs().len() as u64);
    eventually(|| collector.accepted() == wanted);
}

#[test]
fn a_message_that_the_server_will_never_take_holds_up_no_other() {
    let collector = Collector::new("200 OK", 2);
    let place = collector.place("");
    let _server = place.serve(&[]);
    eventually(|| collector.accepted().len() >= 3);
    assert_eq!(collector.accepted()[..3], [1, 3, 4]);
    let id = place.messages("a")[1]["execution_id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_holds(
        &place.audit(&["--kind", "messages_dropped"])[0],
        &["422", &id],
    );
}

#[test]
fn a_post_has_its_secrets_and_goes_only_to_a_server_that_is_trusted() {
    let secure = Server::secure();
    let place = Fixture::with_versions(&["1.0.0"]);
    let secret = place.write("key", "hunter2\n");
    let configure = |authority: &str| {
        let ca = place.write("ca.pem", authority);
        let url = format!("https://localhost:{}/in?key={{{{KEY}}}}", secure.port);
        let output = format!(
            "[outputs.up]\nurl = '{url}'\nca = '{ca}'\nheaders.Authorization = 'Bearer {{{{KEY}}}}'\n"
        );
        let ticks = schedule("a", "every = '50ms'\nto = ['up']");
        place.configure(&format!("secrets.KEY.file = '{secret}'\n{ticks}{output}"));
    };
    configure(&Server::secure().authority);
    let server = place.serve(&[]);
    eventually(|| !server.logged("output").is_empty());
    assert_holds(&server.logged("output")[0], &["certificate"]);
    assert!(secure.requests().is_empty());

    configure(&secure.authority);
    eventually(|| !secure.requests().is_empty());
    let wanted = [
        "POST /in?key=hunter2 ",
        "authorization: Bearer hunter2",
        "application/json",
    ];
    assert_holds(&secure.requests()[0], &wanted);
    assert!(
        !fs::read_to_string(place.path("serve.log"))
            .unwrap()
            .contains("hunter2")
    );
}

#[test]
fn a_file_can_be_rotated_and_a_link_in_its_place_is_not_followed() {
    let place = Fixture::empty();
    place.publish("1.0.0", COUNTER, "", &[]);
    place.configure(&schedule("a", "every = '50ms'\nto = ['log']"));
    let victim = place.write("victim", "");
    symlink(&victim, place.path("log.jsonl")).unwrap();
    let server = place.serve(&[]);
    eventually(|| place.runs().len() > 3 && !server.logged("output").is_empty());
    assert_eq!(fs::read_to_string(victim).unwrap(), "");

    // As a power cut can leave it, but for its being JSON.
    fs::rename(place.write("torn", "{}"), place.path("log.jsonl")).unwrap();
    eventually(|| place.messages("a").len() > 5);
    assert_eq!(
        each(&place.messages("a")[..5], "payload").to_string(),
        "[1,2,3,4,5]"
    );
    fs::remove_file(place.path("log.jsonl")).unwrap();
    eventually(|| !place.messages("a").is_empty());
}
