//! A `tcp` client, with a real database behind it.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::{Fixture, eventually, has, host, needs};

#[test]
#[ignore = "needs Debian's postgresql"]
fn psql_reaches_postgresql_through_a_tcp_client() {
    needs!("walls");
    let (skill, port) = (
        Fixture::empty(),
        std::net::TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port(),
    );
    let bin = host(
        &skill.path(""),
        "chmod 777 .; ls -d /usr/lib/postgresql/*/bin | tail -1",
    );
    // It will not run as root.
    let postgres = |program: &str| {
        let mut command = Command::new(format!("{}/{program}", bin.trim()));
        if has("root") {
            command.uid(65534).gid(65534);
        }
        command
            .current_dir(skill.path(""))
            .args(["-D", "data"])
            .stderr(std::process::Stdio::null());
        command
    };
    assert!(
        postgres("initdb")
            .args(["-U", "test", "-A", "trust", "--no-sync"])
            .output()
            .unwrap()
            .status
            .success()
    );
    let mut server = postgres("postgres")
        .args(["-h", "127.0.0.1", "-k", "", "-p", &port.to_string()])
        .spawn()
        .unwrap();
    skill.write(
        "home/config.toml",
        format!("clients.db.tcp = 'localhost:{port}'"),
    );
    skill.set(
        &[
            "sh",
            "-c",
            r#"psql -XAtc 'select 6 * 7' "postgres://test@$SKILL_CLIENT_DB/postgres""#,
        ],
        "exit_codes.other = 'NOT_YET'",
    );
    let answered = std::panic::catch_unwind(|| {
        eventually(|| skill.exec(&["--allow-client", "db"]).json["payload"] == 42)
    });
    nix::sys::signal::kill(
        nix::unistd::Pid::from_raw(server.id() as i32),
        nix::sys::signal::SIGINT,
    )
    .unwrap();
    server.wait().unwrap();
    assert!(answered.is_ok());
}
