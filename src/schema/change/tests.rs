use serde_json::{Value, json};

use super::*;

fn between(side: Side, old: &Value, new: &Value) -> String {
    let [old, new] = [old, new].map(|schema| Schema::new(schema.clone()).unwrap());
    breaking_changes(side, Some(&old), Some(&new)).join("; ")
}

#[test]
fn narrowing_breaks_an_input_and_widening_an_output() {
    let tree = |leaf: &str| json!({"type": "object", "properties": {"next": {"$ref": "#/properties/a"}, "v": {"type": leaf}}});
    let optional = |inner: Value| json!({"anyOf": [inner, {"type": "null"}]});
    let wide_and_narrow = [
        (
            json!({"type": "number"}),
            json!({"type": "integer"}),
            "type number",
        ),
        (
            json!({"type": ["string", "null"]}),
            json!({"type": "string"}),
            "type null",
        ),
        (
            json!({"enum": ["x", "y"]}),
            json!({"const": "x"}),
            "\"const\"",
        ),
        (
            json!({"type": "string"}),
            json!({"enum": ["x"]}),
            "\"enum\"",
        ),
        (json!({"maximum": 9}), json!({"maximum": 5}), "\"maximum\""),
        (
            json!({"minLength": 1}),
            json!({"minLength": 2}),
            "\"minLength\"",
        ),
        (
            json!({"minimum": 0}),
            json!({"exclusiveMinimum": 0}),
            "\"exclusiveMinimum\"",
        ),
        (json!({}), json!({"pattern": "^a"}), "\"pattern\""),
        (
            json!({"items": {"type": "number"}}),
            json!({"items": {"type": "integer"}}),
            "\"a[]\"",
        ),
        (
            optional(json!({"type": "string"})),
            optional(json!({"type": "string", "maxLength": 3})),
            "\"maxLength\"",
        ),
        (
            optional(json!({"type": "string"})),
            json!({"type": "string"}),
            "type null",
        ),
        (
            json!({"properties": {"b": {}}}),
            json!({"properties": {"b": {}}, "required": ["b"]}),
            "\"a.b\"",
        ),
        (tree("number"), tree("integer"), "\"a.v\""),
        (
            json!({"multipleOf": 0.01}),
            json!({"multipleOf": 0.1}),
            "\"multipleOf\"",
        ),
        (
            json!({"type": "string", "maxLength": 9}),
            json!({"enum": ["x"]}),
            "\"enum\"",
        ),
        (
            json!({"minItems": 0}),
            json!({"contains": {"const": 1}}),
            "\"contains\"",
        ),
        (
            json!({"oneOf": [{"const": 1}, {"const": 2}, {"const": 3}]}),
            json!({"enum": [2, 1]}),
            "\"enum\"",
        ),
    ];
    for (wide, narrow, words) in wide_and_narrow {
        let [wide, narrow] = [wide, narrow].map(|field| json!({"properties": {"a": field}}));
        for (side, old, new) in [
            (Side::Input, &wide, &narrow),
            (Side::Output, &narrow, &wide),
        ] {
            let found = between(side, old, new);
            assert!(found.contains(words), "{old} to {new}: {found}");
            assert_eq!(between(side, new, old), "", "{new} to {old}");
        }
    }
}

#[test]
fn fields_may_come_and_may_not_go() {
    let one = json!({"properties": {"a": {}}, "additionalProperties": false});
    let two = json!({"properties": {"a": {}, "b": {"$ref": "#/$defs/b"}}, "required": ["b"], "additionalProperties": false, "$defs": {"b": {"default": 1}}});
    assert_eq!(
        [
            between(Side::Input, &one, &two),
            between(Side::Output, &one, &two)
        ],
        ["", ""]
    );
    assert_eq!(
        between(Side::Input, &two, &one),
        "the input's \"b\" is no longer taken"
    );
    assert_eq!(
        between(Side::Output, &two, &one),
        "the output's \"b\" is dropped"
    );
}

#[test]
fn a_new_field_must_fit_what_was_said_of_unnamed_ones() {
    let map = json!({"additionalProperties": {"type": "string"}});
    let named = json!({"additionalProperties": {"type": "string"}, "properties": {"n": {"type": "integer"}}});
    assert!(
        [Side::Input, Side::Output]
            .iter()
            .all(|side| between(*side, &map, &named).contains("\"n\""))
    );
    assert!(
        between(Side::Output, &named, &json!({"properties": {"n": false}})).contains("is dropped")
    );
}

#[test]
fn a_long_list_of_alternatives_is_compared_within_the_bound() {
    let list = |title: &str| json!({"title": title, "oneOf": Value::from_iter((0..2000).map(|number| json!({"const": number})))});
    assert_eq!(between(Side::Input, &list("old"), &list("new")), "");
}

#[test]
fn schemas_made_to_take_for_ever_count_as_a_break() {
    let doubling = |title: &str| {
        let next = |level: usize| json!({"$ref": format!("#/$defs/{}", level + 1)});
        let levels = (0..40).map(|level| {
            (
                level.to_string(),
                json!({"properties": {"a": next(level), "b": next(level)}}),
            )
        });
        json!({"title": title, "$ref": "#/$defs/0", "$defs": Value::from_iter(levels.chain([("40".into(), json!({}))]))})
    };
    assert!(between(Side::Input, &doubling("old"), &doubling("new")).contains("too intricate"));
}
