//! Seeded inputs, made from a schema. They lean to the edges, where programs break. Not every one is
//! valid: the schema has the last word, and a refused input is made again.

use std::collections::BTreeMap;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use regex_syntax::hir::{Hir, HirKind, Repetition};
use serde_json::{Map, Value, json};

use crate::manifest::command::Word;
use crate::registry::Skill;
use crate::schema::{Pattern, Shape};

/// The steps, and about the bytes, of one input. The schema is hostile.
const BUDGET: usize = 100_000;
/// From this depth on, only what is required is made; and beyond the other, nothing.
const SHALLOW: usize = 4;
const MAX_DEPTH: usize = 20;
/// The most that `*` or `+` adds to its least.
const MORE_REPEATS: u32 = 8;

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

/// A schema with its `$ref`, its `allOf` and one of its alternatives folded in.
#[derive(Default)]
struct Flat<'a> {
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
                fields.insert(name.into(), self.string(&Flat::default()));
            }
            for list in manifest.command.words.iter().flat_map(Word::lists) {
                fields.insert(list.as_str().into(), json!([self.string(&Flat::default())]));
            }
        }
        for (index, field) in manifest.input.files.iter().enumerate() {
            let old = fields.get(&field.0);
            if old.is_some() || self.random.random() {
                let file = json!({"name": format!("file{index}.txt"), "text": self.string(&Flat::default())});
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
        let mut flat = Flat::default();
        self.fold(schema, &mut flat, 0);
        if depth > MAX_DEPTH || !self.spend(1) {
            return Value::Null;
        }
        let examples = [
            flat.list("examples"),
            flat.get("default").map_or(&[], std::slice::from_ref),
        ];
        let given = match (flat.get("const"), flat.list("enum")) {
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
        let named = flat
            .list("type")
            .choose(&mut self.random)
            .or(flat.get("type"))
            .and_then(Value::as_str);
        let hinted = || {
            HINTS
                .iter()
                .find(|(keyword, _)| flat.get(keyword).is_some())
                .map(|(_, kind)| *kind)
        };
        let any = ["string", "integer", "boolean", "object"]
            .choose(&mut self.random)
            .copied();
        match named.or_else(hinted).or(any) {
            Some("object") => self.object(&flat, depth),
            Some("array") => self.array(&flat, depth),
            Some("string") => self.string(&flat),
            Some("integer") => self.number(&flat, Some(1.0)),
            Some("number") => self.number(&flat, None),
            Some("boolean") => self.random.random::<bool>().into(),
            _ => Value::Null,
        }
    }

    /// An `$id` gives a pointer another base. Here it then leads where loading the schema never
    /// looked, so nothing that loading bounded can be relied on.
    fn fold(&mut self, schema: &'a Value, flat: &mut Flat<'a>, chain: usize) {
        let entries = |value: &'a Value| {
            value
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, value)| (key.as_str(), value))
        };
        let list = |key| schema[key].as_array().map_or(&[][..], Vec::as_slice);
        if chain > MAX_DEPTH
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
            self.fold(part, flat, chain + 1);
        }
        flat.keywords.extend(entries(schema));
        flat.properties.extend(entries(&schema["properties"]));
        flat.required
            .extend(list("required").iter().filter_map(Value::as_str));
    }

    fn object(&mut self, flat: &Flat<'a>, depth: usize) -> Value {
        let mut names: Vec<_> = flat.properties.keys().copied().collect();
        names.retain(|_| depth < SHALLOW && self.random.random());
        let mut fields = Map::new();
        for name in flat.required.iter().copied().chain(names) {
            if !fields.contains_key(name) && self.spend(name.len()) {
                let schema = flat.properties.get(name).copied().unwrap_or(&Value::Null);
                fields.insert(name.into(), self.value(schema, depth + 1));
            }
        }
        fields.into()
    }

    fn array(&mut self, flat: &Flat<'a>, depth: usize) -> Value {
        let least = flat.count("minItems").unwrap_or(0).min(BUDGET);
        let more = if depth < SHALLOW {
            self.random.random_range(0..4)
        } else {
            0
        };
        let length = (least + more)
            .min(flat.count("maxItems").unwrap_or(usize::MAX))
            .min(self.budget);
        let mut first = flat.list("prefixItems").iter().chain(flat.list("items"));
        let rest = flat.get("items").unwrap_or(&Value::Null);
        (0..length)
            .map(|_| self.value(first.next().unwrap_or(rest), depth + 1))
            .collect()
    }

    fn string(&mut self, flat: &Flat) -> Value {
        let format = FORMATS
            .iter()
            .find(|(name, _)| flat.get("format").is_some_and(|format| format == name));
        let samples = format.map_or(&STRINGS[..], |(_, samples)| samples);
        let sample = samples
            .choose(&mut self.random)
            .copied()
            .unwrap_or_default();
        let text = flat
            .get("pattern")
            .and_then(|pattern| self.matching(pattern.as_str()?))
            .unwrap_or_else(|| {
                let least = flat.count("minLength").unwrap_or(0);
                let most = flat.count("maxLength").unwrap_or(1000);
                let length = if format.is_none() && self.random.random_ratio(1, 10) {
                    most
                } else {
                    sample.chars().count().min(most)
                };
                sample
                    .chars()
                    .chain(std::iter::repeat('x'))
                    .take(length.max(least).min(self.budget))
                    .collect()
            });
        self.spend(text.len());
        text.into()
    }

    fn matching(&mut self, pattern: &str) -> Option<String> {
        if !self.spend(100 + pattern.len()) || Pattern::new(pattern).is_err() {
            return None;
        }
        let pattern = jsonschema_regex::to_rust_regex(pattern).ok()?;
        let pattern = finite(&regex_syntax::parse(&pattern).ok()?);
        pattern
            .properties()
            .maximum_len()
            .filter(|longest| *longest <= self.budget)?;
        Some(
            self.random
                .sample(rand_regex::Regex::with_hir(pattern, 0).ok()?),
        )
    }

    fn number(&mut self, flat: &Flat, step: Option<f64>) -> Value {
        let bound = |keys: [&str; 2]| keys.into_iter().find_map(|key| flat.get(key)?.as_f64());
        let least = bound(["minimum", "exclusiveMinimum"]);
        let most = bound(["maximum", "exclusiveMaximum"]);
        let low = least.unwrap_or(most.unwrap_or(0.0).min(0.0) - 1000.0);
        let high = most.unwrap_or(low.max(0.0) + 1000.0);
        let between = low + (high - low) * self.random.random::<f64>();
        let picked = [low, high, 0.0, 1.0, -1.0, between, between, between]
            .choose(&mut self.random)
            .copied();
        let picked = picked
            .filter(|picked| (low..=high).contains(picked))
            .unwrap_or(between);
        let step = flat.get("multipleOf").and_then(Value::as_f64).or(step);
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

    /// Whether there was that much left.
    fn spend(&mut self, steps: usize) -> bool {
        self.budget = self.budget.saturating_sub(steps);
        self.budget > 0
    }
}

impl<'a> Flat<'a> {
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

/// With an end to each repetition, and without `^`, `$` or `\b`, which `rand_regex` does not take.
fn finite(pattern: &Hir) -> Hir {
    match pattern.kind() {
        HirKind::Look(_) => Hir::empty(),
        HirKind::Capture(group) => finite(&group.sub),
        HirKind::Repetition(repeat) => Hir::repetition(Repetition {
            max: repeat.max.or(Some(repeat.min.saturating_add(MORE_REPEATS))),
            ..repeat.with(finite(&repeat.sub))
        }),
        HirKind::Concat(parts) => Hir::concat(parts.iter().map(finite).collect()),
        HirKind::Alternation(parts) => Hir::alternation(parts.iter().map(finite).collect()),
        _ => pattern.clone(),
    }
}
