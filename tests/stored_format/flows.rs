//! Flows whose supervisor was killed.

use serde_json::{Value, json};

use crate::old_store::{OldStore, assert_keeps};
use crate::support::{Reply, eventually};

/// Makes the call `name` again, and lets it end once `step` has begun. By then it has written its progress anew,
/// which must have all that the stored progress had.
fn resume(old: &OldStore, name: &str, step: &str) -> Reply {
    let words = old.words(name);
    let progress = || {
        let claims = old.select_json("SELECT body FROM claims ORDER BY slot");
        let all = claims.as_array().unwrap().iter();
        let texts = all.filter_map(|claim| claim["progress"].as_str());
        Value::from_iter(texts.map(|text| text.parse::<Value>().unwrap()))
    };
    let before = progress();
    assert_eq!(before.as_array().unwrap().len(), 2);
    let call = old.start(words[0], &words[1..]);
    eventually(|| old.runs().iter().any(|run| run == step));
    let after = progress();
    old.let_go();
    let reply = Reply::from(call);
    assert_keeps(&after, &before, "progress");
    reply
}

pub fn a_flow_goes_on_by_its_route_and_with_its_versions(old: OldStore) {
    let reply = resume(&old, "flow-forward", "wait");
    assert_eq!(
        reply.steps(),
        "book extra:skipped try:LATER other wait last"
    );
    assert_eq!(old.runs(), ["wait", "last"]);
    // Both the flow and its last step have another stable version.
    let versions = json!({"version": "1.0.0", "payload": {"version": "1.1.0"}});
    assert_keeps(&reply.json, &versions, "result");
}

pub fn a_flow_goes_on_undoing(old: OldStore) {
    let reply = resume(&old, "flow-undoing", "unbook");
    assert_eq!(reply.fails("NO", "")["details"], json!({"n": 7}));
    assert_eq!(reply.json["steps"][0]["undo"]["status"], "success");
    assert_eq!(old.runs(), ["unbook"]);
}
