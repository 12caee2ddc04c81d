use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use super::{Listed, MAX_BRIEF, Side};
use crate::base::json::Json;
use crate::schema::Schema;

const NAMES: &[&str] = &["a", "b", "$f"];

fn document() -> impl Strategy<Value = Value> {
    let leaves = [
        json!(null),
        json!(1),
        json!(2),
        json!(2.5),
        json!("a"),
        json!("bb"),
    ];
    select(leaves.to_vec()).prop_recursive(2, 8, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            btree_map(select(NAMES), inner, 0..3).prop_map(|fields| json!(fields)),
        ]
    })
}

fn schema() -> impl Strategy<Value = Value> {
    let Value::Array(leaves) = json!([
        {}, {"type": "string"}, {"type": "integer"}, {"type": ["array", "null"]}, {"type": "object"},
        {"nullable": true}, {"enum": [1, "a", {}]}, {"const": 2}, {"minimum": 2}, {"maxLength": 1},
        {"minimum": 1, "exclusiveMinimum": true}, {"exclusiveMaximum": 2}, {"pattern": "^a"}, {"pattern": "(?i)B"},
        {"required": ["a"]}, {"required": ["$f"]}, {"additionalProperties": false}, {"minItems": 1},
        {"unevaluatedProperties": false}, {"properties": {"b": false}}, {"$ref": "#/definitions/x"},
        {"properties": {"a": {"$ref": "#"}}}, {"id": "http://a.test/s"}, {"$id": "http://a.test/s"},
    ]) else {
        unreachable!()
    };
    select(leaves).prop_recursive(3, 12, 3, |inner| {
        let one = [
            "items",
            "additionalProperties",
            "not",
            "contains",
            "if",
            "then",
        ];
        let many = ["allOf", "anyOf", "oneOf", "prefixItems", "items"];
        let part = prop_oneof![
            inner.clone(),
            (select(one.to_vec()), inner.clone()).prop_map(|(key, inner)| json!({key: inner})),
            (select(many.to_vec()), vec(inner.clone(), 1..3))
                .prop_map(|(key, all)| json!({key: all})),
            btree_map(select(NAMES), inner.clone(), 1..3)
                .prop_map(|all| json!({"properties": all})),
            inner.prop_map(|inner| json!({"patternProperties": {"^b": inner}})),
        ];
        vec(part, 1..4).prop_map(|parts| {
            let keywords = parts
                .iter()
                .flat_map(|part| part.as_object().unwrap().clone());
            keywords.collect()
        })
    })
}

/// Asserts what clients demand of each subschema.
fn assert_portable(schema: &Value) {
    let allowed = "$defs $ref additionalProperties allOf anyOf const description enum exclusiveMaximum items maxLength \
        minItems minimum pattern properties required type";
    for (keyword, value) in schema.as_object().unwrap() {
        assert!(
            allowed.split_whitespace().any(|known| known == keyword),
            "{schema}"
        );
        match (keyword.as_str(), value) {
            ("properties" | "$defs", Value::Object(all)) => all.values().for_each(assert_portable),
            ("allOf" | "anyOf", Value::Array(all)) => all.iter().for_each(assert_portable),
            ("additionalProperties", Value::Bool(_)) => {}
            ("items" | "additionalProperties", _) => assert_portable(value),
            ("type", _) if value.to_string().contains("array") => {
                assert!(schema["items"].is_object())
            }
            _ => {}
        }
    }
}

