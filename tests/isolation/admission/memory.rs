//! The server's own memory stays within its budget.

use std::io::{BufReader, Read};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use crate::support::http::{Connection, Served, kilobytes};
use crate::support::{Fixture, eventually};

/// The most memory that the server has had, in bytes.
pub fn peak(server: &Served) -> usize {
    let process = PathBuf::from(format!("/proc/{}", server.child.id()));
    kilobytes(&process, "status", "VmHWM:") as usize * 1024
}

fn list(item: &str, bytes: usize) -> String {
    format!("[{}]", vec![item; bytes / (item.len() + 1)].join(","))
}

/// A server on a socket file, whose buffers are small. Its skill `big` answers with a megabyte.
fn server_with_large_answers(config: &str) -> (Fixture, Served) {
    let place = Fixture::empty();
    place.offer(
        "big",
        r#"printf '{"text": "'; head -c 1000000 /dev/zero | tr '\0' a; echo '"}'"#,
        "",
    );
    place.offer("small", "echo 1", "");
    place.write("home/config.toml", config);
    let server = place.serve(&["skills", "--listen", "unix:socket"]);
    (place, server)
}

fn connect(place: &Fixture) -> Connection<UnixStream> {
    let stream = UnixStream::connect(place.path("socket")).unwrap();
    stream
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    Connection(BufReader::new(stream))
}

#[test]
fn a_document_costs_at_most_ten_times_its_text() {
    const BYTES: usize = 1_900_000;
    let deep = format!("{}{}", "[".repeat(90), "]".repeat(90));
    let keys = |bytes: usize| {
        let fields = Vec::from_iter((0..bytes / 10).map(|key| format!("\"{key:x}\":0")));
        format!("{{{}}}", fields.join(","))
    };
    let tree = "{ items = { '$ref' = '#' } }";
    type Shape<'a> = &'a dyn Fn(usize) -> String;
    let shapes: [(Shape, &str, &str); 6] = [
        (
            &|bytes| list("0", bytes),
            "{ uniqueItems = true }",
            "INVALID_INPUT",
        ),
        (&|bytes| list("1E0", bytes), "{ type = 'array' }", "success"),
        (
            &|bytes| list(r#"{"a":0}"#, bytes),
            "{ items.properties.a.default = 1 }",
            "success",
        ),
        (&|bytes| list("[]", bytes), tree, "success"),
        (&|bytes| list(&deep, bytes), tree, "success"),
        (&keys, "{ additionalProperties = false }", "INVALID_INPUT"),
    ];
    for (shape, schema, code) in shapes {
        let place = Fixture::empty();
        place.offer(
            "sink",
            "cat >/dev/null; echo 1",
            &format!("input.schema = {schema}"),
        );
        let server = place.serve(&["skills"]);
        // The smaller one makes the server load its code and start its threads.
        let [before, after] = [70_000, BYTES].map(|bytes| {
            let body = format!(r#"{{"skill_id": "sink", "input_data": {}}}"#, shape(bytes));
            let answer = server.post(&body, &[]);
            assert_eq!(answer.outcome().1, code, "{}", answer.text);
            peak(&server)
        });
        let times = (after - before) as f64 / BYTES as f64;
        println!("{times:.1} times for {} under {schema}", &shape(400)[..20]);
        assert!(times <= 10.0);
    }
}

#[test]
fn large_inputs_wait_for_memory() {
    let place = Fixture::empty();
    place.offer("sink", "cat >/dev/null; sleep 0.2; echo 1", "");
    place.write(
        "home/config.toml",
        "serve = { own_memory = '32MiB', queue_wait = '60s' }",
    );
    let server = place.serve(&["skills"]);
    let call = || server.call("sink", json!(" ".repeat(600_000)), &[]).json["payload"] == 1;
    assert!(call());
    let before = peak(&server);
    std::thread::scope(|scope| {
        for _ in 0..40 {
            scope.spawn(|| assert!(call()));
        }
    });
    assert!(peak(&server) - before < 32 << 20);
}

#[test]
fn unread_answers_are_counted_on_each_route_and_leave_room_for_another_caller() {
    let mcp = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "big", "_meta": {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
        "io.modelcontextprotocol/clientInfo": {"name": "test", "version": "1"},
    }}});
    let mcp_headers = [
        "Content-Type: application/json",
        "Accept: application/json, text/event-stream",
        "MCP-Protocol-Version: 2026-07-28",
        "Mcp-Method: tools/call",
        "Mcp-Name: big",
    ];
    for is_mcp in [false, true] {
        let (place, server) = server_with_large_answers(
            "serve = { own_memory = '32MiB', request_timeout = '1h', queue_wait = '1h' }",
        );
        let other = place.bearer("other", "read_only");
        let request = if is_mcp {
            server.request("POST /mcp", &mcp_headers, &mcp.to_string())
        } else {
            server.dispatch("big", json!({}), &[])
        };
        let mut first = connect(&place);
        first.send(&request);
        first.until("\r\n\r\n");
        first.0.read_exact(&mut vec![0; 1_000_000]).unwrap();
        drop(first);
        let before = peak(&server);

        let mut readers = Vec::from_iter((0..40).map(|_| connect(&place)));
        for reader in &mut readers {
            reader.send(&request);
        }
        eventually(|| server.logged("call").len() > 1);
        for _ in 0..20 {
            let answer = connect(&place).ask(&server.dispatch("small", json!({}), &[&other]));
            assert_eq!(answer.outcome(), (200, "success"));
        }
        let is_big = |line: &serde_json::Value| line["skill_id"] == "big";
        let answered = || server.logged("call").into_iter().filter(is_big).count();
        assert!((2..16).contains(&answered()), "{}", answered());
        std::thread::scope(|scope| {
            for mut reader in readers {
                scope.spawn(move || reader.0.read_exact(&mut vec![0; 1_000_000]).unwrap());
            }
        });
        eventually(|| answered() == 41);
        assert!(peak(&server) - before < 32 << 20);
    }
}

#[test]
fn a_client_that_stops_reading_is_cut_off_and_one_that_reads_slowly_is_not() {
    let (place, server) = server_with_large_answers("serve.request_timeout = '1s'");
    let [mut stalled, mut steady] = [(); 2].map(|()| {
        let mut reader = connect(&place);
        reader.send(&server.dispatch("big", json!({}), &[]));
        reader.until("\r\n\r\n");
        reader
    });
    for _ in 0..100 {
        steady.0.read_exact(&mut [0; 10_000]).unwrap();
        std::thread::sleep(Duration::from_millis(35));
    }
    assert!(stalled.0.read_to_end(&mut Vec::new()).unwrap() < 1_000_000);
}

#[test]
fn duplicates_of_a_large_answer_wait_for_memory() {
    let (place, server) = server_with_large_answers(
        "serve = { own_memory = '32MiB', request_timeout = '1h', queue_wait = '1h' }",
    );
    let request = server.dispatch("big", json!({}), &["Idempotency-Key: once"]);
    assert_eq!(connect(&place).ask(&request).status, 200);
    let before = peak(&server);
    let mut readers = Vec::from_iter((0..44).map(|_| connect(&place)));
    for reader in &mut readers {
        reader.send(&request);
    }
    std::thread::sleep(Duration::from_secs(3));
    std::thread::scope(|scope| {
        for mut reader in readers {
            scope.spawn(move || assert_eq!(reader.answer().json["deduplicated"], true));
        }
    });
    assert!(peak(&server) - before < 32 << 20);
}
