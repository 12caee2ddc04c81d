//! A vector for each skill, and how near a query must come to one to be a sure match.

use std::collections::{BTreeMap, HashMap};

use indicatif::ProgressBar;
use sha2::{Digest, Sha256};

use super::embedder::{Embedder, Side, Trouble, dot, normalize};
use super::index::Entry;
use super::terms::words;
use crate::base::stats;
use crate::config::Config;
use crate::store::Database;

/// How many texts are embedded before they are stored, so that work which is cut off is not lost.
const BATCH: usize = 64;
/// The percentile of the cosines of `MATCHES` that a sure match reaches.
const SURE: usize = 90;
/// Requests, each with a skill that plainly serves it. Models differ in how near they put such a pair: one puts
/// strangers nearer than another puts these.
const MATCHES: [(&str, &str); 12] = [
    (
        "will I need an umbrella in Oslo tomorrow",
        "weather forecast: Current weather and the forecast for a city.",
    ),
    (
        "make this photo small enough to email",
        "image resize: Scales a picture to a given width.",
    ),
    (
        "how much is 40 dollars in yen",
        "currency convert: Converts an amount between currencies at today's rate.",
    ),
    (
        "put lunch with Sam in my diary for Friday",
        "calendar add: Creates an event in the user's calendar.",
    ),
    (
        "what does this German letter say",
        "text translate: Translates text between languages.",
    ),
    (
        "where is my order, it should have come on Monday",
        "parcel track: Follows a shipment by its tracking number.",
    ),
    (
        "give me the gist of this long report",
        "document summary: Summarizes a document in a few sentences.",
    ),
    (
        "the customer wants their money back",
        "payment refund: Refunds a card payment to the customer.",
    ),
    (
        "cheapest way to fly to Lisbon in May",
        "flight search: Finds flights and fares between two airports.",
    ),
    (
        "what can I cook with leeks and eggs",
        "recipe find: Suggests recipes from a list of ingredients.",
    ),
    (
        "which rows of the orders table are over 100",
        "sql query: Runs a query on a database, and returns the rows.",
    ),
    (
        "why is the server so slow",
        "system load: Reports a machine's processor and memory use.",
    ),
];

pub struct Semantic {
    /// Of each entry, unless all of its texts were refused.
    vectors: Vec<Option<Vec<f32>>>,
    /// The cosine of a very good match, for this model.
    pub sure: f32,
}

pub struct Maker<'a> {
    pub embedder: &'a Embedder,
    /// The model's.
    pub digest: &'a str,
    pub store: &'a Database,
    pub config: &'a Config,
    /// For how far it has come with the texts that are new.
    pub bar: &'a ProgressBar,
}

impl Semantic {
    /// A skill's vector is the mean of its description's and its examples'.
    pub fn new(entries: &[Entry], maker: &Maker) -> Result<Self, String> {
        let texts = Vec::from_iter(entries.iter().map(|entry| {
            let tags = Some(entry.blurb.tags.join(", "))
                .filter(|tags| !tags.is_empty())
                .map(|tags| format!(" ({tags})"));
            let name = words(entry.name.id.as_str()).join(" ");
            let own = format!(
                "{name}: {}{}",
                entry.description.as_deref().unwrap_or_default(),
                tags.unwrap_or_default()
            );
            Vec::from_iter(std::iter::once(own).chain(entry.blurb.examples.iter().cloned()))
        }));
        let queries = maker.vectors(MATCHES.map(|(query, _)| query), Side::Query)?;
        let documents = maker.vectors(
            texts
                .iter()
                .flatten()
                .map(String::as_str)
                .chain(MATCHES.map(|(_, skill)| skill)),
            Side::Document,
        )?;
        let length = queries.values().next().map_or(0, Vec::len);
        let mean = |texts: &Vec<String>| {
            let mut sum = vec![0.0; length];
            for vector in texts.iter().filter_map(|text| documents.get(text.as_str())) {
                sum.iter_mut()
                    .zip(vector)
                    .for_each(|(sum, number)| *sum += number);
            }
            normalize(&mut sum);
            sum.iter().any(|number| *number != 0.0).then_some(sum)
        };
        let cosines = MATCHES.iter().filter_map(|(query, skill)| {
            Some(f64::from(dot(queries.get(query)?, documents.get(skill)?)))
        });
        Ok(Self {
            vectors: texts.iter().map(mean).collect(),
            sure: stats::percentile(cosines, SURE).unwrap_or(1.0) as f32,
        })
    }

    /// Each entry's cosine.
    pub fn scores(&self, query: &[f32]) -> Result<Vec<Option<f32>>, String> {
        if self
            .vectors
            .iter()
            .flatten()
            .any(|vector| vector.len() != query.len())
        {
            return Err("its vectors no longer have the length of those that are stored; run `sandbox search --setup`".into());
        }
        Ok(self
            .vectors
            .iter()
            .map(|vector| Some(dot(vector.as_ref()?, query)))
            .collect())
    }
}

impl Maker<'_> {
    /// A skill's text that is refused gets an empty vector, so that it spoils no other's and is not sent again.
    fn embed(&self, texts: &[&str], side: Side) -> Result<Vec<Vec<f32>>, Trouble> {
        match (self.embedder.embed(texts, side, self.config), side, texts) {
            // The text is to blame only if the endpoint takes one of ours.
            (Err(Trouble::Refused(_)), Side::Document, [_]) => self
                .embedder
                .embed(&[MATCHES[0].1], side, self.config)
                .map(|_| vec![Vec::new()]),
            (Err(Trouble::Refused(_)), Side::Document, _) => {
                let (one, other) = texts.split_at(texts.len() / 2);
                Ok([self.embed(one, side)?, self.embed(other, side)?].concat())
            }
            (vectors, ..) => vectors,
        }
    }

    /// Only what the store lacks is embedded.
    fn vectors<'t>(
        &self,
        texts: impl IntoIterator<Item = &'t str>,
        side: Side,
    ) -> Result<HashMap<&'t str, Vec<f32>>, String> {
        let model = format!("{} {}", self.digest, side as u8);
        let mut missing = BTreeMap::from_iter(
            texts
                .into_iter()
                .map(|text| (hex::encode(&Sha256::digest(text)[..16]), text)),
        );
        let mut found = HashMap::new();
        let read = self.store.look(|tx| {
            tx.vectors(&model, |key, vector| {
                found.extend(missing.remove(&key).map(|text| (text, vector)))
            })
        });
        read.map_err(|failure| failure.message)?;
        self.bar.inc_length(missing.len() as u64);
        for batch in Vec::from_iter(missing).chunks(BATCH) {
            let texts = Vec::from_iter(batch.iter().map(|(_, text)| *text));
            let vectors = self.embed(&texts, side).map_err(Trouble::why)?;
            // On a full disk the search is only slower.
            let _ = self.store.write(|tx| {
                batch
                    .iter()
                    .zip(&vectors)
                    .try_for_each(|((key, _), vector)| tx.set_vector(&model, key, vector))
            });
            found.extend(texts.into_iter().zip(vectors));
            self.bar.inc(batch.len() as u64);
        }
        Ok(found)
    }
}
