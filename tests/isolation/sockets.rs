//! A program's own sockets to its granted hosts, with no proxy. Every address here is that of a listener which the test
//! made, or is never dialled.

mod local;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::{Child, Stdio};
use std::thread;
use std::time::Duration;

use nix::libc;
use serde_json::json;

use crate::support::server::{Server, request};
use crate::support::{Fixture, Reply, assert_holds, eventually, needs};

/// A TCP listener and a UDP socket on one port.
fn listeners() -> (TcpListener, UdpSocket, u16) {
    loop {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = tcp.local_addr().unwrap().port();
        if let Ok(udp) = UdpSocket::bind(("127.0.0.1", port)) {
            return (tcp, udp, port);
        }
    }
}

/// The port of a server that sends back what it gets, by TCP and by UDP.
fn echo() -> u16 {
    let (tcp, udp, port) = listeners();
    thread::spawn(move || {
        for stream in tcp.incoming().flatten() {
            thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
        }
    });
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok((length, from)) = udp.recv_from(&mut buffer) {
            let _ = udp.send_to(&buffer[..length], from);
        }
    });
    port
}

/// Makes `listener` ignore new connections, as a dead device does, until the returned one is accepted.
fn fill(listener: &TcpListener) -> TcpStream {
    rustix::net::listen(listener, 0).unwrap();
    TcpStream::connect(listener.local_addr().unwrap()).unwrap()
}

/// The flags that grant this loopback port, by TCP and by UDP.
fn grants(host: &str, port: u16) -> Vec<String> {
    let flag = |scheme| format!("--allow-host={scheme}://{host}:{port}");
    vec![flag("tcp"), flag("udp")]
}

fn words(all: &[String]) -> Vec<&str> {
    all.iter().map(String::as_str).collect()
}

/// A skill that runs one function of `tries.py`.
fn python(arguments: &[&str]) -> Fixture {
    let command = [&["python3", "tries.py"], arguments].concat();
    let skill = Fixture::command(
        &command,
        "output.format = 'text'\nlimits = { timeout = '60s', cpu = '60s' }",
    );
    skill.write("skill/tries.py", include_str!("sockets/tries.py"));
    skill
}

/// Starts one function of `tries.py` under `run`, with `port` granted, and returns the first line that it prints.
fn start(place: &Fixture, port: u16, arguments: &[&str]) -> (Child, String) {
    let rule = format!("127.0.0.1:{port}");
    let script = place.text_path("skill/tries.py");
    let flags = [
        "run",
        "--allow-host",
        &rule,
        "--allow-read",
        "skill",
        "--",
        "python3",
        &script,
    ];
    let mut run = place.sandbox(&[&flags, arguments].concat());
    let mut program = run.stdin(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(program.stdout.take().unwrap())
        .read_line(&mut line)
        .unwrap();
    (program, line)
}

#[test]
fn a_granted_host_is_reached_directly_by_tcp_and_by_udp_and_each_is_counted() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    let get = request("GET /", &[]);
    let skill = Fixture::talker(&server.port.to_string(), "");
    let reply = skill.call(json!({"say": get}), &["--allow-host", &server.address()]);
    assert!(reply.text().ends_with("hello"), "{reply:?}");
    let bytes = |reply: &Reply| {
        ["bytes_sent", "bytes_received"].map(|key| reply.json["usage"][key].clone())
    };
    assert_eq!(bytes(&reply), [get.len(), reply.text().len()]);

    let port = echo();
    let rule = format!("udp://127.0.0.1:{port}");
    skill.set_probe(&format!("ask {port}"), &format!("needs.hosts = [{rule:?}]"));
    skill
        .exec(&["--allow-host", &rule["udp://".len()..]])
        .fails("GRANT_REQUIRED", &rule);
    let reply = skill.exec(&["--allow-host", &rule]);
    assert_eq!((reply.errno(), bytes(&reply)), (0, [json!(4), json!(4)]));
}

