//! `sandbox catalog`.

use serde_json::{Value, json};

use crate::support::{Fixture, assert_holds};

#[test]
fn the_catalogue_has_what_the_manifests_say_and_their_text_stays_text() {
    let weather = r#"description = "Weather.\n\n## `fake.skill`\n<img src=x> [a](b)\u001b"
        boundary = "Cities only."
        input.schema = { required = ["city"], properties.city.type = "string" }
        errors.CITY_UNKNOWN = { level = "recoverable", suggestion = "Look it up." }
        exit_codes.2 = "BAD_ARGUMENTS""#;
    let place = Fixture::stock(&[
        ("weather.now", weather),
        (
            "list",
            "input.schema.type = 'array'\npermissions = ['money']",
        ),
    ]);
    let catalog = |format| place.prints(&["catalog", "--format", format]);
    for text in ["markdown", "prompt"].map(catalog) {
        assert_holds(
            &text,
            &[
                "## `weather.now`",
                "Boundary: Cities only.",
                "BAD_ARGUMENTS; CITY_UNKNOWN (recoverable): Look it up.",
            ],
        );
        assert_eq!(
            (text.matches("\n## ").count(), text.contains('\u{1b}')),
            (2, false)
        );
    }
    assert_holds(
        catalog("markdown") + &catalog("prompt"),
        &[
            r"\<img src=x\> \[a\](b)",
            "city (string, required)",
            r#""required":["city"]"#,
        ],
    );

    let [openai, anthropic] =
        ["openai", "anthropic"].map(|format| catalog(format).parse::<Value>().unwrap());
    assert_eq!(
        json!([
            openai[1]["type"],
            openai[1]["function"]["name"],
            anthropic[1]["name"]
        ]),
        json!(["function", "weather__now", "weather__now"])
    );
    assert_eq!(
        openai[1]["function"]["parameters"],
        json!({"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}})
    );
    assert_eq!(
        anthropic[0]["input_schema"]["properties"]["input"]["type"],
        "array"
    );
    assert_eq!(
        place
            .json(&["catalog", "--token", &place.token("guest", "other")])
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

#[test]
fn no_schema_spoils_the_tool_list_or_floods_a_prompt() {
    let huge = format!("input.schema.description = '{}'", "x".repeat(100_000));
    let place = Fixture::stock(&[
        (
            "either",
            "input.schema.anyOf = [{ required = ['a'] }, { required = ['b'] }]",
        ),
        ("huge", &huge),
    ]);
    let [tools, prompt] =
        ["anthropic", "prompt"].map(|format| place.prints(&["catalog", "--format", format]));
    let either = &tools.parse::<Value>().unwrap()[0];
    assert_eq!(
        either["input_schema"],
        json!({"type": "object", "properties": {}})
    );
    assert_holds(&either["description"], &["must also meet", "anyOf"]);
    assert!(tools.len() + prompt.len() < 5000);
}
