//! Generates inputs from a schema and a seed. They favour edge cases, where programs break. Not every one is valid: the
//! pipeline validates each, and `sandbox test` replaces one that is refused.

use std::collections::BTreeMap;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use regex_syntax::hir::{Hir, HirKind, Repetition};
use serde_json::{Map, Value, json};

use crate::manifest::command::Word;
use crate::registry::Skill;
use crate::schema::{Pattern, Shape};

/// The most steps, and roughly the most bytes, that one input may take. The schema is hostile.
const BUDGET: usize = 100_000;
/// From this depth on, only required properties and items are generated.
const MAX_OPTIONAL_DEPTH: usize = 4;
/// Beyond this depth, nothing is generated.
const MAX_DEPTH: usize = 20;
/// The most repeats that `*` or `+` gets beyond its minimum.
const MAX_EXTRA_REPEATS: u32 = 8;

const STRINGS: [&str; 12] = [
    "",
    " ",
    "a",
    "word",
    "two words",
    "one\ntwo\r\n",
    "it's \"quoted\" \\",
    "$HOME `x` %s {{x}}; *",
    "-1",
    "../a/b.txt",
    "Zürich 東京 🙂",
    "0",
];
const FORMATS: [(&str, &[&str]); 10] = [
    ("date", &["2024-02-29", "1970-01-01", "9999-12-31"]),
    (
        "date-time",
        &["2024-02-29T23:59:59Z", "1969-07-20T20:17:40.5-04:00"],
    ),
    ("time", &["00:00:00Z", "23:59:59+05:30"]),
    ("duration", &["P1D", "PT0S"]),
    (
        "email",
        &["a@example.com", "first.last+tag@mail.example.org"],
    ),
    ("hostname", &["example.com", "localhost"]),
    ("ipv4", &["192.0.2.1", "203.0.113.255"]),
    ("ipv6", &["2001:db8::1"]),
    ("uri", &["https://example.com/a?b=c#d", "urn:example:a"]),
    (
        "uuid",
        &[
            "00000000-0000-0000-0000-000000000000",
            "0190a8f2-7c3b-7def-8abc-0123456789ab",
        ],
    ),
];
/// The type that a keyword hints at, where a schema names none.
const HINTS: [(&str, &str); 7] = [
    ("properties", "object"),
    ("required", "object"),
    ("items", "array"),
    ("minimum", "number"),
    ("maximum", "number"),
    ("pattern", "string"),
    ("format", "string"),
];

pub struct Generator<'a> {
    skill: &'a Skill,
    root: &'a Value,
    random: Xoshiro256PlusPlus,
    budget: usize,
}

/// A schema merged with its `$ref`, its `allOf` and one of its alternatives.
#[derive(Default)]
struct MergedSchema<'a> {
    keywords: BTreeMap<&'a str, &'a Value>,
    properties: BTreeMap<&'a str, &'a Value>,
    required: Vec<&'a str>,
}

impl<'a> Generator<'a> {
    pub fn new(skill: &'a Skill, seed: u64) -> Self {
        let root = skill
            .definition
            .input
            .as_ref()
            .map_or(&Value::Null, |schema| &schema.written);
        Self {
            skill,
            root,
            random: SeedableRng::seed_from_u64(seed),
            budget: 0,
        }
    }

    pub fn input(&mut self) -> Value {
        self.budget = BUDGET;
        let manifest = &self.skill.definition.source.manifest;
        let mut input = if self.root.is_object() {
            self.value(self.root, 0)
        } else {
            json!({})
        };
        let Some(fields) = input.as_object_mut() else {
            return input;
        };
        if self.skill.definition.input.is_none() {
            for name in manifest
                .fields()
                .filter_map(|field| field.segments().next())
            {
                fields.insert(name.into(), self.string(&MergedSchema::default()));
            }
            for list in manifest.command.words.iter().flat_map(Word::lists) {
                fields.insert(
                    list.as_str().into(),
                    json!([self.string(&MergedSchema::default())]),
                );
            }
        }
        for (index, field) in manifest.input.files.iter().enumerate() {
            let old = fields.get(&field.0);
            if old.is_some() || self.random.random() {
                let file = json!({"name": format!("file{index}.txt"), "text": self.string(&MergedSchema::default())});
                let shape = Shape::of(self.skill.definition.input.as_ref()).property(&field.0);
                fields.insert(
                    field.0.clone(),
                    if shape.prefers("array", "object") {
                        json!([file])
                    } else {
                        file
                    },
                );
            }
        }
        input
    }

