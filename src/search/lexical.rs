//! Ranks skills by the words that they share with a query, with BM25.
//!
//! A score depends only on skills that the caller may see. Otherwise it would tell which words the others have.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::entry::Entry;
use super::terms::{split_compound, stop_terms, terms, words};

/// BM25's parameters, at the values that are usual for short passages.
const K1: f32 = 0.9;
const B: f32 = 0.4;

#[derive(Default)]
pub struct LexicalIndex {
    /// For each term, the entries that have it, each with how often.
    postings: HashMap<String, Vec<(u32, f32)>>,
    /// How many terms each entry has.
    lengths: Vec<f32>,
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
        let mut words_by_permissions = HashMap::<_, HashSet<&str>>::new();
        for (entry, text) in entries.iter().zip(&texts) {
            let known = words_by_permissions.entry(&entry.permissions).or_default();
            known.extend(text.iter().map(String::as_str));
        }
        let open_words = words_by_permissions.get(&BTreeSet::new()).cloned();
        let open_words = open_words.unwrap_or_default();
        let mut postings = HashMap::<_, Vec<_>>::new();
        let mut lengths = Vec::new();
        for (index, (entry, text)) in (0..).zip(entries.iter().zip(&texts)) {
            let name = words(entry.name.id.as_str());
            let equally_guarded = &words_by_permissions[&entry.permissions];
            let is_known = |word: &str| open_words.contains(word) || equally_guarded.contains(word);
            let name_parts =
                Vec::from_iter(name.iter().flat_map(|word| split_compound(word, is_known)));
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
        Self { postings, lengths }
    }

    /// Each entry's score among the entries at the positions `visible`. Any other entry gets 0, as does one that shares
    /// no term with the query.
    pub fn scores(&self, query: &str, visible: &[usize]) -> Vec<f32> {
        let mut is_visible = vec![false; self.lengths.len()];
        for index in visible {
            is_visible[*index] = true;
        }
        let total = visible.len() as f32;
        let mean = visible
            .iter()
            .map(|index| self.lengths[*index])
            .sum::<f32>()
            / total;
        let mut scores = vec![0.0; self.lengths.len()];
        let words = words(query);
        for (term, weight) in [terms(&words), stop_terms(&words)].concat() {
            let all = self.postings.get(&term).into_iter().flatten();
            let found = all.filter(|(index, _)| is_visible[*index as usize]);
            let idf = ((total + 1.0) / (found.clone().count() as f32 + 0.5)).ln();
            for &(index, count) in found {
                let length = self.lengths[index as usize];
                let score = idf * count * (K1 + 1.0) / (count + K1 * (1.0 - B + B * length / mean));
                scores[index as usize] += weight * score;
            }
        }
        scores
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(id: &str, description: &str, permission: Option<&str>) -> Entry {
        Entry {
            name: id.to_owned().try_into().unwrap(),
            description: Some(description.into()),
            search_metadata: Default::default(),
            permissions: permission.into_iter().map(String::from).collect(),
        }
    }

    #[test]
    fn a_score_tells_nothing_of_a_skill_that_the_caller_may_not_see() {
        let scores = |secret: &str, visible: &[usize]| {
            let entries = [
                entry("a", "Plans a merger.", None),
                entry("layoffplanner", "Counts staff.", None),
                entry("c", secret, Some("board")),
            ];
            LexicalIndex::new(&entries).scores("merger staff layoff", visible)[..2].to_vec()
        };
        let secrets = ["The merger, and the layoff that follows it.", "Lunch."];
        let [one, other] = secrets.map(|secret| scores(secret, &[0, 1, 2]));
        assert_ne!(one, other);
        let [one, other] = secrets.map(|secret| scores(secret, &[0, 1]));
        assert_eq!(one, other);
    }
}
