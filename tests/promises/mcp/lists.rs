//! Lists and their pages.

use serde_json::json;

use super::Session;
use crate::support::Fixture;
use crate::support::registry::each;

#[test]
fn a_cursor_that_the_server_did_not_give_is_an_error() {
    let place = Fixture::empty();
    place.offer("a", "echo 1", "");
    let mut session = Session::start(&place, &[], json!({}));
    for method in ["tools/list", "resources/list", "skills/list"] {
        assert!(session.ask(method, json!({}))["result"].is_object());
        for cursor in ["zzz", "a", "a:00000000", ":"] {
            let answer = session.ask(method, json!({"cursor": cursor}));
            assert_eq!(answer["error"]["code"], -32602, "{answer}");
        }
    }
}

#[test]
fn tools_that_fit_in_one_page_are_on_one() {
    let place = Fixture::empty();
    for number in 0..520 {
        place.offer(&format!("s{number}"), "echo 1", "");
    }
    let listed = Session::start(&place, &[], json!({})).ask("tools/list", json!({}));
    assert_eq!(listed["result"]["tools"].as_array().unwrap().len(), 520);
    assert_eq!(listed["result"].get("nextCursor"), None);
}

#[test]
fn tools_that_do_not_fit_come_once_each_over_several_pages() {
    let place = Fixture::empty();
    let ids = Vec::from_iter((100..450).map(|number| format!("s{number}")));
    let schema = json!({"type": "object", "properties": {"a": {"type": "string", "description": "x".repeat(15_000)}}});
    for id in &ids {
        place.offer(id, "echo 1", "input.schema = 's.json'");
        place.write(&format!("skills/{id}/s.json"), schema.to_string());
    }
    let mut session = Session::start(&place, &[], json!({}));
    let first = session.ask("tools/list", json!({}))["result"].take();
    let second = session.ask("tools/list", json!({"cursor": first["nextCursor"]}))["result"].take();
    assert_eq!(second.get("nextCursor"), None);
    let tools = [first, second].map(|page| page["tools"].as_array().unwrap().clone());
    assert_eq!(each(&tools.concat(), "name"), json!(ids));
}
