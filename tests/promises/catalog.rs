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
