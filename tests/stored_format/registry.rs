//! Releases and their files, aliases, canaries, tokens and vectors.

use serde_json::{Value, json};

use crate::old_store::{OldStore, assert_keeps, sha256};
use crate::support::server::{Server, response};
use crate::support::{assert_holds, host};

pub fn commands_print_what_they_printed(old: OldStore) {
    for (command, expected) in old.all("readings") {
        let printed = old.prints(&Vec::from_iter(command.split(' ')));
        let expected = old.with_new_paths(expected);
        assert_keeps(&printed.parse().unwrap(), &expected, command);
    }
}

pub fn a_version_has_the_same_digest_and_terms_when_it_is_published_again(old: OldStore) {
    let shown = old.json(&["show", "note"]);
    let digest = shown["digest"].as_str().unwrap();
    host(&old.path(""), &format!("cp -a home/registry/{digest} copy"));
    let mut publish = old.sandbox(&["publish", "copy/note.skill.toml"]);
    publish.args(["--allow-write", "shared", "--allow-env", "RUNS"]);
    if publish
        .get_args()
        .all(|arg| arg != "--allow-weak-isolation")
    {
        publish.arg("--allow-weak-isolation");
    }
    let output = publish.output().unwrap();
    assert_holds(format!("{output:?}"), &["Already published: note@1.0.0"]);
}

/// A field with a default could be dropped without an error, when its row is next changed.
pub fn rows_are_written_back_with_all_that_they_had(old: OldStore) {
    let rows = || {
        json!({
            "releases": old.select_json("SELECT body FROM releases ORDER BY skill_id, version"),
            "aliases": old.select_json("SELECT body FROM aliases ORDER BY skill_id"),
            "tokens": old.select_json("SELECT body FROM tokens ORDER BY hash"),
        })
    };
    let mut expected = rows();
    for name in ["rich", "note", "sickly", "next@1.0.0", "old@1.2.0"] {
        old.says(&["deprecate", name], 0);
        old.says(&["deprecate", "--undo", name], 0);
    }
    old.says(&["token", "revoke", "bob"], 0);
    for token in expected["tokens"].as_array_mut().unwrap() {
        if token["name"] == "bob" {
            token["revoked"] = true.into();
        }
    }
    assert_keeps(&rows(), &expected, "rows");
}

pub fn a_rollback_goes_to_the_former_version(old: OldStore) {
    let version = |name| old.dispatch(name, &[]).payload()["version"].clone();
    assert_eq!(version("old"), "1.0.0");
    // 1.3.0 is deprecated.
    assert_eq!(version("old@latest"), "1.2.0");
    old.says(&["rollback", "old"], 0);
    assert_eq!(version("old"), "1.1.0");
}

pub fn a_canary_keeps_its_users_and_its_samples(old: OldStore) {
    let on_stable = old.all("sides").values().filter(|side| *side == "1.0.0");
    let stable_calls = on_stable.count() + 1;
    // With its stored calls, this one is enough to judge it by.
    old.dispatch("next@canary", &["--input", r#"{"then": "NO"}"#])
        .fails("NO", "");
    let reason = &old.json(&["show", "next"])["withdrawn"]["reason"];
    let stable = format!("1 of stable's {stable_calls}");
    assert_holds(reason, &["11 of its last 20 calls", &stable]);

    old.says(&["canary", "next", "1.1.0", "--percent", "50"], 0);
    for (user, side) in old.all("sides") {
        let reply = old.dispatch("next", &["--user", user]);
        assert_eq!(reply.json["version"], *side, "{user}");
    }
}

pub fn only_a_live_token_works(old: OldStore) {
    let call = |token| old.dispatch("note", &["--token", old.secret(token)]);
    call("ada").payload();
    let refused = call("bob");
    let missing = &refused.fails("PERMISSION_DENIED", "")["details"]["missing"];
    assert_eq!(*missing, json!(["notes.extra", "notes.write"]));
    call("revoked").fails("UNAUTHENTICATED", "revoked");
    call("expired").fails("UNAUTHENTICATED", "expired");

    let server = old.serve(&[]);
    let first_token = old.facts["files"]["home/token"].as_str().unwrap().trim();
    let header = format!("Authorization: Bearer {first_token}");
    let answer = server.call("note", json!({}), &[&header]);
    assert_eq!(answer.outcome(), (200, "success"));
}

pub fn a_search_uses_the_stored_vectors(old: OldStore) {
    let search = &old.facts["search"];
    let answer = json!({"data": [{"embedding": search["vector"]}]}).to_string();
    let endpoint = Server::new(move |_| response("200 OK", &answer));
    // A model's key is the hash of its endpoint's URL and its name, and this endpoint has another port.
    let url = format!("http://{}/v1", endpoint.address());
    let [old_key, new_key] =
        [search["url"].as_str().unwrap(), &url].map(|url| sha256(&format!("{url} made-up")));
    old.sql(&format!(
        "UPDATE vectors SET model = replace(model, '{old_key}', '{new_key}')"
    ));
    old.configure(&[&format!("search = {{ url = '{url}', model = 'made-up' }}")]);

    let hits = old.json(&["search", search["query"].as_str().unwrap()]);
    let ranked = |hits: &Value| {
        let hits = hits.as_array().unwrap().iter();
        Vec::from_iter(hits.map(|hit| json!([hit["skill_id"], hit["ranking"], hit["score"]])))
    };
    assert_eq!(ranked(&hits), ranked(&search["hits"]));
    assert_eq!(endpoint.requests().len(), 1, "only the query is embedded");
}
