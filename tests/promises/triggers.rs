//! `[[trigger]]`: a message calls a skill, and does so once.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use serde_json::json;

use crate::support::gateway::{Broker, schedule};
use crate::support::http::Served;
use crate::support::registry::each;
use crate::support::server::{authority, certificate};
use crate::support::{Fixture, assert_holds, eventually, host};

const ECHO: &str = r#"input=$(cat); echo "$input" >>"$RUNS"; echo "$input""#;

fn trigger(url: &str, rest: &str) -> String {
    format!(
        "[[trigger]]\nname = 'set'\nmqtt = '{url}'\ntopic = 'cmd/+'\nskill = 'test.skill'\nto = ['log']\n{rest}\n"
    )
}

fn subscribed(place: &Fixture) -> Served {
    let server = place.serve(&[]);
    eventually(|| !server.logged("subscribed").is_empty());
    server
}

/// A broker's side of one connection, for what a real broker cannot be made to do at a chosen time.
struct Script(TcpStream);

const DUPLICATE: u8 = 0x08;

impl Script {
    fn accept(listener: &TcpListener) -> Self {
        Self::accept_with(listener, true)
    }

    fn accept_with(listener: &TcpListener, has_session: bool) -> Self {
        let mut script = Self(listener.accept().unwrap().0);
        script
            .0
            .set_read_timeout(Some(Duration::from_secs(15)))
            .unwrap();
        let connect = script.read();
        assert_eq!(connect[9] & 2, 0, "it asks for a clean session");
        script
            .0
            .write_all(&[0x20, 2, has_session.into(), 0])
            .unwrap();
        let subscribe = script.read();
        script
            .0
            .write_all(&[0x90, 3, subscribe[2], subscribe[3], 1])
            .unwrap();
        script
    }

    /// A packet of less than 128 bytes.
    fn read(&mut self) -> Vec<u8> {
        let mut packet = vec![0; 2];
        self.0.read_exact(&mut packet).unwrap();
        packet.resize(2 + usize::from(packet[1]), 0);
        self.0.read_exact(&mut packet[2..]).unwrap();
        packet
    }

    /// At QoS 1, always with the packet id 7.
    fn publish(&mut self, flags: u8, payload: &str) {
        let head = [0x32 | flags, 9 + payload.len() as u8, 0, 5];
        self.0
            .write_all(&[&head[..], b"cmd/a\0\x07", payload.as_bytes()].concat())
            .unwrap();
    }

    fn deliver(&mut self, flags: u8, payload: &str) {
        self.publish(flags, payload);
        assert_eq!(self.read(), [0x40, 2, 0, 7]);
    }
}