#[test]
fn a_grant_is_for_one_protocol_and_the_other_is_named() {
    needs!("namespaces_or_landlock");
    let (tcp, udp, port) = listeners();
    let [by_tcp, by_udp] = ["", "udp://"].map(|scheme| format!("{scheme}127.0.0.1:{port}"));
    for (verb, granted, wanted) in [("connect", &by_udp, &by_tcp), ("send", &by_tcp, &by_udp)] {
        let reply = Fixture::probe(&format!("{verb} {port}"), "").exec(&["--allow-host", granted]);
        let flag = format!("--allow-host {wanted}");
        assert_eq!(
            reply.json["denied"],
            json!([{"kind": "host", "name": wanted, "flag": flag}])
        );
    }
    tcp.set_nonblocking(true)
        .and(udp.set_nonblocking(true))
        .unwrap();
    assert!(tcp.accept().is_err() && udp.recv(&mut [0]).is_err());
    // A datagram still leaves if the program exits at once.
    udp.set_nonblocking(false)
        .and(udp.set_read_timeout(Some(Duration::from_secs(15))))
        .unwrap();
    Fixture::probe(&format!("send {port}"), "")
        .exec(&["--allow-host", &by_udp])
        .payload();
    udp.recv(&mut [0]).unwrap();
}

#[test]
fn a_closed_port_is_refused_directly_and_through_a_client() {
    needs!("namespaces_or_landlock");
    // It has the port, so that no other test can take that, and does not listen.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = closed.local_addr().unwrap();
    let skill = Fixture::probe(&format!("connect {}", address.port()), "");
    let reply = skill.exec(&["--allow-host", &address.to_string()]);
    assert_eq!(reply.errno(), libc::ECONNREFUSED);
    assert_holds(
        &reply.json["warnings"],
        &[&format!("cannot reach {address}")],
    );

    skill.write("home/config.toml", format!("clients.db.tcp = '{address}'"));
    skill.set_probe("talk SKILL_CLIENT_DB", "");
    assert_eq!(
        skill.exec(&["--allow-client", "db"]).errno(),
        libc::ECONNREFUSED
    );
}

#[test]
fn changing_an_address_while_init_reads_it_reaches_nothing_else() {
    needs!("namespaces_or_landlock");
    let granted = echo();
    let (tcp, udp, other) = listeners();
    let skill = Fixture::empty();
    let path = skill.write("data/.keep", "").replace(".keep", "service");
    let unix = UnixListener::bind(&path).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o777)).unwrap();
    tcp.set_nonblocking(true)
        .and(udp.set_nonblocking(true))
        .and(unix.set_nonblocking(true))
        .unwrap();
    let heard = || {
        [
            tcp.accept().is_ok(),
            udp.recv(&mut [0]).is_ok(),
            unix.accept().is_ok(),
        ]
    };

    skill.set_probe(
        &format!("race {granted} {other} {path}"),
        "limits = { timeout = '60s', cpu = '60s' }",
    );
    let flags = [
        grants("127.0.0.1", granted),
        vec!["--allow-read=data".into()],
    ]
    .concat();
    assert!(skill.exec(&words(&flags)).payload().as_u64() > Some(0));
    assert_eq!(heard(), [false; 3]);
    for words in [
        format!("connect {other}"),
        format!("send {other}"),
        format!("connect {path}"),
    ] {
        skill.outside(&words);
    }
    let mut all = [false; 3];
    eventually(|| {
        std::iter::zip(&mut all, heard()).for_each(|(ever, now)| *ever |= now);
        all == [true; 3]
    });
}

#[test]
#[ignore = "needs python3"]
fn a_granted_name_resolves_and_works_with_each_kind_of_socket_call() {
    needs!("namespaces_or_landlock");
    let port = echo();
    // With a final dot, the name is not taken from /etc/hosts.
    let flags = [
        grants("localhost", port),
        grants("127.0.0.1", port),
        vec!["--connections=3".into()],
    ]
    .concat();
    for function in ["tcp_echo", "udp_echo"] {
        let reply = python(&[function, "localhost.", &port.to_string()]).exec(&words(&flags));
        assert_eq!((reply.text(), reply.json.get("denied")), ("", None));
    }
    // The supervisor still checks the address that the name has.
    let reply = python(&["tcp_echo", "localhost.", &port.to_string()]).exec(&words(&flags[..1]));
    assert_holds(
        reply.fails("EXECUTION_CRASHED", ""),
        &[&format!("--allow-host 127.0.0.1:{port}")],
    );
}

