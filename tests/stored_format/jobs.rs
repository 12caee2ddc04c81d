//! Jobs. Redis starts empty, so a worker must find the open ones in the store.

use std::process::{Child, Stdio};

use serde_json::json;

use crate::old_store::{OldStore, assert_keeps};
use crate::support::eventually;
use crate::support::services::Service;

struct Worker(Child);

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn check_jobs(mut old: OldStore) {
    let redis = Service::redis();
    old.place.env.insert("SANDBOX_REDIS", redis.url());
    let server = old.serve(&[]);
    let path = |name: &str| format!("/jobs/{}", old.facts["jobs"][name]["id"].as_str().unwrap());
    let [ada, bob] =
        ["ada", "bob"].map(|name| format!("Authorization: Bearer {}", old.secret(name)));

    for name in ["denied", "duplicate", "vetoed"] {
        let result = server.get(&path(name), &[&ada]).json;
        assert_keeps(&result, &old.facts["jobs"][name]["result"], name);
    }
    assert_eq!(server.get(&path("full"), &[&ada]).status, 202);
    assert_eq!(server.get(&path("full"), &[&bob]).status, 404);

    let mut worker = old.sandbox(&["worker"]);
    let _worker = Worker(worker.stderr(Stdio::null()).spawn().unwrap());
    let expected = json!({
        "full": {
            "trace_id": "0af7651916cd43dd8448eb211c80319c",
            "payload": {"session_id": "session", "user_id": "eve", "idempotency_key": "job"},
        },
        "canary": {"payload": {"version": "1.1.0"}},
        "jwt": {"payload": {"user_id": "joe"}},
        "revoked": {"error": {"code": "UNAUTHENTICATED"}},
    });
    for (name, expected) in expected.as_object().unwrap() {
        eventually(|| server.get(&path(name), &[]).status == 200);
        assert_keeps(&server.get(&path(name), &[]).json, expected, name);
    }
}

#[test]
#[ignore = "needs Redis"]
fn ended_jobs_have_their_results_and_open_ones_run_on_sqlite() {
    check_jobs(OldStore::sqlite());
}

#[cfg(feature = "postgres")]
#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn ended_jobs_have_their_results_and_open_ones_run_on_postgresql() {
    let server = Service::postgres("");
    check_jobs(OldStore::postgres(&server));
}
