//! `search` and `eval`. A fake endpoint replaces the model here; `models.rs` has real models.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::support::registry::each;
use crate::support::server::{Server, response};
use crate::support::{Fixture, assert_holds, eventually};

fn shop() -> Fixture {
    Fixture::stock(&[
        (
            "weather.forecast",
            "description = 'Rain, wind and heat in a city.'\nboundary = 'Cities only.'",
        ),
        (
            "img.resize",
            "description = 'Scales pictures.'\ntags = ['thumbnail']",
        ),
        (
            "pay.back",
            "description = 'Returns money.'\nexamples = ['refund my order']\npermissions = ['money']",
        ),
        ("fanyi", "description = '把中文文本翻译成英文'"),
        ("tianqi", "description = '查询城市的天气预报'"),
    ])
}

/// An embedding endpoint that wants a key. Its vectors have a dimension for each of a few topics.
fn endpoint() -> Server {
    Server::new(|request| {
        let (head, body) = request.split_once("\r\n\r\n").unwrap();
        if !head.starts_with("POST /v1/embeddings ") || !head.contains("Bearer hunter2") {
            return response("401 Unauthorized", head);
        }
        if body.contains("poison") {
            return response("400 Bad Request", "");
        }
        let topics = [
            ["Rain", "umbrella"],
            ["picture", "photo"],
            ["money", "cash"],
        ];
        let embed = |(index, text): (usize, &Value)| {
            let vector = topics.map(|words| {
                if words
                    .iter()
                    .any(|word| text.as_str().unwrap().contains(word))
                {
                    1.0
                } else {
                    0.01
                }
            });
            json!({"index": index, "embedding": vector})
        };
        let body: Value = body.parse().unwrap();
        response("200 OK", &json!({"data": Value::from_iter(body["input"].as_array().unwrap().iter().enumerate().rev().map(embed))}).to_string())
    })
}

fn use_endpoint(place: &Fixture, server: &Server, model: &str, key: &str) {
    let key = place.write("key", key);
    let search = format!(
        "url = 'http://{}/v1'\nmodel = '{model}'\nheaders.Authorization = 'Bearer {{{{KEY}}}}'",
        server.address()
    );
    place.write(
        "home/config.toml",
        format!("secrets.KEY.file = '{key}'\n[search]\n{search}"),
    );
}

#[test]
fn a_skill_is_found_by_its_id_description_tags_and_examples_in_english_or_chinese() {
    let place = shop();
    let wanted = [
        ("FORECASTS", "weather.forecast"),
        ("is it raining?", "weather.forecast"),
        ("thumbnails", "img.resize"),
        ("a refund, please", "pay.back"),
        ("明天北京天气怎么样", "tianqi"),
        ("帮我翻译这句话", "fanyi"),
        ("\"wind\" AND (x* -:", "weather.forecast"),
    ];
    for (query, id) in wanted {
        assert_eq!(place.finds(query, &[])[0], id, "{query}");
    }
    let hit = &place.json(&["search", "wind"])[0];
    assert_eq!(
        (&hit["ranking"], &hit["boundary"]),
        (&json!("lexical"), &json!("Cities only."))
    );
    assert_eq!(place.finds("the zebra", &[]), json!([]));
    assert_holds(
        place.says(&["search", " "], 1) + &place.says(&["search", "wind", "--top", "0"], 1),
        &["a query must have", "top must be"],
    );
    assert_eq!(Fixture::empty().finds("wind", &[]), json!([]));
}

#[test]
fn a_sure_match_has_five_hits_and_any_other_eight() {
    let ids = Vec::from_iter((0..10).map(|number| format!("n{number}")));
    let mut skills = Vec::from_iter(
        ids.iter()
            .map(|id| (id.as_str(), "description = 'Converts files.'")),
    );
    skills[7].1 = "description = 'Converts spreadsheet files.'";
    let place = Fixture::stock(&skills);
    assert_eq!(
        place.finds("convert a spreadsheet", &[]),
        json!(["n7", "n0", "n1", "n2", "n3"])
    );
    assert_eq!(
        [&[][..], &["--top", "9"], &["--top", "1"]].map(|flags| place
            .finds("convert", flags)
            .as_array()
            .unwrap()
            .len()),
        [8, 9, 1]
    );
}