#[test]
#[ignore = "needs getent"]
fn only_a_granted_name_resolves_and_no_lookup_leaves() {
    needs!("namespaces_or_landlock");
    // No real name server has these names.
    let script = "for name in a.invalid b.a.invalid c.d.invalid d.invalid; do getent ahostsv4 $name | head -n 1; done";
    let skill = Fixture::sh(script, "output.format = 'text'");
    let reply = skill.exec(&[
        "--allow-host",
        "a.invalid:1",
        "--allow-host",
        "udp://*.d.invalid:1",
    ]);
    let found = reply
        .text()
        .lines()
        .filter_map(|line| line.split(' ').next_back());
    assert_eq!(Vec::from_iter(found), ["a.invalid", "c.d.invalid"]);
    let denied =
        |name| json!({"kind": "host", "name": name, "flag": format!("--allow-host {name}:PORT")});
    assert_eq!(
        reply.json["denied"],
        json!([denied("b.a.invalid"), denied("d.invalid")])
    );
    assert_eq!(reply.json["usage"]["bytes_sent"], 0);
}

#[test]
#[ignore = "needs python3"]
fn a_refusal_or_silence_reaches_the_program_as_that() {
    needs!("namespaces_or_landlock");
    let (tcp, udp, port) = listeners();
    let _waiting = fill(&tcp);
    let flags = [grants("127.0.0.1", port), vec!["--connections=3".into()]].concat();
    let reply = python(&["silent", &port.to_string()]).exec(&words(&flags));
    assert_eq!((reply.text(), reply.json.get("denied")), ("", None));
    assert_holds(&reply.json["warnings"], &["had not answered"]);

    // These sockets keep the port, and take nothing from the supervisor.
    rustix::net::shutdown(&tcp, rustix::net::Shutdown::Read).unwrap();
    udp.connect(udp.local_addr().unwrap()).unwrap();
    python(&["closed", &port.to_string()])
        .exec(&words(&flags))
        .payload();
}

#[test]
#[ignore = "needs python3"]
fn a_slow_hosts_answer_reaches_a_program_that_did_not_wait_in_connect() {
    needs!("namespaces_or_landlock");
    thread::scope(|scope| {
        for errno in [0, libc::ECONNREFUSED] {
            scope.spawn(move || {
                let (tcp, _, port) = listeners();
                let _waiting = fill(&tcp);
                let place = python(&[]);
                let (mut program, line) = start(
                    &place,
                    port,
                    &["late", &port.to_string(), &errno.to_string()],
                );
                if errno == 0 && !line.is_empty() {
                    tcp.accept().unwrap();
                    tcp.accept().unwrap().0.write_all(b"hello").unwrap();
                }
                drop(tcp);
                let mut said = String::new();
                program
                    .stderr
                    .take()
                    .unwrap()
                    .read_to_string(&mut said)
                    .unwrap();
                assert!(program.wait().unwrap().success(), "{said}");
            });
        }
    });
}

#[test]
#[ignore = "needs python3"]
fn one_udp_socket_serves_many_hosts_and_each_gets_only_its_own() {
    needs!("namespaces_or_landlock");
    let ports = [echo(), echo(), echo()];
    let mut flags = ports.map(|port| grants("127.0.0.1", port)).concat();
    flags.push("--connections=2".into());
    let [a, b, c] = ports.map(|port| port.to_string());
    let reply = python(&["udp_hosts", &a, &b, &c, &a]).exec(&words(&flags));
    assert_eq!((reply.text(), reply.json.get("denied")), ("", None));

    let [(_, first, one), (_, second, other)] = [listeners(), listeners()];
    let flags = [grants("127.0.0.1", one), grants("127.0.0.1", other)].concat();
    python(&["udp_burst", &one.to_string(), &other.to_string()])
        .exec(&words(&flags))
        .payload();
    let count = |socket: UdpSocket| {
        socket.set_nonblocking(true).unwrap();
        std::iter::from_fn(|| socket.recv(&mut [0]).ok()).count()
    };
    assert_eq!([count(first), count(second)], [150, 1]);
}

