use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::base::json::Json;

fn refusal(schema: Value) -> String {
    Schema::new(schema).err().expect("the schema is refused")
}

fn problems(schema: Value, document: Value) -> Vec<String> {
    let problems = Schema::new(schema)
        .unwrap()
        .check(&Json::new(document))
        .err()
        .unwrap_or_default();
    problems.iter().map(Problem::to_string).collect()
}

fn filled(schema: Value, document: &str) -> Result<String, Problem> {
    let mut document = Json::parse(document.as_bytes(), 100_000).unwrap();
    Schema::new(schema).unwrap().fill_defaults(&mut document)?;
    Ok(document.to_string())
}

/// `$defs` "0" to "count", each made from a reference to the next.
fn chain(count: usize, link: impl Fn(Value) -> Value) -> Value {
    let links = (0..count).map(|n| {
        (
            n.to_string(),
            link(json!({"$ref": format!("#/$defs/{}", n + 1)})),
        )
    });
    let defs: serde_json::Map<_, _> = links
        .chain([(count.to_string(), json!({"type": "string"}))])
        .collect();
    json!({"$defs": defs, "$ref": "#/$defs/0"})
}

fn nested(depth: usize, innermost: Value, wrap: impl Fn(Value) -> Value) -> Value {
    (0..depth).fold(innermost, |inner, _| wrap(inner))
}

#[test]
fn a_schema_that_loops_is_refused() {
    assert!(refusal(json!({"$ref": "#"})).starts_with("loops"));
    let pair =
        json!({"a": {"allOf": [{"$ref": "#/$defs/b"}]}, "b": {"not": {"$ref": "#/$defs/a"}}});
    assert!(
        refusal(json!({"$defs": pair, "properties": {"x": {"$ref": "#/$defs/a"}}}))
            .starts_with("loops")
    );
    assert!(refusal(json!({"$anchor": "top", "anyOf": [{"$ref": "#top"}]})).starts_with("loops"));
    assert!(
        refusal(json!({"$dynamicAnchor": "d", "if": {"$dynamicRef": "#d"}})).starts_with("loops")
    );
    assert!(
        refusal(json!({"$id": "http://a.test/s", "$ref": "http://a.test/s"})).starts_with("loops")
    );
}

#[test]
fn a_schema_that_explodes_is_refused() {
    assert!(refusal(chain(20, |next| json!({"anyOf": [next, next]}))).starts_with("explodes"));
    assert!(refusal(chain(5000, |next| next)).contains("chain"));
    assert!(refusal(json!({"pattern": "((a{100}){100}){100}"})).contains("states"));
    assert!(refusal(json!({"patternProperties": {r"\p{L}{5000}": {}}})).contains("states"));
    assert!(refusal(json!({"pattern": "^(?:(?=(?:(?=a*$)a)*$)a)*$"})).contains("explodes"));
    assert!(refusal(json!({"pattern": "("})).contains("not a regular expression"));
}

#[test]
fn a_long_chain_through_properties_needs_no_deep_stack() {
    let schema = chain(5000, |next| json!({"properties": {"a": next}}));
    assert_eq!(problems(schema, json!({"a": {"a": 1}})), [""; 0]);
}

#[test]
fn a_reference_never_leaves_the_schema() {
    for target in [
        "file:///etc/passwd",
        "other.json",
        "../x.json",
        "http://127.0.0.1:9/s.json",
    ] {
        assert!(
            refusal(json!({"$ref": target})).contains("within its own schema"),
            "{target}"
        );
    }
    assert!(refusal(json!({"$ref": "#/nowhere"})).contains("bad $ref"));
    assert!(refusal(json!({"$schema": "http://127.0.0.1:9/meta"})).contains("unknown $schema"));
}

#[test]
fn recursive_schemas_work_to_the_full_depth() {
    let branch =
        |op| json!({"type": "object", "properties": {"op": {"const": op}, "arg": {"$ref": "#"}}});
    let schema =
        json!({"oneOf": [{"type": "number"}, branch("neg"), branch("abs"), branch("sqrt")]});
    let deep = |innermost| nested(99, innermost, |inner| json!({"op": "neg", "arg": inner}));
    assert_eq!(problems(schema.clone(), deep(json!(1))), [""; 0]);
    assert!(problems(schema, deep(json!("x")))[0].contains("does not match"));
}

