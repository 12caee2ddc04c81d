//! From text to the terms that a lexical search matches.

use std::collections::HashSet;
use std::sync::LazyLock;

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;

/// The words of grammar, and those with which people ask for anything at all.
const STOP_WORDS: &str = "a about above after again all also am an and any are as at be because been before being below \
    between both but by can could d did do does doing don down during each few for from further had has have having he her \
    here hers him his how i if in into is it its itself just ll m may me might more most must my myself no nor not of off \
    on once only or other our ours out over own re s same shall she should so some such t than that the their theirs them \
    then there these they this those through to too under until up us ve very was we were what when where which while who \
    whom why will with would you your yours \
    assist find get give hello help hey hi know let like looking need please provide show tell thank thanks want \
    的 了 是 在 和 与 或 我 你 他 她 它 们 这 那 吗 呢 吧 啊 请 帮 把 给 想 要 个 一 下 么 什 怎";
/// Words that share this many first letters are often related, even if their stems differ.
const PREFIX_LENGTH: usize = 5;
/// The weight of a prefix, or of a Chinese character by itself.
const WEAK_WEIGHT: f32 = 0.5;

static STOP: LazyLock<HashSet<&str>> = LazyLock::new(|| STOP_WORDS.split_whitespace().collect());

/// Splits `text` into words: in lower case, without accents, and with full-width forms made plain. A run of a script
/// that has no spaces is one word.
pub fn words(text: &str) -> Vec<String> {
    let plain = text
        .nfkd()
        .filter(|character| !('\u{300}'..='\u{36f}').contains(character))
        .nfc()
        .flat_map(char::to_lowercase);
    let plain = Vec::from_iter(plain);
    let runs = plain.chunk_by(|one, other| {
        one.is_alphanumeric() && other.is_alphanumeric() && is_unspaced(*one) == is_unspaced(*other)
    });
    runs.filter(|run| run[0].is_alphanumeric())
        .map(String::from_iter)
        .collect()
}

/// The terms of `words`, each with the weight that it has in a query.
pub fn terms(words: &[String]) -> Vec<(String, f32)> {
    let stemmer = Stemmer::create(Algorithm::English);
    let mut terms = Vec::new();
    for word in words.iter().filter(|word| !STOP.contains(word.as_str())) {
        if word.starts_with(is_unspaced) {
            // Most words of Chinese have two characters, so pairs do nearly as well as a dictionary.
            let characters = Vec::from_iter(word.chars());
            terms.extend(
                characters
                    .windows(2)
                    .map(|pair| (String::from_iter(pair), 1.0)),
            );
            terms.extend(
                characters
                    .iter()
                    .map(|one| (one.to_string(), WEAK_WEIGHT))
                    .filter(|(one, _)| !STOP.contains(one.as_str())),
            );
        } else {
            let stem = stemmer.stem(word);
            terms.extend([
                (
                    stem.chars().take(PREFIX_LENGTH).chain(['*']).collect(),
                    WEAK_WEIGHT,
                ),
                (stem.into(), 1.0),
            ]);
        }
    }
    terms
}

/// Terms for the stop words, which can be all that tells `light.on` from `light.off`. They are indexed only for ids.
pub fn stop_terms(words: &[String]) -> Vec<(String, f32)> {
    words
        .iter()
        .filter(|word| STOP.contains(word.as_str()))
        .map(|word| (format!("={word}"), WEAK_WEIGHT / 2.0))
        .collect()
}

/// Splits a word of an id, such as `airquality`, into the known words that it runs together.
pub fn split_compound(word: &str, is_known: impl Fn(&str) -> bool) -> Vec<String> {
    let mut parts = Vec::new();
    let mut start = 0;
    while start < word.len() && !is_known(word) {
        // A match of three letters in the middle of a word is usually chance.
        let is_word = |end: &usize| {
            word.get(start..*end).is_some_and(|part| {
                is_known(part) && (part.len() > 3 || start == 0 || *end == word.len())
            })
        };
        let end = (start + 3..=word.len().min(start + 20)).rfind(is_word);
        parts.extend(end.map(|end| word[start..end].to_owned()));
        start = end.unwrap_or(start + 1);
    }
    parts
}

/// Han, kana and Hangul.
fn is_unspaced(character: char) -> bool {
    matches!(character, '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}' | '\u{ac00}'..='\u{d7af}' | '\u{20000}'..='\u{3134f}')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn text_is_cut_into_plain_words() {
        assert_eq!(
            words("Ｃafé's PDF转图片，e\u{301}!"),
            ["cafe", "s", "pdf", "转图片", "e"]
        );
        let strong = |text| {
            Vec::from_iter(
                terms(&words(text))
                    .into_iter()
                    .filter(|(_, weight)| *weight == 1.0)
                    .map(|(term, _)| term),
            )
        };
        assert_eq!(
            strong("Please convert the images 查天气"),
            ["convert", "imag", "查天", "天气"]
        );
        assert_eq!(
            split_compound("airqualityxforecast", |word| [
                "air", "quality", "forecast", "for"
            ]
            .contains(&word)),
            ["air", "quality", "forecast"]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn composed_and_decomposed_text_have_the_same_terms(text in r"\PC{0,30}") {
            prop_assert_eq!(terms(&words(&text)), terms(&words(&String::from_iter(text.nfd()))));
        }
    }
}