#[test]
#[ignore = "needs python3"]
fn an_upload_arrives_whole_after_its_program_has_exited_or_else_is_reset() {
    needs!("namespaces_or_landlock");
    let (tcp, _, port) = listeners();
    let size = 6 << 20;
    let script = format!("python3 tries.py upload {port} {size}; exit 1");
    let skill = python(&[]);
    let manifest = "output.format = 'text'\nlimits = { timeout = '60s', cpu = '60s' }\nexit_codes.1 = 'success'";
    skill.set(&["sh", "-c", &script], manifest);
    let flags = grants("127.0.0.1", port);
    let received = |pause: Duration| {
        let (mut stream, _) = tcp.accept().unwrap();
        let mut total = 0;
        loop {
            thread::sleep(pause);
            match std::io::copy(&mut (&mut stream).take(1 << 20), &mut std::io::sink())? {
                0 => return std::io::Result::Ok(total),
                length => total += length,
            }
        }
    };
    thread::scope(|scope| {
        let server = scope.spawn(|| received(Duration::from_millis(300)));
        assert_eq!(skill.exec(&words(&flags)).json.get("warnings"), None);
        assert_eq!(server.join().unwrap().unwrap(), size);

        let server = scope.spawn(|| received(Duration::from_millis(300)));
        let arguments = ["upload", &port.to_string(), &size.to_string()];
        let (mut run, _) = start(&skill, port, &arguments);
        assert!(run.wait().unwrap().success());
        assert_eq!(server.join().unwrap().unwrap(), size);
    });

    // No buffers hold this much.
    let skill = python(&["upload", &port.to_string(), &(100 << 20).to_string()]);
    let mut supervisor = skill.exec_command(&words(&flags)).spawn().unwrap();
    let (mut stream, _) = tcp.accept().unwrap();
    stream.read_exact(&mut [0]).unwrap();
    supervisor.kill().and_then(|()| supervisor.wait()).unwrap();
    let read = std::io::copy(&mut stream, &mut std::io::sink());
    assert_eq!(
        read.unwrap_err().kind(),
        std::io::ErrorKind::ConnectionReset
    );
}

#[test]
#[ignore = "needs python3"]
fn a_servers_reset_reaches_the_program_after_its_answer() {
    needs!("namespaces_or_landlock");
    let (tcp, _, port) = listeners();
    thread::spawn(move || {
        for mut stream in tcp.incoming().flatten() {
            // Closing with a byte unread resets the connection.
            stream.peek(&mut [0]).unwrap();
            stream.write_all(b"early").unwrap();
        }
    });
    python(&["cut_off", &port.to_string()])
        .exec(&words(&grants("127.0.0.1", port)))
        .payload();
}

#[test]
#[ignore = "needs python3"]
fn a_servers_reset_reaches_a_program_that_is_blocked_in_sending() {
    needs!("namespaces_or_landlock");
    let (tcp, _, port) = listeners();
    thread::spawn(move || {
        let (mut stream, _) = tcp.accept().unwrap();
        stream.peek(&mut [0]).unwrap();
        let pause = Duration::from_millis(200);
        stream.set_write_timeout(Some(pause)).unwrap();
        stream.write_all(&vec![0; 64 << 20]).unwrap_err();
    });
    python(&["refused_upload", &port.to_string()])
        .exec(&words(&grants("127.0.0.1", port)))
        .payload();
}

#[test]
#[ignore = "needs python3"]
fn a_listener_cannot_get_the_port_that_a_waiting_connection_gave_up() {
    needs!("landlock");
    let (tcp, _, port) = listeners();
    let _waiting = fill(&tcp);
    let place = python(&[]).lacking("namespaces");
    let (mut program, line) = start(&place, port, &["gives_up_its_port", &port.to_string()]);
    let taken = TcpListener::bind(("127.0.0.1", line.trim().parse().unwrap()));
    drop(program.stdin.take());
    assert!(program.wait().unwrap().success());
    assert_eq!(taken.unwrap_err().kind(), std::io::ErrorKind::AddrInUse);
}

#[test]
fn a_flood_of_lookups_does_not_keep_init_from_its_limits() {
    let skill = Fixture::probe(
        "lookups",
        "limits = { memory = '32MiB', timeout = '20s', cpu = '20s' }",
    );
    skill.exec(&[]).fails("MEMORY_LIMIT", "32MiB");
}
