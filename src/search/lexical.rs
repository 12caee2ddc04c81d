//! BM25.

use std::collections::{HashMap, HashSet};

use super::index::Entry;
use super::terms::{parts, stop_terms, terms, words};

/// The values that are usual for short passages.
const K1: f32 = 0.9;
const B: f32 = 0.4;

#[derive(Default)]
pub struct Lexical {
    /// For each term, the entries that have it, and what it is worth to each.
    postings: HashMap<String, Vec<(u32, f32)>>,
    count: usize,
}

impl Lexical {
    pub fn new(entries: &[Entry]) -> Self {
        let prose = |entry: &Entry| {
            entry
                .description
                .iter()
                .chain(&entry.blurb.tags)
                .chain(&entry.blurb.examples)
                .flat_map(|text| words(text))
                .collect()
        };
        let texts: Vec<Vec<String>> = entries.iter().map(prose).collect();
        let known = HashSet::from_iter(texts.iter().flatten().map(String::as_str));
        let (mut postings, mut lengths) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for (index, (entry, text)) in (0..).zip(entries.iter().zip(&texts)) {
            let name = words(entry.name.id.as_str());
            let hidden = Vec::from_iter(name.iter().flat_map(|word| parts(word, &known)));
            let all = [terms(&name), stop_terms(&name), terms(&hidden), terms(text)].concat();
            lengths.push(all.len() as f32);
            for (term, _) in all {
                let list = postings.entry(term).or_default();
                match list.last_mut() {
                    Some((last, count)) if *last == index => *count += 1.0,
                    _ => list.push((index, 1.0)),
                }
            }
        }
        let total = entries.len() as f32;
        let mean = lengths.iter().sum::<f32>() / entries.len() as f32;
        for list in postings.values_mut() {
            let rarity = ((total + 1.0) / (list.len() as f32 + 0.5)).ln();
            for (index, count) in list {
                *count = rarity * *count * (K1 + 1.0)
                    / (*count + K1 * (1.0 - B + B * lengths[*index as usize] / mean));
            }
        }
        Self {
            postings,
            count: entries.len(),
        }
    }

    /// Of each entry. One that shares no term with the query has 0.
    pub fn scores(&self, query: &str) -> Vec<f32> {
        let mut scores = vec![0.0; self.count];
        let words = words(query);
        for (term, weight) in [terms(&words), stop_terms(&words)].concat() {
            for (index, worth) in self.postings.get(&term).into_iter().flatten() {
                scores[*index as usize] += weight * worth;
            }
        }
        scores
    }
}
