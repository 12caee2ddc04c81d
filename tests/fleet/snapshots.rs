//! Snapshots of the audit log.

use std::fs;

use serde_json::json;

use crate::Fleet;
use crate::support::registry::ID;
use crate::support::services::{Service, free_port};
use crate::support::{Fixture, assert_holds, eventually, host};

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn the_servers_snapshots_hold_each_record_once_and_show_a_log_that_was_cut() {
    let folder = tempfile::tempdir().unwrap();
    let fleet = Fleet::new(&format!(
        "audit.snapshots = {{ to = {:?}, every = '1s' }}",
        folder.path()
    ));
    let first = &fleet.nodes[0];
    let heads = || fs::read_to_string(folder.path().join("heads")).unwrap_or_default();
    first.publish("1.0.0", "echo 1", "", &[]);
    for _ in 0..2 {
        fleet
            .servers
            .iter()
            .for_each(|server| drop(server.call(ID, json!({}), &[])));
        eventually(|| heads().trim() == first.prints(&["audit", "verify"]));
    }
    let mut all = Vec::from_iter(first.prints(&["audit", "export"]).lines().map(String::from));
    all.sort();
    assert_eq!(
        Vec::from_iter(host(folder.path(), "cat */*.jsonl | LC_ALL=C sort").lines()),
        all
    );

    first.sql("DELETE FROM audit WHERE chain = 'c' AND seq = (SELECT max(seq) FROM audit WHERE chain = 'c')");
    assert_holds(
        first.says(&["audit", "snapshot"], 1)
            + &first.says(&["audit", "verify", "--head", &heads()], 1),
        &["no longer has", "the log is cut"],
    );
}

#[test]
#[ignore = "needs SeaweedFS and curl"]
fn a_snapshot_goes_to_s3() {
    let ports = ["master.port", "volume.port", "filer.port"]
        .map(|name| format!("-{name}={} -{name}.grpc={}", free_port(), free_port()))
        .join(" ");
    let mut s3 = Service::new(&format!(
        "weed server -ip=127.0.0.1 -dir=. -master.telemetry=false -master.electionTimeout=300ms -master.volumeSizeLimitMB=8 {ports} -s3 -s3.port=PORT -s3.port.grpc={} -s3.port.iceberg=0 -s3.config=users.json",
        free_port()
    ));
    let users = json!({"identities": [{"name": "ada", "credentials": [{"accessKey": "ada", "secretKey": "hunter2"}], "actions": ["Admin", "Read", "Write", "List"]}]});
    fs::write(s3.folder.path().join("users.json"), users.to_string()).unwrap();
    s3.start();
    let mut place = Fixture::with_versions(&["1.0.0"]);
    let endpoint = format!("http://127.0.0.1:{}", s3.port);
    let curl = |words: &str| {
        host(
            s3.folder.path(),
            &format!(
                "curl -sf --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' -u ada:hunter2 {words}"
            ),
        )
    };
    curl(&format!("-XPUT {endpoint}/logs"));
    place.write(
        "home/config.toml",
        format!("audit.snapshots = {{ to = 's3://logs/one', endpoint = '{endpoint}' }}"),
    );
    place.env.extend([
        ("AWS_ACCESS_KEY_ID", "ada".into()),
        ("AWS_SECRET_ACCESS_KEY", "wrong".into()),
    ]);
    assert_holds(place.says(&["audit", "snapshot"], 3), &["403"]);

    place.env.insert("AWS_SECRET_ACCESS_KEY", "hunter2".into());
    assert_holds(place.says(&["audit", "snapshot"], 0), &["Wrote 1 new"]);
    (0..2).for_each(|_| drop(place.dispatch(ID, &[])));
    assert_holds(place.says(&["audit", "snapshot"], 0), &["Wrote 2 new"]);
    assert_eq!(
        curl(&format!("{endpoint}/logs/one/heads")).trim(),
        place.prints(&["audit", "verify"])
    );
    assert_eq!(
        curl(&format!("{endpoint}/logs"))
            .matches(".jsonl</Key>")
            .count(),
        2
    );
}

#[test]
fn a_snapshot_tells_of_records_that_retention_took_first() {
    let place = Fixture::with_versions(&["1.0.0"]);
    place.write(
        "home/config.toml",
        format!(
            "[audit]\nmax_size = '8KiB'\nsnapshots.to = {:?}",
            place.path("copies")
        ),
    );
    place.says(&["audit", "snapshot"], 0);
    (0..25).for_each(|_| drop(place.dispatch(ID, &[])));
    assert_holds(
        place.says(&["audit", "snapshot"], 1),
        &["retention had removed"],
    );
    assert_holds(place.says(&["audit", "snapshot"], 0), &["Wrote 0 new"]);
    assert_holds(
        place.says(&["audit", "snapshot", "--limit", "1"], 2),
        &["takes no filter"],
    );
}
