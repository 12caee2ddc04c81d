//! Ranks skills by the words that they share with a query, with BM25.

use std::collections::{HashMap, HashSet};

use super::entry::Entry;
use super::terms::{split_compound, stop_terms, terms, words};

/// BM25's parameters, at the values that are usual for short passages.
const K1: f32 = 0.9;
const B: f32 = 0.4;

#[derive(Default)]
pub struct LexicalIndex {
    /// For each term, the entries that have it, each with the term's BM25 score there.
    postings: HashMap<String, Vec<(u32, f32)>>,
    count: usize,
}

impl LexicalIndex {
    pub fn new(entries: &[Entry]) -> Self {
        let prose = |entry: &Entry| {
            entry
                .description
                .iter()
                .chain(&entry.search_metadata.tags)
                .chain(&entry.search_metadata.examples)
                .flat_map(|text| words(text))
                .collect()
        };
        let texts: Vec<Vec<String>> = entries.iter().map(prose).collect();
        let known = HashSet::from_iter(texts.iter().flatten().map(String::as_str));
        let mut postings = HashMap::<_, Vec<_>>::new();
        let mut lengths = Vec::new();
        for (index, (entry, text)) in (0..).zip(entries.iter().zip(&texts)) {
            let name = words(entry.name.id.as_str());
            let name_parts =
                Vec::from_iter(name.iter().flat_map(|word| split_compound(word, &known)));
            let all = [
                terms(&name),
                stop_terms(&name),
                terms(&name_parts),
                terms(text),
            ]
            .concat();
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
            let idf = ((total + 1.0) / (list.len() as f32 + 0.5)).ln();
            for (index, count) in list {
                *count = idf * *count * (K1 + 1.0)
                    / (*count + K1 * (1.0 - B + B * lengths[*index as usize] / mean));
            }
        }
        Self {
            postings,
            count: entries.len(),
        }
    }

    /// Each entry's score. An entry that shares no term with the query gets 0.
    pub fn scores(&self, query: &str) -> Vec<f32> {
        let mut scores = vec![0.0; self.count];
        let words = words(query);
        for (term, weight) in [terms(&words), stop_terms(&words)].concat() {
            for (index, score) in self.postings.get(&term).into_iter().flatten() {
                scores[*index as usize] += weight * score;
            }
        }
        scores
    }
}
