//! `--allow-host`. Every address here is that of a listener which the test made, or is never dialled.

use std::net::{TcpListener, UdpSocket};

use serde_json::json;

use crate::support::server::{Server, request, response};
use crate::support::{Fixture, Reply, assert_holds, needs};

fn say(skill: &Fixture, text: &str, flags: &[&str]) -> Reply {
    skill.call(json!({"say": text}), flags)
}

#[test]
fn a_granted_host_is_reached_by_plain_http_and_by_a_tunnel() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    let host = server.address();
    let skill = Fixture::talker("HTTP_PROXY", &format!("needs.hosts = [{host:?}]"));
    say(&skill, "", &[]).fails("GRANT_REQUIRED", &format!("--allow-host {host}"));

    let plain = request(
        &format!("GET http://{host}/a?b"),
        &["Host: other.test", "Proxy-Authorization: x", "X-Own: 1"],
    );
    let reply = say(&skill, &plain, &["--allow-host", &host]);
    assert!(reply.text().ends_with("hello"), "{reply:?}");
    let usage = &reply.json["usage"];
    assert_eq!(
        [&usage["bytes_sent"], &usage["bytes_received"]],
        [plain.len(), reply.text().len()]
    );

    skill.write(
        "p.toml",
        format!("extends = 'default'\non_request.hosts = [{host:?}]"),
    );
    let tunnel = request(&format!("CONNECT {host}"), &[]) + &request("GET /c", &[]);
    assert!(
        say(&skill, &tunnel, &["--policy", "p.toml"])
            .text()
            .ends_with("hello")
    );
    assert_eq!(
        server.requests(),
        [
            request("GET /a?b", &[&format!("Host: {host}"), "X-Own: 1"]),
            request("GET /c", &[])
        ]
    );
}

#[test]
fn the_proxy_refuses_any_other_host_and_names_the_flag() {
    needs!("namespaces_or_landlock");
    let granted = Server::hello();
    let other = Server::hello();
    let skill = Fixture::talker("HTTP_PROXY", "");
    let address = other.address();
    let name = format!("localhost:{}", other.port);
    let cases = [
        (format!("GET http://{address}/"), &address),
        (
            format!("GET http://{}@{address}/", granted.address()),
            &address,
        ),
        (format!("CONNECT {address}"), &address),
        (
            format!("CONNECT [::ffff:127.0.0.1]:{}", other.port),
            &address,
        ),
        // The name is granted, and its address is not.
        (format!("CONNECT {name}"), &name),
    ];
    for (line, denied) in cases {
        let reply = say(
            &skill,
            &request(&line, &[]),
            &["--allow-host", &granted.address(), "--allow-host", &name],
        );
        assert!(reply.text().starts_with("HTTP/1.1 403"), "{reply:?}");
        assert_eq!(
            reply.json["denied"],
            json!([{"kind": "host", "name": denied, "flag": format!("--allow-host {address}")}])
        );
    }
    assert_eq!(other.connections(), 0);
    let reply = say(
        &skill,
        &request(&format!("GET http://{name}/"), &[]),
        &["--allow-host", &address, "--allow-host", &name],
    );
    assert!(reply.text().ends_with("hello"), "{reply:?}");
}

#[test]
fn no_way_of_connecting_or_sending_reaches_another_listener() {
    needs!("landlock");
    let granted = Server::hello();
    let four = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = four.local_addr().unwrap().port();
    let six = TcpListener::bind(("::1", port)).ok();
    let udp = UdpSocket::bind(("127.0.0.1", port)).unwrap();
    udp.set_nonblocking(true).unwrap();
    let listeners: Vec<_> = [four]
        .into_iter()
        .chain(six)
        .inspect(|listener| listener.set_nonblocking(true).unwrap())
        .collect();
    let heard = || {
        listeners
            .iter()
            .map(|listener| listener.accept().is_ok())
            .chain([udp.recv(&mut [0]).is_ok()])
            .collect::<Vec<_>>()
    };

    let sneak = format!("sneak {port}");
    for skill in [
        Fixture::probe(&sneak, ""),
        Fixture::probe(&sneak, "").lacking("namespaces"),
    ] {
        skill.exec(&["--allow-host", &granted.address()]).payload();
        assert!(!heard().contains(&true));
    }
    Fixture::probe(&sneak, "").outside(&sneak);
    assert!(!heard().contains(&false));
}

#[test]
fn connections_beyond_the_limit_are_refused() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    let skill = Fixture::talker("HTTP_PROXY 2", "");
    let host = server.address();
    let get = request(&format!("GET http://{}/", server.address()), &[]);
    let refused = say(&skill, &get, &["--allow-host", &host, "--policy", "edge"]);
    assert!(refused.text().starts_with("HTTP/1.1 503"), "{refused:?}");
    assert_eq!(
        refused.json["denied"],
        json!([{"kind": "connections", "name": "2", "flag": "--connections 4"}])
    );
    assert_eq!(server.connections(), 0);
    assert!(
        say(&skill, &get, &["--allow-host", &host, "--connections", "3"])
            .text()
            .ends_with("hello")
    );

    skill.set(
        &[
            "sh",
            "-c",
            "for n in 1 2 3 4; do echo \"$0\" | ./probe talk HTTP_PROXY; done",
            &get,
        ],
        "output.format = 'text'",
    );
    assert_eq!(
        skill
            .exec(&["--allow-host", &host, "--connections", "1"])
            .text()
            .matches("hello")
            .count(),
        4
    );
}