#[test]
fn a_document_that_would_take_too_long_is_refused() {
    let too_long = |schema, document| problems(schema, document)[0].contains("too long");
    assert!(too_long(
        json!({"pattern": r"^(a*)*\1b$"}),
        json!("a".repeat(40))
    ));
    assert!(too_long(
        json!({"pattern": "[ab]*a[ab]{9000}c"}),
        json!("ab".repeat(100_000))
    ));
    assert!(too_long(
        json!({"pattern": "^(?:(?=a*$)a)*$"}),
        json!("a".repeat(100_000))
    ));
    let twice = json!({"items": {"$ref": "#"}});
    let schema = json!({"anyOf": [twice, twice], "unevaluatedItems": false});
    assert!(too_long(
        schema,
        nested(60, json!(1), |inner| json!([inner]))
    ));
    let wide = json!({"items": {"enum": (0..20_000).collect::<Vec<_>>()}});
    assert!(too_long(wide, json!(vec![-1; 20_000])));
}

#[test]
fn a_pattern_that_explodes_elsewhere_is_simply_matched() {
    let found = problems(
        json!({"pattern": "^(a+)+$"}),
        json!(format!("{}!", "a".repeat(10_000))),
    );
    assert!(found[0].contains("does not match"), "{found:?}");
}

#[test]
fn each_bad_field_is_listed_with_near_misses() {
    let user = json!({
        "properties": {"user_id": {}, "age": {"type": "integer"}, "email": {"format": "email"}},
        "required": ["user_id"],
        "additionalProperties": false,
    });
    let schema = json!({"$defs": {"user": user}, "properties": {"users": {"items": {"$ref": "#/$defs/user"}}}});
    let mut found = problems(
        schema,
        json!({"users": [{"userId": 1, "age": "3", "email": "x"}]}),
    );
    found.sort();
    let wanted = [
        r#"users/0/age: "3" is not of type "integer""#,
        r#"users/0/email: "x" is not a "email""#,
        r#"users/0/userId: is not a known field; did you mean "user_id"?"#,
        r#"users/0/user_id: is required; found "userId", did you mean "user_id"?"#,
    ];
    assert_eq!(found, wanted);
}