#[test]
fn a_listed_schema_is_portable_and_accepts_all_that_the_original_does() {
    let drafts = vec![
        "http://json-schema.org/draft-04/schema#",
        "http://json-schema.org/draft-07/schema#",
        "https://json-schema.org/draft/2019-09/schema",
        "https://json-schema.org/draft/2020-12/schema#",
    ];
    let object = btree_map(select(NAMES), document(), 0..4).prop_map(|fields| json!(fields));
    let cases = (
        select(drafts),
        schema(),
        schema(),
        vec(prop_oneof![object, document()], 20),
    );
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        cases: 500,
        failure_persistence: None,
        ..Config::default()
    };
    let accepted = std::cell::Cell::new(0);
    let refused = std::cell::Cell::new(0);
    let run = TestRunner::new(config).run(&cases, |(draft, mut written, x, documents)| {
        written["$schema"] = draft.into();
        written["definitions"] = json!({"x": x});
        let Ok(original) = Schema::new(written.clone()) else {
            return Ok(());
        };
        let [input, output, wrapped] = [
            Listed::of_object(&written, Side::Input),
            Listed::of_object(&written, Side::Output),
            Listed::of_argument(&written, "input"),
        ]
        .map(|Listed { schema, .. }| {
            assert_portable(&schema);
            assert!(schema["type"] == "object" && schema["properties"].is_object());
            assert!(
                ["anyOf", "allOf", "enum", "$ref"]
                    .iter()
                    .all(|key| schema.get(key).is_none())
            );
            Schema::new(schema).unwrap()
        });
        prop_assert!(input.written["properties"].get("$f").is_none());
        let accepts =
            |schema: &Schema, value: &Value| schema.check(&Json::new(value.clone())).is_ok();
        for document in &documents {
            let is_listed = accepts(&wrapped, &json!({"input": document}));
            if accepts(&original, document) {
                accepted.set(accepted.get() + 1);
                prop_assert!(is_listed, "{}", wrapped.written);
                for listed in [&input, &output] {
                    prop_assert!(
                        !document.is_object() || accepts(listed, document),
                        "{}",
                        listed.written
                    );
                }
            } else if !is_listed {
                refused.set(refused.get() + 1);
            }
        }
        Ok(())
    });
    run.unwrap();
    assert!(
        accepted.get() > 1000 && refused.get() > 200,
        "{accepted:?} {refused:?}"
    );
}

#[test]
fn the_fields_of_alternatives_come_up_to_the_top() {
    let case = |kind: &str, field: &str| {
        let properties = json!({"kind": {"const": kind}, field: {"type": "string"}});
        json!({"properties": properties, "required": ["kind", field], "additionalProperties": false})
    };
    let written = json!({"oneOf": [case("a", "id"), case("b", "name")]});
    let listed = Listed::of_object(&written, Side::Input);
    let kind = json!({"anyOf": [{"const": "a"}, {"const": "b"}]});
    let properties = json!({"kind": kind, "id": {"type": "string"}, "name": {"type": "string"}});
    assert_eq!(
        listed.schema,
        json!({"type": "object", "properties": properties, "required": ["kind"]})
    );
    assert_eq!(Value::from(listed.other_rules), written);
}

#[test]
fn a_pattern_that_clients_cannot_read_is_told_in_words() {
    let listed = |pattern| {
        let written = json!({"type": "string", "pattern": pattern});
        Listed::of_argument(&written, "a").schema["properties"]["a"].take()
    };
    let plain = r"^[A-Z\-]{2,3}(?:\.\d+?)?(a|b)*$";
    assert_eq!(listed(plain)["pattern"], plain);
    for pattern in [
        "(?i)a",
        r"a\z",
        "[[:alpha:]]",
        r"\-",
        r"\p{L}",
        "a++",
        "(?=a)",
    ] {
        let rule = format!("It must also meet: {}", json!({"pattern": pattern}));
        assert_eq!(
            listed(pattern),
            json!({"type": "string", "description": rule})
        );
    }
}

#[test]
fn a_large_schema_keeps_its_first_level() {
    let inner = json!({"description": "x".repeat(MAX_BRIEF)});
    let written = json!({"properties": {"a": {"type": "array", "items": inner}}});
    let listed = Listed::of_object(&written, Side::Input);
    assert!(listed.is_cut);
    assert_eq!(
        listed.schema["properties"],
        json!({"a": {"type": "array", "items": {}}})
    );
}
