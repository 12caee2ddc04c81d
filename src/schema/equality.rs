//! Equality as JSON Schema has it: numbers by their value, and objects whatever the order of their keys.

use std::hash::{BuildHasher, RandomState};

use serde_json::Value;

use crate::base::json::{JsonRef, Kind};

/// An escape such as `\u0000` is six times as long as what it stands for.
const MAX_ESCAPE: usize = 6;

/// The work is bounded by the size of `expected`.
pub fn equals(value: JsonRef, expected: &Value) -> bool {
    match expected {
        Value::Null => value.is_null(),
        Value::Bool(expected) => value.as_bool() == Some(*expected),
        Value::Number(expected) => {
            value.kind() == Kind::Number && decimal(value.as_text()) == decimal(expected.as_str())
        }
        Value::String(expected) => {
            value.as_text().len() <= MAX_ESCAPE * expected.len() + 2
                && value.as_str().is_some_and(|string| string == **expected)
        }
        Value::Array(expected) => {
            let mut items = value.elements();
            let is_next = |expected| items.next().is_some_and(|item| equals(item, expected));
            value.is_array() && expected.iter().all(is_next) && items.next().is_none()
        }
        Value::Object(expected) => {
            let has = |(key, expected): (&String, _)| {
                value.get(key).is_some_and(|field| equals(field, expected))
            };
            value.is_object() && value.count_fields() == expected.len() && expected.iter().all(has)
        }
    }
}

/// Two items count as equal if they agree in 96 bits of hashes whose keys are secret. That takes eight bytes for each
/// item, and no choice of items makes it slow.
pub fn has_unique_items(array: JsonRef) -> bool {
    let first = RandomState::new();
    let second = RandomState::new();
    let is_unique = |group: &[(u32, u32)]| {
        let mut seen = Vec::new();
        group.iter().all(|(_, id)| {
            let hash = hash(array.with_id(*id), &second);
            let is_new = !seen.contains(&hash);
            seen.push(hash);
            is_new
        })
    };
    let mut items = array.elements().peekable();
    let mut hashed = Vec::new();
    // Each round takes as many items as all before it. So a long array of tiny items, which must repeat, ends early.
    while items.peek().is_some() {
        let round = items.by_ref().take(hashed.len().max(1024));
        hashed.extend(round.map(|item| (hash(item, &first) as u32, item.id())));
        hashed.sort_unstable();
        let groups = hashed.chunk_by(|one, other| one.0 == other.0);
        if !groups.filter(|group| group.len() > 1).all(is_unique) {
            return false;
        }
    }
    true
}

fn hash(value: JsonRef, key: &RandomState) -> u64 {
    let content = match value.kind() {
        Kind::Number => key.hash_one(decimal(value.as_text())),
        Kind::Array => value
            .elements()
            .fold(0, |before, item| key.hash_one((before, hash(item, key)))),
        Kind::Object => value
            .fields()
            .map(|(name, field)| key.hash_one((name, hash(field, key))))
            .fold(0, u64::wrapping_add),
        Kind::Null | Kind::Bool | Kind::String => key.hash_one(value.as_text()),
    };
    key.hash_one((value.kind(), content))
}

/// What all spellings of a number share: whether it is negative, its significant digits, and their power of ten.
fn decimal(number: &str) -> (bool, String, i64) {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole.trim_start_matches('-'), fraction].concat();
    let significant = digits.trim_matches('0');
    if significant.is_empty() {
        return (false, String::new(), 0);
    }
    let zeros = digits.len() - digits.trim_end_matches('0').len();
    let power = exponent.parse::<i64>().unwrap_or_default() + zeros as i64 - fraction.len() as i64;
    (whole.starts_with('-'), significant.into(), power)
}