#[test]
fn a_large_document_still_gets_its_first_error() {
    let found = problems(
        json!({"items": {"type": "string"}}),
        json!(vec![1; 300_000]),
    );
    assert_eq!(found, [r#"0: 1 is not of type "string""#]);
}

#[test]
fn errors_that_would_fill_memory_are_not_all_collected() {
    let long = "k".repeat(900_000);
    let long_path = json!({"additionalProperties": {"items": {"type": "string"}}});
    assert_eq!(problems(long_path, json!({&long: vec![0; 400]})).len(), 1);
    let long_quote = json!({"items": {"not": {"description": long}}});
    assert_eq!(problems(long_quote, json!(vec![0; 400])).len(), 1);
    let many_copies = json!({"anyOf": vec![json!({"type": "null"}); 400]});
    assert!(problems(many_copies, json!(long))[0].contains("not valid under any"));
    let many_branches = json!({"items": {"anyOf": vec![json!({"type": "null"}); 400]}});
    assert!(problems(many_branches, json!(vec![0; 400]))[0].contains("too large to say where"));
}

#[test]
fn a_large_document_of_small_containers_is_checked_with_a_small_cache() {
    let tree = json!({"type": "array", "items": {"$ref": "#"}});
    let mut document = json!(vec![json!([[[]], []]); 5000]);
    assert_eq!(problems(tree.clone(), document.clone()), [""; 0]);
    let schema = Schema::new(tree.clone()).unwrap();
    let parsed = Json::new(document.clone());
    let instance = cost::admit(&schema.graph, &parsed, cost::BUDGET).unwrap();
    assert!(instance.is_cached() && instance.min_cached > "[[[]],[]]".len());
    document[4000][0][0] = json!(1);
    assert_eq!(
        problems(tree, document),
        [r#"4000/0/0: 1 is not of type "array""#]
    );
}

#[test]
fn a_repeated_item_is_found_however_far_from_its_twin() {
    let mut items = Vec::from_iter((0..5000).map(|number| json!(number)));
    let schema = json!({"uniqueItems": true});
    assert_eq!(problems(schema.clone(), json!(items)), [""; 0]);
    items.push(json!(7.0));
    assert_eq!(problems(schema, json!(items)).len(), 1);
}

/// Few and small values, so that equal ones are often drawn.
fn small_document() -> impl Strategy<Value = String> {
    let scalar = r#"null|true|false|-?(0|1|10)(\.0|\.1)?(e1|E-1)?|"(a|\\u0061|\\n|1)""#;
    scalar.prop_recursive(2, 8, 3, |inner| {
        let object = |fields: Vec<String>| format!("{{{}}}", fields.join(","));
        let fields = prop::collection::btree_map("[ab]", inner.clone(), 0..3)
            .prop_map(|fields| Vec::from_iter(fields.iter().map(|(k, v)| format!("{k:?}:{v}"))));
        prop_oneof![
            prop::collection::vec(inner, 0..3).prop_map(|items| format!("[{}]", items.join(","))),
            fields.prop_shuffle().prop_map(object),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 150, ..Default::default() })]

    #[test]
    fn a_document_gets_the_verdict_that_its_tree_would(texts in prop::collection::vec(small_document(), 6)) {
        let tree = |text: &String| text.parse::<Value>().unwrap();
        let schemas = [
            json!({"const": tree(&texts[0])}),
            json!({"enum": Vec::from_iter(texts[..3].iter().map(tree))}),
            json!({"uniqueItems": true}),
            json!({"type": ["integer", "array", "object"], "items": {"$ref": "#"}, "maxItems": 2, "minProperties": 1}),
            json!({"propertyNames": {"const": "a"}, "required": ["a"], "properties": {"a": {"maxLength": 0, "minimum": 1}}}),
        ];
        let pairs = texts.iter().flat_map(|one| texts.iter().map(move |other| format!("[{one},{other}]")));
        let documents = Vec::from_iter(pairs.chain(texts.iter().cloned()));
        for schema in schemas {
            let on_trees = jsonschema::validator_for(&schema).unwrap();
            let ours = Schema::new(schema).unwrap();
            for text in &documents {
                let document = Json::parse(text.as_bytes(), 1000).unwrap();
                prop_assert_eq!(ours.check(&document).is_ok(), on_trees.is_valid(&tree(text)), "{} {}", ours.written, text);
            }
        }
    }
}

#[test]
fn everyday_look_around_works() {
    let email = json!({"items": {"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"}});
    assert_eq!(
        problems(email.clone(), json!(vec!["a.b@c.de"; 20_000])),
        [""; 0]
    );
    assert_eq!(problems(email, json!(["a..b@c.de"])).len(), 1);
    let without = json!({"items": {"pattern": "^((?!secret).)*$"}});
    assert_eq!(
        problems(without, json!(["x".repeat(1000), "a secret"])).len(),
        1
    );
}

#[test]
fn draft_07_keeps_its_own_meaning() {
    let schema = json!({"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"format": "date"}]});
    assert_eq!(
        problems(schema.clone(), json!(["2024-02-29", "x"])),
        [""; 0]
    );
    assert_eq!(problems(schema, json!(["2023-02-29"])).len(), 1);
}

#[test]
fn defaults_are_filled_where_they_are_sure_to_hold() {
    let schema = json!({
        "$defs": {"unit": {"default": "metric"}},
        "allOf": [{"properties": {"unit": {"$ref": "#/$defs/unit"}}}],
        "anyOf": [{"properties": {"maybe": {"default": 1}}}],
        "properties": {
            "given": {"default": 1},
            "note": {"type": "string", "default": null},
            "options": {"default": {}, "properties": {"fast": {"default": true}}},
            "rows": {"items": {"properties": {"n": {"default": 0}}}},
        },
    });
    let wanted = r#"{"given":1E2,"rows":[{"n":0}],"options":{"fast":true},"unit":"metric"}"#;
    assert_eq!(
        filled(schema, r#"{"given": 1E2, "rows": [{}]}"#).unwrap(),
        wanted
    );
}

#[test]
fn defaults_cannot_grow_a_document_without_end() {
    assert!(
        filled(
            json!({"properties": {"next": {"$ref": "#", "default": {}}}}),
            "{}"
        )
        .is_err()
    );
    let schema = json!({"items": {"properties": {"a": {"default": "x".repeat(100_000)}}}});
    assert!(filled(schema, &json!(vec![json!({}); 10_000]).to_string()).is_err());
}
