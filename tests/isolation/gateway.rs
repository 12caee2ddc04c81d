//! A gateway's day, in one service: four kinds of device, a broker that goes away, and a command.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::thread;

use serde_json::{Value, json};

use crate::devices::Port;
use crate::support::gateway::{Broker, time_of};
use crate::support::{Fixture, eventually, needs};

const SCHEDULES: [&str; 4] = ["rtu", "tcp", "udp", "sys"];

/// The answer to a Modbus read of one register, without its address or checksum.
fn register(value: u16) -> Vec<u8> {
    [&[3, 2], &value.to_be_bytes()[..]].concat()
}

/// Each device answers with the number of its readings so far.
fn rtu_meter() -> String {
    let mut port = Port::new();
    let path = port.path.clone();
    thread::spawn(move || {
        let port = &mut port;
        for reading in 1.. {
            let mut request = [0; 8];
            port.far_end.read_exact(&mut request).unwrap();
            let answer = [&request[..1], &register(reading)].concat();
            let shift = |crc: u16, _| (crc >> 1) ^ ((crc & 1) * 0xa001);
            let crc = answer.iter().fold(0xffff, |crc, byte| {
                (0..8).fold(crc ^ u16::from(*byte), shift)
            });
            port.far_end
                .get_mut()
                .write_all(&[&answer, &crc.to_le_bytes()[..]].concat())
                .unwrap();
        }
    });
    path
}

fn tcp_meter() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for (reading, mut stream) in (1..).zip(listener.incoming().flatten()) {
            let mut request = [0; 12];
            if stream.read_exact(&mut request).is_ok() {
                let _ = stream
                    .write_all(&[&request[..4], &[0, 5, request[6]], &register(reading)].concat());
            }
        }
    });
    port
}

fn udp_sensor() -> u16 {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = socket.local_addr().unwrap().port();
    thread::spawn(move || {
        for reading in 1u32.. {
            let (_, asker) = socket.recv_from(&mut [0; 64]).unwrap();
            socket
                .send_to(reading.to_string().as_bytes(), asker)
                .unwrap();
        }
    });
    port
}

fn publish(place: &Fixture, id: &str, script: &str, grant: [&str; 2]) {
    let command = json!(["bash", "-eo", "pipefail", "-c", script]);
    let manifest = format!(
        "id = 'site.{id}'\nversion = '1.0.0'\ncommand = {command}\nexit_codes.other = 'NO_ANSWER'"
    );
    place.write("skill/skill.toml", manifest);
    place.says(&[&["publish", "./skill"], &grant[..]].concat(), 0);
}

#[test]
#[ignore = "needs mosquitto and mbpoll"]
fn readings_outlast_the_broker_and_the_service_and_a_command_acts_once() {
    needs!("namespaces_or_landlock");
    let mut broker = Broker::start();
    let reader = broker.subscribe("site/#");
    let place = Fixture::empty();
    let (rtu, tcp, udp) = (rtu_meter(), tcp_meter(), udp_sensor());
    let poll = |device: &str| format!(r"mbpoll -1 -q -o 5 {device} | grep '^\[' | cut -f2");
    publish(
        &place,
        "rtu",
        &poll(&format!("-m rtu -P none {rtu}")),
        ["--allow-device", &rtu],
    );
    publish(
        &place,
        "tcp",
        &poll(&format!("-p {tcp} 127.0.0.1")),
        ["--allow-host", &format!("127.0.0.1:{tcp}")],
    );
    let ask = format!("exec 3<>/dev/udp/127.0.0.1/{udp}; echo >&3; dd bs=64 count=1 <&3");
    publish(
        &place,
        "udp",
        &ask,
        ["--allow-host", &format!("udp://127.0.0.1:{udp}")],
    );
    publish(
        &place,
        "sys",
        "cat /sys/class/net/lo/type",
        ["--allow-read", "/sys/class/net"],
    );
    place.publish(
        "1.0.0",
        r#"echo set >>"$RUNS"; cat"#,
        "permissions = ['external_write']",
        &[],
    );
    let url = broker.url();
    let schedules = SCHEDULES.map(|name| {
        format!("[[schedule]]\nname = '{name}'\nskill = 'site.{name}'\nevery = '200ms'\nto = ['uplink', 'log']\n")
    });
    place.configure(&format!(
        "{}[outputs.uplink]\nmqtt = '{url}'\ntopic = 'site/{{{{name}}}}'\n\
        [[trigger]]\nname = 'set'\nmqtt = '{url}'\ntopic = 'cmd/set'\nskill = 'test.skill'\n\
        permissions = ['external_write']\nkey = '{{{{id}}}}'\nto = ['uplink']",
        schedules.concat()
    ));
    let poll_more = |more: usize| {
        let before = SCHEDULES.map(|name| (name, place.messages(name).len()));
        eventually(|| {
            before
                .iter()
                .all(|(name, count)| place.messages(name).len() >= count + more)
        });
    };
    let arrived = |name: &str| {
        Vec::from_iter(
            reader
                .messages()
                .into_iter()
                .filter(|message| message["name"] == name),
        )
    };

    let server = place.serve(&[]);
    eventually(|| !server.logged("subscribed").is_empty());
    let command = ["-m", r#"{"id": "c-1", "value": 21}"#];
    broker.publish("cmd/set", &command);
    eventually(|| {
        SCHEDULES
            .iter()
            .chain(&["set"])
            .all(|name| !arrived(name).is_empty())
    });

    broker.0.stop();
    let stopped = jiff::Timestamp::now().as_millisecond();
    let made_while_down = || {
        let made = SCHEDULES.iter().flat_map(|name| place.messages(name));
        Vec::from_iter(made.filter(|message| time_of(message) > stopped))
    };
    poll_more(5);
    // A call that the kill interrupts makes no reading. These have all ended before it.
    let mut made = made_while_down();
    poll_more(1);
    drop(server);
    let killed = jiff::Timestamp::now().as_millisecond();
    let server = place.serve(&[]);
    poll_more(3);
    made.extend(
        made_while_down()
            .into_iter()
            .filter(|message| time_of(message) > killed),
    );

    broker.0.start();
    eventually(|| {
        let messages = reader.messages();
        made.iter().all(|reading| messages.contains(reading))
    });
    assert!(
        made.len() >= 4 * 7 && made.iter().all(|reading| reading["status"] == "success"),
        "{made:?}"
    );
    for name in SCHEDULES {
        let mut seen = BTreeSet::new();
        let mut readings = arrived(name);
        readings.retain(|reading| {
            time_of(reading) > stopped && seen.insert(reading["execution_id"].to_string())
        });
        assert!(readings.iter().map(time_of).is_sorted(), "{readings:?}");
        let values = Vec::from_iter(
            readings
                .iter()
                .map(|reading| &reading["payload"])
                .flat_map(Value::as_u64),
        );
        match name {
            "sys" => assert_eq!(values[0], 772),
            // The device's own count shows that the kill has lost no more than the call that was running.
            _ => assert!(
                values[values.len() - 1] - values[0] <= values.len() as u64,
                "{values:?}"
            ),
        }
    }

    eventually(|| !server.logged("subscribed").is_empty());
    broker.publish("cmd/set", &command);
    eventually(|| {
        arrived("set")
            .iter()
            .any(|answer| answer["deduplicated"] == true)
    });
    assert_eq!(place.runs(), ["set"]);
}