#[test]
fn the_operators_own_proxy_is_used_and_its_password_stays_with_the_supervisor() {
    needs!("namespaces_or_landlock");
    let upstream = Server::new(|request| {
        if request.starts_with("CONNECT") {
            "HTTP/1.1 200 OK\r\n\r\n".into()
        } else {
            response("200 OK", "hello")
        }
    });
    let server = Server::hello();
    let skill = Fixture::talker("HTTP_PROXY", "");
    let host = server.address();
    let through = |text: String, direct, end| {
        let mut exec = skill.exec_command(&[
            "--allow-host",
            &host,
            "--input",
            &json!({"say": text}).to_string(),
        ]);
        let proxy = format!("http://me:pw@{}", upstream.address());
        let reply = Reply::from(
            exec.env("http_proxy", &proxy)
                .env("HTTPS_PROXY", &proxy)
                .env("NO_PROXY", direct)
                .output()
                .unwrap(),
        );
        assert!(
            reply.text().ends_with(end) && !reply.stdout.contains("bWU6cHc"),
            "{reply:?}"
        );
    };
    through(request(&format!("GET http://{host}/a"), &[]), "", "hello");
    through(
        request(&format!("TRACE http://{host}/a"), &[]),
        "",
        "operator's proxy\n",
    );
    through(
        request(&format!("CONNECT {host}"), &[]) + &request("GET /b", &[]),
        "",
        "hello",
    );
    let seen = upstream.requests();
    assert_holds(
        &seen[0],
        &[&format!("GET http://{host}/a "), "Basic bWU6cHc="],
    );
    assert_holds(&seen[1], &[&format!("CONNECT {host} "), "Basic bWU6cHc="]);
    assert_eq!(server.connections(), 0);
    through(
        request(&format!("GET http://{host}/a"), &[]),
        "127.0.0.1",
        "hello",
    );
    assert_eq!(server.connections(), 1);
}

#[test]
fn a_grant_that_the_policy_would_defeat_is_refused() {
    let reply =
        Fixture::sh("echo 1", "").exec(&["--policy", "strict", "--allow-host", "127.0.0.1:9"]);
    reply.fails("INVALID_CONFIG", "needs sockets");
}

#[test]
fn a_host_that_cannot_keep_a_skill_to_its_grant_refuses_it() {
    let host = Server::hello().address();
    for features in ["namespaces,landlock", "namespaces,listener"] {
        let skill = Fixture::sh("echo 1", "").lacking(features);
        skill
            .exec(&["--allow-weak-isolation", "--allow-host", &host])
            .fails("ISOLATION_UNAVAILABLE", "granted hosts");
    }
}

#[test]
#[ignore = "needs curl, python3, a JDK, and in $CURRENT_NODE the prefix of Node 24 or later"]
fn curl_python_node_and_java_reach_a_granted_https_server_and_no_other() {
    needs!("namespaces_or_landlock");
    let server = Server::secure();
    let other = Server::hello();
    let skill = Fixture::empty();
    let elsewhere = format!("302 Found\r\nLocation: http://{}/", other.address());
    let redirect = Server::new(move |_| response(&elsewhere, ""));
    skill.write("skill/ca.pem", &server.authority);
    skill.write("skill/Get.java", include_str!("programs/Get.java"));
    let node = std::env::var("CURRENT_NODE").unwrap();
    let name = format!("localhost:{}", server.port);
    let grants = [
        "--runtime",
        &node,
        "--allow-host",
        &name,
        "--allow-host",
        &server.address(),
        "--allow-host",
        &redirect.address(),
        "--timeout",
        "60s",
        "--cpu",
        "60s",
    ];
    let programs: [&[&str]; 4] = [
        &["curl", "-fsSL"],
        &[
            "python3",
            "-c",
            "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())",
        ],
        &[
            "node",
            "-e",
            "fetch(process.argv[1]).then(response => response.text()).then(console.log)",
        ],
        &["java", "Get.java"],
    ];
    let trust = "env = { SSL_CERT_FILE = 'ca.pem', CURL_CA_BUNDLE = 'ca.pem', NODE_EXTRA_CA_CERTS = 'ca.pem' }";
    for program in programs {
        skill.set(
            &[program, &["{{url}}"]].concat(),
            &format!("output.format = 'text'\n{trust}"),
        );
        assert_eq!(
            skill
                .call(json!({"url": format!("https://{name}/")}), &grants)
                .text()
                .trim(),
            "hello"
        );
        let led_away = skill.call(
            json!({"url": format!("http://{}/", redirect.address())}),
            &grants,
        );
        let flag = format!("--allow-host {}", other.address());
        assert_eq!(led_away.json["denied"][0]["flag"], flag, "{led_away:?}");
        // To Node, a refusal is an answer like any other.
        if program[0] != "node" {
            assert_holds(led_away.fails("EXECUTION_CRASHED", ""), &[&flag]);
        }
    }
    assert_eq!(other.connections(), 0);
}

#[test]
#[ignore = "needs curl"]
fn run_has_the_proxy_too_and_says_what_it_refused() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    let other = Server::hello();
    let place = Fixture::empty();
    let said = place.says(
        &[
            "run",
            "--allow-host",
            &server.address(),
            "--",
            "curl",
            "-s",
            &server.address(),
            &other.address(),
        ],
        0,
    );
    assert_holds(
        said,
        &[
            "hello",
            &format!("Denied: host {0} (--allow-host {0})", other.address()),
        ],
    );
}