fn scripted(script: &str) -> (Fixture, TcpListener) {
    let place = Fixture::empty();
    place.publish("1.0.0", script, "", &[]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    place.configure(&trigger(
        &format!("mqtt://{}", listener.local_addr().unwrap()),
        "",
    ));
    (place, listener)
}

#[test]
fn a_redelivered_message_acts_once_even_with_no_key_and_a_new_one_acts_again() {
    let (place, listener) = scripted(ECHO);
    let server = place.serve(&[]);
    Script::accept(&listener).deliver(0, "1");
    drop(server);

    // The acknowledgement was lost, as far as the broker knows.
    listener.set_nonblocking(true).unwrap();
    while listener.accept().is_ok() {}
    listener.set_nonblocking(false).unwrap();
    let _server = place.serve(&[]);
    let mut broker = Script::accept(&listener);
    broker.deliver(DUPLICATE, "1");
    assert_eq!(place.runs(), ["1"]);
    broker.deliver(0, "1");
    // Its first delivery never came.
    broker.deliver(DUPLICATE, "2");
    assert_eq!(place.runs(), ["1", "1", "2"]);
    assert_eq!(
        each(&place.messages("set"), "deduplicated"),
        json!([null, true, null, null])
    );

    // A broker that has lost the session cannot be delivering an old message.
    drop(broker);
    Script::accept_with(&listener, false).deliver(DUPLICATE, "2");
    assert_eq!(place.runs(), ["1", "1", "2", "2"]);
}

#[test]
fn a_command_that_a_killed_server_had_begun_is_not_begun_again() {
    let (place, listener) = scripted(r#"echo begun >>"$RUNS"; sleep 20"#);
    let server = place.serve(&[]);
    let mut broker = Script::accept(&listener);
    broker.publish(0, "1");
    eventually(|| !place.runs().is_empty());
    drop(server);
    assert_eq!(
        broker.0.read(&mut [0; 4]).unwrap_or(0),
        0,
        "it was acknowledged"
    );

    let _server = place.serve(&[]);
    Script::accept(&listener).deliver(DUPLICATE, "1");
    assert_eq!(place.runs(), ["begun"]);
    assert_eq!(place.messages("set")[0]["error"]["code"], "OUTCOME_UNKNOWN");
}

#[test]
#[ignore = "needs mosquitto"]
fn a_trigger_holds_only_its_permissions_and_its_record_says_what_caused_the_call() {
    let broker = Broker::start();
    let place = Fixture::empty();
    place.publish("1.0.0", ECHO, "permissions = ['external_read']", &[]);
    place.configure(&trigger(&broker.url(), ""));
    let server = subscribed(&place);
    broker.publish("cmd/a", &["-m", r#"{"id": 1}"#]);
    eventually(|| place.messages("set").len() == 1);

    place.configure(&trigger(
        &broker.url(),
        "permissions = ['external_write']\nkey = '{{id}}'",
    ));
    eventually(|| server.logged("subscribed").len() == 2);
    let sent = [
        r#"{"id":2}"#,
        r#"{"id":2}"#,
        r#"{"id":2,"to":5}"#,
        r#"{"id":null}"#,
        "on",
        r#"{"id":3}"#,
    ];
    for message in sent {
        broker.publish("cmd/b", &["-m", message]);
    }
    eventually(|| place.messages("set").len() == 7);
    assert_eq!(place.runs(), [sent[0], sent[5]]);
    let records = place.audit(&["--kind", "call"]);
    let codes = json!([
        "PERMISSION_DENIED",
        null,
        null,
        "IDEMPOTENCY_CONFLICT",
        "INVALID_INPUT",
        "INVALID_INPUT",
        null
    ]);
    assert_eq!(each(&records, "code"), codes);
    assert_eq!(records[1]["caller"], "trigger:set");
    assert_eq!(records[1]["details"], json!({"topic": "cmd/b"}));
}

#[test]
#[ignore = "needs mosquitto"]
fn a_retained_message_acts_once_and_one_sent_while_the_server_is_away_is_not_lost() {
    let broker = Broker::start();
    let place = Fixture::empty();
    place.publish("1.0.0", ECHO, "", &[]);
    place.configure(&trigger(&broker.url(), ""));
    let server = subscribed(&place);
    broker.publish("cmd/a", &["-r", "-m", "1"]);
    eventually(|| place.messages("set").len() == 1);
    server.stop();

    broker.publish("cmd/b", &["-m", "2"]);
    let server = subscribed(&place);
    broker.publish("cmd/a", &["-r", "-n"]);
    broker.publish("cmd/b", &["-m", "3"]);
    eventually(|| place.messages("set").len() == 3 && server.logged("message_ignored").len() == 2);
    assert_eq!(place.runs(), ["1", "2", "3"]);
}

#[test]
#[ignore = "needs mosquitto"]
fn a_message_that_is_too_large_is_refused_and_holds_up_no_other() {
    let broker = Broker::start();
    let place = Fixture::empty();
    place.publish("1.0.0", ECHO, "", &[]);
    place.configure(&trigger(&broker.url(), ""));
    let server = subscribed(&place);
    broker.publish(
        "cmd/a",
        &["-r", "-f", &place.write("large", vec![b'1'; 17 << 20])],
    );
    broker.publish("cmd/b", &["-m", "1"]);
    eventually(|| place.messages("set").len() == 2);
    assert_holds(
        &place.messages("set")[0]["error"],
        &["INVALID_INPUT", "larger than"],
    );
    server.stop();

    // It is retained, so it comes again.
    let _server = subscribed(&place);
    broker.publish("cmd/b", &["-m", "2"]);
    eventually(|| place.runs() == ["1", "2"]);
}

#[test]
#[ignore = "needs mosquitto"]
fn a_broker_is_reached_by_tls_with_a_client_certificate_and_a_password() {
    let place = Fixture::with_versions(&["1.0.0"]);
    let mut broker = Broker::with(
        "cafile ca.pem\ncertfile server.pem\nkeyfile server.key\nrequire_certificate true\nallow_anonymous false\npassword_file passwords",
    );
    let folder = broker.0.folder.path().to_owned();
    let authority = authority();
    std::fs::write(folder.join("ca.pem"), authority.pem()).unwrap();
    for name in ["server", "client"] {
        let (certificate, key) = certificate(&authority);
        std::fs::write(folder.join(format!("{name}.pem")), certificate.pem()).unwrap();
        std::fs::write(folder.join(format!("{name}.key")), key.serialize_pem()).unwrap();
    }
    let mut add_user = std::process::Command::new("mosquitto_passwd");
    add_user
        .args(["-c", "-b", "passwords", "gateway", "hunter2"])
        .current_dir(&folder);
    assert!(add_user.status().unwrap().success());
    host(&folder, "chmod a+r *");
    broker.0.start();

    let secret = place.write("password", "wrong\n");
    let configure = |host: &str, identity: bool| {
        let folder = folder.display();
        let url = format!("mqtts://{host}:{}", broker.0.port);
        let mut login =
            format!("ca = '{folder}/ca.pem'\nusername = 'gateway'\npassword = '{{{{MQTT}}}}'\n");
        if identity {
            login += &format!(
                "client_cert = '{folder}/client.pem'\nclient_key = '{folder}/client.key'\n"
            );
        }
        let output = format!("[outputs.up]\nmqtt = '{url}'\ntopic = 'cmd/{{{{name}}}}'\n{login}");
        let ticks = schedule("a", "every = '1d'\nto = ['up']");
        place.configure(&format!(
            "secrets.MQTT.file = '{secret}'\n{ticks}{output}{}",
            trigger(&url, &login)
        ));
    };
    configure("127.0.0.1", true);
    let server = place.serve(&[]);
    let has_said = |words: &str| {
        server
            .logged("output")
            .iter()
            .any(|line| line.to_string().contains(words))
    };
    eventually(|| has_said("not valid for name"));
    configure("localhost", false);
    eventually(|| broker.log().contains("peer did not return a certificate"));
    configure("localhost", true);
    eventually(|| has_said("NotAuthorized"));
    place.write("password", "hunter2\n");
    eventually(|| broker.log().contains("'cmd/a'") && !server.logged("subscribed").is_empty());

    // No grant shows a skill the client's key.
    place.set(&["echo", "1"], "");
    let grant = ["--allow-read", folder.to_str().unwrap()];
    place
        .exec(&grant)
        .fails("INVALID_CONFIG", "client.key holds a secret");
}
