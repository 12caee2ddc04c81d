//! A `tcp` client, with a real database behind it.

use crate::support::services::Service;
use crate::support::{Fixture, needs};

#[test]
#[ignore = "needs Debian's postgresql"]
fn psql_reaches_postgresql_through_a_tcp_client() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::sh(
        r#"psql -XAtc 'select 6 * 7' "postgres://test@$SKILL_CLIENT_DB/postgres""#,
        "",
    );
    let server = Service::postgres("");
    skill.write(
        "home/config.toml",
        format!("clients.db.tcp = 'localhost:{}'", server.port),
    );
    assert_eq!(skill.exec(&["--allow-client", "db"]).payload(), 42);
}
