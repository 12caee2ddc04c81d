//! Search with real embedding models.

use serde_json::json;

use crate::support::{Fixture, assert_holds};

fn shop() -> Fixture {
    let others = [
        "Sorts lines.",
        "Unpacks archives.",
        "Checks spelling.",
        "Draws charts.",
        "Sends faxes.",
        "Rolls dice.",
    ];
    let others = Vec::from_iter(
        (0..)
            .zip(others)
            .map(|(number, words)| (format!("other{number}"), format!("description = '{words}'"))),
    );
    let mut skills = vec![
        ("sky", "description = 'The weather forecast for a city.'"),
        ("pix", "description = 'Scales an image down.'"),
        ("till", "description = 'Refunds a payment.'"),
    ];
    skills.extend(others.iter().map(|(id, rest)| (id.as_str(), rest.as_str())));
    Fixture::stock(&skills)
}

#[test]
#[ignore = "downloads 90 MB from Hugging Face"]
fn the_default_model_finds_by_meaning_and_can_be_taken_from_a_folder() {
    let place = shop();
    let queries = [
        ("do I need an umbrella tomorrow", "sky"),
        ("make my photo smaller", "pix"),
        ("I want my money back", "till"),
    ];
    assert_eq!(
        queries.map(|(query, _)| place.finds(query, &[])),
        [(); 3].map(|()| json!([]))
    );
    assert_holds(
        place.says(&["search", "--setup"], 0),
        &["all-MiniLM-L6-v2", "9 skills"],
    );
    for (query, id) in queries {
        assert_eq!(place.finds(query, &[])[0], id);
    }
    assert_eq!(
        ["the forecast for my city", "who won in 1966"].map(|query| place
            .finds(query, &[])
            .as_array()
            .unwrap()
            .len()),
        [5, 8]
    );

    // A store's vectors are compared with new ones, so a text's vector must never change. These are PyTorch's.
    let model = sandbox_model::Model::load(&place.path("home/model")).unwrap();
    let vector = &model.embed_queries(&[queries[0].0]).unwrap()[0];
    assert_eq!(vector.len(), 384);
    for (got, wanted) in vector.iter().zip([0.34423, 0.47819, 0.51566, 0.3571]) {
        assert!((got - wanted).abs() < 1e-4, "{got} is not {wanted}");
    }

    let other = shop();
    other.says(&["search", "--setup", &place.text_path("home/model")], 0);
    std::fs::write(place.path("home/model/model.safetensors"), "cut short").unwrap();
    other.says(&["search", "--setup", &place.text_path("home/model")], 2);
    assert_eq!(
        other.serve(&[]).get("/search?q=umbrella", &[]).json[0]["skill_id"],
        "sky"
    );
    assert_holds(
        place.says(&["search", "forecast"], 0),
        &["the ranking is lexical"],
    );
}

#[test]
#[ignore = "downloads 480 MB from Hugging Face"]
fn the_multilingual_model_finds_across_languages() {
    let place = shop();
    place.says(
        &["search", "--setup", "paraphrase-multilingual-MiniLM-L12-v2"],
        0,
    );
    let server = place.serve(&[]);
    for (query, id) in [
        ("明天会下雨吗", "sky"),
        ("Ich will mein Geld zurück", "till"),
    ] {
        let query =
            percent_encoding::utf8_percent_encode(query, percent_encoding::NON_ALPHANUMERIC);
        assert_eq!(
            server.get(&format!("/search?q={query}"), &[]).json[0]["skill_id"],
            id
        );
    }
}