#[test]
fn what_cannot_be_called_is_left_out_and_a_skill_can_be_weighed_down() {
    let place = Fixture::stock(&["a", "b", "c", "old"].map(|id| (id, "description = 'Sorts.'")));
    place.publish("1.0.0", "exit 9", "description = 'Sorts.'", &[]);
    place.publish(
        "1.0.0",
        "cat",
        "id = guarded\ndescription = 'Sorts.'",
        &["--permission", "money"],
    );
    assert_eq!(place.finds("sort", &[]).as_array().unwrap().len(), 6);
    // It refuses every call once three different inputs have crashed it.
    let crash_thrice = || {
        for input in ["1", "2", "3"] {
            let reply = place.dispatch("test.skill", &["--input", input]);
            reply.fails("EXECUTION_CRASHED", "");
        }
    };
    crash_thrice();
    place.says(&["deprecate", "old@0.0.0"], 0);
    place.write(
        "home/config.toml",
        "skills.b.weight = 0.5\nskills.a.weight = 0",
    );
    assert_eq!(
        place.finds("sort", &["--token", &place.token("guest", "other")]),
        json!(["c", "b"])
    );
    place.write(
        "home/config.toml",
        "skills.'test.skill'.health.wait = '1ms'",
    );
    place.says(&["health", "reset", "test.skill"], 0);
    crash_thrice();
    eventually(|| place.finds("test", &[]) == json!(["test.skill"]));
}

#[test]
fn vectors_are_made_again_only_for_a_new_text_or_model() {
    let place = shop();
    let server = endpoint();
    use_endpoint(&place, &server, "one", "hunter2");
    let asked = |words: &str| server.requests().concat().matches(words).count();
    for _ in 0..2 {
        let hit = &place.json(&["search", "do I take an umbrella"])[0];
        assert_eq!(
            (&hit["skill_id"], &hit["ranking"]),
            (&json!("weather.forecast"), &json!("semantic"))
        );
    }
    place.publish(
        "1.0.0",
        "cat",
        "id = img.resize\ndescription = 'Crops a picture.'",
        &["--promote"],
    );
    assert_eq!(place.finds("my photo", &[])[0], "img.resize");
    assert_eq!([asked("Rain, wind"), asked("Crops a")], [1, 1]);
    use_endpoint(&place, &server, "two", "hunter2");
    place.finds("cash", &[]);
    assert_eq!(asked("Rain, wind"), 2);
}

#[test]
fn an_endpoint_that_fails_leaves_a_lexical_ranking_that_says_so() {
    let place = shop();
    let server = endpoint();
    use_endpoint(&place, &server, "one", "wrong-key");
    let said = place.says(&["search", "wind", "--json"], 0);
    assert_holds(
        &said,
        &[
            r#""ranking":"lexical""#,
            "the embeddings endpoint failed",
            "401",
        ],
    );
    assert!(!said.contains("wrong-key"));
    place.write(
        "q.jsonl",
        r#"{"query": "wind", "skill_id": "weather.forecast"}"#,
    );
    assert_holds(
        place.says(&["eval", "q.jsonl"], 2) + &place.says(&["search", "--setup"], 2),
        &["401"],
    );
}