    fn value(&mut self, schema: &'a Value, depth: usize) -> Value {
        let mut merged = MergedSchema::default();
        self.merge(schema, &mut merged, 0);
        if depth > MAX_DEPTH || !self.spend(1) {
            return Value::Null;
        }
        let examples = [
            merged.list("examples"),
            merged.get("default").map_or(&[], std::slice::from_ref),
        ];
        let given = match (merged.get("const"), merged.list("enum")) {
            (Some(only), _) => Some(only),
            (None, []) if !self.random.random_ratio(1, 3) => None,
            (None, []) => examples
                .choose(&mut self.random)
                .and_then(|list| list.choose(&mut self.random)),
            (None, choices) => choices.choose(&mut self.random),
        };
        if let Some(given) = given {
            return if self.spend(given.to_string().len()) {
                given.clone()
            } else {
                Value::Null
            };
        }
        let named = merged
            .list("type")
            .choose(&mut self.random)
            .or(merged.get("type"))
            .and_then(Value::as_str);
        let hinted = || {
            HINTS
                .iter()
                .find(|(keyword, _)| merged.get(keyword).is_some())
                .map(|(_, kind)| *kind)
        };
        let any = ["string", "integer", "boolean", "object"]
            .choose(&mut self.random)
            .copied();
        match named.or_else(hinted).or(any) {
            Some("object") => self.object(&merged, depth),
            Some("array") => self.array(&merged, depth),
            Some("string") => self.string(&merged),
            Some("integer") => self.number(&merged, Some(1.0)),
            Some("number") => self.number(&merged, None),
            Some("boolean") => self.random.random::<bool>().into(),
            _ => Value::Null,
        }
    }

