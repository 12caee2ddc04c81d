//! `POST /jobs`, and the workers.

use std::collections::BTreeMap;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::Fleet;
use crate::support::eventually;
use crate::support::http::{Answer, Served};

/// A script that notes its input and, if that has `hold`, waits for `release_waiting_skills`.
const NOTE: &str = r#"in=$(cat); [ "$in" ] || exit; echo "$in" >>$RUNS
case $in in *hold*) for _ in $(seq 3000); do [ -e $RUNS.go ] && break; sleep 0.01; done; esac; echo "$in""#;

struct Worker(Child);

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Fleet {
    /// With the skills `once` and the idempotent `again`.
    fn with_skills(config: &str) -> Self {
        let fleet = Self::new(config);
        fleet.nodes[0].publish_as("once", NOTE, "limits.timeout = '60s'", &[]);
        fleet.nodes[0].publish_as(
            "again",
            NOTE,
            "limits.timeout = '60s'\nidempotent = true",
            &[],
        );
        fleet
    }

    fn worker(&self, node: usize) -> Worker {
        Worker(
            self.nodes[node]
                .sandbox(&["worker", "--jobs", "4"])
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }

    fn result(&self, job: &str, headers: &[&str]) -> Value {
        let began = Instant::now();
        loop {
            let answer = self.servers[2].get(job, headers);
            if answer.status == 200 {
                return answer.json;
            }
            assert!(
                began.elapsed() < Duration::from_secs(120),
                "{}",
                answer.text
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

fn post(server: &Served, id: &str, input: Value, headers: &[&str]) -> Answer {
    server.connect().ask(&server.request(
        "POST /jobs",
        headers,
        &json!({"skill_id": id, "input_data": input}).to_string(),
    ))
}

/// Returns the job's path.
#[track_caller]
fn submit(server: &Served, id: &str, input: Value, headers: &[&str]) -> String {
    let answer = post(server, id, input, headers);
    assert_eq!(answer.status, 202, "{}", answer.text);
    format!("/jobs/{}", answer.json["job_id"].as_str().unwrap())
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn a_worker_killed_amid_a_thousand_jobs_loses_none_and_repeats_none_that_is_not_idempotent() {
    let fleet = Fleet::with_skills("");
    let job = |number: usize| {
        (
            ["once", "again"][number % 2],
            if (500..502).contains(&number) {
                json!(format!("hold {number}"))
            } else {
                json!(number)
            },
        )
    };
    let paths = Vec::from_iter((0..1000).map(|number| {
        submit(
            &fleet.servers[number % 3],
            job(number).0,
            job(number).1,
            &[],
        )
    }));
    let doomed = fleet.worker(0);
    fleet.result(&paths[520], &[]);
    let _others = [fleet.worker(1), fleet.worker(2)];
    drop(doomed);
    fleet.nodes[0].release_waiting_skills();

    let (results, mut runs) = (
        Vec::from_iter(paths.iter().map(|path| fleet.result(path, &[]))),
        BTreeMap::<_, usize>::new(),
    );
    fleet.nodes[0]
        .runs()
        .into_iter()
        .for_each(|run| *runs.entry(run).or_default() += 1);
    for (number, result) in results.iter().enumerate() {
        let (id, input) = job(number);
        let ran = runs.get(&input.to_string()).copied().unwrap_or(0);
        match (id, result["error"]["code"].as_str()) {
            ("once", Some("OUTCOME_UNKNOWN")) => assert!(ran <= 1),
            ("once", _) => assert_eq!((&result["payload"], ran), (&input, 1), "{result}"),
            _ => assert_eq!((&result["payload"], ran > 0), (&input, true), "{result}"),
        }
    }
    assert_eq!(
        (&results[500]["error"]["code"], runs["\"hold 501\""]),
        (&json!("OUTCOME_UNKNOWN"), 2)
    );
    assert!(
        results
            .iter()
            .filter(|result| result.get("error").is_some())
            .count()
            <= 4
    );
    eventually(|| fleet.redis_says("XLEN sandbox:jobs") == "0");
    fleet.nodes[1].says(&["audit", "verify"], 0);
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn a_job_is_its_callers_alone_and_has_the_rights_that_they_have_when_it_runs() {
    let fleet = Fleet::with_skills("serve.job_backlog = '10KB'");
    let first = &fleet.nodes[0];
    let server = &fleet.servers[0];
    first.publish_as("guarded", NOTE, "permissions = ['money']", &[]);
    let [ada, bob] = ["ada", "bob"].map(|name| first.bearer(name, "other"));
    assert_eq!(
        ["guarded", "nobody"].map(|id| post(server, id, json!(0), &[&ada]).status),
        [403, 404]
    );
    let twins = [(); 2].map(|()| submit(server, "once", json!(1), &[&ada, "Idempotency-Key: k"]));
    let revoked = submit(server, "once", json!("x".repeat(10_000)), &[&bob]);
    assert_eq!(
        post(server, "once", json!(3), &[&ada]).outcome(),
        (429, "BUSY")
    );
    assert_eq!(
        [&ada, &bob].map(|caller| server.get(&twins[0], &[caller]).status),
        [202, 404]
    );
    first.says(&["token", "revoke", "bob"], 0);
    fleet.redis_says("XADD sandbox:jobs * id forged");

    let _worker = fleet.worker(1);
    assert_eq!(
        twins.map(|job| fleet.result(&job, &[&ada])["payload"].take()),
        [1, 1]
    );
    assert_eq!(
        fleet.result(&revoked, &[])["error"]["code"],
        "UNAUTHENTICATED"
    );
    eventually(|| fleet.redis_says("XLEN sandbox:jobs") == "0");
    assert_eq!(first.runs(), ["1"]);
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn jobs_are_refused_while_either_service_is_down_and_none_that_was_taken_is_lost() {
    let mut fleet = Fleet::with_skills("");
    let early = submit(&fleet.servers[0], "once", json!(1), &[]);
    fleet.redis.stop();
    let _worker = fleet.worker(1);
    let refused = post(&fleet.servers[0], "once", json!(2), &[]);
    assert_eq!(
        (refused.outcome(), refused.text.contains("cannot use Redis")),
        ((503, "STORE_UNAVAILABLE"), true)
    );
    assert_eq!(
        fleet.servers[0].call("once", json!(3), &[]).outcome(),
        (200, "success")
    );
    fleet.redis.start();
    assert_eq!(fleet.result(&early, &[])["payload"], 1);

    fleet.postgres.stop();
    assert_eq!(
        post(&fleet.servers[0], "once", json!(4), &[]).outcome(),
        (503, "STORE_UNAVAILABLE")
    );
    fleet.postgres.start();
    eventually(|| {
        fleet
            .servers
            .iter()
            .all(|server| server.get("/healthz", &[]).status == 200)
    });
    assert_eq!(
        fleet.result(&submit(&fleet.servers[1], "once", json!(5), &[]), &[])["payload"],
        5
    );
    assert_eq!(fleet.nodes[0].runs(), ["3", "1", "5"]);
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn jobs_that_wait_for_a_busy_skill_hold_up_no_other_and_leave_no_records() {
    let fleet = Fleet::with_skills("");
    let first = &fleet.nodes[0];
    let server = &fleet.servers[0];
    first.publish_as("rare", NOTE, "limits.rate = '1/h'", &[]);
    (0..10).for_each(|number| drop(submit(server, "rare", json!(number), &[])));
    let other = submit(server, "once", json!("other"), &[]);
    let _worker = fleet.worker(1);
    assert_eq!(fleet.result(&other, &[])["payload"], "other");
    eventually(|| fleet.redis_says("XLEN sandbox:jobs") == "9");

    // Redis refuses this one's entry, and the queue is never empty.
    fleet.redis_says("CONFIG SET maxmemory 1");
    let missed = submit(server, "once", json!("missed"), &[]);
    fleet.redis_says("CONFIG SET maxmemory 0");
    assert_eq!(fleet.result(&missed, &[])["payload"], "missed");
    assert_eq!(first.audit(&["--skill", "rare", "--kind", "call"]).len(), 1);
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn a_job_that_ends_while_postgresql_is_down_keeps_its_result() {
    let mut fleet = Fleet::with_skills("");
    let job = submit(&fleet.servers[0], "once", json!("hold"), &[]);
    let _worker = fleet.worker(1);
    eventually(|| fleet.nodes[0].runs().len() == 1);
    fleet.postgres.stop();
    fleet.nodes[0].release_waiting_skills();
    std::thread::sleep(Duration::from_secs(1));
    fleet.postgres.start();
    assert_eq!(fleet.result(&job, &[])["payload"], "hold");
}