#[test]
fn an_endpoints_answer_is_read_only_up_to_its_limit() {
    let place = shop();
    for (size, why) in [
        (32 << 20, "did not answer with embeddings"),
        ((32 << 20) + 1, "length limit exceeded"),
    ] {
        let server = Server::new(move |_| response("200 OK", &" ".repeat(size)));
        use_endpoint(&place, &server, "one", "key");
        assert_holds(
            place.says(&["search", "wind", "--json"], 0),
            &[r#""ranking":"lexical""#, why],
        );
    }
}

#[test]
fn a_server_searches_what_there_is_now_and_logs_it_under_the_callers_trace() {
    let place = shop();
    let trace = "0af7651916cd43dd8448eb211c80319c";
    place.offer("gale", "cat", "description = 'Warns of wind.'");
    let server = place.serve(&["skills"]);
    let finds = |query: &str, headers: &[&str]| {
        each(
            server
                .get(&format!("/search?q={query}"), headers)
                .json
                .as_array()
                .unwrap(),
            "skill_id",
        )
    };
    assert_eq!(
        finds(
            "wind+warning&top=1",
            &[&format!("traceparent: 00-{trace}-b7ad6b7169203331-01")]
        ),
        json!(["gale"])
    );
    eventually(|| {
        server
            .logged("search")
            .first()
            .is_some_and(|line| line["trace_id"] == trace && line["ranking"] == "lexical")
    });

    place.publish("1.0.0", "cat", "description = 'Counts money.'", &[]);
    assert_eq!(
        finds("money", &[&place.bearer("guest", "other")]),
        json!(["test.skill"])
    );
    place.offer("gale", "cat", "description = 'Warns of hail.'");
    eventually(|| finds("hail", &[]) == json!(["gale"]));
    assert_eq!(
        ["/search", "/search?q=a&top=x", "/search?q=a&top=101"]
            .map(|path| server.get(path, &[]).status),
        [400; 3]
    );
}

#[test]
fn eval_reports_its_figures_and_fails_on_a_regression_or_a_wrong_answer() {
    let place = shop();
    let lines = [
        json!({"query": "wind", "skill_id": "weather:forecast", "input": {"a": 1, "b": 2}, "expected": {"a": 1}}),
        json!({"query": "pictures", "skill_id": "img.resize", "mode": "mine"}),
        json!({"query": "scales pictures of money", "skill_id": "pay.back"}),
        json!({"query": "zebra", "skill_id": "fanyi"}),
    ];
    let text = lines.map(|line| line.to_string()).join("\r\n\r\n");
    place.write("q.jsonl", format!("\u{feff}{text}"));
    let report = place.json(&["eval", "q.jsonl", "--save", "run.json"]);
    assert_eq!(
        json!([
            report["recall_at_1"],
            report["recall_at_5"],
            report["ndcg_at_5"],
            report["calls"]
        ]),
        json!([0.5, 0.75, 0.6577, 1])
    );
    assert_eq!(
        report["confusions"],
        json!([{"skill_id": "pay.back", "taken_for": "img.resize", "count": 1}])
    );
    place.says(&["eval", "q.jsonl", "--baseline", "run.json"], 0);

    place.write("home/config.toml", "skills.'img.resize'.weight = 0");
    assert_holds(
        place.says(
            &[
                "eval",
                "q.jsonl",
                "--baseline",
                "run.json",
                "--save",
                "run.json",
            ],
            1,
        ),
        &["recall@5 fell from 0.75 to 0.5"],
    );
    place.says(&["eval", "q.jsonl", "--baseline", "run.json"], 1);
    place.says(
        &[
            "eval",
            "q.jsonl",
            "--baseline",
            "run.json",
            "--tolerance",
            "0.3",
        ],
        0,
    );

    let slips = [
        (
            r#""expected":{"a":1}"#,
            r#""expected":{"a":2}"#,
            1,
            "q.jsonl:1: payload/a",
        ),
        ("expected", "expectd", 2, "q.jsonl:1: unknown key"),
        (
            r#""query":"zebra","#,
            "",
            2,
            "q.jsonl:7: missing field `query`",
        ),
    ];
    for (right, wrong, exit, words) in slips {
        place.write("q.jsonl", text.replace(right, wrong));
        assert_holds(place.says(&["eval", "q.jsonl"], exit), &[words]);
    }
}

#[test]
#[cfg(feature = "model")]
fn a_model_that_cannot_be_set_up_is_named_and_changes_nothing() {
    let place = shop();
    let hub = Server::new(|_| response("200 OK", r#"{"model_type": "mpnet"}"#));
    let set_up = |source: &str| {
        let output = place
            .sandbox(&["search", "--setup", source])
            .env("HF_ENDPOINT", format!("http://{}", hub.address()))
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(2));
        String::from_utf8(output.stderr).unwrap()
    };
    assert_holds(
        set_up("some/model") + &set_up("./skill") + &set_up("a/b/c"),
        &[
            "model_type is \"mpnet\"",
            "it has no config.json",
            "neither a folder nor",
        ],
    );
    assert_eq!(
        (
            hub.requests().len(),
            &place.json(&["search", "wind"])[0]["ranking"]
        ),
        (1, &json!("lexical"))
    );
    assert_holds(
        place.says(
            &[
                "search",
                "--setup",
                "./skill",
                "--token",
                &place.token("guest", "other"),
            ],
            1,
        ),
        &["PERMISSION_DENIED"],
    );
}

#[test]
fn an_id_is_found_by_its_smallest_words() {
    let place = Fixture::stock(&[("light.on", ""), ("light.off", ""), ("hello", "")]);
    assert_eq!(
        ["turn the light on", "light off", "hello"].map(|query| place.finds(query, &[])[0].take()),
        ["light.on", "light.off", "hello"]
    );
}

#[test]
fn a_text_that_an_endpoint_refuses_spoils_no_other() {
    let place = shop();
    let hub = endpoint();
    place.publish("1.0.0", "cat", "description = 'poison'", &[]);
    use_endpoint(&place, &hub, "one", "hunter2");
    let server = place.serve(&[]);
    let rankings = ["umbrella", "poison", "umbrella"]
        .map(|query| server.get(&format!("/search?q={query}"), &[]).json[0]["ranking"].take());
    assert_eq!(rankings, ["semantic", "lexical", "semantic"]);
}

#[test]
fn a_skill_whose_text_is_refused_is_found_by_its_words() {
    let place = shop();
    let hub = endpoint();
    place.publish("1.0.0", "cat", "description = 'poison for wombats'", &[]);
    use_endpoint(&place, &hub, "one", "hunter2");
    let hit = &place.json(&["search", "wombat"])[0];
    assert_eq!(
        json!([hit["skill_id"], hit["ranking"], hit["score"]]),
        json!(["test.skill", "semantic", 1.0])
    );
}

/// A shop with an endpoint whose vectors have so many dimensions. With none, it refuses everything.
fn shop_with_a_fickle_endpoint() -> (Fixture, Server, Arc<AtomicUsize>) {
    let place = shop();
    let dimensions = Arc::new(AtomicUsize::new(2));
    let now = Arc::clone(&dimensions);
    let hub = Server::new(move |request| {
        let vector = vec![1.0; now.load(Ordering::SeqCst)];
        if vector.is_empty() {
            return response("400 Bad Request", "");
        }
        let body: Value = request.split_once("\r\n\r\n").unwrap().1.parse().unwrap();
        let data = vec![json!({"embedding": vector}); body["input"].as_array().unwrap().len()];
        response("200 OK", &json!({"data": data}).to_string())
    });
    use_endpoint(&place, &hub, "one", "hunter2");
    (place, hub, dimensions)
}

#[test]
fn a_text_is_sent_again_if_the_endpoint_was_refusing_everything() {
    let (place, hub, dimensions) = shop_with_a_fickle_endpoint();
    place.finds("wind", &[]);
    place.publish("1.0.0", "cat", "description = 'Feeds wombats.'", &[]);
    for now in [0, 2] {
        dimensions.store(now, Ordering::SeqCst);
        place.finds("wind", &[]);
    }
    assert_eq!(hub.requests().concat().matches("Feeds wombats").count(), 2);
}

#[test]
fn setting_up_again_reaches_a_running_server() {
    let (place, _hub, dimensions) = shop_with_a_fickle_endpoint();
    let server = place.serve(&[]);
    let ranking = || server.get("/search?q=wind", &[]).json[0]["ranking"].take();
    assert_eq!(ranking(), "semantic");
    dimensions.store(3, Ordering::SeqCst);
    assert_eq!(ranking(), "lexical");
    place.says(&["search", "--setup"], 0);
    assert_eq!(ranking(), "semantic");
}