    /// Merges `schema` into `merged`. This ignores `$id`, which changes a pointer's base, so a `$ref` can lead to parts
    /// that loading never checked. No bound that loading enforced can be relied on here.
    fn merge(&mut self, schema: &'a Value, merged: &mut MergedSchema<'a>, nesting: usize) {
        let entries = |value: &'a Value| {
            value
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, value)| (key.as_str(), value))
        };
        let list = |key| schema[key].as_array().map_or(&[][..], Vec::as_slice);
        if nesting > MAX_DEPTH
            || !self.spend(
                1 + entries(schema).count()
                    + entries(&schema["properties"]).count()
                    + list("required").len(),
            )
        {
            return;
        }
        let reference = schema["$ref"]
            .as_str()
            .and_then(|reference| reference.strip_prefix('#'));
        let target = reference
            .filter(|pointer| self.spend(pointer.len()))
            .and_then(|pointer| self.root.pointer(pointer));
        let chosen = ["anyOf", "oneOf"].map(|key| list(key).choose(&mut self.random));
        for part in target
            .into_iter()
            .chain(list("allOf"))
            .chain(chosen.into_iter().flatten())
        {
            self.merge(part, merged, nesting + 1);
        }
        merged.keywords.extend(entries(schema));
        merged.properties.extend(entries(&schema["properties"]));
        merged
            .required
            .extend(list("required").iter().filter_map(Value::as_str));
    }

    fn object(&mut self, merged: &MergedSchema<'a>, depth: usize) -> Value {
        let mut names: Vec<_> = merged.properties.keys().copied().collect();
        names.retain(|_| depth < MAX_OPTIONAL_DEPTH && self.random.random());
        let mut fields = Map::new();
        for name in merged.required.iter().copied().chain(names) {
            if !fields.contains_key(name) && self.spend(name.len()) {
                let schema = merged.properties.get(name).copied().unwrap_or(&Value::Null);
                fields.insert(name.into(), self.value(schema, depth + 1));
            }
        }
        fields.into()
    }

    fn array(&mut self, merged: &MergedSchema<'a>, depth: usize) -> Value {
        let min = merged.count("minItems").unwrap_or(0).min(BUDGET);
        let more = if depth < MAX_OPTIONAL_DEPTH {
            self.random.random_range(0..4)
        } else {
            0
        };
        let length = (min + more)
            .min(merged.count("maxItems").unwrap_or(usize::MAX))
            .min(self.budget);
        let mut first = merged
            .list("prefixItems")
            .iter()
            .chain(merged.list("items"));
        let rest = merged.get("items").unwrap_or(&Value::Null);
        (0..length)
            .map(|_| self.value(first.next().unwrap_or(rest), depth + 1))
            .collect()
    }

    fn string(&mut self, merged: &MergedSchema) -> Value {
        let format = FORMATS
            .iter()
            .find(|(name, _)| merged.get("format").is_some_and(|format| format == name));
        let samples = format.map_or(&STRINGS[..], |(_, samples)| samples);
        let sample = samples
            .choose(&mut self.random)
            .copied()
            .unwrap_or_default();
        let text = merged
            .get("pattern")
            .and_then(|pattern| self.string_matching(pattern.as_str()?))
            .unwrap_or_else(|| {
                let min = merged.count("minLength").unwrap_or(0);
                let max = merged.count("maxLength").unwrap_or(1000);
                let length = if format.is_none() && self.random.random_ratio(1, 10) {
                    max
                } else {
                    sample.chars().count().min(max)
                };
                sample
                    .chars()
                    .chain(std::iter::repeat('x'))
                    .take(length.max(min).min(self.budget))
                    .collect()
            });
        self.spend(text.len());
        text.into()
    }

    fn string_matching(&mut self, pattern: &str) -> Option<String> {
        if !self.spend(100 + pattern.len()) || Pattern::new(pattern).is_err() {
            return None;
        }
        let pattern = jsonschema_regex::to_rust_regex(pattern).ok()?;
        let pattern = bound_repetitions(&regex_syntax::parse(&pattern).ok()?);
        pattern
            .properties()
            .maximum_len()
            .filter(|longest| *longest <= self.budget)?;
        Some(
            self.random
                .sample(rand_regex::Regex::with_hir(pattern, 0).ok()?),
        )
    }

    fn number(&mut self, merged: &MergedSchema, step: Option<f64>) -> Value {
        let bound = |keys: [&str; 2]| keys.into_iter().find_map(|key| merged.get(key)?.as_f64());
        let min = bound(["minimum", "exclusiveMinimum"]);
        let max = bound(["maximum", "exclusiveMaximum"]);
        let low = min.unwrap_or(max.unwrap_or(0.0).min(0.0) - 1000.0);
        let high = max.unwrap_or(low.max(0.0) + 1000.0);
        let between = low + (high - low) * self.random.random::<f64>();
        let picked = [low, high, 0.0, 1.0, -1.0, between, between, between]
            .choose(&mut self.random)
            .copied();
        let picked = picked
            .filter(|picked| (low..=high).contains(picked))
            .unwrap_or(between);
        let step = merged.get("multipleOf").and_then(Value::as_f64).or(step);
        // Rounded, or three tenths would be 0.30000000000000004.
        let number = step.map_or(picked, |step| {
            ((picked / step).round() * step * 1e9).round() / 1e9
        });
        if number.fract() == 0.0 {
            json!(number as i128)
        } else {
            json!(number)
        }
    }

    /// Takes `steps` from the budget, and returns whether any is left.
    fn spend(&mut self, steps: usize) -> bool {
        self.budget = self.budget.saturating_sub(steps);
        self.budget > 0
    }
}

impl<'a> MergedSchema<'a> {
    fn get(&self, keyword: &str) -> Option<&'a Value> {
        self.keywords.get(keyword).copied()
    }

    fn list(&self, keyword: &str) -> &'a [Value] {
        self.get(keyword)
            .and_then(Value::as_array)
            .map_or(&[], Vec::as_slice)
    }

    fn count(&self, keyword: &str) -> Option<usize> {
        self.get(keyword)?.as_u64()?.try_into().ok()
    }
}

/// `pattern` with an upper bound on each repetition, and without `^`, `$` or `\b`, which `rand_regex` does not take.
fn bound_repetitions(pattern: &Hir) -> Hir {
    match pattern.kind() {
        HirKind::Look(_) => Hir::empty(),
        HirKind::Capture(group) => bound_repetitions(&group.sub),
        HirKind::Repetition(repeat) => Hir::repetition(Repetition {
            max: repeat
                .max
                .or(Some(repeat.min.saturating_add(MAX_EXTRA_REPEATS))),
            ..repeat.with(bound_repetitions(&repeat.sub))
        }),
        HirKind::Concat(parts) => Hir::concat(parts.iter().map(bound_repetitions).collect()),
        HirKind::Alternation(parts) => {
            Hir::alternation(parts.iter().map(bound_repetitions).collect())
        }
        _ => pattern.clone(),
    }
}
