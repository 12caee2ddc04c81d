//! Unchanged clients of other protocols than HTTP, each against a server on loopback and with only `--allow-host`.

use std::io::{Read, Write};
use std::net::TcpListener;

use crate::support::server::Server;
use crate::support::services::Service;
use crate::support::{Fixture, assert_holds, needs};

/// Runs `command` without a grant, and then with the one that its failure names. `PORT` in it is the server's.
fn reaches(scheme: &str, port: u16, command: &[&str], answer: &str) {
    let place = Fixture::empty();
    let command = Vec::from_iter(
        command
            .iter()
            .map(|word| word.replace("PORT", &port.to_string())),
    );
    let command = Vec::from_iter(command.iter().map(String::as_str));
    let rule = format!("{scheme}127.0.0.1:{port}");
    let refused = place
        .sandbox(&[&["run", "--"], &command[..]].concat())
        .output()
        .unwrap();
    assert!(!String::from_utf8_lossy(&refused.stdout).contains(answer));
    assert_holds(
        String::from_utf8_lossy(&refused.stderr),
        &[&format!("(--allow-host {rule})")],
    );

    let said = place.says(
        &[&["run", "--allow-host", &rule, "--"], &command[..]].concat(),
        0,
    );
    assert!(
        said.contains(answer) && !said.contains("sandbox:"),
        "{said}"
    );
}

#[test]
#[ignore = "needs mbpoll"]
fn mbpoll_reads_a_register() {
    needs!("namespaces_or_landlock");
    let meter = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = meter.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let (mut stream, _) = meter.accept().unwrap();
        let mut request = [0; 12];
        stream.read_exact(&mut request).unwrap();
        // The request's ids, the length of the rest, its unit and function, and two bytes of value.
        let answer = [
            &request[..4],
            &[0, 5],
            &request[6..8],
            &[2],
            &4321u16.to_be_bytes(),
        ];
        stream.write_all(&answer.concat()).unwrap();
    });
    reaches(
        "",
        port,
        &["mbpoll", "-1", "-o", "10", "-p", "PORT", "127.0.0.1"],
        "4321",
    );
}

#[test]
#[ignore = "needs PostgreSQL"]
fn psql_runs_a_query() {
    needs!("namespaces_or_landlock");
    let server = Service::postgres(":");
    reaches(
        "",
        server.port,
        &[
            "psql",
            "-Atc",
            "select 6 * 7000",
            "postgres://test@localhost:PORT/postgres",
        ],
        "42000",
    );
}

#[test]
#[ignore = "needs Redis"]
fn redis_cli_runs_a_command() {
    needs!("namespaces_or_landlock");
    let server = Service::redis();
    let program = std::process::Command::new("sh")
        .args(["-c", "command -v redis-cli"])
        .output()
        .unwrap();
    let program = String::from_utf8(program.stdout).unwrap();
    reaches(
        "",
        server.port,
        &[program.trim(), "-p", "PORT", "ping"],
        "PONG",
    );
}

#[test]
#[ignore = "needs snmp and snmpd"]
fn snmpget_reads_a_value() {
    needs!("namespaces_or_landlock");
    // It also listens by TCP, which shows when it is ready.
    let mut server = Service::new(
        "snmpd -f -C -r -I system_mib,vacm_conf --rocommunity=public --sysLocation=cellar udp:127.0.0.1:PORT,tcp:127.0.0.1:PORT",
    );
    server.start();
    let command = [
        "snmpget",
        "-v2c",
        "-cpublic",
        "-m",
        "",
        "-r0",
        "-t1",
        "127.0.0.1:PORT",
        "1.3.6.1.2.1.1.6.0",
    ];
    reaches("udp://", server.port, &command, "cellar");
}

#[test]
#[ignore = "needs libcoap3-bin"]
fn a_coap_client_gets_a_resource() {
    needs!("namespaces_or_landlock");
    let mut server = Service::new("coap-server-notls -A 127.0.0.1 -p PORT");
    server.start();
    reaches(
        "udp://",
        server.port,
        &["coap-client-notls", "-B", "10", "coap://127.0.0.1:PORT/"],
        "test server",
    );
}

#[test]
#[ignore = "needs a Node before 24, whose fetch uses no proxy"]
fn nodes_fetch_gets_a_page() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    let script = "fetch('http://localhost:PORT/').then(r => r.text()).then(console.log)";
    reaches("", server.port, &["node", "-e", script], "hello");
}
